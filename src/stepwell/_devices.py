"""What a kind of device can compute."""

from __future__ import annotations

import torch
from torch import Tensor


def widest_float(device: torch.device) -> torch.dtype:
    """float64 where it is known to exist, and float32 elsewhere, as on Apple's MPS."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def widened(tensor: Tensor) -> Tensor:
    """The tensor in the widest real or complex type that its device has."""
    return tensor.to(torch.promote_types(tensor.dtype, widest_float(tensor.device)))
