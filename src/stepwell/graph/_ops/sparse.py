"""Ops on TensorFlow's sparse tensors, each of which is three: indices, values and a shape."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from stepwell.graph._ops._arrays import Ints
from stepwell.graph._ops._checks import axis_of, check_indices, flat_indices, integers, is_readable
from stepwell.graph._ops.indexing import gather_nd, put_rows, scatter_add, scatter_nd
from stepwell.graph._ops.table import op


@op("SparseToDense")
def to_dense(
    indices: Tensor,
    shape: Tensor,
    values: Tensor,
    default: Tensor,
    *,
    validate_indices: bool = True,
) -> Tensor:
    sizes = integers(shape)
    positions = flat_indices(indices if indices.ndim == 2 else indices.reshape(-1, 1), sizes)
    blank, values = default.expand(math.prod(sizes)), values.expand(len(positions))
    if is_readable(positions):
        if ((places := positions.numpy())[1:] > places[:-1]).all():
            return blank.index_copy(0, positions, values).view(sizes)
        if validate_indices:
            raise ValueError("the indices are repeated or out of order")
    return put_rows(blank, positions, values).view(sizes)


@op("SparseTensorDenseAdd")
def add_dense(indices: Tensor, values: Tensor, shape: Tensor, dense: Tensor) -> Tensor:
    if shape.tolist() != list(dense.shape):
        raise ValueError(f"the shapes {shape.tolist()} and {list(dense.shape)} differ")
    return scatter_add(dense, indices, values)


@op("SparseTensorDenseMatMul")
def matmul_dense(
    indices: Tensor,
    values: Tensor,
    shape: Tensor,
    dense: Tensor,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Tensor:
    (rows, columns), (height, width) = indices.unbind(1), shape.tolist()
    if adjoint_a:
        rows, columns, height, width, values = columns, rows, width, height, values.conj()
    dense = dense.mH if adjoint_b else dense
    if width != len(dense):
        raise ValueError(f"a matrix of {width} columns cannot multiply one of {len(dense)} rows")
    terms = values[:, None] * dense.index_select(0, columns)
    return dense.new_zeros(height, dense.shape[1]).index_add_(0, rows, terms)


def _with_dense(name: str, combine: Callable[[Tensor, Tensor], Tensor]) -> None:
    @op(name)
    def run(indices: Tensor, values: Tensor, shape: Tensor, dense: Tensor) -> Tensor:
        dense.expand(shape.tolist())  # refuses a shape that does not broadcast
        # Indexed where it lies: the sparse tensor's whole shape may not fit in memory.
        own = indices[:, indices.shape[1] - dense.ndim :]
        return combine(values, gather_nd(dense, own * (own.new_tensor(dense.shape) > 1)))


_with_dense("SparseDenseCwiseAdd", torch.add)
_with_dense("SparseDenseCwiseMul", torch.mul)
_with_dense("SparseDenseCwiseDiv", torch.div)


@op("SparseReduceSum")
def reduce_sum(
    indices: Tensor, values: Tensor, shape: Tensor, axes: Tensor, *, keep_dims: bool = False
) -> Tensor:
    summed = {axis_of(axis, len(shape)) for axis in integers(axes)}
    kept = [axis for axis in range(len(shape)) if axis not in summed]
    sums = scatter_nd(indices[:, kept], values, shape[kept])
    sizes = [1 if axis in summed else size for axis, size in enumerate(shape.tolist())]
    return sums.view(sizes) if keep_dims else sums


@op("SparseSoftmax")
def softmax(indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    """A softmax over the values present in each row. They come back in row-major order."""
    indices, values = reorder(indices, values, shape)
    rows = flat_indices(indices[:, :-1], shape.tolist()[:-1]).unique(return_inverse=True)[1]
    peaks = torch.full_like(values, -math.inf).scatter_reduce_(0, rows, values.detach(), "amax")
    weights = (values - peaks[rows]).exp()
    return weights / torch.zeros_like(values).index_add_(0, rows, weights)[rows]


@op("SparseReorder")
def reorder(indices: Tensor, values: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
    order = flat_indices(indices, shape.tolist()).argsort(stable=True)
    return indices[order], values[order]


@op("SparseReshape")
def reshape(indices: Tensor, shape: Tensor, new_shape: Tensor) -> tuple[Tensor, Tensor]:
    old, given = shape.tolist(), new_shape.tolist()
    if given == old or (len(old) == 2 and all(old) and given == [old[0], -1]):
        return indices, shape  # as for nearly every feature column
    new = torch.empty(old, dtype=torch.bool, device="meta").view(given).shape
    moved = torch.unravel_index(flat_indices(indices, old), new)
    return torch.stack(moved, 1), shape.new_tensor(new)


@op("SparseFillEmptyRows")
def fill_empty_rows(
    indices: Tensor, values: Tensor, shape: Tensor, default: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give empty rows the default. Also returns which were empty, and where each value went."""
    height = shape.tolist()[0]
    if is_readable(indices) and _has_every_row_in_order(indices.numpy()[:, 0], height):
        places = torch.arange(len(indices), device=indices.device)
        return indices, values, indices.new_zeros(height, dtype=torch.bool), places
    check_indices(indices[:, 0], height)
    empty = indices.new_ones(height, dtype=torch.bool).index_fill_(0, indices[:, 0], False)
    added = torch.nn.functional.pad(empty.nonzero(), (0, indices.shape[1] - 1))
    every = torch.cat([indices, added])
    order = every[:, 0].argsort(stable=True)
    filled = torch.cat([values, default.expand(len(added))])
    return every[order], filled[order], empty, order.argsort()[: len(indices)]


