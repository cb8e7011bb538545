"""Optimizers whose state differs by rank, so that each rank must save its own."""

from __future__ import annotations

import sys
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwell._compat.dtensor import is_distributed
from stepwell._compat.pytree import tree_leaves
from stepwell.optim._interface import state_of
from stepwell.session._devices import read


def stateful(optimizer: Optimizer) -> Any:
    """What has the optimizer's `state_dict` and `load_state_dict`, without another rank's help."""
    home = sys.modules.get("torch.distributed.optim")  # which is slow to load
    is_zero = home is not None and isinstance(optimizer, home.ZeroRedundancyOptimizer)
    return ZeroShard(optimizer) if is_zero and hasattr(optimizer, "optim") else optimizer


def may_differ_by_rank(optimizer: Optimizer) -> bool:
    """Ours and those of `torch.optim` do the same on each rank. Others may divide the work."""
    return state_of(optimizer) is None and not type(optimizer).__module__.startswith("torch.optim.")


@torch.no_grad()
def fingerprint(state: Any) -> int:
    """A checksum of a state's form, its numbers and its tensors' sums. Shards are left out."""
    leaves = [leaf for leaf in tree_leaves(state) if isinstance(leaf, int | float | Tensor)]
    sums = [_sum(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    numbers = list(state["state"]) if isinstance(state.get("state"), dict) else None
    return zlib.crc32(repr((numbers, read(sums))).encode())


class ZeroShard:
    """This rank's part of a `ZeroRedundancyOptimizer`, whose own methods gather all on one rank."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        groups = Optimizer.state_dict(self._optimizer)["param_groups"]
        settings = [{k: v for k, v in group.items() if not callable(v)} for group in groups]
        return {"state": {}, "param_groups": settings, "shard": self._optimizer.optim.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.optim.load_state_dict(state["shard"])
        for group, saved in zip(self._optimizer.param_groups, state["param_groups"], strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})


def _sum(tensor: Tensor) -> Tensor | None:
    if is_distributed(tensor) or tensor.layout != torch.strided:
        return None
    return tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32))
