"""Ops that read or change a tensor's shape, and that join, split, repeat or pad tensors."""

from __future__ import annotations

import itertools
import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwell.graph._ops._checks import axis_of, integers, sizes_of
from stepwell.graph._ops.table import op


def _sizes(value: object, dtype: torch.dtype) -> Tensor:
    """Sizes as a tensor on the CPU, so that reading them never waits for an accelerator."""
    return torch.tensor(value, dtype=dtype, device="cpu")


@op("Shape")
def shape_of(x: Tensor, *, out_type: torch.dtype = torch.int32) -> Tensor:
    return _sizes(x.shape, out_type)


@op("ShapeN")
def shapes_of(*tensors: Tensor, out_type: torch.dtype = torch.int32) -> tuple[Tensor, ...]:
    return tuple(_sizes(x.shape, out_type) for x in tensors)


@op("Size")
def size_of(x: Tensor, *, out_type: torch.dtype = torch.int32) -> Tensor:
    return _sizes(math.prod(x.shape), out_type)


@op("Rank")
def rank_of(x: Tensor) -> Tensor:
    return _sizes(x.ndim, torch.int32)


@op("EnsureShape")
def ensure_shape(x: Tensor, *, shape: tuple[int | None, ...] | None) -> Tensor:
    if shape is not None and (
        len(shape) != x.ndim or any(a not in (None, b) for a, b in zip(shape, x.shape, strict=True))
    ):
        raise ValueError(f"the shape is {list(x.shape)}, and should be {list(shape)}")
    return x


@op("BroadcastArgs")
def broadcast_shape(first: Tensor, second: Tensor) -> Tensor:
    return first.new_tensor(torch.broadcast_shapes(first.tolist(), second.tolist()))


