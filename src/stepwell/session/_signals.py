"""Turns the signals that end a job into a flag, which the loop reads between steps."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from stepwell._compat.dataloader import watch_for_dead_workers

_T = TypeVar("_T")
_STOPPING = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]
# A scheduler that signals a job's processes one by one may reach the workers first.
_GRACE_SECONDS = 1.0


class Signals:
    """The handlers of one session, and the signal that they have seen."""

    def __init__(self) -> None:
        self.noticed: signal.Signals | None = None  # by this process
        self.received: signal.Signals | None = None  # the one to act on
        self.needs_agreement = False  # among ranks, before a signal is acted on
        self._interrupts = 0
        self._previous: dict[int, Any] = {}
        self._pid = os.getpid()
        self._fetching = self._closed = False
        self._lost_worker: RuntimeError | None = None

    @property
    def impatient(self) -> bool:
        """Whether Ctrl-C was pressed twice."""
        return self._interrupts > 1

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in _STOPPING:
            self._replace(number, self._note)
        # torch sets its handler once, with the first loader, and ours has to be round it.
        watch_for_dead_workers()
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            self._replace(signal.SIGCHLD, self._check_workers)

    def uninstall(self) -> None:
        self._closed = True
        for number, handler in self._previous.items():
            if signal.getsignal(number) in (self._note, self._check_workers):
                while (other := _owner(handler)) is not None and other._closed:
                    handler = other._previous[number]  # sessions need not close in order
                signal.signal(number, handler)

    def fetching(self, fetch: Callable[[], _T]) -> _T:
        """Call `fetch`, the only place where a dead loader worker may raise."""
        self._fetching = True
        try:
            if (error := self._lost_worker) is not None:
                self._lost_worker = None
                raise error
            return fetch()
        finally:
            self._fetching = False

    def explain_failure(self) -> bool:
        """Whether a signal, come or just coming, accounts for a loader's failure."""
        deadline = time.monotonic() + (_GRACE_SECONDS if self._previous else 0)
        while self.noticed is None and time.monotonic() < deadline:
            time.sleep(0.01)
        self._lost_worker = None
        return self.noticed is not None

    def agree(self, number: int) -> None:
        self.received = self.received or signal.Signals(number)

    def exit(self) -> SystemExit:
        """Give the program's own handler its turn, and return what ends the process."""
        assert self.received is not None
        handler = self._previous.get(self.received)
        while (other := _owner(handler)) is not None:
            handler = other._previous[self.received]
        if callable(handler) and handler is not signal.default_int_handler:
            handler(self.received, None)
        return SystemExit(128 + self.received)

    def _replace(self, number: int, handler: Callable[[int, FrameType | None], None]) -> None:
        # None is a handler that was set outside Python, and could not be put back.
        if signal.getsignal(number) not in (None, signal.SIG_IGN):
            self._previous[number] = signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked child has no step to finish
            signal.signal(number, self._previous[number])
            signal.raise_signal(number)
            return
        self.noticed = self.noticed or signal.Signals(number)
        if not self.needs_agreement:
            self.agree(number)
        if number == signal.SIGINT:
            self._interrupts += 1
        if _owner(outer := self._previous[number]) is not None:
            outer(number, None)  # the session round this one may be the one that is training
        if number == signal.SIGINT and self.impatient:
            raise KeyboardInterrupt

    def _check_workers(self, number: int, frame: FrameType | None) -> None:
        try:
            self._previous[number](number, frame)
        except RuntimeError as error:
            if self._fetching:
                raise
            self._lost_worker = error


def _owner(handler: object) -> Signals | None:
    owner = getattr(handler, "__self__", None)
    return owner if isinstance(owner, Signals) else None
