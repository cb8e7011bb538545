"""Brings parameters into the form that the kernels need, or refuses them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepwell._compat.dtensor import is_distributed as is_distributed
from stepwell.errors import StepwellError
from stepwell.kernels import layout
from stepwell.kernels.job import FLOAT_DTYPES


def is_wrapped(tensor: object) -> bool:
    return is_distributed(tensor) or (isinstance(tensor, Tensor) and tensor.is_complex())


def unwrap(tensor: Any) -> Any:
    """This rank's real numbers: the local shard of a DTensor, the pairs of a complex tensor."""
    if is_distributed(tensor):
        tensor = tensor.detach().to_local()
    if isinstance(tensor, Tensor) and tensor.is_complex() and tensor.layout == torch.strided:
        return torch.view_as_real(tensor.detach())
    return tensor


def shard_groups(param: Any) -> tuple[Any, ...]:
    """The process groups over which a parameter is split."""
    if not is_distributed(param):
        return ()
    split = (axis for axis, place in enumerate(param.placements) if not place.is_replicate())
    return tuple(map(param.device_mesh.get_group, split))


def shard_dims(param: Any) -> tuple[int, ...]:
    """The dimension, counted from the end, that each of `shard_groups` splits."""
    places = param.placements if is_distributed(param) else ()
    return tuple(getattr(p, "dim", 0) - param.dim() for p in places if not p.is_replicate())


def check_parameter(param: Tensor, name: str) -> None:
    if param.layout != torch.strided or param.is_nested:
        raise StepwellError(f"{name} has layout {param.layout}; only plain dense tensors can train")
    if param.is_conj():
        raise StepwellError(f"{name} is a conjugated view. Make it from tensor.resolve_conj().")
    local = unwrap(param)
    if local.dtype not in FLOAT_DTYPES:
        raise StepwellError(
            f"{name} has dtype {param.dtype}; it must be float32, float64, bfloat16, float16 "
            "or complex"
        )
    if local.is_meta:
        raise StepwellError(f"{name} is on the meta device, and so has no values to update")
    if layout.repeats_elements(local):
        raise StepwellError(
            f"{name} has strides {local.stride()}, so several of its elements share one place in "
            "memory. Make it from a clone() of the view."
        )
    check_memory(local, name)


def check_memory(tensor: Tensor, name: str) -> None:
    if layout.is_plain(tensor) and not layout.has_memory(tensor):
        raise StepwellError(f"The storage of {name} was freed or shrunk, and lacks some elements")
