"""Compiled loops over ids. Importing this module imports Numba."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from stepwell._jit import compiled
from stepwell.graph._ops._arrays import Ints

_Floats = NDArray[np.float32]
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_EMPTY = np.iinfo(np.uint32).max


@compiled
def number_rows(rows: Ints) -> tuple[Ints, NDArray[np.uint32]]:
    """The distinct rows in order of first appearance, and the place of each row among them."""
    bits = 1
    while 1 << bits < 2 * len(rows):
        bits += 1
    # Whether a row is new is a toss-up, so nothing branches on it. An empty cell stands for the
    # next free place, where the row has been put in advance.
    table = np.full(1 << bits, _EMPTY, np.uint32)
    distinct = np.empty(len(rows), np.int64)
    places = np.empty(len(rows), np.uint32)
    count, last_cell = np.uint32(0), np.uint64(len(table) - 1)
    for i in range(len(rows)):
        row = distinct[count] = rows[i]
        cell = np.uint64(row) * _GOLDEN_RATIO >> np.uint64(64 - bits)
        while distinct[min(table[cell], count)] != row:
            cell = (cell + np.uint64(1)) & last_cell
        place = places[i] = table[cell] = min(table[cell], count)
        count = np.uint32(count + (place == count))
    return distinct[:count], places


@compiled
def add_bags(
    table: _Floats, indices: Ints, ids: Ints, power: float, total: _Floats
) -> tuple[bool, Ints, Ints, _Floats]:
    """Add to each row of `total` the sum of its ids' rows, over their number to the `power`.

    Returns whether all were in order and in range, the ids that count as looked up, the row of
    each, and each row's divisor. An empty row has the divisor 0, and looks up the id 0.
    """
    picked, rows = np.empty((2, len(ids) + len(total)), np.int64)
    divisors, sums = np.zeros(len(total), np.float32), np.zeros(table.shape[1], np.float32)
    at = end = 0
    for row in range(len(total)):
        start = end
        while at < len(ids) and indices[at, 0] == row and ids[at] < len(table):
            if ids[at] >= 0:
                picked[end], rows[end], end = ids[at], row, end + 1
                for column in range(len(sums)):
                    sums[column] += table[ids[at], column]
            at += 1
        if end == start:
            picked[end], rows[end], end = 0, row, end + 1
            continue
        divisors[row] = 1 if end - start == 1 else (end - start) ** power
        for column in range(len(sums)):
            total[row, column] += sums[column] / divisors[row]
            sums[column] = 0
    return at == len(ids), picked[:end], rows[:end], divisors


@compiled
def table_gradient(
    gradient: _Floats, picked: Ints, rows: Ints, divisors: _Floats
) -> tuple[Ints, _Floats]:
    """The indices and values of a sparse gradient, from what `add_bags` returned."""
    distinct, places = number_rows(picked)
    values = np.zeros((len(distinct), gradient.shape[1]), np.float32)
    for at, row in enumerate(rows):
        if divisors[row]:
            for column in range(gradient.shape[1]):
                values[places[at], column] += gradient[row, column] / divisors[row]
    return distinct.reshape(1, -1), values


@compiled
def count_ids(indices: Ints, ids: Ints, width: int, counts: _Floats) -> bool:
    """Count each id in each row. Returns whether the indices were in order and in range."""
    last = (0, -1)
    for at in range(len(ids)):
        row, column = indices[at, 0], indices[at, 1]
        if (row, column) <= last or row >= len(counts) or not 0 <= column < width:
            return False
        if 0 <= ids[at] < counts.shape[1]:
            counts[row, ids[at]] += 1
        last = row, column
    return True
