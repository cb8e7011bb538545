"""Waits out a store that cannot be reached.

Its client repeats a request for some seconds. This is for what lasts longer, and applies only
where a caller says so: at a run's start, the same failure more likely means a wrong address.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TypeVar

from stepwell._logging import log_line

_T = TypeVar("_T")

PATIENCE_SECONDS = 600.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0


class OutageError(OSError):
    """A store failed in a way that may pass."""


def outage_behind(error: BaseException) -> BaseException:
    """The outage that `error` only puts into other words, if any; or else `error`."""
    cause = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)
    return cause if isinstance(cause, OutageError) else error


class Patience:
    """How long to go on trying. `notice` is told of the first failure, in the thread that waits."""

    def __init__(
        self, notice: Callable[[OutageError], object] | None = None, at_most: float | None = None
    ) -> None:
        self.first_failure: OutageError | None = None
        self._seconds = min(PATIENCE_SECONDS, at_most or PATIENCE_SECONDS)
        self._notice, self._ended = notice, threading.Event()

    def end(self) -> None:
        """From any thread: make at most one more attempt."""
        self._ended.set()

    def call(self, request: Callable[[], _T]) -> _T:
        pause, deadline = _FIRST_PAUSE, None
        while True:
            try:
                return request()
            except OutageError as error:
                deadline = deadline or time.monotonic() + self._seconds
                if self.first_failure is None:
                    self.first_failure = error
                    if self._notice is not None:
                        self._notice(error)
                if self._ended.is_set() or time.monotonic() > deadline:
                    raise
            self._ended.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


_patience: ContextVar[Patience | None] = ContextVar("patience", default=None)


@contextlib.contextmanager
def patiently(patience: Patience | None) -> Iterator[None]:
    """In this block and thread, a request that meets an outage is repeated."""
    token = _patience.set(patience)
    try:
        yield
    finally:
        _patience.reset(token)


def attempt(request: Callable[[], _T]) -> _T:
    patience = _patience.get()
    return request() if patience is None else patience.call(request)


def waiting_out(at_most: float | None = None) -> AbstractContextManager[None]:
    """For a block that can do nothing but wait for the store, unless its caller has said how."""
    own = Patience(lambda error: log_line(f"{error} Waiting for the store to come back."), at_most)
    return patiently(_patience.get() or own)


def not_waiting() -> AbstractContextManager[None]:
    """For a block whose work can as well be done later."""
    (patience := Patience()).end()
    return patiently(patience)
