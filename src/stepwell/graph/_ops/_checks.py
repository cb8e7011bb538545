"""How ops read their sizes, axes and indices, which TensorFlow passes as tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from stepwell._compat.compiler import is_stand_in

_PLAIN = (Tensor, torch.nn.Parameter)


def is_traced(tensor: Tensor) -> bool:
    """Whether a tensor is a tracer's stand-in, which has a shape but no values."""
    return type(tensor) not in _PLAIN and is_stand_in(tensor)


def is_readable(tensor: Tensor) -> bool:
    """Whether looking at the values neither stalls an accelerator nor breaks a trace."""
    return tensor.is_cpu and not is_traced(tensor)


def integers(tensor: Tensor) -> list[int]:
    """A tensor of sizes or axes as a list. Early graphs give a scalar for a vector of one."""
    found = tensor.tolist()
    return found if tensor.ndim else [found]  # type: ignore[list-item]


def sizes_of(shape: Tensor) -> list[int]:
    """A shape's sizes, none negative: torch's `expand` would take -1 for an axis's own size."""
    sizes = integers(shape)
    if any(size < 0 for size in sizes):
        raise ValueError(f"a tensor cannot have the shape {sizes}")
    return sizes


def axis_of(axis: Tensor | int, rank: int) -> int:
    """An axis, counted from the front. torch would let a scalar have one."""
    number = int(axis)
    if not -rank <= number < rank:
        raise ValueError(f"there is no axis {number} in a tensor of rank {rank}")
    return number % rank


def check_indices(indices: Tensor, size: int) -> None:
    """Refuse indices outside [0, size), where torch would count from the end or not look.

    On an accelerator, looking would stall the step; TensorFlow does not look there either.
    """
    if is_readable(indices) and indices.numel():
        low, high = map(int, torch.aminmax(indices))
        if low < 0 or high >= size:
            raise IndexError(f"the index {low if low < 0 else high} is not in [0, {size})")


def flat_indices(indices: Tensor, sizes: list[int] | torch.Size) -> Tensor:
    """Each index along the last axis, as one position in a row-major block of these sizes."""
    flat = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    for column, size in zip(indices.unbind(-1), sizes, strict=True):
        check_indices(column, size)
        flat = flat * size + column
    return flat


def extreme(dtype: torch.dtype, *, highest: bool) -> float:
    """The finite value at one end of a dtype."""
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.max if highest else limits.min
