"""Ops that move blocks of pixels into the batch or the channels, and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from stepwell.graph._nodes import Node
from stepwell.graph._ops import windows
from stepwell.graph._ops._checks import is_traced
from stepwell.graph._ops.table import op
from stepwell.graph._ops.windows import Padding, from_torch, spatial, to_torch

_Layout = Literal["NHWC", "NCHW"]


def _widths(pairs: Tensor, x: Tensor, sign: int) -> windows.Margins:
    """The margins to pad or crop, for every axis of `x` but the first."""
    given = pairs.tolist()
    if any(min(pair) < 0 for pair in given):
        raise ValueError(f"paddings and crops cannot be negative: {given}")
    return [(sign * a, sign * b) for a, b in given] + [(0, 0)] * (x.ndim - 1 - len(given))


def _to_batch(x: Tensor, block: Sequence[int], paddings: Tensor) -> Tensor:
    x, count = windows.pad(x, _widths(paddings, x, 1)), len(block)
    for axis in range(count, 0, -1):
        x = x.unflatten(axis, (x.shape[axis] // block[axis - 1], block[axis - 1]))
    x = x.movedim(tuple(range(2, 2 * count + 1, 2)), tuple(range(count)))
    if is_traced(x) and count:  # torch cannot flatten into an axis whose size is free
        return torch.cat(x.flatten(0, count - 1).unbind())
    return x.flatten(0, count)


def _from_batch(x: Tensor, block: Sequence[int], crops: Tensor) -> Tensor:
    x, count = x.unflatten(0, (*block, x.shape[0] // math.prod(block))), len(block)
    x = x.movedim(tuple(range(count)), tuple(range(2, 2 * count + 1, 2)))
    for axis in range(1, count + 1):
        x = x.flatten(axis, axis + 1)
    return windows.pad(x, _widths(crops, x, -1))


@op("SpaceToBatchND")
def space_to_batch_nd(x: Tensor, block: Tensor, paddings: Tensor) -> Tensor:
    return _to_batch(x, block.tolist(), paddings)


@op("SpaceToBatch")
def space_to_batch(x: Tensor, paddings: Tensor, *, block_size: int) -> Tensor:
    return _to_batch(x, (block_size, block_size), paddings)


@op("BatchToSpaceND")
def batch_to_space_nd(x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
    return _from_batch(x, block.tolist(), crops)


@op("BatchToSpace")
def batch_to_space(x: Tensor, crops: Tensor, *, block_size: int) -> Tensor:
    return _from_batch(x, (block_size, block_size), crops)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, block_size: int, data_format: _Layout = "NHWC") -> Tensor:
    x = from_torch(to_torch(x, data_format))
    x = x.unflatten(2, (-1, block_size)).unflatten(1, (-1, block_size))
    return from_torch(to_torch(x.transpose(2, 3).flatten(3)), data_format)


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, block_size: int, data_format: _Layout = "NHWC") -> Tensor:
    x = from_torch(to_torch(x, data_format)).unflatten(3, (block_size, block_size, -1))
    return from_torch(to_torch(x.transpose(2, 3).flatten(3, 4).flatten(1, 2)), data_format)


def _check_patches(node: Node) -> str | None:
    names = "ksizes", "strides", "rates"
    return next(filter(None, (windows.only_spatial(n, node.get(n, ())) for n in names)), None)


@op("ExtractImagePatches", check=_check_patches)
def extract_image_patches(
    x: Tensor,
    *,
    ksizes: Sequence[int],
    strides: Sequence[int],
    rates: Sequence[int],
    padding: Padding,
) -> Tensor:
    how = spatial(ksizes), spatial(strides), spatial(rates)
    x = windows.pad(x, [*windows.margins(padding, x.shape[1:3], *how), (0, 0)])
    for axis, width, stride, rate in zip((1, 2), *how, strict=True):
        x = x.unfold(axis, (width - 1) * rate + 1, stride)[..., ::rate]
    return x.movedim(3, -1).flatten(3)
