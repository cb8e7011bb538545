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


def has_no_values(tensor: Tensor) -> bool:
    """Whether it is a meta or a fake tensor, such as memory estimators use, or a shard of one."""
    from torch._subclasses.fake_tensor import is_fake

    return tensor.is_meta or is_fake(tensor)


def write_count(tensor: Tensor) -> int:
    """How often the tensor has been changed in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def cpu_multiplies_bfloat16() -> bool:
    """Whether torch's matrix products use bfloat16 instructions here. Without, they are slow."""
    features = torch.cpu.get_capabilities()
    has_instructions = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    usable = has_instructions and torch.backends.mkldnn.is_available()
    return bool(usable and torch.ops.mkldnn._is_mkldnn_bf16_supported())
