"""Runs one pass over many tensors as a single call, in chunks that threads draw from a counter."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from stepwell.errors import StepwellError
from stepwell.kernels import layout
from stepwell.kernels.cpu import compiler, threads
from stepwell.kernels.cpu.abi import STRIP, Block, Chunk
from stepwell.kernels.extent import Extent
from stepwell.kernels.job import Job, Operands, Tables, walks_in_lockstep
from stepwell.kernels.program import Pass, Program

# Sums are taken per chunk, so this size, and never the number of threads, decides their bits.
_CHUNK_ELEMENTS = 1 << 15
# A pass without sums has longer chunks, since memory streams faster in long runs, as long as there
# are enough for many threads to share evenly.
_MOST_ELEMENTS, _ENOUGH_CHUNKS = 1 << 19, 256
# A scattered row, however short, takes as long as this many elements in sequence.
_ROW_COST = 32
_NEXT_CHUNK = int(Block.NEXT_CHUNK)


def can_run(job: Job, operands: Operands) -> bool:
    """Whether this CPU's kernels can run the job."""
    tensors = [operands[job.operands[name]] for name in job.program.tensors]
    if not (all(tensor.is_cpu for tensor in tensors) and walks_in_lockstep(job, operands)):
        return False
    for tensor in tensors:
        if not layout.has_memory(tensor):
            raise StepwellError(f"A tensor of shape {tuple(tensor.shape)} has lost its storage")
    has_float16 = any(tensor.dtype == torch.float16 for tensor in tensors)
    return not has_float16 or compiler.target().converts_float16


def joined_passes(program: Program) -> list[tuple[Pass, ...]]:
    """The passes of each launch, which is due at the stage of its last one.

    Neighbours that store only to the row that they are on can take each row together.
    """

    def keeps_to_its_row(each: Pass) -> bool:
        return bool(each.compact) and not (each.sums or each.idle or program.couples_rows)

    joined: list[tuple[Pass, ...]] = []
    for together, passes in itertools.groupby(program.passes, keeps_to_its_row):
        run = tuple(passes)
        joined += [run] if together else [(each,) for each in run]
    return joined


