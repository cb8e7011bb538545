"""Strings, which a graph holds as NumPy arrays of `bytes` objects, and rows of varying length."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Strings: TypeAlias = NDArray[np.object_]
Value: TypeAlias = Tensor | Strings
Ints: TypeAlias = NDArray[np.int64]


def strings(items: Iterable[Any], shape: Sequence[int]) -> Strings:
    """An array of these objects, in row-major order."""
    return np.fromiter(items, object, math.prod(shape)).reshape(shape)


def as_array(value: Value) -> NDArray[Any]:
    return value if isinstance(value, np.ndarray) else value.numpy(force=True)


def as_value(array: NDArray[Any]) -> Value:
    return array if array.dtype.hasobject else torch.from_numpy(array)


def items_of(value: Value) -> list[Any]:
    """The elements as Python values, in row-major order."""
    return value.reshape(-1).tolist()


def as_bytes(attribute: str) -> bytes:
    """The bytes that a text attribute was decoded from."""
    return attribute.encode(errors="surrogateescape")


def sparse_layout(counts: Ints) -> tuple[Tensor, Tensor]:
    """The indices and the shape of a sparse matrix whose rows have these many leading values."""
    rows, width = np.arange(len(counts)).repeat(counts), counts.max(initial=0)
    indices = np.zeros((len(rows), 2), np.int64)
    indices[:, 0] = rows
    if width > 1:
        indices[:, 1] = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    shape = np.array([len(counts), width], np.int64)
    return torch.from_numpy(indices), torch.from_numpy(shape)


def row_splits(counts: Sequence[int] | Ints, dtype: torch.dtype = torch.int64) -> Tensor:
    """Where each row starts, and then where the last one ends."""
    return torch.from_numpy(np.append(0, counts).astype(np.int64).cumsum()).to(dtype)


def row_lengths(splits: Tensor, total: int) -> Ints:
    """The inverse of `row_splits`, for rows of `total` values."""
    bounds = as_array(splits).astype(np.int64)
    if bounds.ndim != 1 or not len(bounds) or bounds[0] or (np.diff(bounds) < 0).any():
        raise ValueError("the row splits do not rise from 0")
    if bounds[-1] != total:
        raise ValueError(f"the row splits end at {bounds[-1]}, but there are {total} values")
    return np.diff(bounds)


def through_codes(
    function: Callable[..., Any], ports: Collection[int] | None, *, ranked: bool = False
) -> Callable[..., Any]:
    """Have an op that only moves elements take arrays of objects, by running it on their numbers.

    `ports` are the outputs that hold such elements; None stands for all. Zero is the empty string,
    which is what TensorFlow fills with. With `ranked`, the numbers compare as the strings do.
    """

    def run(*inputs: Any) -> Any:
        arrays = [each.reshape(-1) for each in inputs if isinstance(each, np.ndarray)]
        pool = np.concatenate([_EMPTY, *arrays])
        pool, codes = (
            np.unique(pool, return_inverse=True) if ranked else (pool, np.arange(len(pool)))
        )
        given, at = [], 1
        for each in inputs:
            if isinstance(each, np.ndarray):
                given.append(torch.from_numpy(codes[at : at + each.size].reshape(each.shape)))
                at += each.size
            else:
                given.append(each.cpu())
        results = function(*given)
        return tuple(
            pool[each.numpy().reshape(-1)].reshape(each.shape)
            if ports is None or port in ports
            else each
            for port, each in enumerate([results] if isinstance(results, Tensor) else results)
        )

    return run


_EMPTY = strings([b""], [1])
