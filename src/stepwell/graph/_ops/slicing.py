"""Slices."""

from __future__ import annotations

import functools
from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor

from stepwell.graph._ops._checks import integers, is_traced
from stepwell.graph._ops.table import op


class _Cut(NamedTuple):
    """A strided slice as torch's index. Negative steps are taken forwards, and flipped."""

    key: tuple[int | slice | EllipsisType | None, ...]
    flipped: tuple[int, ...]  # axes of the result


@op("Slice")
def take_slice(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    starts, lengths, shape = integers(begin), integers(size), x.shape
    if not len(starts) == len(lengths) == x.ndim:
        raise ValueError(f"{starts} and {lengths} need an entry for each axis of {list(shape)}")
    for axis, (start, length, whole) in enumerate(zip(starts, lengths, shape, strict=True)):
        length = whole - start if length == -1 else length
        if not 0 <= start <= start + length <= whole:
            raise IndexError(f"a slice of {lengths} from {starts} is not within {list(shape)}")
        if length != whole:
            x = x.narrow(axis, start, length)
    return x


@op("StridedSlice")
def strided_slice(
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    cut = _cut.__wrapped__ if is_traced(x) else _cut  # a tracer's sizes cannot be hashed
    key, flipped = cut(x.shape, _entries(begin, end, strides), *masks)
    return x[key].flip(flipped) if flipped else x[key]


@op("StridedSliceGrad")
def strided_slice_gradient(
    shape: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    gradient: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    whole = gradient.new_zeros(integers(shape))
    key, flipped = _cut(whole.shape, _entries(begin, end, strides), *masks)
    whole[key] = gradient.flip(flipped)
    return whole


@op("TensorStridedSliceUpdate")
def strided_slice_update(
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    values: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    key, flipped = _cut(x.shape, _entries(begin, end, strides), *masks)
    if values.shape != x[key].shape:
        raise ValueError(f"the slice has shape {list(x[key].shape)}, not {list(values.shape)}")
    whole = x.clone()
    whole[key] = values.flip(flipped)
    return whole


def _entries(begin: Tensor, end: Tensor, strides: Tensor) -> tuple[tuple[int, int, int], ...]:
    return tuple(zip(begin.tolist(), end.tolist(), strides.tolist(), strict=True))


@functools.lru_cache(4096)
def _cut(
    shape: torch.Size,
    entries: tuple[tuple[int, int, int], ...],
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> _Cut:
    if ellipsis_mask.bit_count() > 1:
        raise ValueError("a slice can have only one ellipsis")
    named = sum(not (ellipsis_mask | new_axis_mask) >> i & 1 for i in range(len(entries)))
    if named > len(shape):
        raise IndexError(f"{named} indices are too many for the shape {list(shape)}")
    key: list[int | slice | EllipsisType | None] = []
    flipped = []
    axis = made = 0  # of the input, and of the result
    for i, (start, stop, step) in enumerate(entries):
        if ellipsis_mask >> i & 1:
            key.append(...)
            axis, made = axis + len(shape) - named, made + len(shape) - named
        elif new_axis_mask >> i & 1:
            key.append(None)
            made += 1
        elif shrink_axis_mask >> i & 1:
            if step <= 0:
                raise ValueError(f"a single index cannot have the stride {step}")
            key.append(start)
            axis += 1
        else:
            bounds = None if begin_mask >> i & 1 else start, None if end_mask >> i & 1 else stop
            key.append(slice(*bounds, step))
            if step <= 0:
                taken = range(shape[axis])[slice(*bounds, step)][::-1]
                key[-1] = slice(taken.start, taken.stop, taken.step) if taken else slice(0)
                flipped.append(made)
            axis, made = axis + 1, made + 1
    return _Cut(tuple(key), tuple(flipped))
