"""Reductions over axes, and running sums and products."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from stepwell.graph._ops._checks import axis_of, extreme, integers, is_readable
from stepwell.graph._ops.table import op

_Reduce = Callable[[Tensor, list[int], bool], Tensor]


def _reduction(name: str) -> Callable[[_Reduce], _Reduce]:
    def register(reduce: _Reduce) -> _Reduce:
        @op(name)
        def run(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
            found = sorted({axis_of(axis, x.ndim) for axis in integers(axes)})
            # No axes means none, where to torch it means all.
            return reduce(x, found, keep_dims) if found else x

        return reduce

    return register


@_reduction("Sum")
def total(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.sum(axes, keep, dtype=x.dtype)


@_reduction("Mean")
def mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.is_floating_point() or x.is_complex():
        return x.mean(axes, keep)
    count = math.prod(x.shape[axis] for axis in axes)
    return x.sum(axes, keep).div(max(count, 1), rounding_mode="trunc").to(x.dtype)


@_reduction("Prod")
def product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keep, dtype=x.dtype)
    return x


@_reduction("Max")
def largest(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return _outermost(x, axes, keep, torch.amax, -math.inf)


@_reduction("Min")
def smallest(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return _outermost(x, axes, keep, torch.amin, math.inf)


def _outermost(x: Tensor, axes: list[int], keep: bool, pick: _Reduce, start: float) -> Tensor:
    """The largest or smallest value, or `start` for none. TensorFlow passes over NaN."""
    if not x.numel():
        value = start if x.is_floating_point() else extreme(x.dtype, highest=start > 0)
        return total(x, axes, keep) + value
    if not x.is_floating_point():
        return pick(x, axes, keep)
    if is_readable(x) and not (found := pick(x, axes, keep)).isnan().any():
        return found
    return pick(x.masked_fill(x.isnan(), start), axes, keep)


@_reduction("All")
def every(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.all(axes, keep)


@_reduction("Any")
def some(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.any(axes, keep)


@_reduction("EuclideanNorm")
def norm(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    x = x.detach()  # TensorFlow 1 gives it no gradient
    return (x * x.conj()).sum(axes, keep).sqrt().to(x.dtype)


@op("ArgMax")
def argmax(x: Tensor, axis: Tensor, *, output_type: torch.dtype = torch.int64) -> Tensor:
    return _without_nan(x, -math.inf).argmax(axis_of(axis, x.ndim)).to(output_type)


@op("ArgMin")
def argmin(x: Tensor, axis: Tensor, *, output_type: torch.dtype = torch.int64) -> Tensor:
    return _without_nan(x, math.inf).argmin(axis_of(axis, x.ndim)).to(output_type)


def _without_nan(x: Tensor, value: float) -> Tensor:
    return x.detach().nan_to_num(value, math.inf, -math.inf)


def _scan(name: str, accumulate: Callable[[Tensor, int], Tensor], start: float) -> None:
    @op(name)
    def run(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
        along = axis_of(axis, x.ndim)
        if reverse:
            x = x.flip(along)
        if exclusive and (size := x.shape[along]):
            first = torch.full_like(x.narrow(along, 0, 1), start)
            x = torch.cat([first, x.narrow(along, 0, size - 1)], along)
        x = accumulate(x, along).to(x.dtype)
        return x.flip(along) if reverse else x


_scan("Cumsum", torch.cumsum, 0)
_scan("Cumprod", torch.cumprod, 1)
