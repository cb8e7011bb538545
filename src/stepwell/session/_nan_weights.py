"""Finds weights that hold NaN, which must not be saved."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from stepwell._compat.dtensor import local_tensor
from stepwell._compat.tensors import foreach
from stepwell.errors import NonFiniteError
from stepwell.session._devices import gathered, is_on_accelerator, read


class PoisonedWeights(NonFiniteError):
    """A save was refused, since pruning after it could remove the last usable checkpoint."""


@torch.no_grad()
def first_nan_weight(models: Mapping[str, Module]) -> str | None:
    """The name of a weight that holds NaN. Infinite ones pass, as some models' masks are."""
    weights = dict(_weights(models))
    if any(map(is_on_accelerator, weights.values())):
        norms = zip(weights, read(foreach("norm")(list(weights.values()))), strict=True)
        return next((name for name, norm in norms if math.isnan(norm)), None)
    for name, weight in weights.items():
        # A sum is the quickest pass. It is also NaN for infinities of both signs.
        if weight.sum().isnan() and weight.isnan().any():
            return name
    return None


@torch.no_grad()
def any_nan_weight(models: Mapping[str, Module]) -> Tensor | bool:
    """Whether `first_nan_weight` would find one, without waiting for the device."""
    weights = [weight for _, weight in _weights(models)]
    return gathered(foreach("norm")(weights)).isnan().any() if weights else False


def _weights(models: Mapping[str, Module]) -> Iterator[tuple[str, Tensor]]:
    for model_name, model in models.items():
        for name, param in model.named_parameters():
            if is_lazy(param) or not param.requires_grad or param.layout != torch.strided:
                continue
            if (local := local_tensor(param)).itemsize > 1 and local.numel():
                yield name if len(models) == 1 else f"{model_name}/{name}", local
