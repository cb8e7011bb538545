"""A supervisor's threads, which save and summarise between the trainer's steps, never in one."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from stepwell._logging import log_line
from stepwell.data._coordinator import Coordinator, LooperThread
from stepwell.data._waiting import poll
from stepwell.session._signals import Signals
from stepwell.v1._sessions.coverage import Coverage, stepped_since, steps_made
from stepwell.v1._summaries import scalars

Job = Callable[[], object]
# For a trainer that updates outside `run`, and then never asks `should_stop`.
_PATIENCE_SECONDS = 60.0


class Services:
    """The trainer is the thread that made this. Other threads' runs wait for nothing, since they
    may be the ones that fill its queues.
    """

    def __init__(self, coord: Coordinator) -> None:
        self._coord, self._trainer = coord, threading.current_thread()
        # Whoever waits for the turn holds the gate, or the trainer would win it back every time.
        self._gate, self._turn = threading.Lock(), threading.Lock()
        self._holder: threading.Thread | None = None
        self._steps = steps_made()  # as the last run left them
        self._updates_outside = False
        self._handed_over: list[Job] = []
        self._signals = Signals()
        self._save: Callable[[], object] | None = None
        self._coverage: Coverage | None = None

    def guard(self, save: Callable[[], object], coverage: Coverage | None) -> None:
        """From now on a signal calls `save`, and an update that it would leave out is an error."""
        if self._save is None:
            self._signals.install()
        self._save, self._coverage = save, coverage

    def release(self) -> None:
        self._save = self._coverage = None
        if threading.current_thread() is threading.main_thread():
            self._signals.uninstall()

    def thread(self, seconds: float, job: Job, *, skip_first: bool = False) -> LooperThread:
        def tick() -> None:
            nonlocal skip_first
            if not skip_first:
                self._between_steps(job)
            skip_first = False

        return LooperThread(self._coord, seconds, tick)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """The context of each run of the session."""
        if (thread := threading.current_thread()) is self._holder:
            yield
            return
        self.pause()
        turn = self._taken() if thread is self._trainer else contextlib.nullcontext()
        with turn, self._coverage.watching() if self._coverage else contextlib.nullcontext():
            self._note_updates()
            try:
                yield
            finally:
                self._steps = steps_made()

    def pause(self) -> None:
        """The caller is between steps: do what was left for that moment."""
        if (thread := threading.current_thread()) is self._holder:
            return
        if self._handed_over:
            with self._taken(), self._coord.stop_on_exception():
                while self._handed_over:
                    self._handed_over.pop(0)()
        if (received := self._signals.received) is None or self._save is None:
            return
        self._coord.request_stop()
        if thread is self._trainer:
            save, self._save = self._save, None
            with self._taken():
                log_line(f"{received.name}: saved {save()}.")
            raise self._signals.exit()

    def _between_steps(self, job: Job) -> None:
        with self._taken():
            self._note_updates()
            if not self._updates_outside:
                if not self._coord.should_stop():
                    job()
                return
            self._handed_over.append(job)
        poll(lambda: job not in self._handed_over or self._coord.should_stop(), _PATIENCE_SECONDS)
        with self._taken():
            if job in self._handed_over:
                self._handed_over.remove(job)
                if not self._coord.should_stop():
                    job()

    def _note_updates(self) -> None:
        """If optimizers step outside `run`, holding the turn does not keep them still."""
        self._updates_outside = self._updates_outside or bool(stepped_since(self._steps))

    @contextlib.contextmanager
    def _taken(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with self._gate:
                stack.enter_context(self._turn)
            self._holder = threading.current_thread()
            try:
                yield
            finally:
                self._holder = None


def step_rate_writer(step: Tensor, writer: Any) -> Job:
    """Each call writes the steps per second since the one before."""
    last = int(step), time.perf_counter()

    def write() -> None:
        nonlocal last
        before, last = last, (int(step), time.perf_counter())
        if seconds := last[1] - before[1]:
            rate = (last[0] - before[0]) / seconds
            writer.add_summary(scalars({"global_step/sec": rate}), last[0])

    return write
