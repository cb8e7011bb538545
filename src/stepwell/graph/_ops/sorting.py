"""Ops that sort, search and count, and sets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from stepwell._devices import widened
from stepwell.graph._ops._checks import check_indices, extreme, flat_indices, is_readable, sizes_of
from stepwell.graph._ops.table import op

_SET_OPERATIONS: dict[str, Callable[[set[int], set[int]], set[int]]] = {
    "a-b": lambda a, b: a - b,
    "b-a": lambda a, b: b - a,
    "intersection": lambda a, b: a & b,
    "union": lambda a, b: a | b,
}


@op("TopK")
def top_k(x: Tensor, *, k: int) -> tuple[Tensor, Tensor]:
    if not 0 <= k <= x.shape[-1]:
        raise ValueError(f"there are no {k} largest among {x.shape[-1]}")
    # Of equal values the earlier comes first, which torch.topk does not promise.
    values, indices = x.topk(min(k + 1, x.shape[-1]))
    if not is_readable(x) or (values[..., 1:] == values[..., :-1]).any():
        values, indices = x.sort(stable=True, descending=True)
    return values[..., :k], indices[..., :k].int()


@op("TopKV2")
def top_k_v2(x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return top_k(x, k=int(k))


@op("NthElement")
def nth_element(x: Tensor, n: Tensor, *, reverse: bool = False) -> Tensor:
    check_indices(n, x.shape[-1])
    found = x.detach().kthvalue(x.shape[-1] - int(n) if reverse else int(n) + 1, keepdim=True)
    lowest = -math.inf if x.is_floating_point() else extreme(x.dtype, highest=False)
    # As the largest of the elements that equal it, so that they share its gradient.
    return torch.where(x == found.values, x, lowest).amax(-1)


@op("UniqueWithCounts")
def unique_with_counts(
    x: Tensor, *, out_idx: torch.dtype = torch.int32
) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct values in order of first appearance, each value's index, and the counts."""
    if x.ndim != 1:
        raise ValueError(f"the input must be a vector, not of shape {list(x.shape)}")
    values, groups, counts = x.detach().unique(return_inverse=True, return_counts=True)
    positions = torch.arange(len(x), device=x.device)
    firsts = torch.full_like(counts, len(x)).scatter_reduce_(0, groups, positions, "amin")
    order = firsts.argsort()
    return values[order], order.argsort()[groups].to(out_idx), counts[order].to(out_idx)


@op("Unique")
def unique(x: Tensor, *, out_idx: torch.dtype = torch.int32) -> tuple[Tensor, Tensor]:
    if x.dtype != torch.int64 or x.ndim != 1 or not is_readable(x) or len(x) >= 2**31:
        return unique_with_counts(x, out_idx=out_idx)[:2]
    from stepwell.graph._loops import number_rows  # which imports Numba

    values, places = number_rows(x.contiguous().numpy())
    return torch.from_numpy(values), torch.from_numpy(places.view("int32")).to(out_idx)


@op("ListDiff")
def difference(
    x: Tensor, y: Tensor, *, out_idx: torch.dtype = torch.int32
) -> tuple[Tensor, Tensor]:
    kept = torch.isin(x, y, invert=True).nonzero().squeeze(1)
    return x[kept], kept.to(out_idx)


@op("InvertPermutation")
def invert_permutation(x: Tensor) -> Tensor:
    values, inverse = x.sort()
    if values.tolist() != list(range(len(x))):
        raise ValueError(f"{x.tolist()} is not a permutation")
    return inverse.to(x.dtype)


@op("LowerBound")
def lower_bound(rows: Tensor, values: Tensor, *, out_type: torch.dtype = torch.int32) -> Tensor:
    return torch.searchsorted(rows.contiguous(), values.contiguous()).to(out_type)


@op("UpperBound")
def upper_bound(rows: Tensor, values: Tensor, *, out_type: torch.dtype = torch.int32) -> Tensor:
    return torch.searchsorted(rows.contiguous(), values.contiguous(), right=True).to(out_type)


@op("Bincount")
def bincount(x: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    """Count the values below `size`. Without weights, each counts once."""
    bins, positions = int(size), x.reshape(-1)
    amounts = weights.reshape(-1) if weights.numel() else weights.new_ones(len(positions))
    return weights.new_zeros(bins + 1).index_add_(0, positions.clamp_max(bins), amounts)[:bins]


@op("HistogramFixedWidth")
def histogram(
    x: Tensor, bounds: Tensor, number: Tensor, *, dtype: torch.dtype = torch.int32
) -> Tensor:
    """Count values in bins of equal width. Those outside go to the first or the last."""
    (low, high), bins = bounds.tolist(), int(number)
    if not (low < high and bins > 0):
        raise ValueError(f"there are no {bins} bins from {low} to {high}")
    positions: Tensor = widened(x.reshape(-1) - low) / ((high - low) / bins)
    return positions.clamp(0, bins - 1).long().bincount(minlength=bins).to(dtype)


@op("DenseToDenseSetOperation")
def combine_sets(
    a: Tensor, b: Tensor, *, set_operation: Literal["a-b", "b-a", "intersection", "union"]
) -> tuple[Tensor, Tensor, Tensor]:
    """A set operation on each pair of rows, with a sparse result."""
    if min(a.ndim, b.ndim) < 2 or a.shape[:-1] != b.shape[:-1]:
        raise ValueError(f"{list(a.shape)} and {list(b.shape)} do not hold the same rows of sets")
    combine = _SET_OPERATIONS[set_operation]
    rows = zip(a.flatten(0, -2).tolist(), b.flatten(0, -2).tolist(), strict=True)
    sets = [sorted(combine(set(first), set(second))) for first, second in rows]
    places = zip(itertools.product(*map(range, a.shape[:-1])), sets, strict=True)
    indices = [(*place, i) for place, members in places for i in range(len(members))]
    return (
        a.new_tensor(indices, dtype=torch.int64).view(-1, a.ndim),
        a.new_tensor([member for members in sets for member in members]),
        a.new_tensor([*a.shape[:-1], max(map(len, sets), default=0)], dtype=torch.int64),
    )


@op("SetSize")
def set_sizes(indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    """How many different values each row of a sparse tensor has. Metrics at k count with it."""
    sizes = sizes_of(shape)[:-1]
    members: Tensor = torch.stack([flat_indices(indices[:, :-1], sizes), values.long()], 1).unique(
        dim=0
    )
    return members[:, 0].bincount(minlength=math.prod(sizes)).view(sizes).int()
