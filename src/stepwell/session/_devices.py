"""Tensors on an accelerator, where each read makes the host wait for all the work it has queued."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_STANDING_IN = False  # for tests, which have the CPU stand in for an accelerator


def is_on_accelerator(tensor: Tensor) -> bool:
    return _STANDING_IN or not tensor.is_cpu


def read(values: Sequence[Any]) -> list[Any]:
    """Replace each 0-d tensor with its `item()`, in one read for each device and dtype."""
    numbers = list(values)
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, value in enumerate(values):
        if type(value) is Tensor:
            groups.setdefault((value.device, value.dtype), []).append(index)
        elif isinstance(value, Tensor):  # a subclass may not stack
            numbers[index] = value.item()
    for indices in groups.values():
        together = torch.stack([values[index] for index in indices]).tolist()
        for index, number in zip(indices, together, strict=True):
            numbers[index] = number
    return numbers


def gathered(scalars: Sequence[Tensor]) -> Tensor:
    """0-d tensors as a vector, on the device of the first."""
    device = scalars[0].device
    return torch.stack([each if each.device == device else each.to(device) for each in scalars])
