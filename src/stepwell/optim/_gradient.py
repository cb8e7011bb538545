"""Brings a gradient, dense or sparse, into a form that a kernel can read, or refuses it."""

from __future__ import annotations

import enum
import hashlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell._compat.dtensor import is_distributed
from stepwell.errors import StepwellError
from stepwell.kernels import layout
from stepwell.kernels.job import FLOAT_DTYPES
from stepwell.kernels.rows import as_matrix_rows, entries_of, row_index, summed
from stepwell.optim._tensors import check_memory, shard_groups, unwrap

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_ERF_AT_TWO_SIGMA = math.erf(math.sqrt(2))


class Kind(NamedTuple):
    """All that a plan assumes of a gradient, beyond what its parameter decides."""

    dtype: torch.dtype
    plain: bool
    by_rows: bool
    dims: int  # of the values, if it goes by rows


class Prepared(NamedTuple):
    values: Tensor
    rows: Tensor | None = None  # if set, `values` holds these rows alone
    has_repeats: bool = False  # whether the caller has yet to merge them

    @property
    def kind(self) -> Kind:
        values, by_rows = self.values, self.rows is not None
        return Kind(values.dtype, layout.is_plain(values), by_rows, values.dim() * by_rows)


class Reach(enum.Enum):
    """What a sparse gradient's update covers."""

    ENTRIES = enum.auto()  # its own, each a slice of the dense dimensions
    ROWS = enum.auto()  # each row of the last dimension in which it has an entry
    ALL = enum.auto()  # the whole tensor, as the dense gradient that it stands for would


class Noise(NamedTuple):
    scale: float | Tensor  # a tensor where it depends on a loss scale that is on a GPU
    key: tuple[int, ...]  # what the draws are a function of


class GradientReader:
    """Prepares one parameter's gradients. Buffers as large as the parameter are made only once."""

    def __init__(self, param: Tensor, name: str) -> None:
        self._param = param
        self._name = name
        self._copy: Tensor | None = None
        self._zeros: Tensor | None = None
        self._filled: Any = None  # the index of what the last gradient left in `_zeros`

    def stand_in(self, last: Kind | None) -> Prepared:
        """Something of the right kind to plan with, in a step without a gradient."""
        weight = unwrap(self._param)
        if last is not None and last.by_rows:
            values = weight.new_empty([0] * last.dims, dtype=last.dtype)
            return Prepared(values, weight.new_empty(0, dtype=torch.int64))
        return Prepared(weight)

    def prepare(self, gradient: Any, *, reach: Reach, noise: Noise | None) -> Prepared:
        """`reach` matters only to a sparse gradient."""
        param, name = self._param, self._name
        if (gradient.shape, gradient.device) != (param.shape, param.device):
            raise StepwellError(
                f"{name} has shape {tuple(param.shape)} on {param.device}, but its gradient has "
                f"shape {tuple(gradient.shape)} on {gradient.device}"
            )
        if (
            gradient.dtype.to_real() not in FLOAT_DTYPES
            or gradient.is_complex() != param.is_complex()
        ):
            raise StepwellError(
                f"{name} has dtype {param.dtype}, but its gradient {gradient.dtype}"
            )
        if gradient.layout == torch.strided:
            return Prepared(self._dense(gradient, noise))
        if gradient.layout not in _SPARSE or is_distributed(param):
            raise StepwellError(f"{name} cannot take a gradient with layout {gradient.layout}")
        if gradient.layout != torch.sparse_coo or gradient.requires_grad:
            gradient = gradient.detach().to_sparse_coo()
        if gradient.sparse_dim() == 0:
            return Prepared(self._dense(gradient.to_dense(), noise))
        try:
            rows, values = entries_of(gradient)
        except IndexError as error:
            raise IndexError(f"The sparse gradient of {name} is invalid: {error}") from None
        as_they_are = reach is Reach.ENTRIES or (reach is Reach.ROWS and values.dim() == 2)
        if as_they_are and noise is None and values.is_cpu:
            return Prepared(values, rows, has_repeats=True)
        rows, values = summed(rows, values)
        if noise is not None:
            values += self._draw(torch.empty_like(values), noise)
        if reach is Reach.ALL:
            return Prepared(self._spread(rows, values))
        if reach is Reach.ROWS:
            rows, values = as_matrix_rows(rows, values, param.shape[-1])
        return Prepared(values, rows)

    def _dense(self, gradient: Any, noise: Noise | None) -> Tensor:
        if is_distributed(gradient) and gradient.placements != self._param.placements:  # type: ignore[attr-defined]
            gradient = gradient.redistribute(placements=self._param.placements)  # type: ignore[attr-defined]
        local: Tensor = unwrap(gradient.resolve_conj())
        weight = unwrap(self._param)
        if local.shape != weight.shape:
            raise StepwellError(f"The gradient of {self._name} is not sharded as the parameter is")
        check_memory(local, f"the gradient of {self._name}")
        if noise is not None:
            wide = torch.promote_types(local.dtype, torch.float32)
            return self._draw(self._buffer(wide), noise).add_(local.detach())
        walked_in_step = layout.is_plain(weight) and layout.is_dense(weight)
        if not walked_in_step or (layout.is_plain(local) and layout.same_order(local, weight)):
            return local
        return self._buffer(local.dtype).copy_(local.detach())

    def _buffer(self, dtype: torch.dtype) -> Tensor:
        if self._copy is None or self._copy.dtype != dtype:
            with torch.inference_mode(False):
                self._copy = torch.empty_like(unwrap(self._param), dtype=dtype)
        return self._copy

    def _spread(self, rows: Tensor, values: Tensor) -> Tensor:
        if self._zeros is None or self._zeros.dtype != values.dtype:
            with torch.inference_mode(False):
                self._zeros = torch.zeros_like(unwrap(self._param), dtype=values.dtype)
        else:
            self._zeros[self._filled] = 0
        self._filled = row_index(rows, self._zeros, values)
        self._zeros[self._filled] = values
        return self._zeros

    def _draw(self, into: Tensor, noise: Noise) -> Tensor:
        """Normal draws cut at two standard deviations, the same on every replica."""
        shard = [torch.distributed.get_rank(group) for group in shard_groups(self._param)]
        digest = hashlib.blake2b(repr((noise.key, shard)).encode(), digest_size=7).digest()
        generator = torch.Generator(into.device).manual_seed(int.from_bytes(digest))
        into.uniform_(-_ERF_AT_TWO_SIGMA, _ERF_AT_TWO_SIGMA, generator=generator)
        return into.erfinv_().mul_(math.sqrt(2) * noise.scale)
