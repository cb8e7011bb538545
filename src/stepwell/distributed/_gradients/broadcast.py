"""Gives every rank the chief's tensors, having checked that they are shaped alike."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell._compat.process_groups import sending_device
from stepwell.distributed._control_group import control_group
from stepwell.distributed._gradients.gpus import gpu_of
from stepwell.distributed._health import failure_detection
from stepwell.errors import ClusterError

_BATCH_BYTES = 2**25


def check_alike(tensors: Mapping[str, Tensor]) -> None:
    """Raise on all ranks if any rank's tensors differ from the chief's in name, shape or dtype."""
    own = [f"{name} of shape {tuple(t.shape)} and dtype {t.dtype}" for name, t in tensors.items()]
    digest = int.from_bytes(hashlib.blake2b(repr(own).encode(), digest_size=7).digest())
    if (device := sending_device()).type == "cuda":  # a program need not have made its GPU current
        device = gpu_of(tensors.values()) or device
    extremes = torch.tensor([digest, -digest], device=device)
    with failure_detection.waiting_for("the other ranks to describe their models"):
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if not extremes.sum():
        return
    chiefs, *others = control_group("models").gather(
        "the other ranks to describe their models", own
    )
    for rank, theirs in enumerate(others, 1):
        for expected, found in itertools.zip_longest(chiefs, theirs, fillvalue="nothing"):
            if expected != found:
                raise ClusterError(
                    f"All ranks need the same model, but rank {rank} has {found} where rank 0 has "
                    f"{expected}"
                )


@torch.no_grad()
def take_chiefs(
    tensors: Iterable[Tensor], group: Any = None, *, through: torch.device | None = None
) -> None:
    """Overwrite the tensors with those of the group's first rank. Any dtype travels, as bytes.

    Those on a GPU travel by NCCL, if there is one. Others do if they are sent `through` a GPU.
    """
    for batch in batches((t for t in tensors if t.numel()), _BATCH_BYTES):
        device = through or gpu_of(batch) or sending_device()
        own = [as_bytes(tensor).to(device) for tensor in batch]
        flat = torch.cat(own)
        with failure_detection.waiting_for("the chief's weights and buffers"):
            dist.broadcast(flat, group=group, group_src=0)
        for tensor, old, new in zip(batch, own, flat.split(list(map(len, own))), strict=True):
            if not torch.equal(old, new):  # a constant may be an expanded view, and unwritable
                tensor.copy_(new.clone().view(tensor.dtype).view(tensor.shape))


def batches(tensors: Iterable[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Runs of tensors, each ending with the one that takes it to `limit` bytes."""
    batch, size = [], 0
    for tensor in tensors:
        batch.append(tensor)
        size += tensor.nbytes
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
