"""How to get back into the middle of an epoch: by replay, unless the data allows better."""

from __future__ import annotations

import contextlib
import itertools
import time
import types
import warnings
from collections.abc import Iterator
from typing import Any

from stepwell._compat import dataloader
from stepwell._logging import log_line
from stepwell._rng import state as rng
from stepwell.data._epochs import setters_in_workers
from stepwell.data._parts import Parts, has_state, length_of
from stepwell.data._passes import begin_pass, tally_of

RngState = dict[str, Any]  # the global generators and the data's own at one moment
_SLOW_REPLAY_S = 10


class Source:
    """Any iterable. It is resumed by reading the epoch again from the generators at its start."""

    kind = "an iterable"

    def __init__(self, data: Any, parts: Parts) -> None:
        self.data = data
        self.parts = parts
        # All else that `resume` needs, as a savable tree. It is replaced and never changed, so
        # that a mark can keep it for nothing.
        self.state: dict[str, Any] = {}
        self.iterator: Any = None
        self._said: set[str] = set()
        # Loaders whose workers keep a copy of the dataset that `set_epoch` does not reach.
        self._stale_loaders = [
            loader
            for loader in parts.loaders
            if loader.persistent_workers and setters_in_workers(loader.dataset)
        ]

    def describe(self) -> dict[str, Any]:
        """What must stay the same for a saved position to mean the same."""
        description: dict[str, Any] = {"kind of data": self.kind}
        for loader in self.parts.loaders[:1]:
            description["worker count"] = loader.num_workers
            if loader.num_workers:
                description["value of persistent_workers"] = loader.persistent_workers
            description["batch size"] = getattr(loader.batch_sampler, "batch_size", None)
            description["number of samples"] = length_of(loader.dataset)
        return description

    def check(self) -> None:
        """Warn of what is known from the start to stand in the way of an exact resume."""
        for path in self.parts.unsavable:
            self.warn(f"data{path} is a random.SystemRandom, which has no state to save")
        if any(ld.num_workers > 1 and not ld.in_order for ld in self.parts.loaders):
            self.warn(
                "with in_order=False the order of batches depends on timing, so some may be "
                "repeated or missed"
            )

    def warn(self, reason: str) -> None:
        self.say_once(f"The data may not resume exactly: {reason}.")

    def say_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            warnings.warn(warning, stacklevel=2)

    def length(self) -> int | None:
        with self.preserved():  # some samplers count by sampling
            return length_of(self.data)

    def rng_state(self) -> RngState:
        return {
            "global": rng.to_state(rng.capture()),
            "own": self.parts.generator_states(),
        }

    def rewind(self, start_rng: RngState) -> None:
        if start_rng:
            rng.restore(start_rng["global"])
            self.parts.restore_generators(start_rng["own"])

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        own = self.parts.generator_states()
        try:
            with rng.preserved():
                yield
        finally:
            self.parts.restore_generators(own)

    def start(self, epoch: int) -> Iterator[Any]:
        """Begin an epoch, drawing from the generators what a bare loop would."""
        self.parts.set_epoch(epoch)
        for loader in self._stale_loaders:
            if not has_state(loader):
                dataloader.end_persistent_workers(loader)  # new ones copy the dataset as it is now
            elif epoch:
                self.say_once(
                    "set_epoch does not reach the dataset's copies in the persistent workers of "
                    f"{type(loader).__name__}, so epochs may repeat. Set persistent_workers=False."
                )
        return self.open()

    def open(self) -> Iterator[Any]:
        self.iterator = begin_pass(self.data)
        return self.iterator  # type: ignore[no-any-return]

    def resume(self, epoch: int, position: int, start_rng: RngState) -> Iterator[Any]:
        """The rest of an epoch that began at `start_rng`. The caller puts the generators back."""
        kept = [loader for loader in self.parts.loaders if loader not in self._stale_loaders]
        if epoch and any(loader.persistent_workers for loader in kept):
            self.warn(
                f"{type(self.data).__name__} has persistent workers whose generators cannot be "
                "reached. Pass the DataLoader itself, or set persistent_workers=False"
            )
        now = self.rng_state()
        self.rewind(start_rng)
        iterator = self.start(epoch)
        self.replay(iterator, position, now)
        return iterator

    def replay(self, iterator: Iterator[Any], count: int, now: RngState) -> None:
        """Drop batches, and see whether they drew from a generator that training draws from."""
        drop(iterator, min(count, 1))  # the first finds the generators as they really were
        before = self.rng_state()
        self._drop_and_report(iterator, max(count - 1, 0))
        drawn = rng.changes(self.rng_state()["global"], before["global"])
        for name in rng.changes(drawn, now["global"]):
            self.warn(
                f"it draws from the global {name} generator in mid-epoch, between other draws "
                "that cannot be repeated. If that decides the order of samples, the rest of this "
                "epoch differs. Give the sampler or dataset a generator of its own"
            )

    def _drop_and_report(self, iterator: Iterator[Any], count: int) -> None:
        """Say so if this is slow, since a run that replays looks as if it hung."""
        began, dropped = time.monotonic(), 0
        for dropped, _ in enumerate(itertools.islice(iterator, count), 1):
            if (seconds := time.monotonic() - began) > _SLOW_REPLAY_S:
                advice = (
                    "sw.data.resume_from_state(stream) is quick, but loses the shuffle buffer."
                    if self.parts.state_is_partial()
                    else "Data with a state_dict, such as a StatefulDataLoader, needs no replay."
                )
                log_line(
                    f"To resume exactly, {count + 1:,} batches of this epoch are being read again, "
                    f"which takes about {seconds * count / dropped:,.0f} s. {advice}"
                )
                break
        drop(iterator, count - dropped)

    def refresh(self, position: int) -> None:
        """Bring `state` up to date, where that costs too much to do at every batch."""

    def load(self, state: dict[str, Any]) -> None:
        self.state = state

    def adapt(self) -> None:
        """The data has changed since `state` was saved: drop what may no longer fit."""
        self.load({})

    def finish(self) -> None:
        """The epoch's iterator has stopped."""
        self.iterator = None

    def close(self) -> None:
        iterator, self.iterator = self.iterator, None
        dataloader.end_workers(iterator)
        for loader in self.parts.loaders:
            dataloader.end_persistent_workers(loader)
        if isinstance(iterator, types.GeneratorType):
            with contextlib.suppress(RuntimeError):  # from torch's SIGCHLD handler
                iterator.close()


