"""Mixed precision: autocast, and for float16 the loss scale."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from stepwell._arguments import choice

_NAMES = ("float32", "bfloat16", "float16")


class Precision:
    def __init__(
        self,
        precision: str | torch.dtype,
        parameters: Iterable[Tensor],
        scaler: Callable[[str], GradScaler] = GradScaler,
    ) -> None:
        name = choice("precision", str(precision).removeprefix("torch."), _NAMES)
        self._dtype: torch.dtype = getattr(torch, name)
        self.device = next((p.device.type for p in parameters if not p.is_cpu), "cpu")
        self.mixed = name != "float32"
        self.scaler = scaler(self.device) if name == "float16" else None

    def autocast(self, *, enabled: bool = True) -> contextlib.AbstractContextManager[object]:
        if not self.mixed:
            return contextlib.nullcontext()
        return torch.autocast(self.device, self._dtype, enabled=enabled)
