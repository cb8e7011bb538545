"""Schedules made from other schedules. A plain number stands for a constant one."""

import bisect
from collections.abc import Callable, Iterable

from stepwell._arguments import integer
from stepwell.schedules._numbers import ascending, check_one_per_piece, listed, written
from stepwell.schedules._schedule import Schedule, check_takes_step

Part = Callable[[int], float] | float


def warmup(schedule: Part, steps: int, *, start: float = 0.0) -> Schedule:
    """Rise in a line to the first rate of `schedule`, and then run that from its step 0.

    Args:
        schedule: A schedule, any function of the step, or a constant rate.
        steps: The length of the rise.
        start: The rate at step 0.

    Raises:
        ValueError: If a number is out of range.

    Example:
        >>> rate = sw.schedules.warmup(sw.schedules.cosine_decay(0.5, 900), 100)
        >>> rate(50), rate(100), rate(1000)
        (0.25, 0.5, 0.0)
    """
    return Schedule(
        _warmup,
        schedule=_checked("schedule", schedule),
        steps=integer("steps", steps),
        start=written("start", start, at_least=0),
    )


def _warmup(step: int, schedule: Part, steps: int, start: float) -> float:
    if step < steps:
        return start + (_rate(schedule, 0) - start) * step / steps
    return _rate(schedule, step - steps)


def floor(schedule: Part, minimum: float) -> Schedule:
    """Follow `schedule`, but never go below `minimum`.

    Args:
        schedule: A schedule, any function of the step, or a constant rate.
        minimum: The lowest rate.

    Raises:
        ValueError: If a number is out of range.

    Example:
        >>> sw.schedules.floor(sw.schedules.cosine_decay(0.5, 100), 0.01)(100)
        0.01
    """
    return Schedule(
        _floor,
        schedule=_checked("schedule", schedule),
        minimum=written("minimum", minimum, at_least=0),
    )


def _floor(step: int, schedule: Part, minimum: float) -> float:
    return max(_rate(schedule, step), minimum)


def join(schedules: Iterable[Part], boundaries: Iterable[int]) -> Schedule:
    """Run `schedules` in turn. At each boundary the next one starts, from its own step 0.

    Args:
        schedules: Schedules, functions of the step, or constant rates.
        boundaries: The first step of each schedule but the first, in rising order.

    Raises:
        ValueError: If the boundaries do not rise, or are not one fewer than the schedules.

    Example:
        >>> rate = sw.schedules.join([0.5, sw.schedules.cosine_decay(0.5, 100)], [900])
        >>> rate(899), rate(950)
        (0.5, 0.25)
    """
    parts = [
        _checked(f"schedules[{i}]", part) for i, part in enumerate(listed("schedules", schedules))
    ]
    starts = [
        integer(f"boundaries[{i}]", start)
        for i, start in enumerate(ascending("boundaries", boundaries))
    ]
    check_one_per_piece("schedules", len(parts), len(starts))
    return Schedule(_join, schedules=tuple(parts), boundaries=tuple(starts))


def _join(step: int, schedules: tuple[Part, ...], boundaries: tuple[int, ...]) -> float:
    passed = bisect.bisect_right(boundaries, step)
    return _rate(schedules[passed], step - boundaries[passed - 1] if passed else step)


def _checked(name: str, part: Part) -> Part:
    if not callable(part):
        return written(name, part, at_least=0)
    check_takes_step(name, part)
    return part


def _rate(part: Part, step: int) -> float:
    return part(step) if callable(part) else part
