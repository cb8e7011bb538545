"""Shows how far a run has come."""

from __future__ import annotations

import math
import sys
import time
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from stepwell._logging import describe
from stepwell.hook import Hook
from stepwell.session._hook_context import context_of
from stepwell.session.hooks.logging import Logging

if TYPE_CHECKING:
    from stepwell.hook import Session

_DRAW_SECONDS = 0.1
_LINE_SECONDS = 10
_READ_SECONDS = 1.0  # between waits for a device, just to show its values


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no background thread, which would make a loader's fork unsafe


class ProgressBar(Hook):
    """Not a periodic hook, since the loop waits for the device before each of those fires."""

    def __init__(self, total_steps: int | None) -> None:
        self._total_steps = total_steps
        self._bar: Any = None
        self._read_at = -_READ_SECONDS

    def begin(self, session: Session) -> None:
        session.on_close(self._close)

    def after_restore(self, session: Session) -> None:
        self._close()
        self._bar = _Bar(
            total=self._total_steps,
            initial=session.step,
            unit="step",
            file=sys.stderr,
            dynamic_ncols=True,
            mininterval=0,
            miniters=0,
        )

    def after_step(self, session: Session) -> None:
        context = context_of(session)
        is_stale = time.monotonic() - self._read_at >= _READ_SECONDS
        if is_stale or not context.has_unread() or session.should_stop():
            context.flush_and_check(self)
            self._bar.set_postfix_str(describe(session.metrics), refresh=False)
            self._read_at = time.monotonic()
        self._bar.update(session.step - self._bar.n)
        context.sleep(self, math.inf, time.monotonic() + _DRAW_SECONDS)

    def end(self, session: Session) -> None:
        self.after_step(session)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class ProgressLines(Logging):
    """Begins each line with the total, the rate since the last start, and the time left."""

    def __init__(self, total_steps: int | None) -> None:
        super().__init__(every_seconds=_LINE_SECONDS)
        self._total_steps = total_steps

    def after_restore(self, session: Session) -> None:
        self._first_step, self._first_time = session.step, time.monotonic()

    def _line(self, session: Session) -> str:
        step, total, parts = session.step, self._total_steps, []
        if total is not None:
            parts.append(f"{step}/{total}")
        steps, seconds = step - self._first_step, time.monotonic() - self._first_time
        if steps > 0 and seconds > 0:
            rate = steps / seconds
            parts.append(f"{rate:,.1f} steps/s" if rate >= 1 else f"{1 / rate:,.1f} s/step")
            if total is not None and total > step and not session.finished:
                parts.append(f"{tqdm.format_interval((total - step) / rate)} left")
        line = super()._line(session)
        return f"[{', '.join(parts)}] {line}" if parts else line


def progress_hook(total_steps: int | None) -> Hook:
    """A bar on a terminal. In a log file, where a bar would be clutter, a line now and then."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return ProgressBar(total_steps) if on_terminal else ProgressLines(total_steps)
