"""What a plan and its back ends share: the jobs to do, and the tables that they read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch

from stepwell.kernels import blockwise, layout
from stepwell.kernels.program import Program

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_STORED_DTYPES = (*FLOAT_DTYPES, torch.int8, torch.uint8)  # with codes and low bytes
ABSENT = -1  # the address of an operand that is None; an empty tensor's is 0

# Jobs name tensors by position in such a list, so that a plan keeps no tensor alive.
Operands: TypeAlias = Sequence[Any]


class Stacks(NamedTuple):
    """A wave's scratch space for functions of matrices, with a place for each of its jobs."""

    tensors: Mapping[str, torch.Tensor]
    ranks: int  # how many share the work
    # Applies a function to a stack, of whose tensors other ranks may hold parts or copies.
    on_whole: Callable[[Callable[[torch.Tensor], torch.Tensor], torch.Tensor], torch.Tensor]


class Job(NamedTuple):
    """A program applied to the tensors of one parameter."""

    program: Program
    operands: Mapping[str, int]
    gate: int  # the operand that may be None in a run; only idle passes then apply
    settings: int  # a row of `Tables.settings`
    rows: int = 0  # the operand with the distinct row numbers of a compact tensor, if there is one
    shared_with: tuple[Any, ...] = ()  # process groups that hold the tensors' other shards
    split_dims: tuple[int, ...] = ()  # what each of those groups splits, counted from the end
    shape: tuple[int, ...] = ()  # of the weight, from which a grid's sizes follow
    block_row: int = 0  # the weight's `blockwise.row_width`
    wave: int = 0  # see `phases`
    stacks: Stacks | None = None
    stack_place: int = 0

    @property
    def meets_ranks(self) -> bool:
        """Whether other ranks may wait for this one in the job's stages."""
        return bool(self.shared_with or (self.stacks and self.stacks.ranks > 1))


class Tables:
    """The numbers that change from run to run, at addresses that do not."""

    def __init__(self, jobs: Sequence[Job], operands: int, settings: Sequence[int]) -> None:
        columns = max((job.program.norm_columns for job in jobs), default=1)
        self.addresses = np.full(operands, ABSENT, np.int64)
        self.settings = np.zeros((len(settings), max(settings, default=0)))
        self.squared_norms = np.zeros((len(jobs), columns))
        self.global_squared_norm = np.zeros(1)


class Launch(Protocol):
    """One pass over several jobs, by one back end. Sums go to `Tables.squared_norms`."""

    backend: str

    def __call__(self, operands: Operands, /) -> None: ...


class Control(NamedTuple):
    """What decides whether a step stores anything."""

    skip_nonfinite: bool  # store nothing unless the global norm is finite
    skip: bool = False  # store nothing at all
    # With `skips`, the host only queues the step, and the device reads these. See `Signals`.
    skips: torch.Tensor | None = None
    scale: torch.Tensor | None = None
    found_inf: torch.Tensor | None = None


class Executor(Protocol):
    """Jobs, ready to run on any operands that have the layouts of the first ones.

    The caller vouches for the layouts, and puts each run's settings and addresses in the tables.
    """

    settings: np.ndarray
    addresses: np.ndarray

    @property
    def device(self) -> torch.device | None:
        """The GPU that runs the whole step, if one does. Only then may a step be queued."""

    @property
    def backends(self) -> set[str]:
        """The names of the back ends in use."""

    def run(self, operands: Operands, control: Control) -> float | torch.Tensor | None:
        """Run every pass, and return the global norm if a program takes one.

        A queued step's norm is a tensor, which the next run overwrites.
        """


def walks_in_lockstep(job: Job, operands: Operands) -> bool:
    """Whether a kernel can go through the raw memory of each pass's tensors with one index.

    On a grid, that is one index for the rows and one within them.
    """
    tensors = {name: operands[job.operands[name]] for name in job.program.tensors}
    if not all(each.dtype in _STORED_DTYPES and layout.is_plain(each) for each in tensors.values()):
        return False
    for each in job.program.passes:
        swept = [name for name in each.swept if name != each.compact]
        dense = torch.Tensor.is_contiguous if each.compact or each.grid else layout.is_dense
        for name in swept:
            tensor, first = tensors[name], tensors[swept[0]]
            if each.grid:
                fits = tensor.shape == each.extent_of(name).shape(job.shape)
            else:
                fits = tensor.shape == first.shape and layout.same_order(tensor, first)
            if not (fits and dense(tensor)):
                return False
        if any(tensors[name].numel() != 1 for name in each.counters):
            return False
        rows_begin_blocks = each.grid is None or (
            job.shape[-1] == job.block_row or job.shape[-1] % blockwise.BLOCK == 0
        )
        if each.quantised and not rows_begin_blocks:
            return False
    return True


def compute_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def summed_cells(jobs: Mapping[int, Job], stage: int) -> list[tuple[int, int]]:
    """The row and column of each squared norm that these jobs make in a stage."""
    return [
        (row, column)
        for row, job in jobs.items()
        for each in job.program.passes
        if each.stage == stage
        for column, _ in each.sums
    ]


def shared_cells(
    jobs: Mapping[int, Job], stage: int
) -> dict[tuple[Any, ...], list[tuple[int, int]]]:
    """Those of `summed_cells` that hold only this rank's share, by the groups with the others."""
    cells: dict[tuple[Any, ...], list[tuple[int, int]]] = {}
    for row, job in jobs.items():
        if job.shared_with and (own := summed_cells({row: job}, stage)):
            cells.setdefault(job.shared_with, []).extend(own)
    return cells


def overlaps(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices of the ranges that meet another."""
    order = np.argsort(starts)
    order = order[lengths[order] > 0]
    begins, ends = starts[order], (starts + lengths)[order]
    meets = np.zeros(len(order), bool)
    meets[1:] = begins[1:] < np.maximum.accumulate(ends)[:-1]
    meets[:-1] |= ends[:-1] > begins[1:]
    overlapping: np.ndarray = order[meets]
    return overlapping
