"""How often a run tries again after a fault, and how long it waits first."""

from __future__ import annotations

import time

from stepwell._arguments import integer
from stepwell.errors import RecoverableError

RECOVERABLE = (RecoverableError, ConnectionError, TimeoutError)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0  # seconds


class Retries:
    """Counts the faults in a row: those since training last got past the step that failed."""

    def __init__(self, limit: int = 10) -> None:
        self._limit = integer("retries", limit)
        self.count = 0
        self._failed_after = 0

    def may_retry(self, step: int) -> bool:
        """Count a fault that came after `step` finished steps."""
        self.count += 1
        self._failed_after = max(self._failed_after, step)
        return self.count <= self._limit

    def note_progress(self, step: int) -> None:
        """Training has finished `step` without a fault."""
        if step > self._failed_after:
            self.count = 0

    def given_up(self) -> str:
        return f"Giving up after {self.count} faults in a row (retries={self._limit})."

    def pause(self) -> None:
        """Leave a peer or a network more time to come back, the more often it has failed."""
        if self.count > 1:
            time.sleep(min(_FIRST_PAUSE * 2.0 ** min(self.count - 2, 32), _LONGEST_PAUSE))
