"""Stops a group of threads together, and carries the first error to the thread that joins them."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from stepwell._arguments import number
from stepwell.data._waiting import poll, wait
from stepwell.errors import OutOfRangeError, StepwellError

_log = logging.getLogger("stepwell")


class Failure:
    """An error with the traceback that it first had, which each raise would otherwise add to."""

    def __init__(self, error: BaseException) -> None:
        self._error, self._traceback = error, error.__traceback__

    def throw(self) -> NoReturn:
        raise self._error.with_traceback(self._traceback)


class Coordinator:
    """Lets any of a group of threads ask all of them to stop, and carries its error to `join`.

    Args:
        clean_stop_exception_types: The errors that mean only a stop, and are not raised again. By
            default that is `OutOfRangeError`.

    Example:
        >>> coordinator = sw.data.Coordinator()
        >>> thread = threading.Thread(target=coordinator.wait_for_stop)
        >>> thread.start()
        >>> coordinator.request_stop()
        >>> coordinator.join([thread])
    """

    def __init__(
        self, clean_stop_exception_types: Iterable[type[BaseException]] | None = None
    ) -> None:
        given = clean_stop_exception_types
        self._clean_types = exception_types(
            "clean_stop_exception_types", (OutOfRangeError,) if given is None else given
        )
        self._lock = threading.RLock()  # a signal handler may ask for a stop
        self._stop = threading.Event()
        self._failure: Failure | None = None
        self._threads: set[threading.Thread] = set()
        self._joined = False

    @property
    def joined(self) -> bool:
        """Whether `join` has finished."""
        return self._joined

    def request_stop(self, ex: BaseException | tuple[Any, ...] | None = None) -> None:
        """Ask the threads to stop.

        Args:
            ex: An error, or `sys.exc_info()`. `join` raises that of the first request. After `join`
                nothing else would report it, so it is raised here.
        """
        error = ex[1] if isinstance(ex, tuple) and len(ex) == 3 else ex
        if error is not None and not isinstance(error, BaseException):
            error = ValueError(f"ex must be an exception or sys.exc_info(), got {ex!r}")
        if isinstance(error, self._clean_types):
            error = None
        with self._lock:
            if self._joined and error is not None:
                raise error
            if not self._stop.is_set():
                self._failure = None if error is None else Failure(error)
                self._stop.set()

    def clear_stop(self) -> None:
        """Forget the stop and its error, so that the coordinator can be used again."""
        with self._lock:
            self._joined, self._failure = False, None
            self._stop.clear()

    def should_stop(self) -> bool:
        """Whether a stop has been asked for."""
        return self._stop.is_set()

    @contextlib.contextmanager
    def stop_on_exception(self) -> Iterator[None]:
        """Pass any exception in the block to `request_stop`."""
        try:
            yield
        except BaseException as error:
            self.request_stop(error)

    def wait_for_stop(self, timeout: float | None = None) -> bool:
        """Wait for a stop, and return whether one came.

        Args:
            timeout: The most seconds to wait. By default there is no limit.
        """
        return wait(self._stop.wait, timeout)

    def register_thread(self, thread: threading.Thread) -> None:
        """Have `join` wait for one more thread.

        Args:
            thread: The thread.
        """
        with self._lock:
            self._threads.add(thread)

    def join(
        self,
        threads: Iterable[threading.Thread] | None = None,
        stop_grace_period_secs: float = 120,
        ignore_live_threads: bool = False,
    ) -> None:
        """Wait for the threads to end, and then raise the first error that any of them reported.

        Args:
            threads: Threads to wait for, besides the registered ones.
            stop_grace_period_secs: How long the threads may take to end after a stop.
            ignore_live_threads: Whether to return although some have outlasted that time.

        Raises:
            StepwellError: If a thread outlasts the grace period, and is not ignored.
        """
        grace = number("stop_grace_period_secs", stop_grace_period_secs, finite=False)
        given = set(threads or ())

        def live() -> list[str]:
            with self._lock:
                others = (given | self._threads) - {threading.current_thread()}
            return sorted(thread.name for thread in others if thread.is_alive())

        poll(lambda: self.should_stop() or not live())
        poll(lambda: not live(), grace)
        stragglers = live()
        with self._lock:
            self._joined, self._threads = True, set()
        self.raise_requested_exception()
        if stragglers:
            message = f"Coordinator stopped with threads still running: {' '.join(stragglers)}"
            if not ignore_live_threads:
                raise StepwellError(message)
            _log.info(message)

    def raise_requested_exception(self) -> None:
        """Raise the error that was given to `request_stop`, if there is one."""
        if (failure := self._failure) is not None:
            failure.throw()


class LooperThread(threading.Thread):
    """Calls `target`, or `run_loop`, at each interval until a stop; without one, back to back."""

    def __init__(
        self,
        coord: Coordinator,
        timer_interval_secs: float | None,
        target: Callable[..., object] | None = None,
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(coord, Coordinator):
            raise ValueError(f"coord must be a Coordinator, got {coord!r}")
        if target is None and (args or kwargs):
            raise ValueError("args and kwargs need a target to be passed to")
        if target is not None and not callable(target):
            raise TypeError(f"target must be callable, got {target!r}")
        super().__init__(daemon=True)
        self._coord = coord
        interval = 0 if timer_interval_secs is None else timer_interval_secs
        self._interval = number("timer_interval_secs", interval, at_least=0)
        self._job = target, tuple(args or ()), dict(kwargs or {})
        coord.register_thread(self)

    @staticmethod
    def loop(
        coord: Coordinator,
        timer_interval_secs: float | None,
        target: Callable[..., object],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> LooperThread:
        """Make a `LooperThread` and start it."""
        thread = LooperThread(coord, timer_interval_secs, target, args, kwargs)
        thread.start()
        return thread

    def run(self) -> None:
        with self._coord.stop_on_exception():
            self.start_loop()
            due = time.monotonic()
            while not self._coord.wait_for_stop(due - time.monotonic()):
                due += self._interval
                self.run_loop()
            self.stop_loop()

    def start_loop(self) -> None:
        """Called first, in the thread."""

    def run_loop(self) -> None:
        """Called at each interval."""
        target, args, kwargs = self._job
        if target is not None:
            target(*args, **kwargs)

    def stop_loop(self) -> None:
        """Called after a stop, unless this thread has raised."""


def exception_types(name: str, types: Any) -> tuple[type[BaseException], ...]:
    found = tuple(types) if isinstance(types, Iterable) else (None,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in found):
        raise TypeError(f"{name} must be a tuple of exception classes, got {types!r}")
    return found
