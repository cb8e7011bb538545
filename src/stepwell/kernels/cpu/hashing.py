"""Sums repeated rows through a hash table, which is several times faster than sorting them."""

import numpy as np

from stepwell._jit import compiled

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_EMPTY = np.iinfo(np.uint32).max
_NARROW = 4  # up to this width, clearing the totals first costs less than a branch for each row


@compiled
def number_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
def add_rows(values: np.ndarray, places: np.ndarray, totals: np.ndarray) -> None:
    """Fill `totals`, which may start as garbage, with the sum of the values for each place."""
    if values.shape[1] <= _NARROW:
        totals[:] = -0.0  # which changes no number that is added to it
        for i in range(len(values)):
            for column in range(values.shape[1]):
                totals[places[i], column] += values[i, column]
        return
    seen = 0
    for i in range(len(values)):
        place = places[i]
        if place == seen:
            seen += 1
            for column in range(values.shape[1]):
                totals[place, column] = values[i, column]
        else:
            for column in range(values.shape[1]):
                totals[place, column] += values[i, column]
