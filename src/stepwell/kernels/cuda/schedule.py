"""Sorts jobs' passes into launches, and cuts each launch into chunks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from stepwell.kernels.blockwise import BLOCK
from stepwell.kernels.cuda import runtime
from stepwell.kernels.cuda.abi import (
    NO_KIND,
    DeviceScalars,
    Entry,
    Header,
    Kind,
    chunk_length,
    tensors_of,
)
from stepwell.kernels.job import ABSENT, Job, Operands
from stepwell.kernels.program import GLOBAL_COLUMN, UPDATE, Pass, Program


class Work(NamedTuple):
    """One pass over one job."""

    job: Job
    sweep: Pass
    fields: Mapping[Entry, int]  # those that never change
    operands: Sequence[int]


def kinds_of(
    program: Program, tensors: Mapping[str, torch.Tensor], scalars: DeviceScalars
) -> list[tuple[int, Kind]]:
    """Each pass's kind, with its turn: a job's stores follow one another, launch by launch."""
    passes = list(program.passes)
    storing = [each for each in passes if each.stage == UPDATE and not each.idle]
    tail = None
    if len(storing) > 1 and _stands_apart(storing[-1], passes, tensors):
        tail = storing.pop()
        passes.remove(tail)
    idle = [each for each in passes if each.idle]
    kinds = []
    for each in passes:
        turn = (idle if each.idle else storing).index(each) if each.stage == UPDATE else 0
        follows = tail if tail is not None and each is storing[-1] else None
        dtypes = tuple(tensors[name].dtype for name in tensors_of(each, follows))
        kinds.append((turn, Kind(each, dtypes, scalars, follows)))
    return kinds


def sizes_of(sweep: Pass, shape: Sequence[int]) -> dict[Entry, int]:
    """An entry's sizes, given the shape of a grid's weight or of the tensor that leads the pass."""
    if sweep.grid is None:
        size, height, width, summed = math.prod(shape), 0, math.prod(shape[1:]), None
    else:
        domain, summed = sweep.grid.domain, sweep.grid.summed
        _, height, width = domain.sizes(shape)
        size = math.prod((domain.without(summed) if summed else domain).sizes(shape))
    if sweep.quantised and size and not summed:
        size = size // width * -(-width // BLOCK) * BLOCK
    return {Entry.SIZE: size, Entry.HEIGHT: height, Entry.ROW_WIDTH: width}


def _stands_apart(last: Pass, passes: list[Pass], tensors: Mapping[str, torch.Tensor]) -> bool:
    """Whether a pass is over single numbers that no other one sweeps."""
    others = {name for each in passes if each is not last for name in each.swept}
    return all(name not in others and tensors[name].dim() == 0 for name in last.swept)


class Schedule:
    """One launch's table, made again whenever a gradient comes, goes or has other rows."""

    def __init__(
        self, works: Sequence[Work], places: int, device: torch.device, *, reports: bool
    ) -> None:
        self._device = device
        width = len(Entry) + max(len(work.operands) for work in works)
        self._entries = np.zeros((len(works), width), np.int64)
        for entry, work in zip(self._entries, works, strict=True):
            entry[list(work.fields)] = list(work.fields.values())
            entry[len(Entry) : len(Entry) + len(work.operands)] = work.operands
        self._entries[:, Entry.TICKET] = 1 + np.arange(len(works))
        self._gates = np.array([work.job.gate for work in works], np.int64)
        self._idle = np.array([work.sweep.idle for work in works])
        self._compact = [
            (row, work.job.operands[work.sweep.compact], work.sweep)
            for row, work in enumerate(works)
            if work.sweep.compact
        ]
        self._lengths = np.array([chunk_length(work.sweep) for work in works])
        self._sums = max(len(work.sweep.sums) for work in works)
        self._header = np.zeros(len(Header), np.int64)
        self._header[Header.PLACES] = places
        self._header[Header.SHARES] = sum(GLOBAL_COLUMN in dict(w.sweep.sums) for w in works)
        self._header[Header.REPORTS] = reports
        self._made_for: object = None
        self.chunks = 0
        self.tickets = torch.zeros(1 + len(works), dtype=torch.int32, device=device)
        self.table = self.partials = self.tickets  # until the first `refresh`

    def refresh(self, operands: Operands, addresses: np.ndarray) -> None:
        absent = addresses[self._gates] == ABSENT
        shapes = [(0,) if operands[p] is None else operands[p].shape for _, p, _ in self._compact]
        if (wanted := (absent.tobytes(), shapes)) == self._made_for:
            return
        entries, runs = self._entries.copy(), absent == self._idle
        for (row, _, sweep), shape in zip(self._compact, shapes, strict=True):
            sizes = sizes_of(sweep, shape)
            entries[row, list(sizes)] = list(sizes.values())
        entries[~runs, Entry.SIZE] = 0
        # An empty job gets a chunk, to advance its counter, and so does a sum that must be zero.
        counts = np.maximum(1, -(-entries[:, Entry.SIZE] // self._lengths))
        if not self._sums:
            entries[~runs, Entry.KIND] = NO_KIND
            counts[1:] *= runs[1:]  # the first program always runs, as it reports on the step
        entries[:, Entry.CHUNKS] = counts
        entries[:, Entry.FIRST_CHUNK] = np.cumsum(counts) - counts
        chunks = int(counts.sum())
        starts = len(Header) + chunks + entries.shape[1] * np.arange(len(entries))
        table = np.concatenate([self._header, np.repeat(starts, counts), entries.ravel()])

        target = torch.empty(len(table), dtype=torch.int64, device=self._device)
        partials = target.new_empty(max(1, chunks * self._sums), dtype=torch.float64)
        self.table, self.partials = runtime.upload(target, table), partials
        self.chunks, self._made_for = chunks, wanted
