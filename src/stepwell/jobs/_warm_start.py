"""Where a job's weights come from when its folder has no checkpoint."""

from __future__ import annotations

from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from stepwell import porting
from stepwell.checkpoint import adopt
from stepwell.checkpoint._tensorflow import find_prefix
from stepwell.jobs._job import Job
from stepwell.jobs._logging import log_line
from stepwell.porting._warm_start import init_from_checkpoint


def warm_start(job: Job, model: Module, optimizer: Optimizer) -> object:
    """What a session's `init` returns."""
    if (graph := job.graph) is not None:
        return None if graph.settings.restart else graph.run
    if (start := job.settings.warm_start) is None:
        return None
    options: dict[str, Any] = dict(partial=start.partial, averaged=start.averaged)
    options["assignment_map"] = start.assignment_map
    report: object = None
    with job.problems.catching("warm_start"):
        if not start.optimizer:
            report = init_from_checkpoint(start.path, model, **options)
        elif find_prefix(start.path) is None:
            if any(options.values()):
                raise ValueError(
                    "with optimizer = true, assignment_map, partial and averaged are only for "
                    "TensorFlow's checkpoints"
                )
            return adopt(start.path, model, optimizer)  # which the session logs
        else:
            report = porting.load(start.path, model, optimizer, **options)
        log_line(str(report))
    job.problems.raise_any()
    return report
