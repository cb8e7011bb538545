"""The tensors that options add to a parameter: its average, mask, last update and low bytes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepwell._compat.dtensor import is_distributed
from stepwell.kernels.split import BYTE_DTYPES
from stepwell.optim._slots import SlotSpec
from stepwell.optim._tensors import check_memory

# Their keys in `OptimizerState.extras` and in a program, where no slot's name can collide.
AVERAGE = "<average>"
MASK = "<mask>"
LAST_UPDATE = "<last update>"
LOW_BYTES = ("<third byte>", "<fourth byte>")  # of a bfloat16 weight: see `kernels.split`


class ByteSpec(SlotSpec):
    """Whole numbers of its `dtype`, whatever the parameter's is."""

    def dtype_for(self, param: Tensor) -> torch.dtype:
        assert self.dtype is not None
        return self.dtype

    def load(self, param: Tensor, saved: Any, what: str) -> Tensor:
        if isinstance(saved, Tensor) and saved.dtype != self.dtype:
            raise ValueError(f"{what} has dtype {saved.dtype}, but must have {self.dtype}")
        return super().load(param, saved, what)


EXTRAS = {name: SlotSpec(name) for name in (AVERAGE, MASK, LAST_UPDATE)}
EXTRAS |= {name: ByteSpec(name, dtype) for name, dtype in zip(LOW_BYTES, BYTE_DTYPES, strict=True)}


def checked_mask(mask: Any, param: Tensor, name: str) -> Tensor:
    try:
        values = mask
        if not isinstance(mask, Tensor):
            values = torch.tensor(mask, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"The mask of {name} must be a tensor or an array, got {mask!r}") from None
    if values.shape != param.shape:
        raise ValueError(
            f"The mask of {name} has shape {tuple(values.shape)}, but must have the parameter's, "
            f"{tuple(param.shape)}"
        )
    check_memory(values, f"the mask of {name}")
    values = values.to_dense() if values.layout != torch.strided else values
    if values.is_complex() or not values.isfinite().all():
        raise ValueError(f"The mask of {name} must hold finite real numbers")
    with torch.inference_mode(False):
        if is_distributed(param) and not is_distributed(values):
            from torch.distributed.tensor import distribute_tensor

            sharded: Any = param
            mesh, placements = sharded.device_mesh, sharded.placements
            values = distribute_tensor(values, mesh, placements, src_data_rank=None)
        # A complex weight's two parts are updated apart, and each needs the mask.
        return EXTRAS[MASK].create(param, values * (1 + 1j) if param.is_complex() else values)
