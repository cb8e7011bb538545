"""Mixed precision: autocast, and for float16 the loss scale."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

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
        self.name = name = choice("precision", str(precision).removeprefix("torch."), _NAMES)
        self._dtype: torch.dtype = getattr(torch, name)
        parameters = list(parameters)
        # Whether a forward pass is known to have run in low precision.
        self.is_used = any(param.dtype == self._dtype for param in parameters)
        self._has_seen_a_loss = False
        self.device = next((p.device.type for p in parameters if not p.is_cpu), "cpu")
        self.mixed = name != "float32"
        self.scaler = scaler(self.device) if name == "float16" else None

    def autocast(self, *, enabled: bool = True) -> contextlib.AbstractContextManager[object]:
        if not self.mixed:
            return contextlib.nullcontext()
        self.is_used |= enabled
        return torch.autocast(self.device, self._dtype, enabled=enabled)

    def note_loss(self, loss: object) -> None:
        """The program may use `torch.autocast` itself, which leaves casts in the loss's graph."""
        if not (self.is_used or self._has_seen_a_loss):
            parts = loss.values() if isinstance(loss, Mapping) else [loss]
            self.is_used = _may_have_casts([getattr(part, "grad_fn", None) for part in parts])
        self._has_seen_a_loss = True


def _may_have_casts(nodes: list[Any]) -> bool:
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            if node.name().startswith(("ToCopyBackward", "Compiled", "CheckpointFunction")):
                return True
            nodes += [following for following, _ in node.next_functions]
    return False
