"""Slots with one value for each row, column or matrix of their parameter, or one for all of it."""

from __future__ import annotations

import dataclasses
from typing import Any, cast

import torch
from torch import Tensor

from stepwell._compat.dtensor import is_distributed
from stepwell.kernels import layout
from stepwell.kernels.extent import Extent
from stepwell.optim._slots import SlotSpec, counter_device
from stepwell.optim._tensors import check_memory, unwrap


@dataclasses.dataclass(frozen=True)
class SmallSlotSpec(SlotSpec):
    """A contiguous slot whose other dimensions have size 1, or a 0-d one. It is never narrowed.

    Of a sharded parameter, it is sharded along the dimensions that it has, and else replicated.
    """

    extent: Extent = Extent.TENSOR

    def create(self, param: Tensor, value: Any, what: str = "") -> Tensor:
        slot = self._allocate(param)
        if not isinstance(value, Tensor):
            unwrap(slot).fill_(value)
            return slot
        if value.numel() == 1 and not is_distributed(value):
            unwrap(slot).copy_(value.detach().reshape(()))
            return slot
        self._check(param, value, what)
        value, like = value.detach(), cast(Any, slot)
        if is_distributed(slot) and is_distributed(value):
            value = value.redistribute(placements=like.placements)
        elif is_distributed(slot):
            from torch.distributed.tensor import distribute_tensor

            value = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
        return slot.copy_(value)

    def conform(self, param: Tensor, slot: Any, what: str) -> Tensor:
        self._check(param, slot, what)
        local = unwrap(slot)
        wanted = self._device(param), self.dtype_for(param), self._placements(param)
        fits = (slot.device, slot.dtype, getattr(slot, "placements", None)) == wanted
        if fits and layout.is_plain(local) and local.is_contiguous():
            return slot  # type: ignore[no-any-return]
        return self.load(param, slot, what)

    def _allocate(self, param: Any) -> Tensor:
        dtype, device = self.dtype_for(param), self._device(param)
        local = torch.empty(self._shape(unwrap(param)), dtype=dtype, device=device)
        if (placements := self._placements(param)) is None:
            return local
        from torch.distributed.tensor import DTensor

        whole = torch.empty(self._shape(param), device="meta")
        mesh = param.device_mesh
        return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())

    def _shape(self, param: Tensor) -> tuple[int, ...]:
        return self.extent.shape(param.shape) if self.extent else ()

    def _device(self, param: Tensor) -> torch.device:
        return param.device if self.extent else counter_device(param)

    def _placements(self, param: Any) -> tuple[Any, ...] | None:
        if not (self.extent and is_distributed(param)):
            return None
        from torch.distributed.tensor import Replicate

        return tuple(
            place
            if not place.is_replicate() and self.extent.varies_along(place.dim - param.dim())
            else Replicate()
            for place in param.placements
        )

    def _check(self, param: Tensor, slot: object, what: str) -> None:
        if not isinstance(slot, Tensor) or slot.shape != self._shape(param):
            found = f"has shape {tuple(slot.shape)}" if isinstance(slot, Tensor) else f"is {slot!r}"
            raise ValueError(f"{what} {found}, but must be a tensor of shape {self._shape(param)}")
        if slot.is_complex():
            raise ValueError(f"{what} has dtype {slot.dtype}, but the parameter has {param.dtype}")
        check_memory(slot, what)
