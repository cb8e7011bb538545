"""Rates that change only at boundaries. A boundary is the last step of the piece before it."""

import bisect
import math
from collections.abc import Iterable

from stepwell._arguments import integer
from stepwell.schedules._numbers import ascending, check_one_per_piece, each_written, exact, written
from stepwell.schedules._schedule import Schedule


def piecewise_constant(boundaries: Iterable[float], values: Iterable[float]) -> Schedule:
    """A constant rate between each two boundaries.

    Args:
        boundaries: The last step of each piece but the last, in rising order, as in TensorFlow.
        values: The rate of each piece.

    Raises:
        ValueError: If the boundaries do not rise, or are not one fewer than the values.

    Example:
        >>> rate = sw.schedules.piecewise_constant([100, 200], [0.1, 0.01, 0.001])
        >>> rate(100), rate(101)
        (0.1, 0.01)
    """
    boundaries = ascending("boundaries", boundaries)
    values = each_written("values", values, at_least=0)
    check_one_per_piece("values", len(values), len(boundaries))
    return Schedule(_piecewise_constant, boundaries=boundaries, values=values)


def _piecewise_constant(
    step: float, boundaries: tuple[float, ...], values: tuple[float, ...]
) -> float:
    return values[bisect.bisect_left(boundaries, step)]


def shifted_piecewise(
    lr: float,
    max_steps: int,
    decay_rate: float,
    *,
    fractions: Iterable[float] = (0.25, 0.5, 0.75, 0.9),
) -> Schedule:
    """Drop the rate at fixed fractions of a run, whatever its length.

    Args:
        lr: The rate at step 0.
        max_steps: The length of the run.
        decay_rate: The factor of each drop.
        fractions: The fractions of the run after which the rate drops.

    Raises:
        ValueError: If a number is out of range.

    Example:
        >>> rate = sw.schedules.shifted_piecewise(0.1, 1000, 0.5)
        >>> rate(250), rate(251), rate(501)
        (0.1, 0.05, 0.025)
    """
    return Schedule(
        _shifted_piecewise,
        lr=written("lr", lr, at_least=0),
        max_steps=integer("max_steps", max_steps, at_least=1),
        decay_rate=written("decay_rate", decay_rate, at_least=0),
        fractions=ascending("fractions", fractions, at_least=0, at_most=1),
    )


def _shifted_piecewise(
    step: float, lr: float, max_steps: int, decay_rate: float, fractions: tuple[float, ...]
) -> float:
    passed = sum(math.trunc(max_steps * exact(fraction)) < step for fraction in fractions)
    return lr * decay_rate**passed
