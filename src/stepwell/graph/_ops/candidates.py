"""The samplers of classes behind `nce_loss` and `sampled_softmax_loss`.

They draw from torch's generator, so that a resumed run goes on with the same classes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from stepwell.graph._nodes import Node
from stepwell.graph._ops.table import op

_Sampled = tuple[Tensor, Tensor, Tensor]  # classes; expected counts of the true ones, and of these


def _check(node: Node) -> str | None:
    """Check a sampler's settings. With too few classes, a search for distinct ones never ends."""
    wanted, classes = node.get("num_sampled", 0), node.get("range_max", 0)
    if node.op == "FixedUnigramCandidateSampler":
        if node.get("vocab_file"):
            return "a vocab_file, since a graph may not read files"
        unigrams = node.get("unigrams", ())
        if classes != node.get("num_reserved_ids", 0) + len(unigrams):
            return f"range_max={classes} and {len(unigrams)} unigrams"
        classes = sum(count > 0 or node.get("distortion") == 0 for count in unigrams)
    if classes < (wanted if node.get("unique") else 1):
        return f"num_sampled={wanted} out of {classes} classes"
    return None


def _sample(
    true_classes: Tensor,
    count: int,
    unique: bool,
    quantile: Callable[[Tensor], Tensor],
    chance: Callable[[Tensor], Tensor],
) -> _Sampled:
    chosen: list[int] = []
    tries = 0
    while missing := count - len(chosen):
        drawn = quantile(torch.rand(missing, dtype=torch.float64, device="cpu"))
        chosen += drawn.tolist()
        chosen = list(dict.fromkeys(chosen)) if unique else chosen
        tries += missing

    def expected(classes: Tensor) -> Tensor:
        p = chance(classes.cpu())
        counts = p * count if tries == count else -torch.expm1(tries * torch.log1p(-p))
        return counts.to(true_classes.device, torch.float32)

    sampled = true_classes.new_tensor(chosen)
    return sampled, expected(true_classes), expected(sampled)


@op("UniformCandidateSampler", random=True, check=_check)
def uniform(true_classes: Tensor, *, num_sampled: int, unique: bool, range_max: int) -> _Sampled:
    return _sample(
        true_classes,
        num_sampled,
        unique,
        lambda share: (share * range_max).long(),
        lambda classes: torch.full_like(classes, 1 / range_max, dtype=torch.float64),
    )


@op("LogUniformCandidateSampler", random=True, check=_check)
def log_uniform(
    true_classes: Tensor, *, num_sampled: int, unique: bool, range_max: int
) -> _Sampled:
    span = math.log1p(range_max)
    return _sample(
        true_classes,
        num_sampled,
        unique,
        lambda share: torch.expm1(share * span).long() % range_max,
        lambda classes: torch.log1p(1 / (classes.double() + 1)) / span,
    )


@functools.lru_cache(maxsize=4)
def _chances(unigrams: tuple[float, ...], distortion: float, reserved: int) -> Tensor:
    weights = torch.tensor(unigrams, dtype=torch.float64, device="cpu") ** distortion
    return torch.cat([weights.new_zeros(reserved), weights / weights.sum()])


@op("FixedUnigramCandidateSampler", random=True, check=_check)
def fixed_unigram(
    true_classes: Tensor,
    *,
    num_sampled: int,
    unique: bool,
    unigrams: tuple[float, ...],
    distortion: float = 1.0,
    num_reserved_ids: int = 0,
    num_shards: Literal[1] = 1,
) -> _Sampled:
    chances = _chances(unigrams, distortion, num_reserved_ids)
    bounds = chances.cumsum(0)

    def chance(classes: Tensor) -> Tensor:
        known = classes.clamp(0, len(chances) - 1)
        return chances[known] * (known == classes)

    return _sample(
        true_classes,
        num_sampled,
        unique,
        lambda share: torch.searchsorted(bounds, share * bounds[-1], right=True),
        chance,
    )


@op("AllCandidateSampler")
def all_candidates(true_classes: Tensor, *, num_sampled: int) -> _Sampled:
    sampled = torch.arange(num_sampled, device=true_classes.device)
    ones = functools.partial(torch.ones_like, dtype=torch.float32)
    return sampled, ones(true_classes), ones(sampled)


@op("ComputeAccidentalHits")
def accidental_hits(true_classes: Tensor, sampled: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sampled classes that are true ones. Of a repeated class only the last counts."""
    last = ~(sampled.unsqueeze(1) == sampled).triu(1).any(1)
    rows, _, positions = ((true_classes.unsqueeze(2) == sampled) & last).nonzero(as_tuple=True)
    lowest = torch.finfo(torch.float32).min
    return rows.int(), positions, torch.full_like(positions, lowest, dtype=torch.float32)
