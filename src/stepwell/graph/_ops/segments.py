"""Reductions over the rows that share a segment's number."""

from __future__ import annotations

import torch
from torch import Tensor

from stepwell.graph._ops._arrays import as_array
from stepwell.graph._ops._checks import check_indices, extreme, is_readable, is_traced
from stepwell.graph._ops.table import op

_REDUCTIONS = {"Sum": "sum", "Mean": "mean", "Prod": "prod", "Max": "amax", "Min": "amin"}


def _reduce(rows: Tensor, ids: Tensor, count: int, how: str, empty: float) -> Tensor:
    """Reduce the rows of each segment. `empty` is the value of a segment without rows."""
    shape = count, *rows.shape[1:]
    column = -1, *[1] * (rows.ndim - 1)
    if how in ("amax", "amin", "prod"):
        # A starting value that ties with the result would take a share of the gradient.
        start = torch.nan if rows.is_floating_point() else 0
        places = ids.long().view(column).expand(rows.shape)
        found = rows.new_full(shape, 1 if how == "prod" else start)
        found = found.scatter_reduce(0, places, rows, how, include_self=False)
        return found.masked_fill(_sizes(ids, count).view(column) == 0, empty)
    # With int32 ids, torch adds the rows one call at a time.
    sums = rows.new_zeros(shape).index_add_(0, ids.long(), rows)
    if how == "sum":
        return sums
    sizes = _sizes(ids, count).clamp_min(1).view(column).to(rows.dtype)
    if how == "sqrtn":
        return sums / sizes.sqrt()
    return sums.div(sizes, rounding_mode=None if rows.is_floating_point() else "trunc")


def _sizes(ids: Tensor, count: int) -> Tensor:
    return ids.new_zeros(count).index_add_(0, ids, torch.ones_like(ids))


def reduce_sorted(rows: Tensor, ids: Tensor, count: Tensor | None, how: str) -> Tensor:
    if is_traced(ids):
        raise ValueError("its size depends on the data, and so cannot be traced")
    if ids.shape != rows.shape[:1]:
        raise ValueError(f"there are {ids.numel()} segment ids for the shape {list(rows.shape)}")
    found = as_array(ids)
    if (found[1:] < found[:-1]).any():
        raise ValueError("the segment ids are not in increasing order")
    size = int(count) if count is not None else int(found[-1]) + 1 if len(found) else 0
    if len(found) and not 0 <= found[0] <= found[-1] < size:
        check_indices(ids, size)
    return _reduce(rows, ids, size, how, empty=int(how == "prod"))


def _sorted(name: str, how: str) -> None:
    @op(f"Segment{name}")
    def run(rows: Tensor, ids: Tensor) -> Tensor:
        return reduce_sorted(rows, ids, None, how)


def _sparse(name: str, how: str) -> None:
    @op(f"SparseSegment{name}", f"SparseSegment{name}WithNumSegments")
    def run(x: Tensor, indices: Tensor, ids: Tensor, count: Tensor | None = None) -> Tensor:
        return reduce_sorted(x.index_select(0, indices.long()), ids, count, how)


def _unsorted(name: str, how: str) -> None:
    @op(f"UnsortedSegment{name}")
    def run(x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
        if ids.shape != x.shape[: ids.ndim]:
            raise ValueError(f"the shape {list(x.shape)} does not start with {list(ids.shape)}")
        size, rows = int(count), x.reshape(ids.numel(), *x.shape[ids.ndim :])
        check_indices(ids[ids >= 0] if is_readable(ids) else ids, size)
        empty = 1 if how == "prod" else extreme(x.dtype, highest=how == "amin")
        # Rows with a negative id go to one more segment, which is dropped.
        ids = ids.masked_fill(ids < 0, size).reshape(-1)
        return _reduce(rows, ids, size + 1, how, empty)[:size]


for _name in _REDUCTIONS:
    _sorted(_name, _REDUCTIONS[_name])
for _name in ("Sum", "Prod", "Max", "Min"):
    _unsorted(_name, _REDUCTIONS[_name])
for _name in ("Sum", "Mean", "SqrtN"):
    _sparse(_name, _name.lower())
