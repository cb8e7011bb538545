"""A job's [schedule]."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from stepwell import schedules
from stepwell.jobs import _code, _schema
from stepwell.jobs._problems import Problems, below, hint, plain
from stepwell.jobs._values import Parameter, bound, is_valid, parameters_of

Rate = float | Callable[[int], float]
_COMBINATORS = ("Schedule", "floor", "warmup")
_OWN_KEYS = ("name", "warmup_steps", "minimum")


def _constant(lr: float) -> float:
    return lr


_KINDS: dict[str, Callable[..., Any]] = {"constant": _constant} | {
    name: getattr(schedules, name) for name in schedules.__all__ if name not in _COMBINATORS
}


@dataclasses.dataclass
class ScheduleConfig:
    settings: _schema.Schedule
    make: Callable[..., Any]
    parameters: dict[str, Parameter]
    parts: list[ScheduleConfig]

    @property
    def needs_length(self) -> bool:
        return bool(self._lengths()) or any(part.needs_length for part in self.parts[-1:])

    @property
    def takes_lr(self) -> bool:
        if self.parts:
            return any(part.takes_lr for part in self.parts)
        return "lr" in self.parameters and "lr" not in self.settings.rest

    def rate(self, lr: float, steps: int | None) -> Rate:
        """The rate or schedule of a group whose base rate is `lr`, over `steps` steps."""
        settings, arguments = self.settings, dict(self.settings.rest)
        left = None if steps is None else steps - settings.warmup_steps
        for name in self._lengths():
            if left is None:
                raise ValueError(
                    f"{name} is needed, as the run's number of steps is not known: the data has "
                    f"no length. Give steps, or {name} here."
                )
            arguments[name] = max(left, 1)
        if "lr" in self.parameters:
            arguments.setdefault("lr", lr)
        if settings.warmup_steps and self.make is schedules.warmup_stable_decay:
            arguments.setdefault("warmup_fraction", 0)
        if self.parts:
            starts = [0, *arguments["boundaries"]]
            if len(starts) != len(self.parts):
                raise ValueError(f"{len(self.parts)} schedules need one boundary fewer")
            ends = [*starts[1:], left]
            arguments["schedules"] = [
                part.rate(lr, None if end is None else end - start)
                for part, start, end in zip(self.parts, starts, ends, strict=True)
            ]
        rate: Rate = self.make(**arguments)
        if settings.minimum is not None:
            rate = schedules.floor(rate, settings.minimum)
        return schedules.warmup(rate, settings.warmup_steps) if settings.warmup_steps else rate

    def _lengths(self) -> list[str]:
        names = _length_names(self.make)
        return [n for n in names if n in self.parameters and n not in self.settings.rest]


def _length_names(make: Callable[..., Any]) -> tuple[str, ...]:
    """The arguments that are by default the steps that the run has left."""
    return ("steps",) if make is schedules.warmup_stable_decay else ("decay_steps", "max_steps")


def configure(settings: _schema.Schedule, key: str, problems: Problems) -> ScheduleConfig | None:
    before = len(problems)
    if (make := _maker(settings, below(key, "name"), problems)) is None:
        return None
    parameters = parameters_of(make) or {}
    if (make is schedules.join) != bool(settings.schedules):
        problems.add(below(key, "schedules"), 'a list of schedules goes with name = "join"')
    optional = {
        name: Parameter(each.hint, each.required and name not in ("lr", *_length_names(make)))
        for name, each in parameters.items()
        if name != "schedules"
    }
    settings.rest = bound(optional, settings.rest, key, problems, others=_OWN_KEYS)
    keys = (below(key, f"schedules.{at}") for at in range(len(settings.schedules)))
    parts = list(map(functools.partial(configure, problems=problems), settings.schedules, keys))
    if len(problems) > before or not is_valid(settings):
        return None
    result = ScheduleConfig(
        settings, make, parameters, [part for part in parts if part is not None]
    )
    with problems.catching(key):
        result.rate(1.0, 2**40)
        return result
    return None


def _maker(settings: _schema.Schedule, key: str, problems: Problems) -> Callable[..., Any] | None:
    if ":" in settings.name:
        return _code.find(settings.name, key, problems)
    for name, make in _KINDS.items():
        if plain(settings.name).replace("decay", "") == plain(name).replace("decay", ""):
            settings.name = name
            return make
    problems.add(key, f"there is no schedule {settings.name!r}. {hint(settings.name, _KINDS)}")
    return None
