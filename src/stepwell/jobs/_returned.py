"""Makes a dataset, or something that can be read again, of what a data function returned."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, StackDataset, TensorDataset


class Restarted(IterableDataset[Any]):
    """A generator lasts for one pass, so its function is called for each."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def __iter__(self) -> Iterator[Any]:
        yield from self._function()


def data_from(function: Callable[[], Any], name: str | None) -> Any:
    data = function()
    if isinstance(data, Iterator):
        keeps_place = isinstance(data, Dataset) or hasattr(data, "state_dict")
        return data if keeps_place or hasattr(data, "__len__") else Restarted(function)
    if not isinstance(data, tuple | list | Mapping) or not data:
        return data
    parts = list(data.values()) if isinstance(data, Mapping) else data
    if all(map(_is_a_set, parts)) or (
        isinstance(data, tuple) and len(data) == 2 and all(map(_holds_examples, parts))
    ):
        raise ValueError(
            f"{name} returns {len(parts)} sets of data, but must return one. Give it an argument "
            "that says which, and set that in data.arguments and evaluation.data.arguments."
        )
    # A list of tensors is a list of samples, or of batches.
    if isinstance(data, list) or not all(map(_is_column, parts)):
        return data
    if len(set(lengths := [len(part) for part in parts])) > 1:
        raise ValueError(f"{name} returns arrays of different lengths: {lengths}")
    if isinstance(data, Mapping):
        return StackDataset(**data)
    return TensorDataset(*map(torch.as_tensor, parts))


def _is_column(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _is_a_set(value: Any) -> bool:
    return isinstance(value, Dataset | DataLoader)


def _holds_examples(value: Any) -> bool:
    """Whether the value is a set of data, as each half of ((x, y), (test_x, test_y)) is."""
    return isinstance(value, tuple | list | Mapping) or _is_a_set(value)
