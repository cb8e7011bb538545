"""A run's optimizers and losses, or an account of why they cannot be had."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from typing import Any

from stepwell._arguments import flag
from stepwell.errors import GraphError
from stepwell.graph._imported import ImportedGraph
from stepwell.graph._training._analysis import analyse
from stepwell.graph._training._building import build
from stepwell.graph._training._findings import Problem, Stage, Training, some
from stepwell.graph._training._optimizers import Recovered

__all__ = ["describe", "losses", "optimizer", "optimizers"]

_CLIPPING = {"clip_norm", "clip_value"}


def optimizer(
    imported: ImportedGraph, *, name: str | None = None, strict: bool = True, **options: Any
) -> Recovered:
    found = {training.name: training for training in _at_least_one(imported)}
    listed = ", ".join(f"{key!r} (loss {some(each.losses)})" for key, each in found.items())
    if name is None and len(found) > 1:
        raise GraphError(
            f"The graph has {len(found)} optimizers: {listed}. Choose one with name=, or take all "
            "with optimizers()."
        )
    if name is not None and name not in found:
        raise ValueError(f"name must be one of {listed}, got {name!r}")
    (made,) = _make(imported, [found[name or next(iter(found))]], strict, options).values()
    return made


def optimizers(
    imported: ImportedGraph, *, strict: bool = True, **options: Any
) -> dict[str, Recovered]:
    return _make(imported, _at_least_one(imported), strict, options)


def losses(imported: ImportedGraph) -> list[str]:
    """The names of the tensors that the optimizers minimise, in their order."""
    return list(dict.fromkeys(loss for training in analyse(imported) for loss in training.losses))


def describe(imported: ImportedGraph) -> list[dict[str, Any]]:
    """Plain facts about each optimizer. `loss` joins `losses`, which has several for towers."""
    return [_facts(training) for training in analyse(imported)]


def _at_least_one(imported: ImportedGraph) -> list[Training]:
    if found := analyse(imported):
        return found
    raise GraphError(
        "The graph has no optimizer: it may have been exported for inference. Make one of "
        "stepwell.optim's on the module's parameters."
    )


def _make(
    imported: ImportedGraph, trainings: list[Training], strict: bool, options: dict[str, Any]
) -> dict[str, Recovered]:
    flag("strict", strict)
    given = options.keys() | (_CLIPPING if options.keys() & _CLIPPING else set())
    together = len(trainings) > 1
    refused, told = [], []
    for training in trainings:
        problems = training.problems + training.conflicts * together
        for problem in (each for each in problems if each.keyword not in given):
            if strict or problem.fatal:
                refused.append(f"{training.name}: {problem.text}.{_advice(problem)}")
            else:
                told.append(f"{training.name} departs from the graph: {problem.text}.")
        told += [f"{training.name}: {note}." for note in training.notes]
    if refused:
        raise GraphError("\n  ".join(["The graph's training cannot be recovered:", *refused]))
    made = {training.name: build(imported, training, options) for training in trainings}
    if told:
        warnings.warn("\n".join(told), stacklevel=4)
    return made


def _advice(problem: Problem) -> str:
    ways = [f"{problem.keyword}="] * bool(problem.keyword)
    ways += ["strict=False to go on all the same"] * (not problem.fatal)
    return f" Pass {', or '.join(ways)}." if ways else ""


def _facts(training: Training) -> dict[str, Any]:
    settings = {key: _plain(value) for key, value in training.settings.items()}
    schedule = settings.pop("lr") if callable(training.settings.get("lr")) else None
    if training.average:
        settings.update(ema_decay=training.average.decay, ema_warmup=training.average.warmup)
    users = defaultdict(list)
    for variable, stages in training.stages.items():
        for stage in stages:
            users[stage].append(variable)
    return {
        "name": training.name,
        "kind": training.kind,
        "loss": " + ".join(training.losses) or None,
        "losses": list(training.losses),
        "settings": settings,
        "schedule": schedule,
        "clipping": [
            _words(stage) + f" for {some(names)}" * (len(names) < len(training.variables))
            for stage, names in users.items()
        ],
        "variables": list(training.variables),
        "step": training.step,
        "problems": [f"{p.text}.{_advice(p)}" for p in training.problems + training.conflicts],
        "notes": [f"{note}." for note in training.notes],
    }


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return repr(value) if callable(value) or not math.isfinite(value) else value


def _words(stage: Stage) -> str:
    return {
        "multiplier": f"multiplied by {stage.amount:g}",
        "value": f"by value, from {stage.lowest:g} to {stage.amount:g}",
        "norm": f"by each tensor's norm, to {stage.amount:g}",
        "global_norm": f"by global norm, to {stage.amount:g}",
    }[stage.kind]
