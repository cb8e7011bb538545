"""One view of dense and sparse tensors, so that each kind of clipping is written once."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from stepwell._compat.sparse import coo_tensor
from stepwell._devices import widened, widest_float


class Entries:
    """The numbers that a tensor stores. In a sparse one, those at the same index are summed."""

    def __init__(self, name: str, tensor: Tensor, *, integers: bool = False) -> None:
        if tensor is None:
            raise ValueError(f"{name} is None. Leave out the gradients that do not exist.")
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {tensor!r}")
        if tensor.layout not in (torch.strided, torch.sparse_coo):
            raise TypeError(f"{name} must be a dense or sparse COO tensor, got {tensor.layout}")
        inexact = tensor.is_floating_point() or tensor.is_complex()
        if not (inexact or integers):
            raise TypeError(f"{name} must hold floating-point numbers, got {tensor.dtype}")
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self.values = tensor
        self._indices: Tensor | None = None
        if tensor.is_sparse:
            if inexact and not tensor.is_coalesced():  # even the sum of two rows can overflow
                tensor = widened(tensor)
            tensor = tensor.coalesce()
            self.values, self._indices = tensor.values(), tensor.indices()

    def rebuilt(self, values: Tensor) -> Tensor:
        """A tensor like the original, that stores `values`."""
        if self.dtype.is_floating_point or self.dtype.is_complex:
            values = values.to(self.dtype)
        if self._indices is None:
            return values
        return coo_tensor(self._indices, values, self.shape, is_coalesced=True)

    def aligned(self, name: str, other: Tensor) -> Tensor:
        """`other`, which must broadcast to the whole tensor, made to broadcast to `values`."""
        other = beside(self.values, other)
        try:
            whole = other.expand(self.shape)
        except RuntimeError:
            raise ValueError(
                f"{name} must broadcast to the tensor's shape {tuple(self.shape)}, "
                f"got {tuple(other.shape)}"
            ) from None
        return other if self._indices is None or not other.ndim else whole[tuple(self._indices)]

    def norm(self) -> Tensor:
        """The L2 norm, in the device's widest type."""
        return l2_norm(self.values)

    def norms(self, axes: Collection[int]) -> Tensor:
        """The L2 norms along `axes` of the whole tensor, made to broadcast to `values`."""
        if self._indices is None:
            return l2_norm(self.values, list(axes))
        sparse = len(self._indices)
        norms = l2_norm(self.values, [axis - sparse + 1 for axis in axes if axis >= sparse])
        kept = [axis for axis in range(sparse) if axis not in axes]
        if len(kept) == sparse or not len(norms):
            return norms
        if not kept:
            return l2_norm(norms, [0])
        # Entries that agree on the kept axes share a norm.
        groups = self._indices[kept].unique(dim=1, return_inverse=True)[1]
        squares = torch.zeros_like(norms).index_add(0, groups, norms.square())[groups]
        is_zero = squares == 0  # where a square root's derivative is infinite
        return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def beside(values: Tensor, other: Tensor) -> Tensor:
    """`other` on the device of `values`, narrowed from float64 if that is lacking there."""
    if other.dtype == torch.float64:
        other = other.to(widest_float(values.device))
    return other.to(values.device)


def l2_norm(values: Tensor, axes: list[int] | None = None) -> Tensor:
    """The norm along `axes`, or of all. No square overflows, whether or not there is float64."""
    if axes == []:  # which torch would read as all of them
        return widened(values).abs()
    keep, dtype = axes is not None, torch.promote_types(values.dtype, widest_float(values.device))
    norm: Tensor
    if dtype.to_real() == torch.float64 or not values.numel():
        norm = torch.linalg.vector_norm(values, dim=axes, keepdim=keep, dtype=dtype)
        return norm
    sizes = widened(values).abs()
    unit = sizes.detach().amax(axes or (), keepdim=keep)
    unit = unit.where((unit > 0) & unit.isfinite(), 1)
    norm = torch.linalg.vector_norm(sizes / unit, dim=axes, keepdim=keep)
    return norm * unit
