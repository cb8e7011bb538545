"""Runs the passes of many jobs, stage by stage, in as few launches as their kinds allow."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stepwell.kernels.batched import BatchedLaunch, can_batch
from stepwell.kernels.cpu import launch as cpu
from stepwell.kernels.cuda.engine import device_for
from stepwell.kernels.cuda.launch import stage_launches
from stepwell.kernels.job import Control, Job, Launch, Operands, Tables, overlaps, summed_cells
from stepwell.kernels.program import GLOBAL_COLUMN, UPDATE
from stepwell.kernels.reference import ReferenceLaunch

_WAVE_ELEMENTS = 1 << 21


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
        self._arranged = sorted([*together, *one_by_one])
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

        self._shards: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for index, job in enumerate(jobs):
            if job.shared_with:
                self._shards[job.shared_with].append(index)
        self._devices = {
            groups: operands[jobs[rows[0]].gate].device for groups, rows in self._shards.items()
        }
        self._stages = self._arrange()

    @property
    def backends(self) -> set[str]:
        return {launch.backend for _, launches in self._stages for launch in launches}

    def run(self, operands: Operands, control: Control) -> float | None:
        skip_nonfinite, skip = control.skip_nonfinite, control.skip
        if (watched := self._watched.tobytes()) != self._last_watched:
            self._separate_overlapping_jobs(operands)
            self._last_watched = watched
        norm = None
        for stage, launches in self._stages:
            # A rank that decides on its GPU takes every norm, and would wait for this one's share.
            if skip and (stage == UPDATE or not self._shards):
                break
            for launch in launches:
                launch(operands)
            if stage < UPDATE and self._shards:
                self._sum_across_ranks(stage)
            if stage == 0 and self._has_global_norm:
                # In order, so that the zeros of jobs without a gradient cannot change the bits.
                total = self._global_total[0] = sum(self._global_shares)
                norm = math.sqrt(total)
                skip = skip or (skip_nonfinite and not math.isfinite(norm))
        return norm

    def _arrange(self) -> list[tuple[int, list[Launch]]]:
        return [stage for wave in self._waves() for stage in self._stages_of(wave)]

    def _waves(self) -> list[list[int]]:
        """Where each tensor needs only its own norms, a few at a time go through all the stages.

        The update then finds in the cache what the norms have read.
        """
        has_norms = any(each.sums for job in self._jobs for each in job.program.passes)
        tied = self._has_global_norm or self._shards or self._overlapping
        if tied or not has_norms or None in self._dtypes:
            return [self._arranged]
        waves: list[list[int]] = []
        room = 0
        for index in self._arranged:
            if (size := max(self._sizes[index])) > room or not waves:
                waves.append([])
                room = _WAVE_ELEMENTS
            waves[-1].append(index)
            room -= size
        return waves

    def _stages_of(self, wave: list[int]) -> list[tuple[int, list[Launch]]]:
        batches: dict[Any, dict[int, Job]] = defaultdict(dict)
        for index in wave:
            job, dtypes, batch = self._jobs[index], self._dtypes[index], self._batched.get(index)
            alone = (dtypes is None and batch is None) or index in self._overlapping
            batches[job.program, dtypes, batch, index if alone else None][index] = job
        stages: dict[int, list[Launch]] = defaultdict(list)
        for (program, dtypes, batch, _), jobs in batches.items():
            for number, each in enumerate(program.passes):
                launch: Launch
                if batch is not None:
                    launch = BatchedLaunch(each, jobs, self._tables)
                elif dtypes is None:
                    launch = ReferenceLaunch(each, jobs, self._tables)
                else:
                    named = dict(zip(program.tensors, dtypes, strict=True))
                    sizes = [self._sizes[index][number] for index in jobs]
                    launch = cpu.CpuLaunch(each, named, jobs, sizes, self._tables)
                stages[each.stage].append(launch)
        for launches in self._fused:
            for stage, launch in launches.items():
                stages[stage].append(launch)
        return sorted(stages.items())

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

    def _sum_across_ranks(self, stage: int) -> None:
        squared_norms = self._tables.squared_norms
        for groups, rows in self._shards.items():
            if cells := summed_cells({row: self._jobs[row] for row in rows}, stage):
                index = tuple(zip(*cells, strict=True))
                shares = torch.from_numpy(squared_norms[index]).to(self._devices[groups])
                for group in groups:
                    shares = _sum_in_rank_order(shares, group)
                squared_norms[index] = shares.cpu().numpy()


def _prefers_batches(device: torch.device) -> bool:
    # On the CPU, an operation on a list is just a loop over it.
    return device.type != "cpu"


def _sum_in_rank_order(own: torch.Tensor, group: Any) -> torch.Tensor:
    # The order in an all-reduce follows a number's place, and so which jobs the plan has had.
    shares = own.new_empty(group.size(), len(own))
    torch.distributed.all_gather(list(shares), own, group=group)
    return shares.cpu().cumsum(0)[-1].to(own.device)
