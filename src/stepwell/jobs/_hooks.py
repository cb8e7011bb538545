"""A job's [[hooks]], [checkpoints] and [summaries]."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

from stepwell import hooks
from stepwell.hook import Hook
from stepwell.jobs import _code, _measures, _schema
from stepwell.jobs._problems import Problems, below, hint, plain
from stepwell.jobs._values import bound, is_valid, parameters_of
from stepwell.summary import MLflowWriter, WandbWriter

PREFIX = "eval/"
# The others have sections of their own, or take functions.
_KINDS = (
    "EarlyStopping",
    "Logging",
    "Profiler",
    "StopAfter",
    "StopOnFile",
    "Throughput",
    "WaitForStep",
)


def listed(
    settings: _schema.Hook, evaluation: Any, key: str, problems: Problems
) -> Callable[[], Hook] | None:
    before = len(problems)
    if ":" in settings.name:
        kind = _code.find(settings.name, below(key, "name"), problems)
    elif name := next((each for each in _KINDS if plain(each) == plain(settings.name)), None):
        kind, settings.name = getattr(hooks, name), name
    else:
        advice = f"{hint(settings.name, _KINDS)} Your own is written like 'model:MyHook'."
        problems.add(below(key, "name"), f"there is no hook {settings.name!r}. {advice}")
        return None
    if kind is None:
        return None
    settings.rest = rest = bound(parameters_of(kind), settings.rest, key, problems, others=["name"])
    if kind is hooks.EarlyStopping and is_valid(rest):
        rest["metric"], rest["best_is"] = _watched(
            rest["metric"], rest.get("best_is"), evaluation, below(key, "metric"), problems
        )
    make = functools.partial(kind, **rest)
    if len(problems) == before and settings.name in _KINDS:
        with problems.catching(key):
            make()
    return make


def checkpointer(
    settings: _schema.Checkpoints, evaluation: Any, problems: Problems
) -> Callable[[], Hook]:
    if settings.keep_best is not None:
        settings.keep_best, settings.best_is = _watched(
            settings.keep_best, settings.best_is, evaluation, "checkpoints.keep_best", problems
        )
    options = dataclasses.asdict(settings) | {"best_is": settings.best_is or "min"}
    return _tried(hooks.Checkpointer, options, "checkpoints", problems)


def summaries(settings: _schema.Summaries, problems: Problems) -> Callable[[], Hook]:
    options = {name: value for name, value in vars(settings).items() if name != "enabled"}
    options["writers"] = []
    for key, kind in [("mlflow", MLflowWriter), ("wandb", WandbWriter)]:
        if (arguments := options.pop(key)) is not None:
            try:
                options["writers"].append(kind(**arguments))
            except (ImportError, TypeError) as error:
                problems.add(f"summaries.{key}", str(error))
    return _tried(hooks.Summaries, options, "summaries", problems)


def _tried(kind: Any, options: dict[str, Any], key: str, problems: Problems) -> Callable[[], Hook]:
    with problems.catching(key):
        kind(**options)
    return functools.partial(kind, **options)


def _watched(
    metric: str, best_is: Any, evaluation: Any, key: str, problems: Problems
) -> tuple[str, Any]:
    """The name as logged, since "accuracy" means the evaluation's, and the better direction."""
    name = metric.removeprefix(PREFIX)
    if evaluation is None and name != metric:
        problems.add(key, f"{metric!r} needs an [evaluation]")
    elif evaluation is not None and is_valid(evaluation):
        metric, calls = PREFIX + name, [each.function for each in evaluation.metrics]
        known = ["loss", *calls]
        is_closed = evaluation.function is None and not any(":" in each for each in calls)
        if is_closed and name not in known:
            problems.add(key, f"the evaluation has no metric {name!r}. {hint(name, known)}")
    if best_is is None and name in _measures.HIGHER_IS_BETTER:
        best_is = "max"
    elif best_is is None and not re.search("loss|error|entropy", name):
        problems.add(key, f'say which way {name!r} is better, with best_is = "min" or "max"')
    return metric, best_is or "min"
