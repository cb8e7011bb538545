"""Operations on tensors that torch documents little or not at all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def foreach(operation: str) -> Callable[..., Any]:
    """torch's form of an operation, such as "add_" or "norm", for lists of tensors."""
    function: Callable[..., Any] = getattr(torch, f"_foreach_{operation}")
    return function


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors' elements, end to end."""
    return torch._C._nn.flatten_dense_tensors(list(tensors))


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views of `flat` with the shapes of `like`."""
    return torch._C._nn.unflatten_dense_tensors(flat, list(like))


def is_symbolic(tensor: Tensor) -> bool:
    """Whether it is autograd's zero tensor or a wrapper of `torch.func`, which own no memory."""
    return tensor._is_zerotensor() or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def write_count(tensor: Tensor) -> int:
    """How often the tensor has been changed in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version
