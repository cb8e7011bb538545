"""Turns a sparse tensor into distinct row numbers and a compact tensor of their summed values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from stepwell._compat.sparse import uncoalesced_indices, uncoalesced_values
from stepwell.kernels import layout


def distinct_rows(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Rows are numbered across all the sparse dimensions, and summed in float32 or wider.

    torch does not check a sparse tensor's indices, so this raises IndexError for a bad one.
    """
    indices, values = uncoalesced_indices(sparse), uncoalesced_values(sparse)
    sizes = sparse.shape[: sparse.sparse_dim()]
    whole = layout.has_memory(indices) and layout.has_memory(values)
    if not whole or values.shape != (indices.shape[1], *sparse.shape[len(sizes) :]):
        raise IndexError("its indices and values do not fit its shape")
    if len(values) >= 2**31:
        raise IndexError(f"it has {len(values)} entries, and the limit is 2**31 - 1")
    if indices.numel():
        _check_bounds(indices, sizes)
    rows = indices[0]
    for size, index in zip(sizes[1:], indices[1:], strict=True):
        rows = rows * size + index
    values = values.to(torch.promote_types(values.dtype, torch.float32)).resolve_conj()
    if values.is_complex():
        values = torch.view_as_real(values)
    if not values.is_cpu:
        distinct, places = rows.unique(return_inverse=True)
        totals = values.new_zeros(len(distinct), *values.shape[1:])
        return distinct, totals.index_put_((places,), values, accumulate=True)

    from stepwell.kernels.cpu import hashing  # imports Numba, which dense steps can do without

    width = math.prod(values.shape[1:])
    flat = values.resolve_neg().reshape(len(values), width).contiguous()
    found, places = hashing.number_rows(rows.contiguous().numpy())
    totals = values.new_empty(len(found), *values.shape[1:])
    hashing.add_rows(flat.numpy(), places, totals.view(len(found), width).numpy())
    return torch.from_numpy(found), totals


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


def _check_bounds(indices: Tensor, sizes: torch.Size) -> None:
    for dim, (index, size) in enumerate(zip(indices, sizes, strict=True)):
        lowest, highest = map(int, index.aminmax())
        if lowest < 0 or highest >= size:
            found = lowest if lowest < 0 else highest
            raise IndexError(f"it has index {found} in dimension {dim}, whose size is {size}")
