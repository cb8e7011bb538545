"""The bounded store behind a queue: who waits, for what, and what wakes them."""

from __future__ import annotations

import dataclasses
import itertools
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from stepwell.data._coordinator import Failure
from stepwell.data._waiting import SLICE_SECONDS
from stepwell.errors import CancelledError, OutOfRangeError, StepwellError
from stepwell.v1._queues.philox import Philox

Entry = tuple[Any, int]  # a block of elements that were put together, and a row in it

# How long a reader allows another thread to start the producers.
_PATIENCE_SECONDS = 2.0


@dataclasses.dataclass(eq=False)
class _Offer:
    block: Any
    rows: Sequence[int]  # those not yet admitted


@dataclasses.dataclass(eq=False)
class _Request:
    level: int  # how many entries must be held before it is served


class Buffer:
    """First in, first out. Writers are served in their order of arrival, and so are readers.

    A reader takes its whole batch at once or nothing, so an interrupted one loses no element. For
    a batch larger than the capacity, the buffer stretches while that reader waits.
    """

    def __init__(self, name: str, capacity: int) -> None:
        self.name, self.capacity = name, capacity
        self.producers: list[threading.Thread] | None = None  # None if it has no runner
        self.closed = False
        self._cancelled = False
        self._failure: Failure | None = None
        self._entries: deque[Entry] | list[Entry] = deque()
        self._offers: deque[_Offer] = deque()
        self._requests: deque[_Request] = deque()
        self._lock = threading.RLock()
        self._admitted = threading.Condition(self._lock)
        self._filled = threading.Condition(self._lock)

    def size(self) -> int:
        with self._lock:
            return min(len(self._entries), self.capacity)

    def put(self, block: Any, rows: Sequence[int]) -> None:
        """Add these rows of a block, waiting for room."""
        offer = _Offer(block, rows)
        with self._lock:
            if self.closed:
                raise CancelledError(f"The queue {self.name!r} is closed")
            try:
                self._offers.append(offer)
                self._settle()
                while offer in self._offers and not self._cancelled:
                    if _alone():
                        raise StepwellError(
                            f"The queue {self.name!r} is full, at {self.capacity} elements, and "
                            "there is no other thread to read it. Raise its capacity."
                        )
                    self._admitted.wait(SLICE_SECONDS)
            finally:
                if offer in self._offers:
                    self._offers.remove(offer)
                    self._settle()
            if offer.rows:
                raise CancelledError(f"The queue {self.name!r} was closed while it was full")

    def take(self, count: int, *, or_fewer: bool = False) -> list[Entry]:
        """Remove `count` entries, waiting for them. `or_fewer` accepts the last few."""
        request = _Request(self._level(count) if count else 0)
        with self._lock:
            try:
                self._requests.append(request)
                self._settle()
                self._await(request)
                held = len(self._entries)
                if held >= count or (or_fewer and held):
                    return self._remove(min(count, held))
            finally:
                if request in self._requests:
                    self._requests.remove(request)
                self._settle()
            if self._failure is not None:
                self._failure.throw()
            raise OutOfRangeError(
                f"The queue {self.name!r} is closed and has insufficient elements "
                f"(requested {count}, current size {held})"
            )

    def close(self, *, cancel: bool = False, failure: Failure | None = None) -> None:
        """Refuse new writers, and with `cancel` waiting ones. Readers end with `failure`."""
        with self._lock:
            self.closed = True
            self._failure = self._failure or failure
            if cancel:
                self._cancelled = True
                self._offers.clear()
                self._admitted.notify_all()
            self._settle()

    def reopen(self) -> None:
        """Make a closed buffer as good as new."""
        with self._lock:
            if self.closed:
                self.closed = self._cancelled = False
                self._failure = None
                self._empty()

    def _await(self, request: _Request) -> None:
        last_sign_of_life = time.monotonic()
        while self._requests[0] is not request or not self._can_serve(request):
            if self.producers is None or any(each.is_alive() for each in self.producers):
                last_sign_of_life = time.monotonic()
            if _alone() or time.monotonic() - last_sign_of_life > _PATIENCE_SECONDS:
                fix = (
                    "Enqueue first, or add a QueueRunner and start it."
                    if self.producers is None
                    else "Call start_queue_runners() before reading from it."
                )
                raise StepwellError(
                    f"The queue {self.name!r} holds {len(self._entries)} of the {request.level} "
                    f"elements that this read needs, and no thread is filling it. {fix}"
                )
            self._filled.wait(SLICE_SECONDS)

    def _can_serve(self, request: _Request) -> bool:
        return len(self._entries) >= request.level or (self.closed and not self._offers)

    def _settle(self) -> None:
        """Admit what fits, and wake only those who can now go on."""
        first = self._requests[0] if self._requests else None
        limit = max(self.capacity, first.level if first else 0)
        while self._offers:
            offer, room = self._offers[0], max(limit - len(self._entries), 0)
            admitted, offer.rows = offer.rows[:room], offer.rows[room:]
            self._entries.extend(zip(itertools.repeat(offer.block), admitted))
            if offer.rows:
                break
            self._offers.popleft()
            self._admitted.notify_all()
        if first and self._can_serve(first):
            self._filled.notify_all()

    def _level(self, count: int) -> int:
        return count

    def _remove(self, count: int) -> list[Entry]:
        assert isinstance(self._entries, deque)
        return [self._entries.popleft() for _ in range(count)]

    def _empty(self) -> None:
        self._entries.clear()


class ShuffleBuffer(Buffer):
    """Gives entries at random, and keeps `reserve` of them back until it is closed.

    With `when_full` it draws only from a full buffer, so that timing cannot change the order.
    """

    def __init__(
        self, name: str, capacity: int, reserve: int, random: Philox, *, when_full: bool = False
    ) -> None:
        super().__init__(name, capacity)
        self._entries = []
        self._reserve, self._random = reserve, random
        self._least_level = capacity if when_full else 0

    def _level(self, count: int) -> int:
        return max(count + self._reserve, self._least_level)

    def _remove(self, count: int) -> list[Entry]:
        entries, taken = self._entries, []
        for drawn in self._random.draw(count):
            index = drawn % len(entries)
            entries[index], entries[-1] = entries[-1], entries[index]
            taken.append(entries.pop())
        return taken

    def _empty(self) -> None:
        super()._empty()
        self._random.rewind()


def _alone() -> bool:
    return threading.active_count() == 1
