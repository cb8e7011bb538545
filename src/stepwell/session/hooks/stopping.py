"""Hooks that end the loop."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from stepwell import _filesystem as fs
from stepwell._arguments import as_text, integer, number
from stepwell.hook import Hook
from stepwell.session._hook_context import context_of
from stepwell.session.hooks._best_value import BestValue
from stepwell.session.hooks._remote_flag import RemoteFlag

if TYPE_CHECKING:
    from stepwell.hook import Session


class StopAtStep(Hook):
    """Finishes the run at a step, as the session's `max_steps` does.

    Args:
        step: The number of steps to make, counted over all restarts.

    Example:
        >>> hook = sw.hooks.StopAtStep(10_000)
    """

    def __init__(self, step: int) -> None:
        self._step = integer("step", step)

    def after_restore(self, session: Session) -> None:
        if type(self).after_step is StopAtStep.after_step:
            context_of(session).sleep(self, self._step)
        self.after_step(session)

    def after_step(self, session: Session) -> None:
        if session.step >= self._step:
            context_of(session).stop_on_all_ranks(f"reached step {self._step}")


class StopAfter(Hook):
    """Pauses the run before a step that would overrun a time budget, judged by the slowest so far.

    The budget is the sum of the arguments. It runs from entering the session, and each restart has
    a new one.

    Args:
        seconds: The budget's seconds.
        minutes: Its minutes.
        hours: Its hours.

    Raises:
        ValueError: If the budget is not above zero.

    Example:
        >>> hook = sw.hooks.StopAfter(hours=3, minutes=50)
    """

    def __init__(self, *, seconds: float = 0, minutes: float = 0, hours: float = 0) -> None:
        parts = dict(seconds=seconds, minutes=minutes, hours=hours)
        self._budget = sum(
            60**power * number(name, value, at_least=0)
            for power, (name, value) in enumerate(parts.items())
        )
        if not self._budget:
            raise ValueError("StopAfter needs seconds, minutes or hours above 0")
        self._deadline = self._slowest = 0.0
        self._last_end: float | None = None

    def begin(self, session: Session) -> None:
        self._deadline = time.monotonic() + self._budget
        self._slowest, self._last_end = 0.0, None

    def after_step(self, session: Session) -> None:
        now = time.monotonic()
        if self._last_end is not None:  # the first step pays for compiling, and says little
            self._slowest = max(self._slowest, now - self._last_end)
        self._last_end = now
        if now + self._slowest * (1 + context_of(session).stop_lag) >= self._deadline:
            session.request_stop(f"used up its {self._budget:g} s")


class StopOnFile(Hook):
    """Pauses the run while a file exists, so that anyone who can write to its folder can stop it.

    Args:
        path: The file. A relative path starts at the run's folder, if it has one. A URL is looked
            at when the run starts, and then every ten seconds in the background.

    Example:
        >>> hook = sw.hooks.StopOnFile()  # later: touch runs/first/STOP
    """

    _remote: RemoteFlag | None = None

    def __init__(self, path: str | os.PathLike[str] = "STOP") -> None:
        self._given = fs.at(as_text("path", path))
        self._path = ""

    def begin(self, session: Session) -> None:
        is_whole = fs.is_url(self._given) or os.path.isabs(self._given)
        folder = session.directory or Path.cwd()
        self._path = str(self._given if is_whole else folder / str(self._given))
        if fs.is_url(self._path):
            self._remote = RemoteFlag(self._path)
            session.on_close(self._remote.close)
            session.on_close(lambda: delattr(self, "_remote"))

    def after_restore(self, session: Session) -> None:
        self.after_step(session)

    def after_step(self, session: Session) -> None:
        exists = self._remote.is_set if self._remote else os.access(self._path, os.F_OK)
        if exists and not session.should_stop():
            line = f"Stopping at step {session.step}, since {self._path} exists."
            context_of(session).log_line(line)
            session.request_stop(f"{self._path} exists")


class EarlyStopping(Hook):
    """Finishes the run once a metric has stopped improving.

    Args:
        metric: The name of a loss or of a logged value, such as "eval/loss".
        patience: How many values in a row may fail to beat the best before the run stops.
        best_is: "min" if lower values are better, and "max" if higher ones are.
        min_delta: By how much a value must beat the best in order to count.

    Example:
        >>> hook = sw.hooks.EarlyStopping("eval/accuracy", best_is="max", patience=5)
    """

    def __init__(
        self,
        metric: str,
        *,
        patience: int,
        best_is: Literal["min", "max"] = "min",
        min_delta: float = 0.0,
    ) -> None:
        self._best = BestValue(metric, best_is, min_delta)
        self._patience = integer("patience", patience, at_least=1)

    def begin(self, session: Session) -> None:
        self._best.reset()  # of another run, if the hook is used again

    def after_restore(self, session: Session) -> None:
        self._judge(session)  # a value that it has not seen waits, as it would without a restart

    def after_step(self, session: Session) -> None:
        self._best.update(session)
        self._judge(session)

    def end(self, session: Session) -> None:
        # Later, since the `end` of a hook that comes after this one may yet log the metric.
        session.on_close(lambda: self._best.warn_if_never_logged(session, "EarlyStopping"))

    def state_dict(self) -> dict[str, Any]:
        return self._best.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best.load_state_dict(state)

    def _judge(self, session: Session) -> None:
        if (best := self._best).stale >= self._patience:
            reason = f"{best.metric} has not beaten {best.value} in {best.stale} tries"
            context_of(session).stop_on_all_ranks(reason)
