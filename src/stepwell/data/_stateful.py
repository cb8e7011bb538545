"""Resumes data that keeps its own position, by asking it or its dataset for a `state_dict`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

from stepwell._compat import dataloader, torchdata
from stepwell.data._loaders import LoaderSource
from stepwell.data._parts import TRUSTED, has_state
from stepwell.data._sources import RngState, Source

Data = TypeVar("Data")


def resume_from_state(data: Data) -> Data:
    """Resume a stream quickly from its own `state_dict`, at the price of some examples.

    The state of a shuffled Hugging Face stream leaves out its shuffle buffer, so a session resumes
    it by reading the epoch again up to the saved batch. That is exact, but slow late in a long
    epoch. After this call the stream's state is used instead: each restart skips or repeats up to
    a buffer's worth of examples, and the run no longer has the bits of an undisturbed one.

    Args:
        data: The stream, or a dataset or `StatefulDataLoader` that wraps it.

    Returns:
        `data` itself.

    Raises:
        TypeError: If `data` has no `state_dict` and `load_state_dict`.

    Example:
        >>> stream = sw.data.resume_from_state(stream.shuffle(seed=0))
        >>> session = sw.Session("runs/lm", data=DataLoader(stream, batch_size=8), max_steps=1000)
    """
    if not has_state(data):
        raise TypeError(
            f"resume_from_state needs data with state_dict and load_state_dict, but a "
            f"{type(data).__name__} has none. Pass the stream itself, before it goes into a loader."
        )
    setattr(data, TRUSTED, True)
    return data


class StatefulSource(Source):
    """Asks at saves and between epochs, and replays whatever was drawn since the last answer.

    `state` holds the "answer", with the "position" in the epoch and the "anchor" that go with it.
    """

    kind = "data with a state_dict"

    def __init__(self, inner: Source, owner: Any, *, between_epochs_only: bool = False) -> None:
        super().__init__(inner.data, inner.parts)
        self._inner = inner  # which reads the data
        self._owner = owner  # of the `state_dict`: the data, or its dataset
        self._knows_position = owner  # in mid-epoch
        self._between_epochs_only = between_epochs_only or self.parts.state_is_partial()
        self._is_torchdata = torchdata.is_stateful_loader(owner)
        self._loaded = False  # whether the owner has yet to be given the answer
        self._first_state: dict[str, Any] = {}  # for a return to before the owner was ever asked

    def start(self, epoch: int) -> Iterator[Any]:
        loaded, self._loaded = self._loaded, False
        if loaded:
            with self.preserved():
                self._give_back(between_epochs=True)
        elif not self.state:
            self.refresh(0)
        iterator = self._inner.start(epoch)
        return self._even_if_spent(iterator, epoch) if loaded and epoch else iterator

    def resume(self, epoch: int, position: int, start_rng: RngState) -> Iterator[Any]:
        now = self.rng_state()
        self.rewind(start_rng)
        asked_at = self.state.get("position", 0)
        if not 0 < asked_at <= position:
            self._loaded = True
            iterator = self.start(epoch)
            self.replay(iterator, position, now)
            return iterator
        self._loaded = False
        if isinstance(self._inner, LoaderSource):
            iterator = self._inner.resume(epoch, asked_at, start_rng)
            self._give_back(between_epochs=False)
        else:
            self.parts.set_epoch(epoch)  # first, since it may reset the position
            self._give_back(between_epochs=False)
            iterator = iter(()) if self.state["ended"] else self._reopen()
        self.rewind(self.state["anchor"])
        self.replay(iterator, position - asked_at, now)
        return iterator

    def refresh(self, position: int) -> None:
        if self._loaded or (self.state and self.state["position"] == position):
            return
        if position and self._between_epochs_only:
            return
        asked_before = bool(self.state)
        if self._is_torchdata and not asked_before and not position:
            # Asked before its first loop, it would start that loop and draw its seeds.
            dataset = self._owner.dataset
            answer = {"dataset": self._ask(dataset) if has_state(dataset) else None}
        else:
            answer = {"keeper": self._ask(self._knows_position if position else self._owner)}
        # A short last batch has already run the dataset to its end, where many reset themselves.
        if position and self._is_torchdata and torchdata.a_worker_has_ended(answer["keeper"]):
            return  # torchdata would read that worker's share again; the last answer still serves
        ended = self._owner is not self.data and dataloader.stream_has_ended(self._inner.iterator)
        self.state = {
            "answer": answer,
            "position": position,
            "anchor": self.rng_state() if position else {},
            "ended": ended,
        }
        if not position and not asked_before:
            self._first_state = self.state

    def load(self, state: dict[str, Any]) -> None:
        self._inner.load({})
        self.state = state or self._first_state
        self._loaded = bool(self.state)

    def adapt(self) -> None:
        if self._is_torchdata:  # which refuses another worker count; others may cope
            self.load({})

    def finish(self) -> None:
        self._inner.finish()
        self.state = self.state | {"position": -1}
        self.refresh(0)

    def close(self) -> None:
        self._inner.close()
        self._loaded = bool(self.state)

    def _reopen(self) -> Iterator[Any]:
        return self._inner.open()

    def _ask(self, owner: Any) -> Any:
        with self.preserved():
            return copy.deepcopy(owner.state_dict())

    def _give_back(self, between_epochs: bool) -> None:
        answer = copy.deepcopy(self.state.get("answer", {}))
        if answer.get("dataset") is not None:
            self._owner.dataset.load_state_dict(answer["dataset"])
        if "keeper" in answer:
            rebuild = between_epochs and self._is_torchdata
            if rebuild and self._owner.persistent_workers:
                torchdata.begin_again(self._owner, answer["keeper"])
            self._owner.load_state_dict(answer["keeper"])
            if rebuild:
                self._owner.state_dict()  # rebuilds the old loop now, so `iter` draws as usual

    def _even_if_spent(self, iterator: Iterator[Any], epoch: int) -> Iterator[Any]:
        """Given the state of a finished epoch, some loaders first finish it again."""
        for batch in itertools.islice(iterator, 1):
            yield batch
            yield from iterator
            return
        yield from self._inner.start(epoch)


class PreparedSource(StatefulSource):
    """A `StatefulDataLoader` inside accelerate's wrapper, which reads one batch ahead of it."""

    def __init__(self, inner: Source, loader: Any) -> None:
        super().__init__(inner, loader)
        self._knows_position = self.data

    def refresh(self, position: int) -> None:
        if not (position and self.data.end_of_dataloader):  # or its state is the next epoch's
            super().refresh(position)

    def _reopen(self) -> Iterator[Any]:
        """The wrapper draws its seeds at the first batch, so take that before training goes on."""
        iterator = super()._reopen()
        return itertools.chain(list(itertools.islice(iterator, 1)), iterator)
