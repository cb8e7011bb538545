"""NCCL's rules on where tensors are: it sends only from a GPU, and no two ranks may share one."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell.distributed._control_group import control_group
from stepwell.errors import ClusterError


def has_nccl() -> bool:
    """Whether the default group sends CUDA tensors by NCCL."""
    return "cuda:nccl" in dist.get_backend_config()


def gpu_of(tensors: Iterable[Tensor]) -> torch.device | None:
    """The GPU from which NCCL should send these tensors, or None if it has no part in that."""
    return next((each.device for each in tensors if each.is_cuda), None) if has_nccl() else None


def check_own_gpus(tensors: Iterable[Tensor]) -> None:
    """Raise on all ranks if two have their models on one GPU. NCCL would fail, or hang."""
    if not has_nccl():
        return
    gpu = gpu_of(tensors)
    own = None if gpu is None else [str(gpu), str(torch.cuda.get_device_properties(gpu).uuid)]
    places = control_group("models").gather("the other ranks to name their GPUs", own)
    owners: dict[str, int] = {}
    for rank, place in enumerate(places):
        if (place is None) != (places[0] is None):
            raise ClusterError(f"Of ranks 0 and {rank}, only one has its model on a GPU.")
        if place is not None and (first := owners.setdefault(place[1], rank)) != rank:
            raise ClusterError(
                f"Ranks {first} and {rank} both have their model on {place[0]}, but NCCL needs a "
                "GPU for each. Call stepwell.distributed.init() first, which chooses this rank's, "
                "and then move the model to 'cuda', without a number."
            )
