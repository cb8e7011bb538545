"""The order of a step's stages, and what torch does between them, for every executor.

A wave's jobs go through all their stages before the next wave reuses their scratch space. Only
stage 0, which has the global norm, is common to all waves.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell._compat import tensors as ops
from stepwell.kernels.job import Job, Operands, Tables
from stepwell.kernels.program import MatrixCall
from stepwell.kernels.ranks import sum_in_pairs


class Phase(NamedTuple):
    """One stage of one wave. Phases run in their sorted order."""

    wave: int
    stage: int

    @classmethod
    def of(cls, job: Job, stage: int) -> Phase:
        return cls(job.wave if stage else -1, stage)


def jobs_by_phase(jobs: Mapping[int, Job]) -> dict[Phase, dict[int, Job]]:
    phases: dict[Phase, dict[int, Job]] = defaultdict(dict)
    for index, job in jobs.items():
        for each in job.program.passes:
            phases[Phase.of(job, each.stage)][index] = job
    return dict(sorted(phases.items()))


def sequels(
    jobs: Mapping[int, Job], stage: int, tables: Tables
) -> list[Callable[[Operands], None]]:
    """What must follow these jobs' launches in a stage, apart from adding up norms."""
    totals: dict[Any, list[int]] = defaultdict(list)
    calls: dict[MatrixCall, list[Job]] = defaultdict(list)
    for job in jobs.values():
        for each in job.program.passes:
            if each.stage == stage and each.grid and each.grid.summed:
                for group, dim in zip(job.shared_with, job.split_dims, strict=True):
                    if dim == each.grid.summed:
                        totals[group] += (job.operands[name] for name, _ in each.stores)
        for call in job.program.calls:
            if call.stage == stage:
                calls[call].append(job)
    return [
        *(functools.partial(_sum_across_ranks, *each) for each in totals.items()),
        *(_CallOnMatrices(call, members, tables) for call, members in calls.items()),
    ]


def _sum_across_ranks(group: Any, positions: list[int], operands: Operands) -> None:
    """Complete the sums of rows or columns of which each rank holds a part."""
    parts = [operands[position] for position in positions]
    total = sum_in_pairs(ops.flatten(parts), group)
    ops.foreach("copy_")(parts, ops.unflatten(total, parts))


class _CallOnMatrices:
    """Replaces the stack of matrices in a wave's scratch space by a function of it."""

    def __init__(self, call: MatrixCall, jobs: list[Job], tables: Tables) -> None:
        self._call, self._jobs = call, jobs
        self._settings = tables.settings[jobs[0].settings]

    def __call__(self, operands: Operands) -> None:
        # Only matrices with a gradient are in the stack, as its size may decide a product's bits.
        places = [job.stack_place for job in self._jobs if operands[job.gate] is not None]
        if not places:
            return
        stacks = self._jobs[0].stacks
        assert stacks is not None
        stack = stacks.tensors[self._call.name]
        with torch.no_grad(), torch.autocast(stack.device.type, enabled=False):
            index = slice(None) if len(places) == len(stack) else places
            given = stack[index]
            if (result := stacks.on_whole(self._apply, given)) is not given or index is places:
                stack[index] = result

    def _apply(self, tensors: Tensor) -> Tensor:
        if not tensors.numel():
            return tensors
        matrices = tensors.flatten(2)
        result = self._call.function(matrices, **self._call.keywords(self._settings))
        if not isinstance(result, Tensor) or result.shape != matrices.shape:
            found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
            raise ValueError(
                f"The function of on_matrices() must return a tensor of the shape that it was "
                f"given, {tuple(matrices.shape)}, got {found}"
            )
        if result is tensors:
            return tensors
        is_view = result.untyped_storage().data_ptr() == tensors.untyped_storage().data_ptr()
        return result.reshape(tensors.shape).to(tensors.dtype, copy=is_view)