def _has_every_row_in_order(rows: Ints, height: int) -> bool:
    if not len(rows) or rows[0] != 0 or rows[-1] != height - 1:
        return False
    return not ((rows[1:] - rows[:-1]) >> 1).any()  # each step is 0 or 1


@op("SparseAdd")
def add(
    a_indices: Tensor,
    a_values: Tensor,
    a_shape: Tensor,
    b_indices: Tensor,
    b_values: Tensor,
    b_shape: Tensor,
    threshold: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """A sum of two values is left out if it is smaller than the threshold."""
    if a_shape.tolist() != b_shape.tolist():
        raise ValueError(f"the shapes {a_shape.tolist()} and {b_shape.tolist()} differ")
    both, values = torch.cat([a_indices, b_indices]), torch.cat([a_values, b_values])
    indices, groups, counts = both.unique(return_inverse=True, return_counts=True, dim=0)
    sums = values.new_zeros(len(indices)).index_add_(0, groups, values)
    kept = (counts == 1) | (sums.abs() >= threshold)
    return indices[kept], sums[kept], a_shape


@op("SparseConcat")
def concat(*inputs: Tensor, concat_dim: int, N: int) -> tuple[Tensor, Tensor, Tensor]:
    indices, values, shapes = inputs[:N], inputs[N : 2 * N], torch.stack(inputs[2 * N :])
    along = torch.zeros_like(shapes[0])
    along[concat_dim] = 1
    if ((shapes - shapes[0]) * (1 - along)).any():
        raise ValueError(f"the shapes {shapes.tolist()} differ outside the axis {concat_dim}")
    starts = (shapes.cumsum(0) - shapes) * along
    moved = torch.cat([each + start for each, start in zip(indices, starts, strict=True)])
    shape = shapes[-1] + starts[-1]
    # TensorFlow passes no gradient back.
    return *reorder(moved, torch.cat(values).detach(), shape), shape


@op("SparseSlice")
def take_slice(
    indices: Tensor, values: Tensor, shape: Tensor, start: Tensor, size: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    inside = ((indices >= start) & (indices < start + size)).all(1)
    return indices[inside] - start, values[inside], size.minimum(shape - start).clamp_min(0)
