"""When a periodic hook is due."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from stepwell._arguments import integer, number
from stepwell.v1._global_step import get_global_step
from stepwell.v1._sessions.run_hook import SessionRunArgs, SessionRunContext, SessionRunHook


class SecondOrStepTimer:
    """Is due at first, and then `every_secs` or `every_steps` after it was last triggered."""

    def __init__(self, every_secs: float | None = None, every_steps: int | None = None) -> None:
        if every_secs is None and every_steps is None:
            raise ValueError("Either every_secs or every_steps should be provided.")
        if every_secs is not None and every_steps is not None:
            raise ValueError("Can not provide both every_secs and every_steps.")
        self._every_secs = self._every_steps = None
        if every_steps is None:
            self._every_secs = number("A period in seconds", every_secs, at_least=0, finite=False)
        else:
            self._every_steps = integer("A period in steps", every_steps)
        self.reset()

    def reset(self) -> None:
        """Forget the last trigger."""
        self._last: tuple[int, float] | None = None

    def should_trigger_for_step(self, step: int | Tensor) -> bool:
        """Whether the period is up. It never is twice for one step."""
        if self._last is None:
            return True
        last_step, last_time = self._last
        if (step := int(step)) == last_step:
            return False
        if self._every_secs is not None:
            return time.time() >= last_time + self._every_secs
        return step >= last_step + (self._every_steps or 0)

    def update_last_triggered_step(
        self, step: int | Tensor
    ) -> tuple[float, int] | tuple[None, None]:
        """Note a trigger, and return the seconds and steps since the one before, if any."""
        # The number is kept, not the tensor, which goes on changing.
        before, self._last = self._last, (int(step), time.time())
        if before is None:
            return None, None
        return self._last[1] - before[1], self._last[0] - before[0]

    def last_triggered_step(self) -> int | None:
        return None if self._last is None else self._last[0]


class StepHook(SessionRunHook):
    """A hook that goes by the global step.

    TensorFlow's hooks assume that a run advances the step by one, and look at its real value only
    if they would then be due. So a run that advances it by several makes them act one run late.
    """

    _expected_step = 0  # after this run

    def begin(self) -> None:
        if (step := get_global_step()) is None:
            raise RuntimeError(
                f"Global step should be created to use {type(self).__name__}. Call "
                "get_or_create_global_step() first."
            )
        self._global_step_tensor = step

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        return SessionRunArgs(self._read_before_run())

    def _read_before_run(self) -> Callable[[], int]:
        """A fetch of the step as it is now, which is what TensorFlow's hooks give subclasses."""
        step = int(self._global_step_tensor)
        self._expected_step = step + 1
        return lambda: step

    def _step_in(self, session: Any) -> int:
        return int(session.run(self._global_step_tensor))

    def _due_step(self, timer: SecondOrStepTimer, session: Any) -> int | None:
        """The global step after a run, if the timer is due."""
        if not timer.should_trigger_for_step(self._expected_step):
            return None
        step = self._step_in(session)
        return step if timer.should_trigger_for_step(step) else None
