"""How many steps a job will take, and what to tell a user for whom they were too few."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from stepwell.data import read_records
from stepwell.data._parts import length_of
from stepwell.jobs._job import Job
from stepwell.jobs._schema import Settings
from stepwell.jobs._workers import Worker


def last_step(job: Job, worker: Worker, first_step: int, whole: Any, share: Any) -> int | None:
    """The run's last step, if it is known. `share` is this worker's part of the `whole` data."""
    settings = job.settings
    limits = [] if settings.steps is None else [settings.steps]
    if settings.epochs is not None:
        # Workers on servers cannot ask each other, so all go by the chief's part, the longest.
        data = Worker(0, worker.count).share_of(whole, job.cluster) if worker.place else share
        if (batches := worker.longest(_batches_in_an_epoch(job, data, worker.count))) is not None:
            steps = math.ceil(settings.epochs * batches / settings.accumulate)
            limits.append(first_step + steps * worker.count // worker.in_a_step(job.cluster))
    return min(limits, default=None)


def _batches_in_an_epoch(job: Job, batches: Any, workers: int) -> int | None:
    data = job.data.settings
    if data.files and data.batch_size and job.schedule.needs_length:
        # It takes a pass over the files, so only a schedule is worth it.
        records = sum(1 for _ in read_records(data.files, on_damage=data.on_damage))
        return (math.floor if data.drop_last else math.ceil)(records / (data.batch_size * workers))
    return length_of(batches)


def remarks(settings: Settings, steps: int) -> Iterator[str]:
    """Why a short run's result may be worse than its training loss suggests."""
    if settings.schedule.warmup_steps > steps > 0:
        yield f"The run ended within its warm-up of {settings.schedule.warmup_steps} steps."
    options = settings.optimizer.rest
    if settings.evaluation and settings.evaluation.averaged and not options.get("ema_warmup"):
        share = (options.get("ema_decay") or 0) ** steps  # a graph's averages are not new
        if steps and share > 0.1:
            yield (
                f"The averaged weights were evaluated, which are still {share:.0%} the initial "
                "ones. For a short run, set optimizer.ema_warmup=true, or "
                "evaluation.averaged=false."
            )
