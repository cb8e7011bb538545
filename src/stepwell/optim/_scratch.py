"""The tensors that only hold a value from one pass to the next, and the waves that share them."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from stepwell._compat.dtensor import is_distributed
from stepwell.kernels import layout
from stepwell.kernels.job import Job, Stacks
from stepwell.kernels.program import MatrixCall, Program
from stepwell.optim._tensors import unwrap
from stepwell.optim._view import Member
from stepwell.optim._whole_matrices import on_one_rank, ranks_sharing

# How many elements of whole matrices a rank takes at once, unless one matrix has more. A CPU's
# products are quickest within its cache, and a GPU's when they are few and large.
_WAVE_ON_CPU, _WAVE_ELSEWHERE = 1 << 20, 1 << 24

Memory: TypeAlias = dict[torch.device, Tensor]  # bytes that plans share, as they run in turn


class Scratch:
    """Its `tensors` are operands, from position `first` on."""

    def __init__(self, first: int, memory: Memory) -> None:
        self._first, self._memory = first, memory
        self.tensors: list[Tensor] = []

    def added_to(
        self,
        jobs: Mapping[int, Job],
        members: Sequence[Member],
        everyone: Sequence[Member],
        replicas: Any,
    ) -> dict[int, Job]:
        """The jobs, which go by an index in `members`, with their scratch tensors and waves."""
        jobs = dict(jobs)
        for index, job in jobs.items():
            for name, extent in job.program.totals.items():
                weight = unwrap(members[index].param)
                total = weight.new_empty(extent.shape(weight.shape), dtype=_wide(weight))
                jobs[index] = self._with(jobs[index], name, total)
        if not any(job.program.calls for job in jobs.values()):
            return jobs

        waves = _waves(jobs, members, stack_keys(everyone, replicas))
        sizes = [
            [
                len(wave) * _bytes(members[wave[0]].param, call)
                for call in jobs[wave[0]].program.calls
            ]
            for wave in waves
        ]
        needed: dict[torch.device, int] = defaultdict(int)
        for wave, parts in zip(waves, sizes, strict=True):
            device = members[wave[0]].param.device
            needed[device] = max(needed[device], sum(map(_aligned, parts)))
        memory = self._memory
        for device, size in needed.items():
            if device not in memory or len(memory[device]) < size:
                memory[device] = torch.empty(size, dtype=torch.uint8, device=device)

        # The other jobs come last, so that a function's first error finds every weight as it was.
        jobs = {index: job._replace(wave=len(waves)) for index, job in jobs.items()}
        for number, (wave, parts) in enumerate(zip(waves, sizes, strict=True)):
            param, start, tensors = members[wave[0]].param, 0, {}
            for call, size in zip(jobs[wave[0]].program.calls, parts, strict=True):
                part = memory[param.device][start : start + size]
                tensors[call.name] = _stack(part, unwrap(param), call, len(wave))
                start += _aligned(size)
            on_whole = functools.partial(on_one_rank, param, replicas)
            stacks = Stacks(tensors, ranks_sharing(param, replicas), on_whole)
            for place, index in enumerate(wave):
                job = jobs[index]._replace(wave=number, stacks=stacks, stack_place=place)
                for name, stack in tensors.items():
                    job = self._with(job, name, stack[place])
                jobs[index] = job
        return jobs

    def _with(self, job: Job, name: str, tensor: Tensor) -> Job:
        self.tensors.append(tensor)
        return job._replace(operands={**job.operands, name: self._first + len(self.tensors) - 1})


def stack_keys(everyone: Sequence[Member], replicas: Any) -> list[Hashable]:
    """For each of an optimizer's parameters, a key that those in the same stack of matrices share.

    Parameters without a job keep their places, so the stacks, which may decide a product's bits,
    do not depend on which parameters had a gradient before the run was resumed.
    """
    seen: Counter[Any] = Counter()
    keys: list[Hashable] = []
    for param, group, *_ in everyone:
        local = unwrap(param)
        spread: Any = param
        placed = (spread.device_mesh, spread.placements) if is_distributed(param) else None
        form = id(group), param.shape, _strides(local), param.dtype, param.device, placed
        room = _WAVE_ON_CPU if param.device.type == "cpu" else _WAVE_ELSEWHERE
        capacity = max(1, room // max(1, param.numel())) * ranks_sharing(param, replicas)
        keys.append((form, seen[form] // capacity))
        seen[form] += 1
    return keys


def _waves(
    jobs: Mapping[int, Job], members: Sequence[Member], keys: Sequence[Hashable]
) -> list[list[int]]:
    """The jobs whose matrices are stacked together."""
    waves: dict[tuple[Hashable, int, Program], list[int]] = defaultdict(list)
    for index, job in jobs.items():
        if job.program.calls:
            waves[keys[members[index].index], job.settings, job.program].append(index)
    return list(waves.values())


def _stack(memory: Tensor, weight: Tensor, call: MatrixCall, count: int) -> Tensor:
    """Each tensor of the stack is laid out as the weight is, for kernels to walk them in step."""
    elements = memory.view(call.dtype or _wide(weight))
    return elements.as_strided((count, *weight.shape), (weight.numel(), *_strides(weight)))


def _strides(weight: Tensor) -> tuple[int, ...]:
    if layout.is_plain(weight) and layout.is_dense(weight) and not weight.is_contiguous():
        return weight.stride()
    return torch.empty(weight.shape, device="meta").stride()


def _bytes(param: Tensor, call: MatrixCall) -> int:
    weight: Tensor = unwrap(param)
    return weight.numel() * (call.dtype or _wide(weight)).itemsize


def _aligned(size: int) -> int:
    return -(-size // 256) * 256


def _wide(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)
