"""Finds a learning rate by raising it exponentially until the loss diverges."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from stepwell.hook import Hook
from stepwell.jobs import _graph_optimizer, _schedule, _schema
from stepwell.jobs._job import Job
from stepwell.jobs._run import Run
from stepwell.session import Session
from stepwell.session.hooks.progress import progress_hook

_FIRST = 5  # losses, whose mean is the level that the sweep starts from
_MEMORY = 0.04  # of the smoothing, as a share of the sweep


class Sweep(NamedTuple):
    suggestion: float | None  # None if the loss never fell
    diverged: bool
    rates: list[float]
    losses: list[float]
    smoothed: list[float]


def range_test(job: Job, lowest: float, highest: float, steps: int) -> Sweep:
    """Sweep the rate from the job's first weights. Groups keep their ratios to `optimizer.lr`."""
    constant = _schedule.configure(_schema.Schedule(), "schedule", job.problems)
    assert constant is not None
    job = dataclasses.replace(job, schedule=constant)
    if isinstance(job.optimizer, _graph_optimizer.GraphOptimizerConfig):
        others = [dataclasses.replace(each, keeps_rate=False) for each in job.optimizer.others]
        job.optimizer = dataclasses.replace(job.optimizer, keeps_rate=False, others=others)
    run = Run(job)
    base = job.optimizer.lr
    ratios = [group["lr"] / base if base else 1.0 for group in run.param_groups]
    sweeper = _Sweeper(run, np.geomspace(lowest, highest, steps).tolist(), ratios)
    endless: dict[str, Any] = dict(max_steps=None, epochs=None, on_nonfinite="ignore")
    with run.session(None, [sweeper, progress_hook(steps)], progress=False, **endless) as session:
        for batch in session:
            run.minimize(session, batch)
    rates, losses, smoothed = sweeper.rates[: len(sweeper.losses)], sweeper.losses, sweeper.smoothed
    return Sweep(suggestion(rates, losses, smoothed), sweeper.diverged, rates, losses, smoothed)


def suggestion(rates: list[float], losses: list[float], smoothed: list[float]) -> float | None:
    """A tenth of the rate at the lowest smoothed loss, if the fall to it is more than noise."""
    candidates = [at for at in range(_FIRST, len(rates)) if math.isfinite(smoothed[at])]
    if not candidates:
        return None
    best = min(candidates, key=smoothed.__getitem__)
    noise = np.median(np.abs(np.diff(losses[: best + 1])))
    if not np.median(losses[: max(_FIRST, best // 2)]) - smoothed[best] > 2 * noise:
        return None
    return float(f"{rates[best] / 10:.2g}")


class _Sweeper(Hook):
    def __init__(self, run: Run, rates: list[float], ratios: list[float]) -> None:
        self._run, self._ratios = run, ratios
        self.rates = rates
        self.losses: list[float] = []
        self.smoothed: list[float] = []
        self.diverged = False

    def before_step(self, session: Session) -> None:
        for group, ratio in zip(self._run.param_groups, self._ratios, strict=True):
            group["lr"] = ratio * self.rates[len(self.losses)]

    def after_step(self, session: Session) -> None:
        self.losses.append(loss := session.losses["loss"])
        before = self.smoothed[-1] if self.smoothed else 0.0
        span = min(len(self.losses), max(_MEMORY * len(self.rates), 1))  # a plain mean at first
        self.smoothed.append(before + (loss - before) / span)
        self.diverged = not math.isfinite(loss) or self._has_risen()
        if self.diverged or len(self.losses) == len(self.rates):
            session.request_stop()

    def _has_risen(self) -> bool:
        """Measured from the first level, not as a ratio, since a loss may be negative."""
        if len(self.losses) <= _FIRST:
            return False
        level = sum(self.losses[:_FIRST]) / _FIRST
        return self.smoothed[-1] - level > 2 * max(abs(level), level - min(self.smoothed))
