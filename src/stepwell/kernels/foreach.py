"""Arithmetic on a list of tensors as if it were one, in few of torch's operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from stepwell._compat import tensors as ops
from stepwell.kernels import rounding
from stepwell.kernels.fusion import IN_PLACE
from stepwell.kernels.values import COMPARISONS

# One number for all the tensors, or one for each.
Numbers: TypeAlias = float | list[float]

_FOREACH: dict[tuple[str, bool], Callable[..., Any]] = {
    (op, in_place): ops.foreach(op + "_" * in_place)
    for op in IN_PLACE - {"add_scaled"}
    for in_place in (False, True)
}
# What has no foreach form runs on the tensors joined end to end.
_JOINED: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in (*COMPARISONS, "div", "pow", "where")},
    **{op: getattr(torch, f"logical_{op}") for op in ("and", "or", "not")},
}
_WITHOUT_FLOAT64 = frozenset({"mps"})


class Bundle:
    """One value's elements for several jobs: apart, joined, or both once both were asked for."""

    __slots__ = ("_apart", "_joined", "_like")

    def __init__(
        self, apart: Sequence[Tensor], joined: Tensor | None = None, like: Sequence[Tensor] = ()
    ) -> None:
        self._apart, self._joined, self._like = apart, joined, like

    @property
    def apart(self) -> Any:
        if not self._apart:
            self._apart = ops.unflatten(self.joined, self._like)
        return self._apart

    @property
    def joined(self) -> Tensor:
        if self._joined is None:
            self._joined = ops.flatten(self._apart)
        return self._joined


def apply(
    op: str, args: list[Any], like: Sequence[Tensor], dtype: torch.dtype, *, in_place: bool
) -> Bundle:
    """One operation on bundles and numbers. `like` has the shapes, and `dtype` is the result's."""
    if op not in IN_PLACE or not isinstance(args[0], Bundle):
        return Bundle((), _JOINED[op](*(as_joined(arg, like, dtype) for arg in args)), like)
    first, *rest = (arg.apart if isinstance(arg, Bundle) else arg for arg in args)
    if op != "add_scaled":
        result = _FOREACH[op, in_place](first, *rest)
    elif isinstance(rest[1], list):  # alpha can only be one number
        result = _FOREACH["add", in_place](first, _FOREACH["mul", False](*rest))
    else:
        result = _FOREACH["add", in_place](first, rest[0], alpha=rest[1])
    return Bundle(first if in_place else result)


def converted(tensors: Any, dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    ops.foreach("copy_")(copies, tensors)
    return copies


def as_bundle(value: Bundle | Numbers, like: Sequence[Tensor], dtype: torch.dtype) -> Bundle:
    if isinstance(value, Bundle):
        return value
    total = sum(map(Tensor.numel, like))
    return Bundle((), as_joined(value, like, dtype).expand(total).contiguous(), like)


def random_bits(key: Numbers, like: Sequence[Tensor]) -> Bundle:
    offsets = torch.arange(max(map(Tensor.numel, like)), device=like[0].device)
    elements = Bundle([offsets.as_strided(tensor.shape, tensor.stride()) for tensor in like])
    return Bundle(
        (), rounding.random_bits(as_joined(key, like, torch.int64), elements.joined), like
    )


def norm_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in _WITHOUT_FLOAT64 else torch.float64


def as_joined(value: Bundle | Numbers, like: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if isinstance(value, Bundle):
        return value.joined
    device = like[0].device
    if not isinstance(value, list):
        return torch.full((), value, dtype=None if type(value) is bool else dtype, device=device)
    sizes = [tensor.numel() for tensor in like]
    each = torch.tensor(value, dtype=None if type(value[0]) is bool else dtype, device=device)
    return each.repeat_interleave(torch.tensor(sizes, device=device), output_size=sum(sizes))
