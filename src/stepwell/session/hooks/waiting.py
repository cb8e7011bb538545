"""Holds a session back until another run has come far enough."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from stepwell import _filesystem as fs
from stepwell._arguments import integer, number
from stepwell._logging import log_line
from stepwell.checkpoint import latest_checkpoint, load_checkpoint
from stepwell.errors import CheckpointError
from stepwell.hook import Hook

if TYPE_CHECKING:
    from stepwell.hook import Session

_POLL_SECONDS = 0.2


class WaitForStep(Hook):
    """Holds the session back, before `init`, until another run has reached a step.

    Args:
        step: The step to wait for.
        source: The other run's folder, or a function that returns its step.
        timeout: The most seconds to wait. By default there is no limit.

    Raises:
        TimeoutError: On entering the session, once `timeout` has passed.

    Example:
        >>> hook = sw.hooks.WaitForStep(1000, "runs/teacher", timeout=3600)
    """

    def __init__(
        self,
        step: int,
        source: str | os.PathLike[str] | Callable[[], int],
        *,
        timeout: float | None = None,
    ) -> None:
        self._step = integer("step", step)
        self._source = source if callable(source) else fs.location("source", source)
        self._timeout = None if timeout is None else number("timeout", timeout, at_least=0)

    def begin(self, session: Session) -> None:
        if self._source == session.directory:
            raise ValueError(f"WaitForStep needs another run's folder, not its own: {self._source}")
        start = time.monotonic()
        if (reached := self._reached()) < self._step:
            log_line(f"Waiting for {self._source} to reach step {self._step}.")
        while reached < self._step:
            if self._timeout is not None and time.monotonic() - start >= self._timeout:
                found = "has no checkpoint" if reached < 0 else f"is at step {reached}"
                raise TimeoutError(
                    f"Waited {self._timeout:g} s for step {self._step}, but {self._source} {found}"
                )
            time.sleep(_POLL_SECONDS)
            with fs.waiting_out(self._timeout):
                reached = self._reached()

    def _reached(self) -> int:
        if callable(self._source):
            return int(self._source())
        newest = latest_checkpoint(self._source)
        try:
            return -1 if newest is None else load_checkpoint(newest).step or 0
        except CheckpointError:
            if latest_checkpoint(self._source) == newest:
                raise
            return -1  # it was pruned just now