@op("BroadcastGradientArgs")
def broadcast_axes(first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    """For each shape, the axes of the result that its gradient is summed over."""
    shapes = first.tolist(), second.tolist()
    rank = 0 if shapes[0] == shapes[1] else len(torch.broadcast_shapes(*shapes))
    padded = [[1] * (rank - len(shape)) + shape for shape in shapes]
    return tuple(first.new_tensor([i for i in range(rank) if each[i] == 1]) for each in padded)


@op("BroadcastTo")
def broadcast_to(x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(sizes_of(shape))


@op("Reshape")
def reshape(x: Tensor, shape: Tensor) -> Tensor:
    sizes = integers(shape)
    if 0 in sizes and -1 in sizes:  # torch finds it ambiguous; TensorFlow leaves out the zeros
        known = torch.Size(size for size in sizes if size > 0).numel()
        sizes[sizes.index(-1)] = torch.Size(size for size in x.shape if size).numel() // known
    return x.reshape(sizes)


@op("ExpandDims")
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return x.unsqueeze(int(axis))


@op("Squeeze")
def squeeze(x: Tensor, *, squeeze_dims: tuple[int, ...] = ()) -> Tensor:
    if not squeeze_dims:
        return x.squeeze()
    axes = tuple({axis_of(axis, x.ndim) for axis in squeeze_dims})
    if any(x.shape[axis] != 1 for axis in axes):
        raise ValueError(f"the axes {list(squeeze_dims)} of {list(x.shape)} are not of size 1")
    return x.squeeze(axes)


@op("Transpose")
def transpose(x: Tensor, order: Tensor) -> Tensor:
    return x.permute(order.tolist())


@op("ConjugateTranspose")
def conjugate_transpose(x: Tensor, order: Tensor) -> Tensor:
    return x.permute(order.tolist()).conj_physical()


@op("Tile")
def tile(x: Tensor, multiples: Tensor) -> Tensor:
    counts = integers(multiples)
    if len(counts) != x.ndim:
        raise ValueError(f"{counts} is not one multiple for each axis of {list(x.shape)}")
    return x.repeat(counts)


@op("Pack")
def pack(*tensors: Tensor, axis: int = 0) -> Tensor:
    return torch.stack(tensors, axis)


@op("Unpack")
def unpack(x: Tensor, *, num: int, axis: int = 0) -> tuple[Tensor, ...]:
    if x.shape[axis] != num:
        raise ValueError(f"the axis {axis} of {list(x.shape)} is not of size {num}")
    return x.unbind(axis)


@op("Concat")
def concat(axis: Tensor, *tensors: Tensor) -> Tensor:
    # Early graphs join scalars as if they were vectors.
    return torch.cat(tensors, int(axis)) if all(x.ndim for x in tensors) else torch.hstack(tensors)


@op("ConcatV2")
def concat_v2(*inputs: Tensor) -> Tensor:
    return concat(inputs[-1], *inputs[:-1])


@op("ConcatOffset")
def concat_offsets(axis: Tensor, *shapes: Tensor) -> tuple[Tensor, ...]:
    rank = len(shapes[0])
    along = axis_of(axis, rank)
    starts = itertools.accumulate((int(shape[along]) for shape in shapes[:-1]), initial=0)
    return tuple(axis.new_tensor([at * (i == along) for i in range(rank)]) for at in starts)


@op("Split")
def split(axis: Tensor, x: Tensor, *, num_split: int) -> tuple[Tensor, ...]:
    along = axis_of(axis, x.ndim)
    size, left = divmod(x.shape[along], num_split)
    if left:
        raise ValueError(f"the axis {along} of {list(x.shape)} has no {num_split} equal parts")
    return x.split_with_sizes([size] * num_split, along)


@op("SplitV")
def split_by_sizes(x: Tensor, sizes: Tensor, axis: Tensor) -> tuple[Tensor, ...]:
    along, parts = axis_of(axis, x.ndim), integers(sizes)
    if -1 in parts:
        parts[parts.index(-1)] = x.shape[along] - sum(parts) - 1
    return x.split_with_sizes(parts, along)


def _margins(x: Tensor, paddings: Tensor) -> list[list[int]]:
    margins: list[list[int]] = paddings.tolist()
    if paddings.shape != (x.ndim, 2) or any(min(pair) < 0 for pair in margins):
        raise ValueError(f"{margins} is not two margins for each axis of {list(x.shape)}")
    return margins


@op("Pad", "PadV2")
def pad(x: Tensor, paddings: Tensor, value: Tensor | None = None) -> Tensor:
    flat = [margin for pair in reversed(_margins(x, paddings)) for margin in pair]
    if not any(flat):
        return x
    if value is None:
        return F.pad(x, flat)
    # F.pad takes a float, which holds neither every int64 nor a gradient.
    inside = F.pad(torch.ones_like(x, dtype=torch.bool), flat)
    return torch.where(inside, F.pad(x, flat), value.detach())


@op("MirrorPad")
def mirror_pad(x: Tensor, paddings: Tensor, *, mode: Literal["REFLECT", "SYMMETRIC"]) -> Tensor:
    edge = int(mode == "REFLECT")  # is not repeated
    for axis, (before, after) in enumerate(_margins(x, paddings)):
        if before or after:
            room = x.shape[axis] - edge
            if max(before, after) > room:
                raise ValueError(f"a margin on the axis {axis} can be at most {room}")
            head, tail = x.narrow(axis, edge, before), x.narrow(axis, room - after, after)
            x = torch.cat([head.flip(axis), x, tail.flip(axis)], axis)
    return x


@op("Reverse")
def reverse_by_mask(x: Tensor, mask: Tensor) -> Tensor:
    if mask.shape != (x.ndim,):
        raise ValueError(f"{mask.tolist()} is not one flag for each axis of {list(x.shape)}")
    return x.flip([axis for axis, chosen in enumerate(mask.tolist()) if chosen])


@op("ReverseV2")
def reverse(x: Tensor, axes: Tensor) -> Tensor:
    return x.flip(integers(axes))


@op("Roll")
def roll(x: Tensor, shifts: Tensor, axes: Tensor) -> Tensor:
    return x.roll(integers(shifts), integers(axes))
