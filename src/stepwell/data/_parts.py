"""Finds what the user's data is made of: loaders, generators, streams and shares."""

from __future__ import annotations

import collections
import functools
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from stepwell._compat import dataloader, huggingface
from stepwell._rng import state as rng
from stepwell.data._epochs import epoch_setters
from stepwell.data._records._dataset import TFRecordDataset

TRUSTED = "_stepwell_resumes_from_state"  # the attribute that `resume_from_state` sets
_MOST_OBJECTS = 2_000
_LONGEST_CONTAINER = 64  # a longer one holds samples, not parts
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.Tensor, np.ndarray, str, int, float)


class Share:
    """One rank's part of some data."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks


_SPLITTERS = (Share, DistributedSampler, TFRecordDataset)


class Parts:
    """What can be reached from `root` through attributes and short containers."""

    def __init__(self, root: Any) -> None:
        self.loaders: list[DataLoader[Any]] = []
        self.unsavable: list[str] = []
        # The place, not the generator, since `set_epoch` may put a new one there.
        self._places: dict[str, tuple[Any, Any]] = {}
        self._records: list[TFRecordDataset] = []
        self._splitters: list[Any] = []
        self._streams: list[Any] = []  # Hugging Face's
        self._state_is_trusted = self._is_prepared = False
        self._note(root)
        for path, holder, key in _walk(root):
            self._note(value := holder[key])
            if isinstance(value, TFRecordDataset):
                self._records.append(value)
            elif isinstance(value, random.SystemRandom):
                self.unsavable.append(path)
            elif isinstance(value, rng.KINDS) and value is not torch.default_generator:
                self._places[path] = holder, key
        self._epoch_setters = epoch_setters(root, self.loaders)

    def state_is_partial(self) -> bool:
        """Whether a `state_dict` taken in mid-epoch is known to lose examples."""
        lossy = any(map(huggingface.state_leaves_examples_out, self._streams))
        return lossy and not self._state_is_trusted

    def are_split(self) -> bool:
        """Whether the data is one rank's part of a whole."""
        return self._is_prepared or any(_ranks(each) > 1 for each in self._splitters)

    def assume_rank(self, rank: int, ranks: int) -> None:
        """Have the records that would ask torch.distributed for their share take this one."""
        for each in self._splitters:
            if isinstance(each, TFRecordDataset) and each._asks_for_rank:
                each._order = each._order._replace(rank=rank, world_size=ranks)
                each._asks_for_rank = False

    def generators(self) -> list[Any]:
        return [holder[key] for holder, key in self._places.values()]

    def generator_states(self) -> dict[str, Any]:
        if not self._places:
            return {}
        return {path: generator.state_dict() for path, generator in self._held_generators()}

    def restore_generators(self, states: Mapping[str, Any]) -> None:
        for path, generator in self._held_generators():
            if path in states:
                generator.load_state_dict(states[path])

    def set_epoch(self, epoch: int) -> None:
        for records in self._records:  # which count their own passes if a wrapper tells them none
            records._count_epochs_from(epoch)
        for setter in self._epoch_setters:
            setter.set_epoch(epoch)

    def _note(self, part: Any) -> None:
        if huggingface.loader_inside(part) is not None:  # which passes for a DataLoader
            self._is_prepared = True  # and gives each process its own batches
        elif isinstance(part, DataLoader):
            self.loaders.append(part)
        elif isinstance(part, _SPLITTERS):
            self._splitters.append(part)
        elif huggingface.is_stream(part):
            self._streams.append(part)
        self._state_is_trusted |= TRUSTED in getattr(part, "__dict__", ())

    def _held_generators(self) -> Iterator[tuple[str, Any]]:
        for path, (holder, key) in self._places.items():
            try:
                value = holder[key]
            except LookupError:
                continue
            if isinstance(value, rng.KINDS):
                yield path, rng.stateful(value)


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, RuntimeError):  # Lightning's CombinedLoader has none before its first loop
        return None


def has_state(value: Any) -> bool:
    if (inside := huggingface.loader_inside(value)) is not None:
        value = inside  # the wrapper has both methods, even where they cannot work
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def _ranks(splitter: Share | DistributedSampler[Any] | TFRecordDataset) -> int:
    if isinstance(splitter, TFRecordDataset):
        return splitter._current_order().world_size
    return splitter.ranks if isinstance(splitter, Share) else splitter.num_replicas


def _walk(root: Any) -> Iterator[tuple[str, Any, Any]]:
    """The path, holder and key of each object, nearest first."""
    seen = {id(root)}
    queue = collections.deque([("", root)])
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        holder, keys = _contents(value)
        for key in keys:
            part = holder[key]
            if id(part) in seen or isinstance(part, _OPAQUE) or key == dataloader.ITERATOR:
                continue
            seen.add(id(part))
            yield f"{path}.{key}", holder, key
            queue.append((f"{path}.{key}", part))


def _contents(value: Any) -> tuple[Any, list[Any]]:
    if isinstance(value, types.MethodType):
        return [value.__self__], [0]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords], [0, 1, 2]
    if type(value) in (list, tuple, dict, collections.OrderedDict):
        if len(value) > _LONGEST_CONTAINER:
            return value, []
        keys = value if isinstance(value, dict) else range(len(value))
        return value, [key for key in keys if isinstance(key, str | int)]
    attributes = getattr(value, "__dict__", None)
    return (attributes, list(attributes)) if isinstance(attributes, dict) else (None, [])
