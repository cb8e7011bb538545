"""The threads that keep a queue filled."""

from __future__ import annotations

import atexit
import logging
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from stepwell.data._coordinator import Coordinator, Failure, exception_types
from stepwell.data._waiting import poll
from stepwell.errors import CancelledError, OutOfRangeError
from stepwell.v1._queues.ops import evaluate
from stepwell.v1._queues.queue import Queue

_log = logging.getLogger("stepwell")
_EXIT_SECONDS = 2.0
_started: weakref.WeakSet[QueueRunner] = weakref.WeakSet()


class _Producer(threading.Thread):
    runner: QueueRunner


class QueueRunner:
    """Repeats each of `enqueue_ops` in a thread of its own, and closes the queue when all end.

    An op ends by raising one of `queue_closed_exception_types`, by default `OutOfRangeError`. Any
    other error goes to the coordinator, and to whoever reads the queue past its last element.
    """

    def __init__(
        self,
        queue: Queue | None = None,
        enqueue_ops: Iterable[Any] | None = None,
        close_op: Any = None,
        cancel_op: Any = None,
        queue_closed_exception_types: tuple[type[BaseException], ...] | None = None,
        queue_runner_def: None = None,
        import_scope: None = None,
    ) -> None:
        if queue_runner_def is not None:
            raise ValueError("queue_runner_def names ops in a graph; give queue and enqueue_ops")
        ops = [] if enqueue_ops is None else list(enqueue_ops)
        if not isinstance(queue, Queue) or not ops:
            raise ValueError(f"Must provide queue and enqueue_ops, got {queue!r} and {ops!r}")
        if not all(callable(op) or isinstance(op, list | tuple) for op in ops):
            raise TypeError(f"enqueue_ops must be ops or other callables, got {ops!r}")
        types = queue_closed_exception_types
        if types == ():
            raise TypeError("queue_closed_exception_types must not be empty")
        self._closed_types = exception_types(
            "queue_closed_exception_types", (OutOfRangeError,) if types is None else types
        )
        self._queue, self._buffer, self._enqueue_ops = queue, queue._buffer, ops
        self._close_op = queue.close() if close_op is None else close_op
        self._cancel_op = queue.close(True) if cancel_op is None else cancel_op
        self._lock = threading.Lock()
        self._unfinished = 0
        self._closer: threading.Thread | None = None
        self._errors: list[BaseException] = []
        self._rewinds: set[Callable[[], None]] = set()
        self._buffer.producers = self._buffer.producers or []

    @property
    def queue(self) -> Queue:
        return self._queue

    @property
    def name(self) -> str:
        return self._queue.name

    @property
    def enqueue_ops(self) -> list[Any]:
        return self._enqueue_ops

    @property
    def close_op(self) -> Any:
        return self._close_op

    @property
    def cancel_op(self) -> Any:
        return self._cancel_op

    @property
    def queue_closed_exception_types(self) -> tuple[type[BaseException], ...]:
        return self._closed_types

    @property
    def exceptions_raised(self) -> list[BaseException]:
        """The errors of threads that had no coordinator."""
        return self._errors

    def create_threads(
        self,
        sess: object,
        coord: Coordinator | None = None,
        daemon: bool = False,
        start: bool = False,
    ) -> list[threading.Thread]:
        """A thread for each op, and with `coord` one that cancels the queue at a stop.

        There are none if they exist already. After a stop the input begins again, as it did in a
        new session. `sess` is not needed, and may be None.
        """
        if not isinstance(coord, Coordinator | None):
            raise TypeError(f"coord must be a Coordinator or None, got {coord!r}")
        with self._lock:
            if self._unfinished or (self._closer is not None and self._closer.is_alive()):
                return []
            if self._closer is not None:
                self._buffer.reopen()
                for rewind in self._rewinds:
                    rewind()
            elif self._buffer.closed:
                return []
            self._unfinished, self._errors, self._closer = len(self._enqueue_ops), [], None
            prefix = f"QueueRunnerThread-{self.name}"
            threads: list[threading.Thread] = []
            for i, op in enumerate(self._enqueue_ops):
                producer = _Producer(None, self._fill, f"{prefix}-{i}", (op, coord), daemon=daemon)
                producer.runner = self
                threads.append(producer)
            others = [t for t in self._buffer.producers or () if t.is_alive() or t.ident is None]
            self._buffer.producers = others + threads
            if coord is not None:
                name = f"{prefix}-close_on_stop"
                self._closer = threading.Thread(None, self._cancel, name, (coord,), daemon=daemon)
                threads.append(self._closer)
                for thread in threads:
                    coord.register_thread(thread)
            _started.add(self)
        for thread in threads if start else ():
            thread.start()
        return threads

    def _fill(self, op: Any, coord: Coordinator | None) -> None:
        exhausted = False
        try:
            while coord is None or not coord.should_stop():
                evaluate(op)
        except self._closed_types:
            exhausted = True
        except BaseException as error:
            self._report(error, coord)
        finally:
            with self._lock:
                self._unfinished -= 1
                last = not self._unfinished
        # After a stop the closing is left to `_cancel`, which knows whether an error caused it.
        if exhausted and last and not (coord is not None and coord.should_stop()):
            self._close_with(self._close_op, coord)

    def _cancel(self, coord: Coordinator) -> None:
        coord.wait_for_stop()
        if coord._failure is not None:
            self._buffer.close(cancel=True, failure=coord._failure)
        self._close_with(self._cancel_op, coord)

    def _close_with(self, op: Any, coord: Coordinator | None) -> None:
        try:
            evaluate(op)
        except Exception as error:
            self._report(error, coord)

    def _report(self, error: BaseException, coord: Coordinator | None) -> None:
        cancelled = isinstance(error, CancelledError) and self._buffer.closed
        failure = None if cancelled else Failure(error)
        if coord is None:
            if not (cancelled and self._errors):  # else only the result of the first error
                self._errors.append(error)
            if not cancelled:
                _log.error("A thread that fills %r failed: %r", self.name, error)
        elif not coord.should_stop():
            coord.request_stop(error)
            failure = None if cancelled else coord._failure
        elif cancelled:
            return
        else:
            failure = coord._failure
        self._buffer.close(cancel=True, failure=failure)


def on_restart(rewind: Callable[[], None]) -> None:
    """Have `rewind` called if the runner whose thread this is starts again."""
    thread = threading.current_thread()
    if isinstance(thread, _Producer):
        thread.runner._rewinds.add(rewind)


@atexit.register
def _end_producers() -> None:
    """A daemon thread that is inside torch when Python ends aborts the process."""
    buffers = [runner._buffer for runner in _started]
    for buffer in buffers:
        buffer.close(cancel=True)
    threads = [thread for buffer in buffers for thread in buffer.producers or ()]
    poll(lambda: not any(thread.is_alive() for thread in threads), _EXIT_SECONDS)
