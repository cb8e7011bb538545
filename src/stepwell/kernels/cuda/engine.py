"""The kernels, tables and launches for the jobs on one GPU."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepwell.kernels import layout
from stepwell.kernels.cuda import codegen, runtime
from stepwell.kernels.cuda.abi import DeviceScalars, Entry, Kind
from stepwell.kernels.cuda.schedule import Schedule, Work, kinds_of, sizes_of
from stepwell.kernels.job import Job, Operands, Tables, overlaps, walks_in_lockstep
from stepwell.kernels.phases import Phase
from stepwell.kernels.program import UPDATE


class Signals(NamedTuple):
    """0-d tensors on the device, which the host must not wait for."""

    scale: Tensor  # float32: what `DeviceScalar.OVER_SCALE` divides by
    found_inf: Tensor  # float32: unless zero, the step is skipped
    skips: Tensor  # int64: counts skipped steps, and is what `DeviceScalar.LESS_SKIPS` subtracts


def device_for(job: Job, operands: Operands) -> torch.device | None:
    """The job's device, if our kernels serve it and can walk the job's tensors in lockstep."""
    device: torch.device = operands[job.gate].device
    if not (runtime.serves(device) and walks_in_lockstep(job, operands)):
        return None
    tensors = (operands[job.operands[name]] for name in job.program.tensors)
    return device if all(t.device == device and layout.has_memory(t) for t in tensors) else None


class Engine:
    """Queues work on the device's current stream, and reads nothing back."""

    def __init__(
        self,
        jobs: Mapping[int, Job],
        places: int,
        operands: Operands,
        tables: Tables,
        scalars: Mapping[int, DeviceScalars],
    ) -> None:
        """`jobs` go by their place in a column of squared norms, and `scalars` by settings row."""
        self.device = device = operands[next(iter(jobs.values())).gate].device
        self._tables, self._places = tables, places
        self._works: list[tuple[int, Work]] = []  # with their turns
        self.examples: dict[tuple[Any, ...], Job] = {}  # between them, they have every kind
        self.kernels = {
            stage: _kernel(tuple(kinds))
            for stage, kinds in sorted(self._sort(jobs, operands, scalars).items())
        }

        written = [
            (at, job.operands[name]) for at, job in jobs.items() for name in job.program.written
        ]
        self._writers, self._written = np.array(written, np.int64).reshape(-1, 2).T
        self._written_bytes = np.array([operands[p].nbytes for _, p in written], np.int64)
        self._last_written = b""
        self._overlapping: set[int] = set()
        self._schedules = self._arrange()

        count, columns = len(tables.addresses), tables.squared_norms.shape[1]
        self._inputs = self._zeros(torch.int64, count + 1 + tables.settings.size)
        self._uploaded = b""
        self.squares = self._zeros(torch.float64, 1 + columns * places)
        self.norm = self._zeros(torch.float64)
        self._shared = self._inputs[:count], self._inputs[count:].view(torch.float64), self.squares
        self.quiet = Signals(
            self._zeros(torch.float32) + 1, self._zeros(torch.float32), self._zeros(torch.int64)
        )
        self._stream = runtime.current_stream(device)

    def cell(self, place: int, column: int) -> int:
        """Where a job's squared norm is in `squares`."""
        return 1 + column * self._places + place

    def prepare(self, operands: Operands, *, skip_nonfinite: bool) -> None:
        """Bring the device's tables up to date with the host's."""
        if (stream := runtime.current_stream(self.device)) != self._stream:
            self._move_to(stream, operands)
        addresses = self._tables.addresses
        written = addresses[self._written]
        if written.tobytes() != self._last_written:
            # Jobs that write the same memory run one after another, as torch would run them.
            overlapping = set(self._writers[overlaps(written, self._written_bytes)].tolist())
            if overlapping != self._overlapping:
                self._overlapping = overlapping
                self._schedules = self._arrange()
            self._last_written = written.tobytes()
        for schedules in self._schedules.values():
            for schedule in schedules:
                schedule.refresh(operands, addresses)
        parts = addresses, np.float64(skip_nonfinite), self._tables.settings
        if (inputs := b"".join([part.tobytes() for part in parts])) != self._uploaded:
            runtime.upload(self._inputs, np.frombuffer(inputs, np.int64))
            self._uploaded = inputs

    @property
    def phases(self) -> list[Phase]:
        return list(self._schedules)

    def run(self, phase: Phase, signals: Signals) -> None:
        for each in self._schedules[phase]:
            arguments = each.table, *self._shared, each.partials, each.tickets, self.norm, *signals
            runtime.launch(self.kernels[phase.stage], each.chunks, arguments)

    def _sort(
        self, jobs: Mapping[int, Job], operands: Operands, scalars: Mapping[int, DeviceScalars]
    ) -> dict[int, dict[Kind, int]]:
        """List the work to do, and return each stage's kinds with their numbers."""
        stages: dict[int, dict[Kind, int]] = defaultdict(dict)
        numbered: dict[tuple[Any, ...], list[tuple[int, Kind, int]]] = {}
        for place, job in jobs.items():
            tensors = {name: operands[job.operands[name]] for name in job.program.tensors}
            own_scalars = scalars.get(job.settings, ())
            key = (job.program, own_scalars, *(tensor.dtype for tensor in tensors.values()))
            if (known := numbered.get(key)) is None:
                self.examples[key], known = job, numbered.setdefault(key, [])
                for turn, kind in kinds_of(job.program, tensors, own_scalars):
                    kinds = stages[kind.sweep.stage]
                    known.append((turn, kind, kinds.setdefault(kind, len(kinds))))
            for turn, kind, number in known:
                shape = job.shape if kind.sweep.grid else tensors[kind.sweep.swept[0]].shape
                if kind.sweep.quantised and not (kind.sweep.grid or kind.sweep.compact):
                    shape = math.prod(shape) // job.block_row, job.block_row
                fields = {
                    **sizes_of(kind.sweep, shape),
                    Entry.KIND: number,
                    Entry.ROWS: job.rows,
                    Entry.SETTINGS: 1 + job.settings * self._tables.settings.shape[1],
                    Entry.PLACE: place,
                }
                positions = [job.operands[name] for name in kind.tensors]
                self._works.append((turn, Work(job, kind.sweep, fields, positions)))
        return stages

    def _arrange(self) -> dict[Phase, list[Schedule]]:
        launches: dict[tuple[Phase, int, int], list[Work]] = defaultdict(list)
        for turn, work in self._works:
            stage, place = work.sweep.stage, work.fields[Entry.PLACE]
            alone = stage == UPDATE and place in self._overlapping
            launches[Phase.of(work.job, stage), place if alone else -1, turn].append(work)
        schedules: dict[Phase, list[Schedule]] = defaultdict(list)
        for (phase, _, _), works in sorted(launches.items()):
            first = all(earlier.stage != phase.stage for earlier in schedules)
            schedules[phase].append(Schedule(works, self._places, self.device, reports=first))
        return schedules

    def _move_to(self, stream: Any, operands: Operands) -> None:
        """The last step may still be using the tables, and the allocator knows only its stream."""
        stream.wait_stream(self._stream)
        tensors = [self._inputs, self.squares, self.norm, *self.quiet, *operands]
        for schedules in self._schedules.values():
            tensors += (t for each in schedules for t in (each.table, each.partials, each.tickets))
        for tensor in tensors:
            if tensor is not None and tensor.device == self.device and layout.is_plain(tensor):
                tensor.record_stream(stream)
        self._stream = stream

    def _zeros(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)


@functools.cache
def _kernel(kinds: Sequence[Kind]) -> Any:
    return runtime.load(codegen.generate(kinds))