class IndexedSource(Source):
    """Data whose loop gives `data[0]`, `data[1]` and so on, which is resumed by index."""

    kind = "a sequence"

    def describe(self) -> dict[str, Any]:
        return {"kind of data": self.kind, "number of samples": self.length()}

    def resume(self, epoch: int, position: int, start_rng: RngState) -> Iterator[Any]:
        self.rewind(start_rng)
        self.parts.set_epoch(epoch)
        return self._items_from(position)

    def _items_from(self, position: int) -> Iterator[Any]:
        with contextlib.suppress(IndexError):  # which is what ends Python's own loop
            yield from map(self.data.__getitem__, itertools.count(position))


class SequenceSource(IndexedSource):
    """A list or the like. It draws nothing, so even an epoch of one batch costs little."""

    def length(self) -> int:
        return len(self.data)

    def rng_state(self) -> RngState:
        return {}


class IteratorSource(Source):
    """Data that can be read only once, and so can only be wound forwards."""

    kind = "an iterator"

    def __init__(self, data: Any, parts: Parts) -> None:
        super().__init__(data, parts)
        self._tally = tally_of(data)
        self._offset = 0  # the batches that earlier sessions drew for other runs
        self._has_drawn = False
        self._is_saved = False

    def check(self) -> None:
        super().check()
        self._is_saved = True

    def start(self, epoch: int) -> Iterator[Any]:
        if self._has_drawn:
            self._warn_of_no_way_back()
        elif self._tally.drawn and self._is_saved:
            self.warn(
                "this iterator has already fed another session. After a restart that one is "
                "finished and reads nothing, so this one would get other batches. Give each "
                "session data of its own, or pass the DataLoader itself"
            )
        self._offset = self._tally.drawn
        return map(self._count, self.data)

    def resume(self, epoch: int, position: int, start_rng: RngState) -> Iterator[Any]:
        iterator, drawn = map(self._count, self.data), self._tally.drawn - self._offset
        if position < drawn:
            self._warn_of_no_way_back()
        elif position > drawn:
            now = self.rng_state()
            if not drawn:
                self.rewind(start_rng)
            self.replay(iterator, position - drawn, now)
        return iterator

    def _count(self, batch: Any) -> Any:
        self._tally.drawn += 1
        self._has_drawn = True
        return batch

    def _warn_of_no_way_back(self) -> None:
        self.warn("an iterator cannot go back, so it goes on from where it is. Pass an iterable")


def drop(iterator: Iterator[Any], count: int) -> None:
    next(itertools.islice(iterator, count, count), None)
