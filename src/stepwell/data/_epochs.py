"""Finds the datasets and samplers that are told of each epoch with `set_epoch`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from stepwell._compat import huggingface
from stepwell.data._records._dataset import TFRecordDataset

_FIRST_MEMBERS = 64


def epoch_setters(root: Any, loaders: Iterable[DataLoader[Any]] = ()) -> list[Any]:
    """The outermost parts with a `set_epoch`, which are trusted to tell their own parts."""
    is_prepared = huggingface.loader_inside(root) is not None  # whose own does not look deep
    if _has_setter(root) and not is_prepared:
        return [root]
    tops = [root]
    for loader in loaders:
        inner = getattr(loader.batch_sampler, "sampler", None)
        tops += [loader.dataset, loader.sampler, loader.batch_sampler, inner]
    found = {id(top): top for top in tops if _has_setter(top)}
    seen = set(found)
    while tops:
        if id(top := tops.pop()) not in seen:
            seen.add(id(top))
            if not _has_setter(top):
                tops += _wrapped_by(top)
            elif not isinstance(top, TFRecordDataset):  # which counts a wrapper's passes itself
                found[id(top)] = top
    return list(found.values())


def setters_in_workers(dataset: Any) -> list[Any]:
    """The parts of a dataset whose copies in persistent workers must be told of a new epoch."""
    return [
        each
        for each in epoch_setters(dataset)
        if not isinstance(each, TFRecordDataset) and not huggingface.is_stream(each)
    ]


def _has_setter(value: Any) -> bool:
    return callable(getattr(value, "set_epoch", None))


def _wrapped_by(wrapper: Any) -> Iterator[Any]:
    """The datasets and samplers among its attributes, as in Subset, ConcatDataset, BatchSampler."""
    if isinstance(wrapper, DataLoader):  # whose parts are known
        return
    for value in getattr(wrapper, "__dict__", {}).values():
        if type(value) in (list, tuple, dict):
            members = value.values() if isinstance(value, dict) else value
            # Without a dataset among its first members, it may be a list of millions of samples.
            if any(map(_is_surely_data, itertools.islice(members, _FIRST_MEMBERS))):
                yield from filter(_is_data, members)
        elif _is_data(value):
            yield value


def _is_surely_data(value: Any) -> bool:
    return isinstance(value, Dataset | Sampler) or _has_setter(value)


def _is_data(value: Any) -> bool:
    kind = type(value)
    is_readable = hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")
    return is_readable and hasattr(value, "__dict__") and not hasattr(kind, "shape")
