"""Writes the metrics as lines of text."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from stepwell._logging import describe, log_line
from stepwell.hook import PeriodicHook
from stepwell.session._hook_context import context_of

if TYPE_CHECKING:
    from stepwell.hook import Session


class Logging(PeriodicHook):
    """Writes a line with the step and the latest metrics.

    Args:
        every_steps: The period in steps.
        every_seconds: The period in seconds.
        every_epochs: The period in epochs.
        write: A function that takes the line. By default it goes to standard error.

    Raises:
        TypeError: If no period is given.

    Example:
        >>> hook = sw.hooks.Logging(every_steps=100, write=print)
    """

    _has_failed = False

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        every_epochs: int | None = None,
        write: Callable[[str], object] | None = None,
    ) -> None:
        super().__init__(
            every_steps=every_steps, every_seconds=every_seconds, every_epochs=every_epochs
        )
        self._write = write or log_line

    def fire(self, session: Session) -> None:
        context = context_of(session)
        context.reduce_metrics(self)
        if context.is_chief:
            try:
                self._write(self._line(session))
            except OSError as error:
                if not self._has_failed:
                    self._has_failed = True
                    message = f"A line of log could not be written: {error}. Training goes on."
                    warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _line(self, session: Session) -> str:
        return f"step {session.step}: {describe(session.metrics)}".rstrip(": ")


tell = log_line  # the name under which 0.1 pickled a Logging hook's writer
