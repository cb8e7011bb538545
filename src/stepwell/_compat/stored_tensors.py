"""What taking tensors apart for a checkpoint, and putting them together again, needs of torch."""

from __future__ import annotations

import torch
from torch import Tensor


def storage_identity(tensor: Tensor) -> int:
    """Equal for tensors that share memory. Unlike an address, an empty tensor has one too."""
    return int(tensor.untyped_storage()._cdata)


def quantized_per_tensor(values: Tensor, scale: float, zero_point: int) -> Tensor:
    """The quantized tensor whose `int_repr()` is `values`."""
    return torch._make_per_tensor_quantized_tensor(values, scale, zero_point)


def quantized_per_channel(values: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> Tensor:
    """The quantized tensor whose `int_repr()` is `values`, with a scale for each channel."""
    return torch._make_per_channel_quantized_tensor(values, scales, zero_points, axis)
