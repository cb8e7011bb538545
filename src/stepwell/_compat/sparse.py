"""Takes a sparse COO tensor apart as it lies, and puts one together without a warning."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def uncoalesced_indices(tensor: Tensor) -> Tensor:
    """The indices of a sparse tensor, in their order and with their repeats."""
    return tensor._indices()


def uncoalesced_values(tensor: Tensor) -> Tensor:
    """The values that go with `uncoalesced_indices`, detached."""
    return tensor._values()


def coo_tensor(
    indices: Tensor,
    values: Tensor,
    shape: Sequence[int],
    *,
    is_coalesced: bool | None = None,
    check: bool = False,
) -> Tensor:
    """As `torch.sparse_coo_tensor`, which in torch 2.11 warns even if told whether to check."""
    indices = indices.to(values.device, torch.int64)
    if check:
        torch._validate_sparse_coo_tensor_args(indices, values, tuple(shape), is_coalesced)
    made: Tensor = torch.ops.aten._sparse_coo_tensor_unsafe(
        indices, values, shape, dtype=values.dtype, device=values.device, is_coalesced=is_coalesced
    )
    return made
