"""Looks up rows of a variable whose optimizer must know which rows were touched."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepwell._compat.sparse import coo_tensor

_MARK = "_stepwell_rows_apart"


def keep_sparse(variable: Tensor, *, apart: bool) -> None:
    """Have gathers give it sparse gradients; with `apart`, ones in which no rows are added up."""
    setattr(variable, _MARK, apart or getattr(variable, _MARK, False))


def wants_rows(variable: Tensor) -> bool:
    return hasattr(variable, _MARK) and variable.requires_grad


def rows_of(table: Tensor, indices: Tensor) -> Tensor:
    if wants_rows(table) and torch.is_grad_enabled():
        rows: Tensor = _Rows.apply(table, indices)  # type: ignore[no-untyped-call]
        return rows
    return table.index_select(0, indices)


def sparse_gradient(table: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    if getattr(table, _MARK):
        # In adding two lookups' gradients, torch merges some rows, unless the values have gaps.
        values = values.new_empty(*values.shape, 2)[..., 0].copy_(values)
    return coo_tensor(indices, values, table.shape)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, indices: Tensor) -> Tensor:
        context.save_for_backward(indices)
        context.table = table
        return table.index_select(0, indices)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        indices = context.saved_tensors[0].long().unsqueeze(0)
        return sparse_gradient(context.table, indices, gradient), None
