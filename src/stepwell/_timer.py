"""When a periodic hook is due."""

from __future__ import annotations

import math
import time
from typing import Protocol

from stepwell._arguments import integer, number


class Position(Protocol):
    """Where a run stands after a step, and where it stood before it."""

    step: int
    previous_step: int
    epoch: int
    epoch_before_step: int


class Timer:
    """Periods in steps, seconds and epochs. Steps and epochs count from the start of the run."""

    def __init__(self, steps: int | None, seconds: float | None, epochs: int | None) -> None:
        self.steps = None if steps is None else integer("every_steps", steps, at_least=1)
        self.epochs = None if epochs is None else integer("every_epochs", epochs, at_least=1)
        self.seconds = None if seconds is None else number("every_seconds", seconds, at_least=0)
        self.fired_step, self.fired_time = 0, time.monotonic()
        # Ranks' clocks differ, so on several they vote on whether the time is up.
        self.agreed_due: bool | None = None

    def is_due(self, at: Position) -> bool:
        """Whether a period ended in the step just finished."""
        return (
            crosses(self.steps, at.previous_step, at.step)
            or (self.time_is_up() if self.agreed_due is None else self.agreed_due)
            or crosses(self.epochs, at.epoch_before_step, at.epoch)
        )

    def time_is_up(self) -> bool:
        """Whether `seconds` have passed by this process's clock."""
        return self.seconds is not None and time.monotonic() - self.fired_time >= self.seconds

    def next_due(self, step: int) -> tuple[float, float]:
        """The step and the time before which the timer cannot be due."""
        if self.epochs is not None:  # an epoch may end in any step
            return 0, math.inf
        return (
            math.inf if self.steps is None else step - step % self.steps + self.steps,
            math.inf if self.seconds is None else self.fired_time + self.seconds,
        )

    def restart(self, step: int) -> None:
        """Begin a new period. Call this after the work, so that slow work cannot crowd training."""
        self.fired_step, self.fired_time = step, time.monotonic()
        if self.agreed_due:
            self.agreed_due = False


def crosses(period: int | None, before: int, after: int) -> bool:
    """Whether a count reached a multiple of `period` on its way from `before` to `after`."""
    return period is not None and after // period > before // period
