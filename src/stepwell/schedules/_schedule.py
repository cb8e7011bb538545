from __future__ import annotations

import functools
import importlib
import inspect
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

from stepwell.schedules._numbers import written


class Schedule:
    """A learning rate for each step. Make one with a function of `stepwell.schedules`.

    It holds no state, so a resumed run needs only its step to go on at the right rate. A number
    times a schedule is a schedule too.

    Example:
        >>> rate = sw.schedules.cosine_decay(0.5, 100)
        >>> rate(50), (0.1 * rate)(50)
        (0.25, 0.025)
    """

    # `LambdaLR` and its like save and load the `__dict__` of a function, so that stays empty.
    __slots__ = ("__dict__", "__weakref__", "_arguments", "_name", "_rate_at")
    __array_ufunc__ = None  # NumPy scalars then defer to `__rmul__`

    def __init__(self, formula: Callable[..., float], /, **arguments: Any) -> None:
        # `formula` is named after its public function, with an underscore in front.
        self._name = formula.__name__.lstrip("_")
        self._arguments = arguments
        self._rate_at = functools.partial(formula, **arguments)

    def __call__(self, step: float) -> float:
        """The rate at `step`, which may be a fraction, such as a count of epochs."""
        if type(step) is not int or step < 0:
            step = written("step", step, at_least=0)
        try:
            return float(self._rate_at(step))
        except OverflowError:  # a growing rate; an optimizer refuses it with the step's number
            return math.inf

    def __mul__(self, factor: float) -> Schedule:
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        return _Scaled(_scaled, factor=written("factor", factor, at_least=0), schedule=self)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"{self._name}({arguments})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the public function, so that a pickle outlives any change in here.
        make = getattr(importlib.import_module("stepwell.schedules"), self._name)
        return functools.partial(make, **self._arguments), ()

    def _key(self) -> object:
        return self._name, tuple(self._arguments.items())


class _Scaled(Schedule):
    def __repr__(self) -> str:
        schedule = self._arguments["schedule"]
        text = f"({schedule!r})" if isinstance(schedule, _Scaled) else repr(schedule)
        return f"{self._arguments['factor']!r} * {text}"

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.mul, (self._arguments["schedule"], self._arguments["factor"])


def _scaled(step: float, factor: float, schedule: Schedule) -> float:
    return factor * schedule(step)


def as_call(schedule: Schedule) -> tuple[str, dict[str, Any]]:
    """The name and the arguments from which `from_call` makes an equal schedule."""
    return schedule._name, dict(schedule._arguments)


def from_call(name: str, arguments: dict[str, Any]) -> Schedule:
    """Call the public function of this name. The name may come from a file, so no other will do."""
    schedules = importlib.import_module("stepwell.schedules")
    if name == "scaled" and isinstance(arguments["schedule"], Schedule):
        return arguments["schedule"] * arguments["factor"]  # type: ignore[no-any-return]
    if name not in schedules.__all__ or name == "Schedule":
        raise ValueError(f"there is no schedule {name!r}")
    return getattr(schedules, name)(**arguments)  # type: ignore[no-any-return]


def check_takes_step(name: str, function: Callable[..., Any]) -> None:
    """Refuse a callable that cannot be called with the step alone."""
    try:
        inspect.signature(function).bind(0)
    except ValueError:  # a built-in with no signature
        return
    except TypeError:
        raise TypeError(
            f"{name} must be a number or a function of the step alone, such as "
            f"schedules.cosine_decay(0.1, 1000), got {function!r}"
        ) from None
