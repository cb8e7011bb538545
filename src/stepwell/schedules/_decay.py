"""Rates that are a simple function of step / decay_steps."""

import math
from fractions import Fraction

from stepwell._arguments import flag
from stepwell.schedules._numbers import exact, written
from stepwell.schedules._schedule import Schedule


def exponential_decay(
    lr: float, decay_steps: float, decay_rate: float, staircase: bool = False
) -> Schedule:
    """Multiply the rate by `decay_rate` every `decay_steps`.

    Args:
        lr: The rate at step 0.
        decay_steps: The length of a period.
        decay_rate: The factor for each period.
        staircase: Whether the rate drops at the end of each period, instead of smoothly.

    Raises:
        ValueError: If a number is out of range.

    Example:
        >>> rate = sw.schedules.exponential_decay(0.1, 100, 0.5, staircase=True)
        >>> rate(99), rate(100), rate(200)
        (0.1, 0.05, 0.025)
    """
    return Schedule(
        _exponential_decay,
        lr=written("lr", lr, at_least=0),
        decay_steps=written("decay_steps", decay_steps, above=0),
        decay_rate=written("decay_rate", decay_rate, at_least=0),
        staircase=flag("staircase", staircase),
    )


def _exponential_decay(
    step: float, lr: float, decay_steps: float, decay_rate: float, staircase: bool
) -> float:
    return lr * math.pow(decay_rate, _periods(step, decay_steps, staircase))


def natural_exp_decay(
    lr: float, decay_steps: float, decay_rate: float, staircase: bool = False
) -> Schedule:
    """Multiply the rate by exp(-decay_rate) every `decay_steps`.

    Args:
        lr: The rate at step 0.
        decay_steps: The length of a period.
        decay_rate: How far the rate's logarithm falls in each period.
        staircase: Whether the rate drops at the end of each period, instead of smoothly.

    Raises:
        ValueError: If a number is out of range.

    Example:
        >>> round(sw.schedules.natural_exp_decay(1.0, 100, 1.0)(100), 3)
        0.368
    """
    return Schedule(
        _natural_exp_decay,
        lr=written("lr", lr, at_least=0),
        decay_steps=written("decay_steps", decay_steps, above=0),
        decay_rate=written("decay_rate", decay_rate),
        staircase=flag("staircase", staircase),
    )


def _natural_exp_decay(
    step: float, lr: float, decay_steps: float, decay_rate: float, staircase: bool
) -> float:
    return lr * math.exp(-decay_rate * _periods(step, decay_steps, staircase))


def inverse_time_decay(
    lr: float, decay_steps: float, decay_rate: float, staircase: bool = False
) -> Schedule:
    """Divide the rate by a number that starts at 1 and grows in a line.

    Args:
        lr: The rate at step 0.
        decay_steps: The length of a period.
        decay_rate: How much the divisor grows in each period.
        staircase: Whether the rate drops at the end of each period, instead of smoothly.

    Raises:
        ValueError: If a number is out of range.

    Example:
        >>> rate = sw.schedules.inverse_time_decay(0.1, 100, 1.0)
        >>> rate(100), rate(300)
        (0.05, 0.025)
    """
    return Schedule(
        _inverse_time_decay,
        lr=written("lr", lr, at_least=0),
        decay_steps=written("decay_steps", decay_steps, above=0),
        decay_rate=written("decay_rate", decay_rate, at_least=0),
        staircase=flag("staircase", staircase),
    )


def _inverse_time_decay(
    step: float, lr: float, decay_steps: float, decay_rate: float, staircase: bool
) -> float:
    return lr / (1 + decay_rate * _periods(step, decay_steps, staircase))


def polynomial_decay(
    lr: float,
    decay_steps: float,
    end_learning_rate: float = 0.0001,
    power: float = 1.0,
    cycle: bool = False,
) -> Schedule:
    """Go from `lr` to `end_learning_rate`, by default in a straight line, and stay there.

    Args:
        lr: The rate at step 0.
        decay_steps: The length of the fall.
        end_learning_rate: The last rate.
        power: The power of the remaining fraction of the fall.
        cycle: Whether the end moves on by `decay_steps` whenever it is passed, so that the rate
            jumps up.

    Raises:
        ValueError: If a number is out of range.

    Example:
        >>> rate = sw.schedules.polynomial_decay(0.1, 100, end_learning_rate=0.0)
        >>> rate(50), rate(500)
        (0.05, 0.0)
    """
    return Schedule(
        _polynomial_decay,
        lr=written("lr", lr, at_least=0),
        decay_steps=written("decay_steps", decay_steps, above=0),
        end_learning_rate=written("end_learning_rate", end_learning_rate, at_least=0),
        power=written("power", power, at_least=0),
        cycle=flag("cycle", cycle),
    )


def _polynomial_decay(
    step: float, lr: float, decay_steps: float, end_learning_rate: float, power: float, cycle: bool
) -> float:
    periods = exact(step) / exact(decay_steps)
    done = periods / max(math.ceil(periods), 1) if cycle else min(periods, Fraction(1))
    left = math.pow(1 - done, power)
    return lr * left + end_learning_rate * (1 - left)


def _periods(step: float, decay_steps: float, staircase: bool) -> float:
    return exact(step) // exact(decay_steps) if staircase else step / decay_steps
