"""Norms and clipping. Norms are summed in float64 where it exists. Sparse results are coalesced."""

import functools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from stepwell._arguments import integer, number
from stepwell._devices import widest_float
from stepwell.gradients._entries import Entries, beside, l2_norm

_SMALLEST_FLOAT32 = torch.finfo(torch.float32).tiny


def global_norm(tensors: Iterable[Tensor | None]) -> Tensor:
    """The Euclidean norm of several tensors as one vector, in float32 or wider.

    Args:
        tensors: Dense or sparse tensors. None is skipped.

    Example:
        >>> sw.gradients.global_norm([torch.tensor([3.0]), None, torch.tensor([4.0])])
        tensor(5.)
    """
    entries = [each for each in _each(tensors) if each is not None]
    return _global_norm(entries).to(_norm_dtype(entries))


def clip_by_global_norm(
    tensors: Iterable[Tensor | None],
    clip_norm: float | Tensor,
    *,
    use_norm: float | Tensor | None = None,
) -> tuple[list[Tensor | None], Tensor]:
    """Scale several tensors alike, so that their global norm is at most `clip_norm`.

    A norm that is not finite turns every entry into NaN, so that the fault cannot go unseen. In a
    training step, an optimizer's `clip_norm` clips without making copies.

    Args:
        tensors: Dense or sparse tensors. None stays None.
        clip_norm: The limit.
        use_norm: The global norm, if it is already known.

    Returns:
        A list of the scaled tensors, and their norm before clipping.

    Example:
        >>> sw.gradients.clip_by_global_norm([torch.tensor([6.0, 8.0])], 5.0)
        ([tensor([3., 4.])], tensor(10.))
    """
    limit = _limit("clip_norm", clip_norm, single=True)
    given = _each(tensors)
    entries = [each for each in given if each is not None]
    if use_norm is None:
        norm = _global_norm(entries)
    else:
        norm = _limit("use_norm", use_norm, single=True, nan=True)
    there = norm if limit.is_cpu else beside(limit, norm)  # the reverse would wait for a device
    scale = torch.where(there.isfinite(), _scale(there, beside(there, limit)), math.nan)
    clipped = [None if each is None else _scaled(each, scale) for each in given]
    return clipped, norm.to(_norm_dtype(entries))


def clip_by_norm(
    tensor: Tensor, clip_norm: float | Tensor, *, axes: int | Sequence[int] | None = None
) -> Tensor:
    """A copy of a tensor, scaled so that its Euclidean norm is at most `clip_norm`.

    Args:
        tensor: A dense or sparse tensor.
        clip_norm: The limit. A tensor of limits is broadcast.
        axes: The axes that the norm runs along, by default all. With 1, each row is scaled alone.

    Example:
        >>> sw.gradients.clip_by_norm(torch.tensor([6.0, 8.0]), 5.0)
        tensor([3., 4.])
    """
    entries = Entries("tensor", tensor)
    limit = entries.aligned("clip_norm", _limit("clip_norm", clip_norm))
    norm = entries.norm() if axes is None else entries.norms(_axes(axes, tensor.ndim))
    return _scaled(entries, _scale(norm, limit))


def clip_by_average_norm(tensor: Tensor, clip_norm: float | Tensor) -> Tensor:
    """A copy of a tensor, scaled so that its norm over its number of elements meets a limit.

    Args:
        tensor: A dense or sparse tensor.
        clip_norm: The limit.

    Example:
        >>> sw.gradients.clip_by_average_norm(torch.tensor([6.0, 8.0]), 2.5)
        tensor([3., 4.])
    """
    entries = Entries("tensor", tensor)
    limit = entries.aligned("clip_norm", _limit("clip_norm", clip_norm))
    return _scaled(entries, _scale(entries.norm() / max(tensor.numel(), 1), limit))


