"""Gives each rank its part of the data. Ranks take examples, or else whole batches, in turn."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from stepwell._compat import dataloader
from stepwell.data._choice import is_indexed, is_plain, is_stock
from stepwell.data._epochs import epoch_setters
from stepwell.data._parts import Parts, Share, has_state, length_of
from stepwell.data._passes import begin_pass, is_one_shot
from stepwell.distributed._data.common_draws import CommonDraws
from stepwell.distributed._launch.process_group import joined_several

# Indices drawn at a time. A whole epoch's, as a rule, so that what is drawn for the next epoch does
# not depend on how far a rank read in this one.
_AHEAD, _AHEAD_WITHOUT_LENGTH = 2**20, 2**10
_NONE = object()


def split(data: Any) -> Any:
    """This rank's part of the data, with each example in exactly one part. All ranks must call it.

    Args:
        data: A DataLoader, or any other iterable of batches. A map-style DataLoader stays one,
            loads only this rank's examples, and shuffles as the chief's would. Of other data a rank
            takes every n-th batch.

    Returns:
        The part. In a single process, and where the data splits itself, as with a
        `DistributedSampler` or a `TFRecordDataset`, that is `data`.

    Example:
        >>> data = sw.distributed.split(loader)
    """
    if not hasattr(data, "__iter__") and not hasattr(data, "__getitem__"):
        raise TypeError(f"data must be a DataLoader or another iterable, got {data!r}")
    return part_of(data, dist.get_rank(), dist.get_world_size()) if joined_several() else data


def part_of(data: Any, rank: int, ranks: int) -> Any:
    """One rank's part of the data. Without a process group, the caller seeds all ranks alike."""
    if ranks == 1 or Parts(data).are_split():
        return data
    if is_stock(data) and not isinstance(data.dataset, IterableDataset):
        return _loader(data, rank, ranks)
    if is_plain(data) or (is_indexed(data) and length_of(data) is not None):
        return Items(data, rank, ranks)
    batches = Batches(data, rank, ranks)
    if is_one_shot(data):
        return (RestWithState if has_state(data) else Rest)(batches)
    return BatchesWithState(batches) if has_state(data) else batches


def _loader(loader: DataLoader[Any], rank: int, ranks: int) -> DataLoader[Any]:
    grouping = loader.batch_sampler
    if grouping is None:
        changes: dict[str, Any] = {"sampler": Indices(loader, loader.sampler, rank, ranks)}
    elif loader.batch_size is None and type(grouping) is not BatchSampler:
        changes = {"batch_sampler": Indices(loader, grouping, rank, ranks)}
    else:
        assert isinstance(grouping, BatchSampler)
        size, drop_last = grouping.batch_size, grouping.drop_last
        indices = Indices(loader, grouping.sampler, rank, ranks, size * ranks if drop_last else 1)
        changes = {"sampler": indices, "batch_sampler": BatchSampler(indices, size, drop_last)}
    return dataloader.changed_copy(loader, **changes)


