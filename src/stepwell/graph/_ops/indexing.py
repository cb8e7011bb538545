"""Ops that pick elements by index or by condition, or that put them in a new tensor by index."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from stepwell.graph._ops._checks import axis_of, check_indices, flat_indices, integers
from stepwell.graph._ops.lookups import rows_of
from stepwell.graph._ops.table import op

op("SelectV2")(torch.where)


@op("Select")
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A vector of conditions picks whole rows."""
    if x.shape != y.shape or condition.shape not in (x.shape, x.shape[:1], ()):
        shapes = [list(each.shape) for each in (condition, x, y)]
        raise ValueError(f"the shapes of the condition and the choices do not agree: {shapes}")
    if condition.ndim == 1 < x.ndim:
        condition = condition.view(-1, *[1] * (x.ndim - 1))
    return torch.where(condition, x, y)


@op("Where")
def where(condition: Tensor) -> Tensor:
    return condition.nonzero()


@op("Gather", "GatherV2")
def gather(x: Tensor, indices: Tensor, axis: Tensor | int = 0, *, batch_dims: int = 0) -> Tensor:
    along = axis_of(axis, x.ndim)
    if batch_dims:
        return _gather_by_batch(x, indices, along, batch_dims + indices.ndim * (batch_dims < 0))
    if along:  # torch checks only along the first axis
        check_indices(indices, x.shape[along])
    flat = indices if indices.ndim == 1 else indices.reshape(-1)
    picked = x.index_select(along, flat) if along else rows_of(x, flat)
    if indices.ndim == 1:
        return picked
    return picked.reshape((*x.shape[:along], *indices.shape, *x.shape[along + 1 :]))


def _gather_by_batch(x: Tensor, indices: Tensor, axis: int, shared: int) -> Tensor:
    if axis < shared or x.shape[:shared] != indices.shape[:shared]:
        shapes = f"{list(x.shape)} and {list(indices.shape)}"
        raise ValueError(f"{shapes} do not share {shared} axes before the axis {axis}")
    check_indices(indices, x.shape[axis])
    batch, between, after = x.shape[:shared], x.shape[shared:axis], x.shape[axis + 1 :]
    picks = indices.shape[shared:]
    blocks = x.reshape(batch.numel(), between.numel(), x.shape[axis], after.numel())
    wanted = indices.reshape(batch.numel(), 1, picks.numel(), 1).long()
    return blocks.take_along_dim(wanted, 2).reshape(*batch, *between, *picks, *after)


def _as_rows(x: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with the axes that the indices address made into one, and positions along that."""
    depth = indices.shape[-1]
    if depth > x.ndim:
        raise IndexError(f"{depth} indices are too many for the shape {list(x.shape)}")
    rows = x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])
    return rows, flat_indices(indices, x.shape[:depth])


@op("GatherNd")
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    return gather(*_as_rows(x, indices))


def _addressed(x: Tensor, indices: Tensor, updates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, positions = _as_rows(x, indices.unsqueeze(-1) if indices.ndim == 1 else indices)
    if updates.shape != (shape := positions.shape + rows.shape[1:]):
        raise ValueError(f"the updates have the shape {list(updates.shape)}, not {list(shape)}")
    return rows, positions.reshape(-1), updates.reshape(positions.numel(), *rows.shape[1:])


@op("TensorScatterAdd", "ScatterNdNonAliasingAdd")
def scatter_add(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    rows, positions, updates = _addressed(x, indices, updates)
    return rows.index_add(0, positions, updates).reshape(x.shape)


@op("TensorScatterSub")
def scatter_subtract(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter_add(x, indices, -updates)


@op("TensorScatterUpdate")
def scatter_update(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return put_rows(*_addressed(x, indices, updates)).reshape(x.shape)


@op("ScatterNd")
def scatter_nd(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return scatter_add(updates.new_zeros(integers(shape)), indices, updates)


def put_rows(x: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
    """Replace rows of `x`. At a repeated position the last wins, and all get its gradient."""
    order = torch.arange(len(positions), device=positions.device)
    last = order.new_zeros(len(x)).scatter_reduce_(0, positions, order, "amax")
    return _PutRows.apply(x, positions, rows, last[positions])  # type: ignore[no-any-return, no-untyped-call]


class _PutRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, rows: Tensor, winners: Tensor) -> Tensor:
        ctx.save_for_backward(positions)
        return x.index_copy(0, positions, rows[winners])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, None]:
        (positions,) = ctx.saved_tensors
        return gradient.index_fill(0, positions, 0), None, gradient[positions], None


@op("DynamicPartition")
def partition(x: Tensor, partitions: Tensor, *, num_partitions: int) -> tuple[Tensor, ...]:
    check_indices(partitions, num_partitions)
    return tuple(x[partitions == number] for number in range(num_partitions))


@op("DynamicStitch", "ParallelDynamicStitch")
def stitch(*inputs: Tensor) -> Tensor:
    indices, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    row = parts[0].shape[indices[0].ndim :]
    positions = torch.cat([each.reshape(-1) for each in indices]).long()
    rows = torch.cat([x.reshape(i.numel(), *row) for i, x in zip(indices, parts, strict=True)])
    size = int(positions.max()) + 1 if len(positions) else 0
    check_indices(positions, size)
    return put_rows(rows.new_zeros(size, *row), positions, rows)


@op("ReverseSequence")
def reverse_sequences(x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int = 0) -> Tensor:
    if lengths.shape != (x.shape[batch_dim],):
        raise ValueError(f"there are {lengths.numel()} lengths for {x.shape[batch_dim]} sequences")
    check_indices(lengths, x.shape[seq_dim] + 1)
    times = torch.arange(x.shape[seq_dim], device=x.device)
    mirrored = lengths[:, None] - 1 - times
    sources = torch.where(mirrored >= 0, mirrored, times)
    sources = sources.view(*sources.shape, *[1] * (x.ndim - 2))
    return x.gather(seq_dim, sources.movedim((0, 1), (batch_dim, seq_dim)).expand(x.shape))


@op("UnravelIndex")
def unravel(indices: Tensor, shape: Tensor) -> Tensor:
    sizes = integers(shape)
    check_indices(indices, math.prod(sizes))
    return torch.stack(torch.unravel_index(indices, sizes)).to(indices.dtype)


@op("GatherTree")
def gather_tree(ids: Tensor, parents: Tensor, lengths: Tensor, end: Tensor) -> Tensor:
    """Each beam's whole sequence, by time, batch and beam. All after its first `end` is `end`."""
    beams = torch.arange(ids.shape[2], device=ids.device).expand(ids.shape[1:])
    found = end.expand_as(ids).clone()
    for time in reversed(range(len(ids))):
        running = (time < lengths)[:, None]
        found[time] = ids[time].gather(1, beams).where(running, end)
        beams = parents[time].gather(1, beams).where(running, beams) if time else beams
    return found.where((found == end).cumsum(0) == 0, end)
