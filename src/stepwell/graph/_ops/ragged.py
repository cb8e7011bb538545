"""Ops on TensorFlow's ragged tensors, each of which is its values and how they split into rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from stepwell._devices import widened
from stepwell.graph._ops._arrays import Ints, as_array, row_lengths, row_splits, sparse_layout
from stepwell.graph._ops._checks import check_indices
from stepwell.graph._ops.table import op


@op("RaggedTensorToTensor")
def to_dense(
    shape: Tensor,
    values: Tensor,
    default: Tensor,
    *partitions: Tensor,
    row_partition_types: tuple[str, ...],
) -> Tensor:
    """Pad the rows with `default`. Where `shape` gives a size, they are also cut to it."""
    levels = _levels(partitions, row_partition_types, len(values))
    indices, sizes = _positions(levels, values.device)
    natural = [*sizes, *values.shape[1:]]
    wanted = shape.tolist() if shape.ndim else [-1] * len(natural)
    wanted = [own if size < 0 else size for size, own in zip(wanted, natural, strict=True)]
    inside = (indices < indices.new_tensor(wanted[: len(sizes)])).all(1)
    return default.expand(wanted).index_put(indices[inside].unbind(1), values[inside])


@op("RaggedTensorToSparse")
def to_sparse(*inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    *splits, values = inputs
    levels = _levels(splits, ["ROW_SPLITS"] * len(splits), len(values))
    levels += [
        np.full(math.prod(values.shape[:axis]), values.shape[axis])
        for axis in range(1, values.ndim)
    ]
    indices, sizes = _positions(levels, values.device)
    return indices, values.reshape(-1), indices.new_tensor(sizes)


def _levels(partitions: Sequence[Tensor], kinds: Sequence[str], total: int) -> list[Ints]:
    """The lengths of the rows of each ragged axis, the outermost first."""
    levels: list[Ints] = []
    height = 0
    for kind, partition in zip(kinds, partitions, strict=True):
        if kind == "FIRST_DIM_SIZE":
            height = int(partition)
            continue
        if kind == "ROW_SPLITS":
            levels.append(row_lengths(partition, int(partition[-1])))
        elif kind == "VALUE_ROWIDS":
            check_indices(partition, height)
            levels.append(np.bincount(as_array(partition), minlength=height))
        else:
            raise ValueError(f"rows cannot be given as {kind}")
        height = int(levels[-1].sum())
    if [each.sum() for each in levels] != [*map(len, levels[1:]), total]:
        raise ValueError("the rows do not hold all the values")
    return levels


def _positions(levels: list[Ints], device: torch.device) -> tuple[Tensor, list[int]]:
    """Each value's index, and the sizes of the smallest box that holds them all."""
    indices, sizes = torch.arange(len(levels[0]), device="cpu")[:, None], [len(levels[0])]
    for lengths in levels:
        within, shape = sparse_layout(lengths)
        indices = torch.cat([indices[within[:, 0]], within[:, 1:]], 1)
        sizes.append(int(shape[1]))
    return indices.to(device), sizes


@op("RaggedRange")
def ranges(
    starts: Tensor, limits: Tensor, deltas: Tensor, *, Tsplits: torch.dtype = torch.int64
) -> tuple[Tensor, Tensor]:
    starts, limits, deltas = map(torch.ravel, torch.broadcast_tensors(starts, limits, deltas))
    if not deltas.all():
        raise ValueError("a range cannot have steps of 0")
    lengths = as_array((widened(limits - starts) / deltas).ceil().clamp_min(0).long())
    rows, steps = sparse_layout(lengths)[0].to(starts.device).unbind(1)
    return row_splits(lengths, Tsplits), starts[rows] + deltas[rows] * steps.to(starts.dtype)


@op("RaggedGather")
def gather_rows(
    splits: Tensor,
    values: Tensor,
    indices: Tensor,
    *,
    PARAMS_RAGGED_RANK: Literal[1],
    OUTPUT_RAGGED_RANK: Literal[1],
) -> tuple[Tensor, Tensor]:
    check_indices(indices, len(splits) - 1)
    lengths = row_lengths(splits, len(values))[as_array(indices)]
    rows, steps = sparse_layout(lengths)[0].to(splits.device).unbind(1)
    return row_splits(lengths, splits.dtype), values[splits[indices][rows] + steps]


@op("RaggedBincount")
def count_ragged(
    splits: Tensor, values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool = False
) -> Tensor:
    rows = sparse_layout(row_lengths(splits, len(values)))[0][:, 0].to(values.device)
    return _counted(rows, len(splits) - 1, values, size, weights, binary_output)


@op("DenseBincount")
def count_dense(x: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool = False) -> Tensor:
    matrix = x if x.ndim == 2 else x.reshape(1, x.numel())
    rows = torch.arange(matrix.shape[0], device=x.device)[:, None].expand_as(matrix).reshape(-1)
    counts = _counted(rows, matrix.shape[0], x.reshape(-1), size, weights, binary_output)
    return counts if x.ndim == 2 else counts[0]


@op("SparseBincount")
def count_sparse(
    indices: Tensor,
    values: Tensor,
    shape: Tensor,
    size: Tensor,
    weights: Tensor,
    *,
    binary_output: bool = False,
) -> Tensor:
    if len(shape) == 1:
        return count_dense(values, size, weights, binary_output=binary_output)
    return _counted(indices[:, 0], int(shape[0]), values, size, weights, binary_output)


def _counted(
    rows: Tensor, height: int, values: Tensor, size: Tensor, weights: Tensor, binary: bool
) -> Tensor:
    """How often each value below `size` is in each row, or the sum of its weights."""
    bins = int(size)
    places = values.long().clamp_max(bins)
    check_indices(places, bins + 1)
    amounts = weights.reshape(-1) if weights.numel() and not binary else weights.new_ones(())
    counts = weights.new_zeros(height, bins + 1).index_put((rows, places), amounts, not binary)
    return counts[:, :bins]
