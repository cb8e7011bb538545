"""Tensors that are distributed over ranks, and the shard that this rank holds."""

from __future__ import annotations

import sys
from typing import Any


def is_distributed(tensor: object) -> bool:
    """Whether `tensor` is a DTensor."""
    # No DTensor can exist before its module is loaded, and loading it is slow.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(tensor: Any) -> Any:
    """This rank's shard of a DTensor, or any other value as it is.

    Unlike `to_local()`, it gives the same object each time, and autograd does not see the call.
    """
    return tensor._local_tensor if is_distributed(tensor) else tensor


def local_shape_and_offset(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of this rank's shard of a DTensor, and the index of its first element."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = tensor.device_mesh, tensor.placements
    shape, offset = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    return tuple(map(int, shape)), tuple(map(int, offset))
