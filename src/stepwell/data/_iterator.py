"""Draws batches from the user's data, epoch after epoch, just as a bare loop would."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from stepwell._rng import state as rng
from stepwell.data._choice import source_for
from stepwell.data._passes import is_one_shot
from stepwell.data._sources import IteratorSource, RngState, SequenceSource
from stepwell.errors import StepwellError

END = object()
_RANKS = "number of ranks"


class ResumableIterator:
    """The batches of all epochs, with a position that can be saved.

    It never reads ahead, since that would change the order of random draws. Only with `resumable`
    does it keep track of its workers' generators and ask for `state_dict`s.
    """

    def __init__(self, data: Iterable[Any], epochs: int | None, *, resumable: bool = False) -> None:
        if not hasattr(data, "__iter__") and not hasattr(data, "__getitem__"):
            raise TypeError(f"data must be a DataLoader or another iterable, got {data!r}")
        if is_one_shot(data) and epochs is not None and epochs > 1:
            raise ValueError(
                f"epochs={epochs} needs data that can be read again, but {data!r} is an iterator. "
                "Pass a list, a DataLoader or another iterable."
            )
        self._source = source_for(data, resumable)
        self._epochs = 1 if is_one_shot(data) and epochs is None else epochs
        # An iterator that seemed to start over may turn out to have only one pass.
        self._ends_by_itself = isinstance(data, Iterator) and epochs is None
        self._iterator: Iterator[Any] | None = None
        self._passes = 0  # epochs read until their iterator stopped
        self._position = 0  # batches drawn in the pass after those
        self._epoch_start_rng: RngState = {}  # the generators as that pass began
        self._failed = False  # whether the last fetch raised
        self._mark: tuple[tuple[Any, ...], rng.Snapshot | None] | None = None
        self._length_is_wrong = False
        self._ranks = 1
        self.returned = False  # whether the next batch is one that was given back
        self.length = self._source.length()
        self.may_draw = not isinstance(self._source, SequenceSource)  # from a global generator
        self.can_rewind = not isinstance(self._source, IteratorSource)
        if resumable:
            self._source.check()

    def _own_epochs(self) -> int:
        """Where the data has a length, an epoch is over once its last batch is drawn."""
        return self._passes + (0 < self._position == self.length)

    if TYPE_CHECKING:

        @property
        def finished_epochs(self) -> int: ...

    else:  # one call, not two, in every step
        finished_epochs = property(_own_epochs)

    @property
    def exhausted(self) -> bool:
        """Whether the last epoch is known to be over, without asking for another batch."""
        finished = self._passes if self._length_is_wrong else self._own_epochs()
        return self._epochs is not None and finished >= self._epochs

    def next(self) -> Any:
        """The next batch, or END after the last epoch."""
        while self._epochs is None or self._passes < self._epochs:
            source_state = None
            try:
                if self._iterator is None:
                    if self._own_epochs() == self._epochs and not self._length_is_wrong:
                        break
                    if self._failed:
                        self.close()
                    self._iterator = self._resume() if self._position else self._start()
                source_state = self._source.state
                batch = next(self._iterator, END)
            except BaseException:
                self._fail(source_state)
                raise
            if batch is not END:
                self._position += 1
                return batch
            self._finish()
        return END

    def give_back(self, batch: Any) -> None:
        """Have `next` return once more the batch that it returned last."""
        rest = self._iterator

        def once() -> Iterator[Any]:
            self._iterator, self.returned = rest, False
            yield batch

        self._iterator, self.returned = once(), True
        self._position -= 1

    def state_dict(self) -> dict[str, Any]:
        """The position of the data consumed. The global generators are not part of it."""
        if self.returned and self._mark is not None:  # the source is a batch further on
            return self._to_state(self._mark[0])
        if not self._failed and (self._iterator is not None or not self._position):
            self._source.refresh(self._position)
        return self._to_state(self._place())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position. The data is not read until the next batch is asked for."""
        self.close()
        source = self._source
        self._passes, self._position = state["passes"], state["position"]
        self._epoch_start_rng, self._length_is_wrong = state["anchor"], state["length_is_wrong"]
        self._mark = None
        source.parts.restore_generators(state["generators"])
        then, now = {_RANKS: 1} | state["data"], self._describe()
        changed = [name for name in now if name in then and then[name] != now[name]]
        source.load({} if "kind of data" in changed else state["memo"])
        if not changed:
            self.length = state["length"] if self._position else source.length()
            return
        source.warn(
            ", and ".join(f"the {n} was {then[n]} and is now {now[n]}" for n in changed)
            + " since the run was saved"
        )
        self.length = source.length()
        if 0 < self._position == state["length"]:
            self._passes, self._position = self._passes + 1, 0
        else:  # keep the samples consumed
            sizes: list[Any] = [each.get("batch size") for each in (then, now)]
            before, after = sizes if all(sizes) else (1, 1)
            self._position = self._position * before * then[_RANKS] // (after * self._ranks)
        source.adapt()

    def mark(self, *, generators: bool = True) -> None:
        """Remember this moment for `marked_state`, cheaply: without `generators`, more so."""
        self._mark = self._place(), rng.capture() if generators else None

    def marked_state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The iterator's state, and that of the global generators, at the last mark."""
        place, snapshot = self._mark or (None, None)
        state = self.state_dict() if place is None else self._to_state(place)
        return state, rng.to_state(snapshot or rng.capture())

    def preserved(self) -> contextlib.AbstractContextManager[None]:
        """Whatever is drawn in this block, the data's and the global generators go on as before."""
        return self._source.preserved()

    def restart(self) -> None:
        """Have new workers go on from the last batch consumed."""
        self.close()

    def close(self) -> None:
        """End the workers. The position stays."""
        self._source.close()
        self._iterator, self._failed, self.returned = None, False, False

    def _start(self) -> Iterator[Any]:
        source = self._source
        self._epoch_start_rng = source.rng_state()
        iterator = source.start(self._passes)
        self.length = source.length()
        return iterator

    def _resume(self) -> Iterator[Any]:
        source = self._source
        with source.preserved():
            iterator = source.resume(self._passes, self._position, self._epoch_start_rng)
        saved, self.length = self.length, source.length()
        if saved != self.length:
            source.warn(f"an epoch had {saved} batches when the run was saved, not {self.length}")
        return iterator

    def _finish(self) -> None:
        if self._position == 0:
            self._iterator = None
            if self._passes and self._ends_by_itself:
                self._epochs = self._passes
                return
            raise StepwellError(
                f"data gave no batch in epoch {self._passes}. Is it empty, smaller than one "
                "batch with drop_last=True, or readable only once?"
            )
        self._length_is_wrong = self._position != self.length
        self._source.finish()
        self._iterator, self._position, self._epoch_start_rng = None, 0, {}
        self._passes += 1

    def _fail(self, source_state: dict[str, Any] | None) -> None:
        """Leave the position as it was before the fetch, which the next call will repeat."""
        self._iterator, self._failed = None, True
        if source_state is not None:
            self._source.state = source_state
        if not self._position:  # the epoch will begin again, and draw its seeds again
            self._source.rewind(self._epoch_start_rng)

    def _place(self) -> tuple[Any, ...]:
        source = self._source
        return (
            self._passes,
            self._position,
            self.length,
            self._length_is_wrong,
            self._epoch_start_rng,
            source.parts.generator_states() if self.may_draw else {},
            source.state,
        )

    def _to_state(self, place: tuple[Any, ...]) -> dict[str, Any]:
        names = ("passes", "position", "length", "length_is_wrong", "anchor", "generators", "memo")
        return dict(zip(names, place, strict=True), data=self._describe())

    def _describe(self) -> dict[str, Any]:
        return self._source.describe() | {_RANKS: self._ranks}
