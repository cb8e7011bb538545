"""Works ahead on threads, and gives the results in order."""

from __future__ import annotations

import os
import queue
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from stepwell.errors import StepwellError

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_END = object()


def prefetched(
    jobs: Generator[_Job, None, None], work: Callable[[_Job], _Result], threads: int, ahead: int
) -> Generator[_Result, None, None]:
    """`map(work, jobs)`. An error takes its turn too. The threads end when this is dropped."""
    if not threads:
        try:
            yield from map(work, jobs)
        finally:
            jobs.close()
        return
    pool = PrefetchPool(jobs, work, threads, ahead)
    stop = weakref.finalize(pool, pool.stop)  # which is also called at exit
    try:
        pool.start()
        while (result := pool.take()) is not _END:
            yield result
    finally:
        stop()


class PrefetchPool(Generic[_Job]):
    """Each thread draws a job, alone, and then works on it beside the others."""

    def __init__(
        self, jobs: Generator[_Job, None, None], work: Callable[[_Job], Any], count: int, ahead: int
    ) -> None:
        self._jobs, self._work = jobs, work
        self._process = os.getpid()
        self._drawing = threading.Lock()
        self._stopped = False
        # SimpleQueue, since `stop` may run inside the garbage collector, where no other is safe.
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._boxes: queue.SimpleQueue[queue.SimpleQueue[tuple[bool, Any]]] = queue.SimpleQueue()
        for _ in range(ahead):
            self._permits.put(None)
        self._threads = [
            threading.Thread(target=self._serve, name="stepwell-records", daemon=True)
            for _ in range(count)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def take(self) -> Any:
        if os.getpid() != self._process:
            raise StepwellError("This loop over records began before a fork. Begin a new one here")
        if self._stopped:
            raise StepwellError("This loop over records has ended, as Python is exiting")
        failed, outcome = self._boxes.get().get()
        if failed:
            raise outcome
        self._permits.put(None)
        return outcome

    def stop(self) -> None:
        if os.getpid() != self._process:
            return
        self._stopped = True
        for _ in self._threads:
            self._permits.put(None)
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                if thread.is_alive():
                    thread.join()

    def _serve(self) -> None:
        while self._serve_one():
            pass
        with self._drawing:
            self._jobs.close()

    def _serve_one(self) -> bool:
        self._permits.get()
        box: queue.SimpleQueue[tuple[bool, Any]] = queue.SimpleQueue()
        try:
            with self._drawing:
                self._boxes.put(box)
                job: Any = _END if self._stopped else next(self._jobs, _END)
            box.put((False, _END if job is _END else self._work(job)))
        except BaseException as error:
            box.put((True, error))
            return False
        return job is not _END
