"""What TensorFlow's feature columns compute, each in one call. `_shortcuts` finds them in a graph.

A compiled loop takes float32 on the CPU. Anything else, and any batch that the loop refuses, goes
through the graph's own ops, which give the same bits or say what is wrong.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell.graph._ops import sparse
from stepwell.graph._ops._checks import is_readable
from stepwell.graph._ops.filling import one_hot
from stepwell.graph._ops.lookups import rows_of, sparse_gradient, wants_rows
from stepwell.graph._ops.segments import reduce_sorted
from stepwell.graph._ops.sorting import unique

_POWERS = {"sum": 0.0, "mean": 1.0, "sqrtn": 0.5}


def flattened(x: Any, width: Tensor) -> Any:
    size: Any = width.tolist()  # which a tracer answers with its symbol
    if size == -1 and not x.shape[0]:  # which torch finds ambiguous
        size = math.prod(filter(None, x.shape))
    return x.reshape(x.shape[0], size)


def as_matrix(indices: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
    if len(sizes := shape.tolist()) == 2 and all(sizes):
        return indices, shape
    return sparse.reshape(indices, shape, shape.new_tensor([sizes[0], -1]))


def pruned_and_filled(indices: Tensor, ids: Tensor, shape: Tensor, default: Tensor) -> Any:
    if shape.shape != (2,):
        indices, shape = sparse.reshape(indices, shape, shape[:2])
    if not is_readable(ids) or ids.numpy().min(initial=0) < 0:
        indices, ids = indices[ids >= 0], ids[ids >= 0]
    return sparse.fill_empty_rows(indices, ids, shape, default)


def without_empty_rows(rows: Tensor, empty: Tensor, shape: Tensor) -> Tensor:
    if rows.ndim != 2 or empty.shape != rows.shape[:1] or shape.tolist()[0] != len(rows):
        raise ValueError(f"{list(rows.shape)} is not a row for each of {shape.tolist()}")
    if is_readable(empty) and not empty.numpy().any():
        return rows
    return rows.masked_fill(empty.to(rows.device)[:, None], 0)


def indicator(
    indices: Tensor, shape: Tensor, ids: Tensor, depth: Tensor, on: Tensor, off: Tensor
) -> Tensor:
    """How often each row has each id."""
    matrix = _arrays(indices, ids, shape)
    if matrix and on.dtype == torch.float32 and on.is_cpu and (on.item(), off.item()) == (1, 0):
        *entries, height, width = matrix
        counts = np.zeros((height, int(depth)), np.float32)
        if _loops().count_ids(*entries, width, counts):
            return torch.from_numpy(counts)
    ids = ids.to(indices.device)
    dense = sparse.to_dense(indices, shape, ids, ids.new_full((), -1))
    return one_hot(dense, depth, on, off).sum(-2, dtype=on.dtype)


def bags(*inputs: Tensor, how: str) -> Tensor:
    """The sum of some lookups, each given as a table and the indices, ids and shape of a matrix."""
    if not (found := _compiled_bags(inputs, how)):
        return _bags_by_ops(inputs, how)
    total: Tensor = _Bags.apply((*found, inputs, how), *inputs[::4])  # type: ignore[no-untyped-call]
    return total


def _bags_by_ops(inputs: Sequence[Tensor], how: str) -> Tensor:
    results = []
    for at in range(0, len(inputs), 4):
        table, indices, ids, shape = (each.to(inputs[at].device) for each in inputs[at : at + 4])
        indices, ids, empty, _ = pruned_and_filled(indices, ids, shape, ids.new_zeros(()))
        distinct, places = unique(ids, out_idx=torch.int64)
        rows = rows_of(table, distinct).index_select(0, places)
        rows = reduce_sorted(rows, indices[:, 0], None, how)
        results.append(without_empty_rows(rows, empty, shape))
    if len(shapes := {each.shape for each in results}) > 1:
        raise ValueError(f"the shapes {sorted(map(list, shapes))} differ")
    return functools.reduce(torch.add, results)


def _compiled_bags(inputs: Sequence[Tensor], how: str) -> tuple[Tensor, list[Any]] | None:
    """The sum, and what the gradient of each table needs."""
    total: Any = None
    notes, is_training = [], torch.is_grad_enabled()
    for at in range(0, len(inputs), 4):
        table = inputs[at]
        is_plain = type(table) is torch.nn.Parameter and table.dtype == torch.float32
        if not (is_plain and table.is_cpu and table.ndim == 2 and table.numel()):
            return None
        matrix = _arrays(*inputs[at + 1 : at + 4])
        if not matrix or (is_training and not wants_rows(table)):
            return None
        indices, ids, height, _ = matrix
        rows = table.numpy(force=True)
        total = np.zeros((height, rows.shape[1]), np.float32) if total is None else total
        if total.shape != (height, rows.shape[1]):
            return None
        is_sound, *note = _loops().add_bags(rows, indices, ids, _POWERS[how], total)
        if not is_sound:
            return None
        notes.append(note)
    return torch.from_numpy(total), notes


class _Bags(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, found: Any, *tables: Tensor) -> Tensor:
        total: Tensor = found[0]
        context.notes, context.inputs, context.how = found[1:]
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor] = []
        for at, (table, note) in enumerate(zip(context.inputs[::4], context.notes, strict=True)):
            if gradient.requires_grad:  # for a second derivative
                rows = _bags_by_ops(context.inputs[4 * at : 4 * at + 4], context.how)
                gradients += torch.autograd.grad(rows, table, gradient, create_graph=True)
            else:
                parts = _loops().table_gradient(gradient.contiguous().numpy(), *note)
                gradients.append(sparse_gradient(table, *map(torch.from_numpy, parts)))
        return None, *gradients


def _arrays(indices: Tensor, ids: Tensor, shape: Tensor) -> tuple[Any, ...] | None:
    """A sparse matrix of ids as the loops take it: its indices, ids, height and width."""
    if not (is_readable(ids) and is_readable(indices) and ids.dtype in (torch.int64, torch.int32)):
        return None
    places, values = indices.numpy(), ids.numpy().astype(np.int64, copy=False)
    is_matrix = shape.shape == (2,) and values.ndim == 1 and places.shape == (len(values), 2)
    return (places, values, *shape.tolist()) if is_matrix and places.dtype == np.int64 else None


@functools.cache
def _loops() -> Any:
    from stepwell.graph import _loops as loops  # which imports Numba

    return loops
