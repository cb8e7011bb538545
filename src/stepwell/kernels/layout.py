"""What must be true of a tensor before its address is used."""

from __future__ import annotations

import torch
from torch import Tensor

from stepwell._compat.tensors import is_symbolic


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order and without overlap."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(_long_axes(tensor)):
        if stride != expected:
            return False
        expected *= size
    return True


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape keep their elements in the same order in memory."""
    return a.stride() == b.stride() or a.numel() == 0 or _long_axes(a) == _long_axes(b)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values, with no subclass or lazy view in between."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_neg() or tensor.is_nested or is_symbolic(tensor))
    )


def has_memory(tensor: Tensor) -> bool:
    """Whether a plain tensor's storage reaches its last element. Sharded training frees some."""
    places = span(tensor)
    end = (tensor.storage_offset() + places) * tensor.element_size()
    return places == 0 or end <= tensor.untyped_storage().nbytes()


def repeats_elements(tensor: Tensor) -> bool:
    """Whether several elements are one place in memory, as after `expand` or `unfold`."""
    if tensor.is_contiguous():
        return False
    # Axes that reach fewer places than they have elements must reach some twice.
    places = elements = 1
    for stride, size in sorted(_long_axes(tensor)):
        places, elements = places + stride * (size - 1), elements * size
        if places < elements:
            return True
    return False


def span(tensor: Tensor) -> int:
    """How many places in memory there are from the first element to the last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum(stride * (size - 1) for stride, size in _long_axes(tensor))


def _long_axes(tensor: Tensor) -> list[tuple[int, int]]:
    return [axis for axis in zip(tensor.stride(), tensor.shape, strict=True) if axis[1] != 1]
