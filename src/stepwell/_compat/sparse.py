"""The parts of a sparse COO tensor as they lie, which `indices()` and `values()` refuse to give."""

from __future__ import annotations

from torch import Tensor


def uncoalesced_indices(tensor: Tensor) -> Tensor:
    """The indices of a sparse tensor, in their order and with their repeats."""
    return tensor._indices()


def uncoalesced_values(tensor: Tensor) -> Tensor:
    """The values that go with `uncoalesced_indices`, detached."""
    return tensor._values()
