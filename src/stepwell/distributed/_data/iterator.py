"""Keeps the ranks' data in step, though one may have more batches than another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from stepwell.data._iterator import END, ResumableIterator
from stepwell.data._passes import is_one_shot
from stepwell.distributed._control_group import Answer, control_group


class _Poll(NamedTuple):
    """Where the ranks are in their data, as sums. On a rank, all but `to_go` are 0 or 1."""

    ahead: float  # it has been through its data in the current epoch
    to_go: float  # if not, the batches that it has left, at least
    exhausted: float
    out: float  # it had no batch left in the last epoch


class DistributedIterator(ResumableIterator):
    """An epoch ends when every rank has been through its data. A short rank goes round again.

    Ranks are polled only where an epoch may end, which without a length is after every batch. A
    rank that has a batch does not wait for the answer, since the data cannot have ended.
    """

    def __init__(self, data: Iterable[Any], epochs: int | None, *, resumable: bool) -> None:
        super().__init__(data, epochs, resumable=resumable)
        self._group = control_group("data")
        self._ranks = self._group.size
        self._limit = self._epochs
        # An iterator cannot go round again, so the first to end ends all.
        self._once = any(self._group.gather("the ranks' data", is_one_shot(data)))
        self._epoch = self._quiet = 0  # `_quiet` batches can be drawn before the next poll
        self._answer: Callable[[], Answer] | None = None
        self._exhausted = self._limit == 0
        self._ended = self._owes_batch = False
        self.dropped_batches = False  # whether this rank had more when an iterator ended

    @property
    def finished_epochs(self) -> int:
        self._finish_poll()
        return self._epoch

    @property
    def exhausted(self) -> bool:
        self._finish_poll()
        return self._exhausted

    def next(self) -> Any:
        self._finish_poll()
        if self.returned or self._owes_batch:
            return self._draw_regardless()
        if self._ended:
            return END
        if self._quiet:
            batch = self._draw_regardless()
            self._quiet -= 1
            return batch
        self._epochs = self._limit
        batch = super().next()
        self._start_poll(out=batch is END)
        if batch is END or self._once:
            self._finish_poll()
        if self._ended:
            self.dropped_batches = batch is not END
            return END
        return self._draw_regardless() if batch is END else batch

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._finish_poll()
        super().load_state_dict(state)
        places = self._group.gather("the ranks' data", [self._own_epochs(), self._is_spent()])
        self._epoch = min(epochs for epochs, _ in places)
        self._exhausted = all(spent for _, spent in places)
        self._quiet, self._ended, self._owes_batch = 0, False, False

    def _draw_regardless(self) -> Any:
        self._epochs, self._owes_batch = None, not self._quiet  # a failed fetch may be repeated
        batch = super().next()
        self._owes_batch = False
        return batch

    def _is_spent(self) -> bool:
        self._epochs = self._limit
        return super().exhausted

    def _start_poll(self, *, out: bool) -> None:
        ahead = self._own_epochs() > self._epoch
        length = None if self._length_is_wrong or self._once else self.length
        to_go = length - self._position % length if length else 1
        poll = _Poll(ahead, 0 if ahead else to_go, self._is_spent(), out)
        self._answer = self._group.start("the next batch", poll)

    def _finish_poll(self) -> None:
        if (answer := self._answer) is None:
            return
        self._answer, size = None, self._group.size
        poll = _Poll(*answer().numbers)
        self._ended = poll.out == size or (self._once and poll.out > 0)
        self._exhausted = self._ended or poll.exhausted == size
        if poll.ahead == size or (self._once and self._ended):
            self._epoch += 1
        elif not self._once:
            # The mean is no more than the most, which a sum cannot give.
            self._quiet = int(poll.to_go // (size - poll.ahead)) - 1
