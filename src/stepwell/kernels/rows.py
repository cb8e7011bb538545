"""Turns a sparse tensor into distinct row numbers and a compact tensor of their summed values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from stepwell._compat.sparse import uncoalesced_indices, uncoalesced_values
from stepwell._compat.tensors import is_symbolic
from stepwell.kernels import layout
from stepwell.kernels.cpu.merging import RowMerger


def distinct_rows(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and values of `entries_of`, with repeated rows summed."""
    return summed(*entries_of(sparse))


def entries_of(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous row numbers, across all the sparse dimensions, and values in float32 or wider.

    torch does not check a sparse tensor's indices, so this raises IndexError for a bad one.
    """
    indices, values = uncoalesced_indices(sparse), uncoalesced_values(sparse)
    shape, (dims, count) = sparse.shape, indices.shape
    whole = all(layout.has_memory(each) and not is_symbolic(each) for each in (indices, values))
    if not whole or dims != sparse.sparse_dim() or values.shape != (count, *shape[dims:]):
        raise IndexError("its indices and values do not fit its shape")
    if count >= 2**31:
        raise IndexError(f"it has {count} entries, and the limit is 2**31 - 1")
    rows = _checked(indices, 0, shape[0])
    for dim in range(1, dims):
        rows = rows * shape[dim] + _checked(indices, dim, shape[dim])
    if values.dtype not in (torch.float32, torch.float64):
        values = values.to(torch.promote_types(values.dtype, torch.float32)).resolve_conj()
        values = torch.view_as_real(values) if values.is_complex() else values
    return rows, values.resolve_neg().contiguous()


def summed(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows among those of `entries_of`, and a new tensor of their sums."""
    if values.is_cpu:
        return RowMerger().merge([(rows, values)])[0]
    distinct, places = rows.unique(return_inverse=True)
    totals = values.new_zeros(len(distinct), *values.shape[1:])
    return distinct, totals.index_put_((places,), values, accumulate=True)


def as_matrix_rows(rows: Tensor, values: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The result of `distinct_rows` with rows that are `width` long, as the last dimension is."""
    if values.dim() == 1:  # each "row" is one element
        distinct, places = (rows // width).unique(return_inverse=True)
        whole = values.new_zeros(len(distinct), width)
        return distinct, whole.index_put_((places, rows % width), values)
    if values.dim() > 2:
        count = math.prod(values.shape[1:-1])
        rows = (rows[:, None] * count + torch.arange(count, device=rows.device)).flatten()
    return rows, values.flatten(0, -2)


def row_index(rows: Tensor, table: Tensor, compact: Tensor) -> Any:
    """The index that picks the rows of `compact` from `table`, whatever its layout."""
    sparse_dims = table.dim() - compact.dim() + 1
    return (rows,) if sparse_dims == 1 else torch.unravel_index(rows, table.shape[:sparse_dims])


def _checked(indices: Tensor, dim: int, size: int) -> Tensor:
    index = indices[dim].resolve_neg().contiguous()
    if index.dtype != torch.int64:
        raise IndexError(f"its indices have dtype {index.dtype}")
    if index.numel():
        lowest, highest = index.aminmax()
        if (found := int(lowest)) < 0 or (found := int(highest)) >= size:
            raise IndexError(f"it has index {found} in dimension {dim}, whose size is {size}")
    return index
