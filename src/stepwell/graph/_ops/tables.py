"""Lookup tables, which are filled once, when a module is made, and then only read."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell.graph._ops._arrays import Value, as_array, as_value, items_of
from stepwell.graph._ops.table import op


class LookupTable:
    """A value, which may be a vector, for each of some strings or integers."""

    def __init__(self, keys: Sequence[Any], values: NDArray[Any]) -> None:
        if len(keys) != len(values):
            raise ValueError(f"there are {len(keys)} keys for {len(values)} values")
        self.rows, self.values = dict(zip(keys, itertools.count())), values
        for row, key in enumerate(keys) if len(self.rows) < len(keys) else ():
            if np.any(values[row] != values[self.rows[key]]):
                raise ValueError(f"the key {key!r:.80} has two different values")


@op("LookupTableFind", "LookupTableFindV2")
def find(table: LookupTable, keys: Value, default: Value) -> Value:
    items, each = items_of(keys), table.values.shape[1:]
    rows = np.fromiter(map(table.rows.get, items, itertools.repeat(-1)), np.int64, len(items))
    if rows.min(initial=0) >= 0:
        return as_value(table.values[rows].reshape((*keys.shape, *each)))
    found = np.empty((*keys.shape, *each), table.values.dtype)
    found[...], known = as_array(default), rows >= 0
    found.reshape(len(items), *each)[known] = table.values[rows[known]]
    return as_value(found)


@op("LookupTableSize", "LookupTableSizeV2")
def size(table: LookupTable) -> Tensor:
    return torch.tensor(len(table.rows), device="cpu")
