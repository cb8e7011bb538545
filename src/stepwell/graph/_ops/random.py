"""Random tensors.

All come from torch's global generator, which a session saves, so a node's own seeds are not used.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from stepwell._devices import widened, widest_float
from stepwell.graph._ops._checks import integers
from stepwell.graph._ops.table import op


def _blank(shape: Tensor, dtype: torch.dtype) -> Tensor:
    return shape.new_empty(integers(shape), dtype=dtype)


@op("RandomUniform", random=True)
def uniform(shape: Tensor, *, dtype: torch.dtype) -> Tensor:
    return _blank(shape, dtype).uniform_()


@op("RandomStandardNormal", random=True)
def normal(shape: Tensor, *, dtype: torch.dtype) -> Tensor:
    return _blank(shape, dtype).normal_()


@op("TruncatedNormal", random=True)
def truncated_normal(shape: Tensor, *, dtype: torch.dtype) -> Tensor:
    """Normal numbers within two deviations, by the inverse of the distribution function."""
    mass, wide = math.erf(2 / math.sqrt(2)), torch.promote_types(dtype, torch.float32)
    values = _blank(shape, wide).uniform_(-mass, mass).erfinv_().mul_(math.sqrt(2))
    return values.clamp_(-2, 2).to(dtype)


@op("ParameterizedTruncatedNormal", random=True)
def normal_between(shape: Tensor, mean: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Normal numbers between two bounds. Each setting is one number, or one for each row."""
    draws = _blank(shape, widest_float(shape.device)).uniform_()
    if not ((scale > 0).all() and (low < high).all()):
        raise ValueError("each deviation must be positive, and each lower bound below the upper")
    by_row = (-1, *(1,) * (draws.ndim - 1))
    m, s, a, b = (widened(each.detach()).reshape(by_row) for each in (mean, scale, low, high))
    # Only the lower tail keeps its digits, so an interval above the mean is mirrored.
    s = s.where(a <= m, -s)
    start, end = (torch.erfc((m - bound) / (s * math.sqrt(2))) / 2 for bound in (a, b))
    values: Tensor = m + s * torch.special.ndtri(start + draws * (end - start))
    return values.clamp(a, b).to(mean.dtype)


@op("RandomUniformInt", random=True)
def uniform_integers(shape: Tensor, low: Tensor, high: Tensor) -> Tensor:
    values = low.new_empty(integers(shape))
    return values.random_(int(low), int(high)) if values.numel() else values


@op("RandomShuffle", random=True)
def shuffle(x: Tensor) -> Tensor:
    return x[torch.randperm(len(x), device=x.device)] if x.ndim else x


@op("Multinomial", random=True)
def multinomial(
    logits: Tensor, count: Tensor, *, output_dtype: torch.dtype = torch.int64
) -> Tensor:
    if not (draws := int(count)):
        return logits.new_empty(len(logits), 0, dtype=output_dtype)
    # TensorFlow never draws a class whose logit is not finite.
    finite = widened(logits.detach()).nan_to_num(-math.inf, -math.inf, -math.inf)
    return finite.softmax(1).multinomial(draws, replacement=True).to(output_dtype)


@op("RandomGamma", random=True)
def gamma(shape: Tensor, alpha: Tensor) -> Tensor:
    wide = alpha.to(torch.promote_types(alpha.dtype, torch.float32))
    distribution = torch.distributions.Gamma(wide, torch.ones_like(wide), validate_args=False)
    return distribution.rsample(torch.Size(integers(shape))).to(alpha.dtype)


@op("RandomPoisson", "RandomPoissonV2", random=True)
def poisson(shape: Tensor, rate: Tensor, *, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.poisson(widened(rate.detach()).expand([*integers(shape), *rate.shape])).to(dtype)
