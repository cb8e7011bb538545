"""Measures the rows that `stepwell bench` prints, within the time and the memory that it has."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from stepwell._bench import steps
from stepwell._bench.machine import free_memory
from stepwell._bench.shapes import MODELS
from stepwell._bench.steps import LIMIT, OURS
from stepwell._bench.timing import median_ratio
from stepwell._bench.work import WORK

_USABLE_SHARE = 0.9  # of the free memory


class Row(NamedTuple):
    """Times are medians over rounds, and so are ratios, which a noisy machine disturbs less."""

    work: str
    model: str
    backend: str
    seconds: float
    torch_best: str
    torch_seconds: dict[str, float]
    speedup: float
    limit_seconds: float
    limit_bytes_per_second: float
    share_of_limit: float


class Skipped(NamedTuple):
    work: str
    model: str
    reason: str


def rows(
    wanted: Sequence[tuple[str, str]], device: torch.device, state_dtype: str, seconds: float
) -> Iterator[Row | Skipped]:
    """One for each pair of work and model. Time that a row leaves over goes to the later ones."""
    end = time.monotonic() + seconds
    for done, (work, model) in enumerate(wanted):
        needed, free = steps.memory_needed(WORK[work], MODELS[model], device), free_memory(device)
        if needed > _USABLE_SHARE * free:
            reason = f"it needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free"
            yield Skipped(work, model, reason)
            continue
        allowed = max(0.0, end - time.monotonic()) / (len(wanted) - done)
        try:
            yield measured(work, model, device, state_dtype, allowed)
        except torch.OutOfMemoryError:  # another process took some meanwhile
            yield Skipped(work, model, "the device ran out of memory")


def measured(name: str, model: str, device: torch.device, state_dtype: str, seconds: float) -> Row:
    """The row for one work and model, whether or not they seem to fit in memory."""
    work, shapes = WORK[name]._replace(state_dtype=state_dtype), MODELS[model]
    times, backend = steps.measure(work, shapes, device, seconds=seconds)
    medians = {contender: statistics.median(each) for contender, each in times.items()}
    ours, limit = medians.pop(OURS), medians.pop(LIMIT)
    best = min(medians, key=medians.__getitem__)
    return Row(
        work=name,
        model=model,
        backend=backend,
        seconds=ours,
        torch_best=best,
        torch_seconds=medians,
        speedup=median_ratio(times, best, OURS),
        limit_seconds=limit,
        limit_bytes_per_second=work.traffic * sum(map(math.prod, shapes)) / limit,
        share_of_limit=median_ratio(times, LIMIT, OURS),
    )
