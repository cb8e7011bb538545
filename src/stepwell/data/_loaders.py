"""Resumes a stock DataLoader through a twin that shares its dataset, sampler and generator."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from stepwell._compat import dataloader, huggingface
from stepwell.data import _workers
from stepwell.data._epochs import setters_in_workers
from stepwell.data._parts import Parts, has_state
from stepwell.data._sources import RngState, Source, drop


class LoaderSource(Source):
    """A map-style loader skips indices; a stream with persistent workers is replayed.

    `state` holds "workers", each worker's generators where they have moved since it was seeded;
    "birth", the epoch and generators at which persistent workers were started; and "first", a
    checksum of the epoch's first indices.
    """

    def __init__(self, data: DataLoader[Any], parts: Parts) -> None:
        super().__init__(data, parts)
        self.streams = isinstance(data.dataset, IterableDataset)
        self.kind = "an iterable" if self.streams else "a map-style DataLoader"
        self._twin: DataLoader[Any] | None = None
        self._indices = _Indices(self)
        self._end_states: list[dict[str, Any]] = []
        self._first_epoch = 0  # in which the workers' copies of the dataset were made
        self._shared_epoch = None  # where persistent workers look for the next `set_epoch`
        if data.persistent_workers and setters_in_workers(data.dataset):
            self._shared_epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()

    def check(self) -> None:
        super().check()
        dataset = self.data.dataset
        if self.data.num_workers and has_state(dataset) and not huggingface.is_stream(dataset):
            self.warn(
                "the dataset has a state_dict, but its copies in the workers cannot be asked for "
                "it. Use num_workers=0 or torchdata's StatefulDataLoader"
            )

    def start(self, epoch: int) -> Iterator[Any]:
        self._forget("first", *(() if self.data.persistent_workers else ("workers",)))
        return self._open(epoch, 0, None)

    def resume(self, epoch: int, position: int, start_rng: RngState) -> Iterator[Any]:
        now = self.rng_state()
        self.rewind(start_rng)
        iterator = self._open(epoch, position, now)
        if self.streams:
            self.replay(iterator, position, now)
        elif not self.data.num_workers:
            self._indices.skip_now()  # while the generators are wound back
        return iterator

    def note_first(self, index: Any) -> None:
        checksum = _checksum(index)
        if self.state.get("first", checksum) != checksum:
            self.warn(
                "the sampler gave another order than before. It depends on something that is not "
                "saved, such as a count of its own. Derive the order from set_epoch(epoch)"
            )
        self.state = self.state | {"first": checksum}

    def finish(self) -> None:
        super().finish()
        if self.streams:
            self.state = self.state | {"workers": self._end_states}
        elif not self.data.persistent_workers:
            self.state = {}

    def close(self) -> None:
        super().close()
        twin, self._twin = self._twin, None
        if twin is not None:
            dataloader.end_persistent_workers(twin)

    def _forget(self, *keys: str) -> None:
        self.state = {key: value for key, value in self.state.items() if key not in keys}

    def _open(self, epoch: int, position: int, now: RngState | None) -> Iterator[Any]:
        loader = self.data
        if len(self.state.get("workers", ())) != loader.num_workers:
            self.state = self.state | {"workers": [{}] * loader.num_workers}
        if self._twin is None or not loader.persistent_workers:
            birth = self.state.get("birth") if loader.persistent_workers else None
            reborn = birth is not None and birth["epoch"] != epoch
            self._first_epoch = birth["epoch"] if birth is not None else epoch
            self._twin = self._make_twin(reborn)
            if birth is not None and reborn:
                self._start_workers(self._twin, birth)
            elif loader.persistent_workers:
                self.state = self.state | {"birth": {"epoch": epoch, "anchor": self.rng_state()}}
        self._set_epoch(epoch)
        self._indices.aim(position, now)
        self.iterator = iter(self._twin)
        if not loader.num_workers:
            return self.iterator  # type: ignore[no-any-return]
        self._end_states = list(self.state["workers"])
        drop(self.iterator, self._indices.turns)  # now, since each makes torch sample once more
        return itertools.chain.from_iterable(map(self._receive, self.iterator))

    def _set_epoch(self, epoch: int) -> None:
        self.parts.set_epoch(epoch)
        if self._shared_epoch is not None:
            self._shared_epoch.fill_(epoch)

    def _start_workers(self, twin: DataLoader[Any], birth: dict[str, Any]) -> None:
        """Give persistent workers the seed and dataset they first had, and no work."""
        with self.preserved():
            self.rewind(birth["anchor"])
            self._set_epoch(birth["epoch"])
            self._indices.aim(None, None)
            for _ in twin:
                pass

    def _receive(self, report: _workers.Report) -> tuple[Any, ...]:
        worker, changes, batches = report
        if changes and self.streams:  # of use only once every worker has ended
            self._end_states[worker] = self._end_states[worker] | changes
        elif changes:
            states = list(self.state["workers"])
            states[worker] = states[worker] | changes
            self.state = self.state | {"workers": states}
        return batches

    def _make_twin(self, reborn: bool) -> DataLoader[Any]:
        loader = self.data
        options = {name: getattr(loader, name) for name in _SHARED if hasattr(loader, name)}
        if not loader.num_workers:
            if loader.batch_sampler is None:
                options |= {"sampler": self._indices, "batch_size": None}
            else:
                options |= {"batch_sampler": self._indices}
            options["prefetch_factor"] = options["multiprocessing_context"] = None
            return DataLoader(loader.dataset, collate_fn=loader.collate_fn, **options)
        dataset = self._twin_dataset(reborn)
        return DataLoader(
            dataset,
            sampler=None if isinstance(dataset, IterableDataset) else self._indices,
            batch_size=None,
            collate_fn=_workers.unchanged,
            worker_init_fn=_workers.set_up,
            **options,
        )

    def _twin_dataset(self, reborn: bool) -> Any:
        states = self.state["workers"]
        epoch = None if self._shared_epoch is None else (self._first_epoch, self._shared_epoch)
        if self.streams:
            return _workers.Stream(self.data, states, epoch, reborn)
        return _workers.Batches(self.data, states, epoch)


_SHARED = (
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


class _Indices(Iterable[Any]):
    """The loader's indices from a position on. It calls the sampler just when torch would."""

    def __init__(self, source: LoaderSource) -> None:
        self._source = source
        self._position: int | None = 0
        self._now: RngState | None = None
        self.turns = 0

    def aim(self, position: int | None, now: RngState | None) -> None:
        """Set where the next loop's indices begin. With a position of None it has none."""
        self._position, self._now = position, now
        loader = self._source.data
        if loader.num_workers and loader.in_order and not self._source.streams:
            self.turns = (position or 0) % loader.num_workers  # batch k belongs to worker k % n

    def skip_now(self) -> None:
        position, now, self._now = self._position, self._now, None
        if position and now is not None:
            self._source.replay(self._current, position, now)

    def __iter__(self) -> Iterator[Any]:
        loader = self._source.data
        indices = iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        if self._position is None:
            return iter(())
        self._current = self._noting_first(indices)
        return self._rest(self._current)

    def _noting_first(self, indices: Iterator[Any]) -> Iterator[Any]:
        for index in itertools.islice(indices, 1):
            self._source.note_first(index)
            yield index
            yield from indices

    def _rest(self, indices: Iterator[Any]) -> Iterator[Any]:
        self.skip_now()
        yield from [_workers.Turn] * self.turns
        yield from indices


def _checksum(index: Any) -> int:
    """A checksum of the whole numbers in an index, or in a batch of them."""
    values = index.tolist() if hasattr(index, "tolist") else index
    values = values if isinstance(values, list | tuple) else [values]
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    return zlib.crc32(repr([value for value in values if isinstance(value, int)]).encode())
