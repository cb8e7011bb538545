"""Resumes a TFRecordDataset in a session, by noting the position that goes with each batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stepwell.data import _workers
from stepwell.data._loaders import LoaderSource
from stepwell.data._parts import Parts
from stepwell.data._records._dataset import TFRecordDataset
from stepwell.data._records._order import Position
from stepwell.data._sources import RngState, Source

_OWN_LOOP = ("__iter__", "set_epoch", "state_dict", "load_state_dict")


def is_records(dataset: Any) -> bool:
    """Whether each item of its loop is one batch of a TFRecordDataset."""
    return isinstance(dataset, TFRecordDataset) and all(
        getattr(type(dataset), name) is getattr(TFRecordDataset, name) for name in _OWN_LOOP
    )


class RecordSource(Source):
    """The dataset itself, or a loader without workers. `state` holds "place" and "settings"."""

    def __init__(self, data: Any, parts: Parts) -> None:
        super().__init__(data, parts)
        self.kind = "a TFRecordDataset"
        self._dataset: TFRecordDataset = data if is_records(data) else data.dataset

    def describe(self) -> dict[str, Any]:
        return super().describe() | self._dataset._settings()

    def start(self, epoch: int) -> Iterator[Any]:
        self._aim(epoch, 0)
        return map(self._noted, self.open())

    def resume(self, epoch: int, position: int, start_rng: RngState) -> Iterator[Any]:
        self.rewind(start_rng)
        self._aim(epoch, position)
        return map(self._noted, self.open())

    def adapt(self) -> None:
        kept = self.state.get("settings") == self._dataset._settings()
        self.load(
            {key: self.state[key] for key in ("place", "settings") if kept and key in self.state}
        )

    def _aim(self, epoch: int, batches: int) -> None:
        place = Position(*self.state.get("place", ()))
        # Without a place that fits, the batches are passed over from the start, though not parsed.
        self._dataset.set_epoch(epoch)
        self._dataset._passes.go_to(epoch, place if place.batches == batches else Position(batches))
        self.state = self.state | {"settings": self._dataset._settings()}

    def _noted(self, batch: Any) -> Any:
        if (cursor := self._dataset._cursor) is not None:
            self._note(cursor.position)
        return batch

    def _note(self, place: Any) -> None:
        self.state = self.state | {"place": list(place)}


class RecordLoaderSource(RecordSource, LoaderSource):
    """A loader with workers. Their generators are kept as those of a map-style loader are."""

    def __init__(self, data: DataLoader[Any], parts: Parts) -> None:
        super().__init__(data, parts)
        self.streams = False

    def check(self) -> None:
        Source.check(self)

    def start(self, epoch: int) -> Iterator[Any]:
        self._aim(epoch, 0)
        return LoaderSource.start(self, epoch)

    def resume(self, epoch: int, position: int, start_rng: RngState) -> Iterator[Any]:
        self._aim(epoch, position)
        return LoaderSource.resume(self, epoch, position, start_rng)

    def _start_workers(self, twin: DataLoader[Any], birth: dict[str, Any]) -> None:
        aim = self._dataset._passes.upcoming(None)
        super()._start_workers(twin, birth)
        self._dataset._passes.go_to(*aim)

    def _receive(self, report: _workers.Report) -> tuple[Any, ...]:
        for place, batch in super()._receive(report):
            self._note(place)
            return (batch,)
        return ()

    def _twin_dataset(self, reborn: bool) -> Any:
        return _PlacedBatches(self.data, self.state["workers"], reborn)


class _PlacedBatches(_workers.InWorker, IterableDataset[_workers.Report]):
    """Sends with each batch the position and the generators as they are after it."""

    def __init__(self, loader: DataLoader[Any], states: list[dict[str, Any]], idle: bool) -> None:
        super().__init__(loader, states)
        self._idle = idle  # whether the first pass only serves to start the workers
        self._workers = loader.num_workers
        self._in_order = loader.in_order

    def set_up(self, worker: int) -> None:
        super().set_up(worker)
        self._restore()

    def __iter__(self) -> Iterator[_workers.Report]:
        idle, self._idle = self._idle, False
        return iter(()) if idle else self._reports(self._dataset._begin())

    def _reports(self, cursor: Any) -> Iterator[_workers.Report]:
        cursor.first_batch = 0  # each worker keeps the batches that it had before the resume
        if self._in_order and self._worker < cursor.position.batches % self._workers:
            yield self._report()
        for batch in self._dataset._batches(cursor):
            yield self._report((tuple(cursor.position), self._collate(batch)))
