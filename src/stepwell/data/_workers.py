"""What runs in a DataLoader's workers, so that their generators can be saved and restored.

The datasets here fetch and collate whole batches, as torch's fetchers do, and are read by a loader
with `batch_size=None`.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from stepwell._rng import state as rng
from stepwell.data._epochs import setters_in_workers
from stepwell.data._parts import Parts
from stepwell.data._passes import begin_pass

# The epoch in which persistent workers were started, and the current one, in shared memory.
Epochs = tuple[int, torch.Tensor]


class Turn:
    """An index that loads nothing, and only passes the turn to the next worker."""


class Report(NamedTuple):
    """Pinning memory leaves the bytes of a report alone, and reaches the batch beside them."""

    worker: int
    changes: dict[str, Any]  # those generators that moved since the worker's last report
    batches: tuple[Any, ...]  # one or none


class InWorker:
    def __init__(
        self, loader: DataLoader[Any], states: list[dict[str, Any]], epochs: Epochs | None = None
    ) -> None:
        self._epoch = epochs[0] if epochs else 0
        self._shared_epoch = epochs[1] if epochs else None
        self._dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._init = loader.worker_init_fn
        self._batched = loader.batch_sampler is not None
        self._states = states

    def set_up(self, worker: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._init is not None:
            self._init(worker)
        self._worker = worker
        self._parts = Parts({"dataset": self._dataset, "collate_fn": self._collate})
        self._reported = self._state()

    def _restore(self) -> None:
        state = self._states[self._worker]
        rng.restore(state)
        self._parts.restore_generators(state)
        self._reported = self._state()

    def _follow_epoch(self) -> None:
        """Call `set_epoch` on this worker's copy of the dataset, if a new epoch has begun."""
        if self._shared_epoch is None or (epoch := int(self._shared_epoch)) == self._epoch:
            return
        self._epoch = epoch
        with rng.preserved():  # if it shuffles, all workers must find the same order
            random.seed(epoch)
            np.random.seed(epoch)
            torch.default_generator.manual_seed(epoch)
            for setter in setters_in_workers(self._dataset):
                setter.set_epoch(epoch)
        if (saved := self._states[self._worker]).get("epoch") == epoch:
            self._parts.restore_generators(saved)  # which it may have seeded again, in mid-epoch

    def _state(self) -> dict[str, Any]:
        state = rng.to_state(rng.capture())
        if self._shared_epoch is not None:
            state["epoch"] = self._epoch
        return state | self._parts.generator_states()  # whose keys begin with a dot

    def _report(self, *batches: Any) -> Report:
        before, self._reported = self._reported, self._state()
        return Report(self._worker, rng.changes(self._reported, before), batches)


class Batches(InWorker, Dataset[Report]):
    """Sends with each batch the generators as they are after it."""

    def set_up(self, worker: int) -> None:
        super().set_up(worker)
        self._restore()

    def __getitem__(self, index: Any) -> Report:
        dataset = self._dataset
        if index is Turn:
            return self._report()
        self._follow_epoch()
        if not self._batched:
            samples = dataset[index]
        elif getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(index)
        else:
            samples = [dataset[each] for each in index]
        return self._report(self._collate(samples))


class Stream(InWorker, IterableDataset[Report]):
    """Sends the generators once, at the end of the worker's share of an epoch."""

    def __init__(
        self,
        loader: DataLoader[Any],
        states: list[dict[str, Any]],
        epochs: Epochs | None,
        idle: bool,
    ) -> None:
        super().__init__(loader, states, epochs)
        self._batch_size = loader.batch_size
        self._drop_last = loader.drop_last
        self._idle = idle  # whether the first pass only serves to start the workers
        self._restored = False

    def __iter__(self) -> Iterator[Report]:
        if self._idle:
            self._idle = False
            return iter(())
        return self._reports()

    def _reports(self) -> Iterator[Report]:
        if not self._restored:
            self._restored = True
            self._restore()
        self._follow_epoch()
        for samples in self._groups(begin_pass(self._dataset)):
            yield Report(self._worker, {}, (self._collate(samples),))
        yield self._report()

    def _groups(self, samples: Iterator[Any]) -> Iterator[Any]:
        if self._batch_size is None:
            yield from samples
            return
        while len(group := list(itertools.islice(samples, self._batch_size))) == self._batch_size:
            yield group
        if group and not self._drop_last:
            yield group


def set_up(worker: int) -> None:
    get_worker_info().dataset.set_up(worker)  # type: ignore[union-attr]


def unchanged(value: Any) -> Any:
    return value