def clip_by_value(tensor: Tensor, low: float | Tensor, high: float | Tensor) -> Tensor:
    """A copy of a tensor with each element clamped. NaN stays NaN.

    Args:
        tensor: A dense tensor, or a sparse one, which gains no entries.
        low: The lower bound. A tensor of bounds is broadcast.
        high: The upper bound.

    Raises:
        ValueError: If `low` exceeds `high`.

    Example:
        >>> sw.gradients.clip_by_value(torch.tensor([-3.0, 0.5]), -1.0, 1.0)
        tensor([-1.0000,  0.5000])
    """
    entries = Entries("tensor", tensor, integers=True)
    lowest, highest = _bound("low", low, entries), _bound("high", high, entries)
    if not isinstance(low, Tensor) and not isinstance(high, Tensor) and low > high:
        raise ValueError(f"the lower bound must not exceed the upper, got {low!r} and {high!r}")
    # Not `clamp`, which from torch 2.14 on passes only half the gradient of a value on a bound.
    values = entries.values
    values = torch.where((values <= highest) | values.isnan(), values, highest)
    return entries.rebuilt(torch.where((values >= lowest) | values.isnan(), values, lowest))


def _bound(name: str, bound: float | Tensor, entries: Entries) -> Tensor:
    if not isinstance(bound, Tensor):
        value = number(name, bound, finite=False)
        if entries.dtype.is_floating_point:
            bound = torch.tensor(value, dtype=torch.float64, device="cpu").to(entries.values.dtype)
        else:  # a fraction makes the result float32, whatever the default dtype
            dtype = torch.int64 if isinstance(bound, numbers.Integral) else torch.float32
            bound = torch.tensor(bound, dtype=dtype, device="cpu")
    return entries.aligned(name, bound)


def _each(tensors: Iterable[Tensor | None]) -> list[Entries | None]:
    if isinstance(tensors, Tensor | Mapping | str) or not isinstance(tensors, Iterable):
        raise TypeError(f"tensors must be a list of tensors, got a {type(tensors).__name__}")
    return [None if t is None else Entries(f"tensors[{i}]", t) for i, t in enumerate(tensors)]


def _global_norm(entries: list[Entries]) -> Tensor:
    norms = [each.norm() for each in entries] or [
        torch.zeros((), dtype=torch.float64, device="cpu")
    ]
    return l2_norm(torch.stack([beside(norms[0], each) for each in norms]))


def _norm_dtype(entries: list[Entries]) -> torch.dtype:
    dtypes = (each.dtype for each in entries)
    return functools.reduce(torch.promote_types, dtypes, torch.float32).to_real()


def _limit(name: str, given: float | Tensor, *, single: bool = False, nan: bool = False) -> Tensor:
    """`given` in its device's widest type. A tensor stays differentiable."""
    if not isinstance(given, Tensor):
        if not (nan and given != given):
            given = number(name, given, at_least=0, finite=False)
        return torch.tensor(given, dtype=torch.float64, device="cpu")
    if single and given.numel() != 1:
        raise ValueError(f"{name} must be one number, got a tensor of shape {tuple(given.shape)}")
    if given.is_cpu and not (given.isnan() & nan | (given >= 0)).all():  # elsewhere, this waits
        raise ValueError(f"{name} must be >= 0, got {given!r}")
    given = given.to(widest_float(given.device))
    return given.reshape(()) if single else given


def _axes(axes: int | Sequence[int], rank: int) -> set[int]:
    given = axes if isinstance(axes, Sequence) else [axes]
    checked = [integer("each of axes", axis, at_least=-rank) for axis in given]
    if any(axis >= rank for axis in checked):
        raise ValueError(f"axes must be below the tensor's rank, {rank}; got {axes!r}")
    return {axis % rank for axis in checked}


def _scale(norm: Tensor, limit: Tensor) -> Tensor:
    """min(limit / norm, 1), with no division by 0 in it or in its derivative."""
    within = norm <= limit
    return torch.where(within, 1, limit / torch.where(within, 1, norm))


def _scaled(entries: Entries, scale: Tensor) -> Tensor:
    values = entries.values
    # float32 is quicker, but the scale of a huge norm underflows in it. Only a CPU can look at
    # the scale without waiting for it.
    fits = scale.is_cpu and bool((scale >= _SMALLEST_FLOAT32).all())
    dtype = torch.promote_types(
        values.dtype, torch.float32 if fits else widest_float(values.device)
    )
    return entries.rebuilt(values.to(dtype) * scale.to(dtype.to_real()).to(values.device))
