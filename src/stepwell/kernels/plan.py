"""Runs the passes of many jobs, stage by stage, in as few launches as their kinds allow."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stepwell.kernels.batched import BatchedLaunch, can_batch
from stepwell.kernels.cpu import launch as cpu
from stepwell.kernels.cuda.engine import device_for
from stepwell.kernels.cuda.launch import stage_launches
from stepwell.kernels.job import Control, Job, Launch, Operands, Tables, overlaps, shared_cells
from stepwell.kernels.phases import Phase, jobs_by_phase, sequels
from stepwell.kernels.program import GLOBAL_COLUMN, UPDATE
from stepwell.kernels.ranks import sum_in_rank_order
from stepwell.kernels.reference import ReferenceLaunch

_CACHED_ELEMENTS = 1 << 21


class _Stage(NamedTuple):
    number: int
    launches: list[Launch]
    sequels: list[Callable[[Operands], None]]


class Plan:
    """The `Executor` for any mix of devices and layouts. The host takes every decision."""

    device = None

    def __init__(self, jobs: Sequence[Job], operands: Operands, settings: Sequence[int]) -> None:
        """`settings` gives the length of each row of settings."""
        self._jobs = jobs
        self._tables = Tables(jobs, len(operands), settings)
        self.settings = self._tables.settings
        self.addresses = self._tables.addresses
        self._has_global_norm = any(job.program.has_global_norm for job in jobs)

        native: set[int] = set()
        fused: dict[torch.device, dict[int, Job]] = defaultdict(dict)
        self._batched: dict[int, tuple[Any, ...]] = {}  # with what a batch must agree in
        one_by_one = []
        for index, job in enumerate(jobs):
            if (device := device_for(job, operands)) is not None:
                fused[device][index] = job
            elif cpu.can_run(job, operands):
                native.add(index)
            elif _prefers_batches(operands[job.gate].device) and can_batch(job, operands):
                tensors = [operands[job.operands[name]] for name in job.program.tensors]
                self._batched[index] = tuple((each.dtype, each.device) for each in tensors)
            else:
                one_by_one.append(index)
        self._fused = [stage_launches(each, operands, self._tables) for each in fused.values()]
        self._dtypes = [
            tuple(operands[job.operands[name]].dtype for name in job.program.tensors)
            if index in native
            else None
            for index, job in enumerate(jobs)
        ]
        self._sizes = [
            [operands[job.operands[each.swept[0]]].numel() for each in job.program.passes]
            for job in jobs
        ]

        together = [*native, *self._batched]
        self._arranged = {*together, *one_by_one}
        written = [(i, jobs[i].operands[n]) for i in together for n in jobs[i].program.written]
        self._writers = np.array([index for index, _ in written], np.int64)
        self._written = np.array([position for _, position in written], np.int64)
        self._written_bytes = np.array([operands[p].nbytes for _, p in written], np.int64)
        self._on_mps = [n for n, (_, p) in enumerate(written) if operands[p].is_mps]
        # In a small step each NumPy call counts, so what is used in every run is a memoryview.
        self._watched = self.addresses[: self._written.max(initial=0) + 1].data
        self._last_watched = b""
        self._global_shares = self._tables.squared_norms[:, GLOBAL_COLUMN].data
        self._global_total = self._tables.global_squared_norm.data
        self._overlapping: set[int] = set()

        self._meets_ranks = any(job.meets_ranks for job in jobs)
        self._devices = [operands[job.gate].device for job in jobs]
        self._stages = self._arrange()

    @property
    def backends(self) -> set[str]:
        return {launch.backend for stage in self._stages for launch in stage.launches}

    def run(self, operands: Operands, control: Control) -> float | None:
        skip_nonfinite, skip = control.skip_nonfinite, control.skip
        if (watched := self._watched.tobytes()) != self._last_watched:
            self._separate_overlapping_jobs(operands)
            self._last_watched = watched
        norm = None
        for stage, launches, following in self._stages:
            # A rank that decides on its GPU takes every norm, and would wait for this one's share.
            if skip and (stage == UPDATE or not self._meets_ranks):
                continue
            for launch in launches:
                launch(operands)
            for sequel in following:
                sequel(operands)
            if stage == 0 and self._has_global_norm:
                # In order, so that the zeros of jobs without a gradient cannot change the bits.
                total = self._global_total[0] = sum(self._global_shares)
                norm = math.sqrt(total)
                skip = skip or (skip_nonfinite and not math.isfinite(norm))
        return norm

    def _arrange(self) -> list[_Stage]:
        stages = []
        for part in self._parts():
            for phase, jobs in jobs_by_phase({index: self._jobs[index] for index in part}).items():
                following = sequels(jobs, phase.stage, self._tables)
                following += self._sums_across_ranks(jobs, phase.stage)
                stages.append(_Stage(phase.stage, self._launches(jobs, phase), following))
        return stages

    def _parts(self) -> list[Sequence[int]]:
        """Where each tensor needs only its own norms, a few at a time go through all the stages.

        The update then finds in the cache what the norms have read.
        """
        has_norms = any(each.sums for job in self._jobs for each in job.program.passes)
        has_waves = any(job.stacks for job in self._jobs)
        tied = self._has_global_norm or self._meets_ranks or self._overlapping or has_waves
        if tied or not has_norms or None in self._dtypes:
            return [range(len(self._jobs))]
        parts: list[Any] = []
        room = 0
        for index, sizes in enumerate(self._sizes):
            if (size := max(sizes)) > room or not parts:
                parts.append([])
                room = _CACHED_ELEMENTS
            parts[-1].append(index)
            room -= size
        return parts

    def _launches(self, members: Mapping[int, Job], phase: Phase) -> list[Launch]:
        batches: dict[Any, dict[int, Job]] = defaultdict(dict)
        for index in sorted(members.keys() & self._arranged):
            job, dtypes, batch = self._jobs[index], self._dtypes[index], self._batched.get(index)
            alone = (dtypes is None and batch is None) or index in self._overlapping
            batches[job.program, dtypes, batch, index if alone else None][index] = job
        launches: list[Launch] = []
        for (program, dtypes, batch, _), jobs in batches.items():
            if dtypes is None:
                kind = ReferenceLaunch if batch is None else BatchedLaunch
                due = (each for each in program.passes if each.stage == phase.stage)
                launches += (kind(each, jobs, self._tables) for each in due)
                continue
            named = dict(zip(program.tensors, dtypes, strict=True))
            for passes in cpu.joined_passes(program):
                if passes[-1].stage == phase.stage:
                    sizes = [self._sizes[index][program.passes.index(passes[0])] for index in jobs]
                    launches.append(cpu.CpuLaunch(passes, named, jobs, sizes, self._tables))
        return [*launches, *(fused[phase] for fused in self._fused if phase in fused)]

    def _separate_overlapping_jobs(self, operands: Operands) -> None:
        written = self._tables.addresses[self._written]
        buffers: dict[int, int] = {}
        for entry in self._on_mps:  # whose "addresses" are a buffer's handle plus an offset
            handle = operands[self._written[entry]].untyped_storage().data_ptr()
            written[entry] -= handle + (buffers.setdefault(handle, len(buffers) + 1) << 40)
        # Jobs that write the same memory run one after another, as torch would run them.
        overlapping = set(self._writers[overlaps(written, self._written_bytes)].tolist())
        if overlapping != self._overlapping:
            self._overlapping = overlapping
            self._stages = self._arrange()

    def _sums_across_ranks(
        self, jobs: Mapping[int, Job], stage: int
    ) -> list[Callable[[Operands], None]]:
        return [
            functools.partial(self._sum_across_ranks, groups, tuple(zip(*cells, strict=True)))
            for groups, cells in shared_cells(jobs, stage).items()
        ]

    def _sum_across_ranks(self, groups: tuple[Any, ...], index: Any, _: Operands) -> None:
        squared_norms = self._tables.squared_norms
        shares = torch.from_numpy(squared_norms[index]).to(self._devices[index[0][0]])
        for group in groups:
            shares = sum_in_rank_order(shares, group)
        squared_norms[index] = shares.cpu().numpy()


def _prefers_batches(device: torch.device) -> bool:
    # On the CPU, an operation on a list is just a loop over it.
    return device.type != "cpu"