class Indices(Share):
    """Every n-th of what a sampler gives, in whole groups of `multiple` over all ranks."""

    def __init__(
        self, loader: DataLoader[Any], sampler: Any, rank: int, ranks: int, multiple: int = 1
    ) -> None:
        super().__init__(rank, ranks)
        self.sampler, self._multiple = sampler, multiple
        self._seeds_workers_globally = loader.generator is None
        self._draws = None
        if type(sampler) is not SequentialSampler:
            datasets = Parts([loader.dataset]).generators()  # these may well differ by rank
            own = [each for each in Parts([sampler]).generators() if each not in datasets]
            self._draws = CommonDraws(own)

    def __len__(self) -> int:
        if self._draws is None:
            count = len(self.sampler)
        else:
            with self._draws.in_use():  # some samplers count by sampling
                count = len(self.sampler)
        return len(range(self.rank, count - count % self._multiple, self.ranks))

    def __iter__(self) -> Iterator[Any]:
        indices = iter(self.sampler) if self._draws is None else self._drawn(self._draws)
        if self._multiple > 1:
            groups = zip(*[indices] * self._multiple, strict=False)
            indices = itertools.chain.from_iterable(groups)
        return itertools.islice(indices, self.rank, None, self.ranks)

    def set_epoch(self, epoch: int) -> None:
        if self._draws is not None and epoch == 0:  # one rank may have had a look at a batch
            self._draws.rewind()
        for sampler in (self.sampler, getattr(self.sampler, "sampler", None)):
            for setter in epoch_setters(sampler):
                setter.set_epoch(epoch)

    def _drawn(self, draws: CommonDraws) -> Iterator[Any]:
        ahead = _AHEAD if hasattr(self.sampler, "__len__") else _AHEAD_WITHOUT_LENGTH
        with draws.in_use():
            if self._seeds_workers_globally:  # as the loader of one process would have by now
                torch.empty((), dtype=torch.int64).random_()
            indices = iter(self.sampler)
            some = list(map(_kept, itertools.islice(indices, ahead)))
        while some:
            yield from some
            with draws.in_use():
                some = list(map(_kept, itertools.islice(indices, ahead)))


def _kept(index: Any) -> Any:
    """A batch sampler may fill the same list again."""
    return index.copy() if type(index) is list else index


class Items(Share, Sequence[Any]):
    """Every n-th item of a list of batches, or the like. No other is read."""

    def __init__(self, data: Any, rank: int, ranks: int) -> None:
        super().__init__(rank, ranks)
        self.data = data

    def __len__(self) -> int:
        return len(self._places())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self.data[place] for place in self._places()[index]]
        return self.data[self._places()[index]]

    def set_epoch(self, epoch: int) -> None:
        for setter in epoch_setters(self.data):
            setter.set_epoch(epoch)

    def _places(self) -> range:
        return range(self.rank, len(self.data), self.ranks)


class Batches(Share):
    """Every n-th batch of data that can only be read through, so each rank reads it all."""

    def __init__(self, data: Iterable[Any], rank: int, ranks: int) -> None:
        super().__init__(rank, ranks)
        self.data = data
        self.read = 0  # batches of all ranks, in this pass
        self._draws = CommonDraws(Parts([data]).generators())

    def __len__(self) -> int:
        return len(range(self.rank, len(self.data), self.ranks))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return self.after(0)

    def after(self, read: int) -> Iterator[Any]:
        """The pass, if `read` batches of it have been taken from the data already."""
        self.read = read
        with self._draws.in_use():
            batches = begin_pass(self.data)
        return self._own(batches)

    def set_epoch(self, epoch: int) -> None:
        if epoch == 0:
            self._draws.rewind()
        Parts(self.data).set_epoch(epoch)

    def _own(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            others = (self.rank - self.read) % self.ranks
            with self._draws.in_use():
                batch = next(itertools.islice(batches, others, None), _NONE)
            if batch is _NONE:
                self.read = 0
                return
            self.read += others + 1
            yield batch


class BatchesWithState(Share):
    """Every n-th batch of data that keeps its own position, which need not be replayed."""

    def __init__(self, batches: Batches) -> None:
        super().__init__(batches.rank, batches.ranks)
        self.batches = batches
        self._loaded: int | None = None

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        read, self._loaded = self._loaded or 0, None
        return self.batches.after(read)

    def set_epoch(self, epoch: int) -> None:
        self.batches.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        data: Any = self.batches.data
        return {"data": data.state_dict(), "read": self.batches.read}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        data: Any = self.batches.data
        data.load_state_dict(state["data"])
        self._loaded = self.batches.read = state["read"]


class Rest(Share):
    """Every n-th batch of an iterator, which a session must know for one."""

    def __init__(self, batches: Batches) -> None:
        super().__init__(batches.rank, batches.ranks)
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self.batches.after(self.batches.read))


class RestWithState(Rest):
    def state_dict(self) -> dict[str, Any]:
        return BatchesWithState(self.batches).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        BatchesWithState(self.batches).load_state_dict(state)
