"""One feature of a batch in any of its forms, as flat values and the layout to give back."""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell.data._records._ragged import Ragged

Ints = NDArray[np.int64]
Values = list[bytes] | Ints


@dataclasses.dataclass
class Column:
    values: Values
    shape: tuple[int, ...]
    counts: Ints | None = None  # the length of each row, if the feature's length varies
    device: torch.device | str = "cpu"
    outer: tuple[Tensor, ...] = ()  # the offsets that group rows further, from the inside out

    def row_counts(self) -> Ints:
        if self.outer or (self.counts is not None and len(self.shape) > 1):
            raise ValueError("A sequence of lists cannot be crossed. Cross its `values` instead.")
        if self.counts is not None:
            return self.counts
        if not self.shape:
            raise ValueError("A feature needs a row for each example, but this is a single value")
        return np.full(self.shape[0], math.prod(self.shape[1:]), np.int64)

    def equals(self, value: bytes | int) -> NDArray[np.bool_]:
        if isinstance(self.values, list):
            return np.array([each == value for each in self.values], bool)
        found: NDArray[np.bool_] = self.values == value
        return found

    def without_missing(self) -> Column:
        """A fixed-length feature less "" and -1, which feature columns take for no value."""
        if self.counts is not None:
            return self
        kept = ~self.equals(b"" if isinstance(self.values, list) else -1)
        rows = len(self.row_counts())
        counts = kept.reshape(rows, math.prod(self.shape[1:])).sum(1, dtype=np.int64)
        values = self.values
        values = (
            list(itertools.compress(values, kept)) if isinstance(values, list) else values[kept]
        )
        return Column(values, (len(values),), counts, self.device)

    def like(self, ids: Ints) -> Tensor | Ragged:
        """`ids`, one for each value, in this feature's layout."""
        tensor = torch.from_numpy(ids).to(self.device)
        if self.counts is None:
            return tensor.reshape(self.shape)
        starts = torch.from_numpy(self.counts.cumsum() - self.counts).to(self.device)
        ragged = Ragged(tensor.reshape(self.shape), starts)
        for offsets in self.outer:
            ragged = Ragged(ragged, offsets)
        return ragged


def as_column(name: str, feature: Any) -> Column:
    if not isinstance(feature, Ragged):
        return _fixed(name, feature)
    if isinstance(feature.values, Ragged):
        inner = as_column(name, feature.values)
        return dataclasses.replace(inner, outer=(*inner.outer, feature.offsets))
    column, offsets = _fixed(name, feature.values), _fixed(f"{name}.offsets", feature.offsets)
    starts = np.array(offsets.values, np.int64)
    counts = np.diff(starts.ravel(), append=column.shape[:1] or 0)
    if len(offsets.shape) != 1 or (counts < 0).any() or (counts.sum(),) != column.shape[:1]:
        raise ValueError(
            f"{name} must have offsets that rise from 0 and stay within its values; "
            f"got values of shape {list(column.shape)} and the offsets {starts}"
        )
    device = feature.offsets.device if isinstance(feature.offsets, Tensor) else column.device
    return Column(column.values, column.shape, counts, device)


def _fixed(name: str, feature: Any) -> Column:
    if isinstance(feature, Tensor):
        if feature.layout != torch.strided or feature.is_floating_point():
            raise _refusal(name, f"a {feature.dtype} tensor with the layout {feature.layout}")
        return dataclasses.replace(_fixed(name, feature.numpy(force=True)), device=feature.device)
    if isinstance(feature, np.ndarray) and feature.dtype.kind not in "OSUT":
        if feature.dtype.kind not in "iu" and feature.size:
            raise _refusal(name, f"an array of {feature.dtype}")
        if feature.dtype == np.uint64 and (feature >> np.uint64(63)).any():
            raise ValueError(f"The integers in {name} must fit in int64, got {feature.max()}")
        return Column(feature.astype(np.int64, copy=False).ravel(), feature.shape)

    flat, shape = [feature.tolist() if isinstance(feature, np.ndarray) else feature], []
    while (kinds := set(map(type, flat))) and kinds <= {list, tuple}:
        lengths = set(map(len, flat))
        if len(lengths) > 1:
            raise ValueError(
                f"The rows of {name} have from {min(lengths)} to {max(lengths)} values. Give a "
                f"feature whose length varies as Ragged(values, offsets)."
            )
        shape.append(lengths.pop())
        flat = flat[0] if len(flat) == 1 else list(itertools.chain.from_iterable(flat))
    if all(issubclass(kind, bytes) for kind in kinds):
        return Column(list(flat), tuple(shape))
    if all(issubclass(kind, bytes | str) for kind in kinds):
        return Column([s.encode() if isinstance(s, str) else s for s in flat], tuple(shape))
    if bool not in kinds and all(issubclass(kind, numbers.Integral) for kind in kinds):
        if not -(2**63) <= min(flat) <= max(flat) < 2**63:
            raise ValueError(f"The integers in {name} must fit in int64, got {max(flat, key=abs)}")
        return Column(np.array(flat, np.int64), tuple(shape))
    if hasattr(feature, "__array__") and not isinstance(feature, np.ndarray):  # a pandas Series
        return _fixed(name, np.asarray(feature))
    raise _refusal(name, " and ".join(sorted(kind.__name__ for kind in kinds)))


def _refusal(name: str, found: str) -> TypeError:
    return TypeError(f"{name} must hold only strings or only integers, got {found}")
