"""Examples as rows of a matrix, and the compiled loops over them.

A model is kept as `sums`: the rows, each times its dual value and example weight, over l2. The
weights are these sums, moved towards zero by `limit` = l1 / l2.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwell._jit import compiled, inlined
from stepwell.linear._intrinsics import LANES, lane_dot, prefetch

Vector = NDArray[np.float64]
Integers = NDArray[np.int64]

MAX_COLUMNS = 2**32
_CACHED_SUMS = 2**16  # so few stay in the cache unaided
_LINE = 64  # bytes in a cache line
_PREFETCHED = 512  # bytes from a row's start; the CPU itself sees where the rest is


class Rows(NamedTuple):
    """A dense block, then compressed sparse rows; either may be empty. Made by `make_rows`."""

    dense: NDArray[Any]
    starts: Integers
    columns: NDArray[np.uint32]  # unsigned, so that indexing tests for no negative index
    values: NDArray[Any]


def make_rows(
    dense: NDArray[Any], starts: NDArray[Any], columns: NDArray[Any], values: NDArray[Any]
) -> Rows:
    """Rows from parts whose indices were checked, in one of the two types that kernels take."""
    dtype = np.result_type(dense.dtype, values.dtype, np.float32)
    dtype = dtype if dtype == np.float32 else np.dtype(np.float64)
    columns = columns.view(np.uint32) if columns.dtype == np.int32 else columns
    return Rows(
        frozen(dense, dtype),
        frozen(starts, np.int64),
        frozen(columns, np.uint32),
        frozen(values, dtype),
    )


def frozen(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """A read-only view. Numba would compile again for one, such as a mapped file's."""
    view: NDArray[Any] = np.require(array, dtype, ("C", "A", "E")).view()
    view.flags.writeable = False
    return view


def shrunk(sums: Vector, limit: float) -> Vector:
    clipped: Vector = sums.clip(-limit, limit)
    return sums - clipped


@inlined
def dot(rows: Rows, row: int, sums: Vector, limit: float) -> float:
    dense, starts, columns, values = rows
    width = dense.shape[1]
    total = 0.0
    if width >= LANES:
        total = lane_dot(dense, row * width, sums, width // LANES, limit)
    for j in range(width - width % LANES, width):
        total += dense[row, j] * _shrink(sums[j], limit)
    for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
        total += values[k] * _shrink(sums[columns[k]], limit)
    return total


@inlined
def add(rows: Rows, row: int, factor: float, sums: Vector) -> None:
    dense, starts, columns, values = rows
    for j in range(dense.shape[1]):
        sums[j] += factor * dense[row, j]
    for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
        sums[columns[k]] += factor * values[k]


@inlined
def fetch(rows: Rows, row: int) -> None:
    """Start loading a row that will be needed soon. In a random order, the CPU cannot guess it."""
    dense, starts, columns, values = rows
    width, size = dense.shape[1], values.itemsize
    for j in range(0, min(width, _PREFETCHED // size), _LINE // size):
        prefetch(dense, row * width + j)
    for k in range(
        starts[row], min(starts[row + 1], starts[row] + _PREFETCHED // 4), _LINE // size
    ):
        prefetch(columns, k)
        prefetch(values, k)


@inlined
def fetch_sums(rows: Rows, row: int, sums: Vector) -> None:
    """Start loading the sums that a row, itself fetched earlier, will read."""
    if len(sums) > _CACHED_SUMS:
        for k in range(np.uint64(rows.starts[row]), np.uint64(rows.starts[row + 1])):
            prefetch(sums, rows.columns[k])


@inlined
def _shrink(total: float, limit: float) -> float:
    clipped = total if total < limit else limit
    return total - (clipped if clipped > -limit else -limit)


@compiled
def multiply(rows: Rows, sums: Vector, limit: float, scores: Vector) -> None:
    for row in range(len(scores)):
        scores[row] = dot(rows, row, sums, limit)


@compiled
def accumulate(rows: Rows, factors: Vector, sums: Vector) -> None:
    for row in range(len(factors)):
        if factors[row] != 0:
            add(rows, row, factors[row], sums)


def squared_norms(rows: Rows, width: int) -> tuple[Vector, int]:
    """Each row's squared length, and an entry that repeats a column within its row, or -1."""
    norms = np.empty(len(rows.dense))
    scratch = np.zeros(width), np.zeros(width, np.bool_)
    return norms, _squared_norms(rows, norms, *scratch)


@compiled
def _squared_norms(rows: Rows, norms: Vector, merged: Vector, seen: NDArray[np.bool_]) -> int:
    dense, starts, columns, values = rows
    width = dense.shape[1]
    repeat = np.int64(-1)
    for row in range(len(norms)):
        for j in range(width):
            merged[j] = dense[row, j]
        total = lane_dot(dense, row * width, merged, width // LANES, 0.0)
        for j in range(width - width % LANES, width):
            total += merged[j] * merged[j]
        entries = range(np.uint64(starts[row]), np.uint64(starts[row + 1]))
        sparse, last, ascending = 0.0, -1, True
        for k in entries:
            sparse += np.float64(values[k]) * values[k]
            ascending &= int(columns[k]) > last
            last = int(columns[k])
        if not ascending:  # entries in the same column add up, before they are squared
            sparse = 0.0
            for k in entries:
                if seen[columns[k]]:
                    repeat = np.int64(k)
                seen[columns[k]] = True
                merged[columns[k]] += values[k]
            for k in entries:
                sparse += merged[columns[k]] * merged[columns[k]]
                merged[columns[k]], seen[columns[k]] = 0.0, False
        norms[row] = total + sparse
    return int(repeat)


def compress(
    count: int, parts: list[tuple[Integers, NDArray[Any], NDArray[Any]]], dtype: Any
) -> tuple[Integers, NDArray[np.uint32], NDArray[Any]]:
    """Starts, columns and values of `count` rows, from checked (row, column, value) triples."""
    starts = np.zeros(count + 1, np.int64)
    for rows, _, _ in parts:
        starts[1:] += np.bincount(rows, minlength=count)
    starts = starts.cumsum()
    cursors = starts.copy()
    all_columns, all_values = np.empty(starts[-1], np.uint32), np.empty(starts[-1], dtype)
    for rows, columns, values in parts:
        triples = frozen(rows, np.int64), frozen(columns, np.uint32), frozen(values, dtype)
        _place(*triples, cursors, all_columns, all_values)
    return starts, all_columns, all_values


@compiled
def _place(
    rows: Integers, columns: Any, values: Any, cursors: Integers, all_columns: Any, all_values: Any
) -> None:
    for k in range(len(rows)):
        at = cursors[rows[k]]
        all_columns[at], all_values[at] = columns[k], values[k]
        cursors[rows[k]] = at + 1