class CpuLaunch:
    """Compiled passes with the table of chunks that they work through."""

    backend = "cpu"

    def __init__(
        self,
        sweeps: tuple[Pass, ...],
        dtypes: Mapping[str, torch.dtype],
        jobs: Mapping[int, Job],
        sizes: Sequence[int],
        tables: Tables,
    ) -> None:
        names = dict.fromkeys(name for each in sweeps for name in each.tensors)
        self._kernel = compiler.kernel_for(sweeps, tuple((name, dtypes[name]) for name in names))
        sweep = max(sweeps, key=lambda each: each.grid.domain if each.grid else Extent.ELEMENT)
        self._tables, self._grid = tables, sweep.grid
        self._gates = [job.gate for job in jobs.values()] if sweep.compact else None
        self._sum_count = len(sweep.sums)
        self._cells = _cells(list(jobs), [column for column, _ in sweep.sums])

        rows = self._jobs = np.zeros((len(jobs), len(Chunk) + len(names)), np.int64)
        rows[:, Chunk.GATE] = [job.gate for job in jobs.values()]
        rows[:, Chunk.ROWS] = [job.rows for job in jobs.values()]
        rows[:, Chunk.ROW_WIDTH] = [job.block_row for job in jobs.values()]
        rows[:, Chunk.SETTINGS] = _addresses(tables.settings, [j.settings for j in jobs.values()])
        rows[:, Chunk.SQUARED_NORMS] = _addresses(tables.squared_norms, list(jobs))
        rows[:, len(Chunk) :] = [[job.operands[name] for name in names] for job in jobs.values()]
        self._block = np.zeros(len(Block), np.int64)
        self._block[Block.ADDRESSES] = tables.addresses.ctypes.data
        self._block[Block.GLOBAL_SQUARED_NORM] = tables.global_squared_norm.ctypes.data
        self._counters = self._block.data  # quicker to write to than the array
        self._block_address: int = self._block.ctypes.data
        if sweep.grid:
            self._divide_rows([job.shape for job in jobs.values()])
            return
        longest = _CHUNK_ELEMENTS if sweep.sums else _MOST_ELEMENTS
        length = min(max(sum(sizes) // _ENOUGH_CHUNKS & -_CHUNK_ELEMENTS, _CHUNK_ELEMENTS), longest)
        self._divide(sizes, [length] * len(sizes))

    def __call__(self, operands: Operands) -> None:
        if self._gates is not None:  # a compact tensor has another number of rows in each run
            self._divide_rows(
                [(0, 0) if operands[g] is None else operands[g].shape for g in self._gates]
            )
        self._counters[_NEXT_CHUNK] = 0
        threads.run(self._kernel, self._block_address, self._most_threads)
        if self._sum_count:
            sums = self._sums
            if len(sums) > len(self._jobs):
                sums = np.add.reduceat(sums, self._first_chunks)
            self._tables.squared_norms[self._cells] = sums

    def _divide_rows(self, shapes: Sequence[Sequence[int]]) -> None:
        """Cut tensors of these shapes into chunks of rows, or of strips of columns to sum."""
        if self._grid is None:
            sizes = [(1, shape[0], math.prod(shape[1:])) for shape in shapes]
        else:
            sizes = [self._grid.domain.sizes(shape) for shape in shapes]
        matrices, heights, widths = np.array(sizes).T
        self._jobs[:, Chunk.HEIGHT], self._jobs[:, Chunk.ROW_WIDTH] = heights, widths
        counts, costs = matrices * heights, np.maximum(widths, _ROW_COST)
        if self._grid and self._grid.summed == -2:
            counts, costs = matrices * -(-widths // STRIP), heights * np.minimum(costs, STRIP)
        self._divide(counts, np.maximum(1, _CHUNK_ELEMENTS // np.maximum(1, costs)))

    def _divide(self, sizes: ArrayLike, chunk_lengths: ArrayLike) -> None:
        """Turn the table of jobs into one of chunks. An empty job gets one too."""
        stops, lengths = np.array(sizes), np.array(chunk_lengths)
        counts = np.maximum(1, -(-stops // lengths))
        self._first_chunks = np.cumsum(counts) - counts
        job = np.repeat(np.arange(len(counts)), counts)
        starts = (np.arange(len(job)) - self._first_chunks[job]) * lengths[job]
        self._chunks = self._jobs[job]
        self._chunks[:, Chunk.START] = starts
        self._chunks[:, Chunk.STOP] = np.minimum(stops[job], starts + lengths[job])
        self._sums = np.zeros((len(job), self._sum_count))
        # Waking a thread costs about as much as half a chunk.
        whole_chunks = float((stops / lengths).sum())
        self._most_threads = max(1, int(2 * whole_chunks))
        # Short chunks go in runs, or the threads would mostly be passing the counter to and fro.
        self._block[Block.CHUNKS_AT_ONCE] = max(1, int(len(job) / max(1, 2 * whole_chunks)))
        self._block[Block.CHUNK_COUNT] = len(job)
        self._block[Block.CHUNKS] = self._chunks.ctypes.data
        self._block[Block.SUMS] = self._sums.ctypes.data


def _cells(rows: list[int], columns: list[int]) -> Any:
    """An index of these rows and columns: slices where they will do, which are much quicker."""
    if columns and all(each == list(range(each[0], each[-1] + 1)) for each in (rows, columns)):
        return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
    return np.ix_(rows, columns)


def _addresses(table: np.ndarray, rows: Sequence[int]) -> np.ndarray:
    addresses: np.ndarray = table.ctypes.data + table.strides[0] * np.array(rows, np.int64)
    return addresses
