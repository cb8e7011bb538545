"""Keeps each parameter group's `lr` a plain number, also where a schedule decides it."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from stepwell._arguments import number
from stepwell.errors import StepwellError
from stepwell.schedules._schedule import check_takes_step

Rate: TypeAlias = float | Tensor | Callable[[int], float]
Group: TypeAlias = dict[str, Any]

# torch's recursive schedulers can land a rounding error below zero.
_LOWEST_RATE = -1e-12


class Rates:
    """The schedules of an optimizer's groups, and the rates that it last wrote into them."""

    _has_warned = False

    def __init__(self, default: Rate) -> None:
        self.default = default
        self._schedules: dict[int, Callable[[int], float]] = {}  # by the group's position
        self._written: dict[int, object] = {}
        self._initial: dict[int, float] = {}

    @property
    def has_schedule(self) -> bool:
        return bool(self._schedules)

    def is_scheduled(self, index: int) -> bool:
        """Whether a schedule drives the group at `index`."""
        return index in self._schedules

    def schedule_of(self, index: int) -> Callable[[int], float] | None:
        return self._schedules.get(index)

    def initial(self, index: int) -> float:
        """The rate with which the group at `index` was added."""
        return self._initial.get(index) or float(first_rate(self.default, 0))

    def adopt(self, index: int, group: Group, schedule: Rate, step: int) -> None:
        """Let `schedule`, unless it is just a number, drive the group at `index`."""
        if callable(schedule):
            self._schedules[index] = schedule
            group["lr"] = self._written[index] = first_rate(schedule, step)
        else:
            self._schedules.pop(index, None)
            if callable(self.default) and schedule and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"Parameter group {index} has lr={schedule!r}, so it will not follow the "
                    f"optimizer's schedule, {self.default!r}. Give the group a scaled schedule, "
                    'such as "lr": 0.1 * schedule, or for a fixed rate "lr": lambda step: '
                    f"{float(schedule)!r}.",
                    stacklevel=2,
                )
        self._initial[index] = number("lr", group["lr"])

    def move_to(self, groups: list[Group], step: int) -> None:
        for index, schedule in self._schedules.items():
            if index < len(groups):
                rate = schedule(step)
                # A NumPy number in a state dict would stop torch.load. check() refuses the rest.
                if type(rate) is not float:
                    with contextlib.suppress(TypeError, ValueError):
                        rate = number("lr", rate)
                groups[index]["lr"] = self._written[index] = rate

    def check(self, groups: list[Group], step: int, *, positive: bool) -> None:
        """Refuse the rates of the coming step before any weight changes."""
        for index, group in enumerate(groups):
            rate = group["lr"]
            single = isinstance(rate, float) or (isinstance(rate, Tensor) and rate.numel() == 1)
            if not (single and _LOWEST_RATE <= rate < math.inf):
                number(f"lr of parameter group {index} at step {step}", rate, at_least=0)
            if positive and not rate > 0:
                raise ValueError(
                    f"lr of parameter group {index} at step {step} must be > 0, got {rate!r}. This "
                    "rule divides by it, so keep a schedule above zero with schedules.floor()."
                )
            if index in self._schedules and rate != self._written[index]:
                raise StepwellError(
                    f"lr of parameter group {index} follows {self._schedules[index]!r}, but was "
                    f"set to {rate!r} from outside. To use one of torch's schedulers or set the "
                    "rate yourself, give the optimizer a number as lr."
                )


def first_rate(rate: Rate, step: int) -> Any:
    """The number that a group starts with. A tensor is kept, as schedulers write into it."""
    if callable(rate):
        check_takes_step("lr", rate)
        return number(f"lr of {rate!r} at step {step}", rate(step), at_least=0)
    number("lr", rate, at_least=0)
    return rate
