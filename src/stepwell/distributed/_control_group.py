"""The channel for all that the ranks of a synchronous run exchange, but their gradients."""

from __future__ import annotations

import ctypes
import datetime
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from stepwell._compat import process_groups
from stepwell.distributed._gradients.all_reduce import PiggybackScalars, start_adding
from stepwell.distributed._health import failure_detection
from stepwell.distributed._health.progress import progress
from stepwell.errors import ClusterError

_HEADER = 2  # numbers before the caller's: the round's mark, and how many ranks left a note
_ADVICE = "All ranks need the same hooks, and must break and call minimize, save and total alike."


class Answer(NamedTuple):
    numbers: list[float]
    notes: dict[int, Any]  # by rank, in order


class ControlGroup:
    """All ranks of the default process group. Making one is a collective call.

    It has a gloo group of its own, so its rounds neither wait for a GPU nor queue behind gradients.
    """

    def __init__(self, name: str) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.is_chief = self.rank == 0
        self.timeout = process_groups.default_timeout()  # seconds
        failure_detection.start_heartbeat()
        with failure_detection.waiting_for("the other ranks to start"):
            self._group = dist.new_group(
                backend="gloo", timeout=datetime.timedelta(seconds=self.timeout)
            )
        self.prefix = f"stepwell/{name}"
        self.store: Any = process_groups.c10d.PrefixStore(
            self.prefix, process_groups.default_store()
        )
        self._name, self._rounds = name, 0
        progress.rounds[name] = 0
        self._read_notes: list[str] = []

    def start(
        self,
        what: str,
        numbers: Sequence[float] = (),
        note: Any = None,
        *,
        mark: int = 0,
        piggyback: bool = False,
    ) -> Callable[[], Answer]:
        """Begin to add up `numbers` over the ranks. Call the result once, before the next round.

        A `note` is any JSON. It goes through the store, so it suits what is rarely said. `what`
        follows "waiting for" in an error. Ranks that differ in `mark` are out of step. With
        `piggyback`, the numbers travel with the next small reduction of gradients, if one comes.
        """
        key = f"notes/{self._rounds}"
        self._rounds += 1
        read_by_all, self._read_notes = self._read_notes, []  # once all have joined this round
        scalars = PiggybackScalars([mark, note is not None, *numbers])
        PiggybackScalars.waiting = scalars if piggyback else None
        with failure_detection.waiting_for(what):
            if note is not None:
                self.store.append(key, json.dumps([self.rank, note]) + "\n")
            wait = None if piggyback else self._begin(what, scalars.numbers)

        def finish() -> Answer:
            with failure_detection.waiting_for(what):
                if PiggybackScalars.waiting is scalars:
                    PiggybackScalars.waiting = None
                try:
                    sums = scalars.sums or (wait or self._begin(what, scalars.numbers))()
                finally:
                    progress.held_by = None
                lines = self._notes(key, count=int(sums[1]))
                for old in read_by_all if self.is_chief else ():
                    self.store.delete_key(old)
            if sums[0] != mark * self.size:
                raise ClusterError(
                    f"Rank {self.rank} is waiting for {what}, but another rank is elsewhere. "
                    + _ADVICE
                )
            notes = sorted(map(json.loads, lines), key=lambda pair: pair[0])
            return Answer(sums[_HEADER:], dict(notes))

        return finish

    def gather(self, what: str, value: Any) -> list[Any]:
        """Each rank's `value`, which is any JSON. This waits for all."""
        notes = self.start(what, note=value)().notes
        return [notes.get(rank) for rank in range(self.size)]

    def all_arrive(self, place: str, seconds: float) -> bool:
        """Whether all ranks make this call between the same two rounds, within `seconds`.

        It is no round, so it disturbs no rank that is elsewhere.
        """
        key, deadline = f"arrivals/{self._rounds}/{place}", time.monotonic() + seconds
        self.store.add(key, 1)
        while self.store.add(key, 0) < self.size:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def _begin(self, what: str, numbers: list[float]) -> Callable[[], list[float]]:
        def watch() -> None:
            progress.held_by = self._name
            if (missing := failure_detection.missing_rank(self._name)) is not None:
                # Freeing the group would wait out the round's deadline, even as Python exits.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
                raise ClusterError(f"Rank {self.rank} waits for {what}, but {missing}. {_ADVICE}")

        progress.rounds[self._name] += 1
        return start_adding(numbers, self._group, watch)

    def _notes(self, key: str, count: int) -> list[bytes]:
        """The store does not confirm an append, so a rank's note can arrive after its numbers."""
        if not count:
            return []
        deadline = time.monotonic() + self.timeout
        while len(lines := self.store.get(key).splitlines()) < count:
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"Timed out with {len(lines)} of {count} ranks' notes")
            time.sleep(0.001)
        self._read_notes.append(key)
        return list(lines)


_groups: dict[str, tuple[object, ControlGroup]] = {}


def control_group(name: str = "main") -> ControlGroup:
    """The control group of this name. Rounds of different sizes need groups of their own."""
    if name not in _groups or _groups[name][0] is not dist.group.WORLD:
        _groups[name] = dist.group.WORLD, ControlGroup(name)
    return _groups[name][1]
