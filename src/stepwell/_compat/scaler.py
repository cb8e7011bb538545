"""The loss scaler's record of the step in progress, and its unscaling of gradients."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from stepwell._compat.dtensor import is_distributed


def awaits_update(scaler: GradScaler) -> bool:
    """Whether the scaler has unscaled or stepped an optimizer since its last `update()`."""
    return bool(scaler._per_optimizer_states)


def takes_found_inf(optimizer: Optimizer) -> bool:
    """Whether the optimizer's kernels skip a step in which it has a nonzero `found_inf`."""
    # After a skipped first step, torch's fused SGD goes on from a momentum that it never wrote.
    is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
    return bool(is_fused) and not isinstance(optimizer, torch.optim.SGD)


class ShardScaler(GradScaler):
    """A scaler for optimizers that hold both shards and whole parameters.

    All ranks skip a step if any shard overflows. Whole gradients must be averaged first.
    """

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        # torch makes the ranks agree about a list of shards, but refuses a mixed list.
        params = [param for group in optimizer.param_groups for param in group["params"]]
        found: dict[torch.device, Tensor] = {}
        for sharded in (True, False):
            chosen = [param for param in params if is_distributed(param) == sharded]
            part: Any = SimpleNamespace(param_groups=[{"params": chosen}])
            for device, flag in (
                super()._unscale_grads_(part, inv_scale, found_inf, allow_fp16).items()
            ):
                found[device] = torch.maximum(found.get(device, flag), flag)
        return found
