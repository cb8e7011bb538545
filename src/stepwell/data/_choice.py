"""Chooses the cheapest exact way to resume the user's data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from stepwell._compat import dataloader, huggingface, torchdata
from stepwell.data._epochs import setters_in_workers
from stepwell.data._loaders import LoaderSource
from stepwell.data._parts import Parts, has_state
from stepwell.data._passes import is_one_shot
from stepwell.data._records._resuming import RecordLoaderSource, RecordSource, is_records
from stepwell.data._sources import IndexedSource, IteratorSource, SequenceSource, Source
from stepwell.data._stateful import PreparedSource, StatefulSource


def source_for(data: Any, resumable: bool) -> Source:
    if is_plain(data):
        return SequenceSource(data, Parts(None))
    parts = Parts(data)
    if is_indexed(data):
        return IndexedSource(data, parts)
    if (inside := huggingface.loader_inside(data)) is not None:
        return _prepared_source(data, inside, parts, resumable)
    if is_stock(data) and data.persistent_workers and setters_in_workers(data.dataset):
        return LoaderSource(data, parts)  # whose workers can be told of each epoch
    if not resumable or not (has_state(data) or is_stock(data)):
        return (IteratorSource if is_one_shot(data) else Source)(data, parts)
    if is_records(data):
        return RecordSource(data, parts)
    if is_stock(data) and is_records(data.dataset) and data.batch_sampler is None:
        return (RecordLoaderSource if data.num_workers else RecordSource)(data, parts)
    if not is_stock(data):
        return StatefulSource(Source(data, parts), data)
    replayed = isinstance(data.dataset, IterableDataset) and not data.persistent_workers
    source = (Source if replayed else LoaderSource)(data, parts)
    if has_state(data.dataset) and not data.num_workers:
        return StatefulSource(source, data.dataset)
    return source


def _prepared_source(data: Any, inside: Any, parts: Parts, resumable: bool) -> Source:
    """Accelerate's loader reads a batch ahead, so only its own state can be used in mid-epoch."""
    source = Source(data, parts)
    if has_state(inside):
        if getattr(inside, "next_iter_state", None) is None:
            # It began a loop when it was made, so its first epoch would draw less than the others.
            inside.load_state_dict({})
        if resumable and not is_stock(inside):
            return PreparedSource(source, inside)
    elif resumable and has_state(inside.dataset) and not inside.num_workers:
        return StatefulSource(source, inside.dataset, between_epochs_only=True)
    return source


def is_plain(data: Any) -> bool:
    return type(data) in (list, tuple, range, str, np.ndarray, np.memmap, torch.Tensor)


def is_indexed(data: Any) -> bool:
    """Whether its loop gives `data[0]`, `data[1]` and so on."""
    loop = getattr(type(data), "__iter__", None)
    return not has_state(data) and loop in (None, Sequence.__iter__)


def is_stock(data: Any) -> bool:
    """Whether a twin made from its attributes gives the same batches."""
    if not issubclass(type(data), DataLoader):  # a wrapper may claim the class
        return False
    if isinstance(data.dataset, IterDataPipe | MapDataPipe):
        return False
    if torchdata.is_stateful_loader(data):
        # It does not save its workers' generators, so it is asked only for what a twin cannot know.
        inner = getattr(data.batch_sampler, "sampler", None)
        return (
            type(data).__module__.startswith("torchdata.")
            and getattr(data, "next_iter_state", None) is None
            and not any(map(has_state, (data.dataset, data.sampler, data.batch_sampler, inner)))
            and not isinstance(data.dataset, IterableDataset)
        )
    return not has_state(data) and dataloader.has_stock_loop(data)
