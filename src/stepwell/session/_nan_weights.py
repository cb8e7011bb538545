"""Finds weights and buffers that hold NaN, which must not be saved."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from stepwell._compat.dtensor import local_tensor
from stepwell._compat.modules import non_persistent_buffers, own_buffers
from stepwell._compat.tensors import foreach
from stepwell.errors import NonFiniteError
from stepwell.session._devices import gathered, is_on_accelerator, read


class PoisonedWeights(NonFiniteError):
    """A save was refused, since pruning after it could remove the last usable checkpoint."""


class NanCheck:
    """Finds what must not be saved. Infinite values pass, as some models' masks are."""

    def __init__(self, models: Mapping[str, Module]) -> None:
        self._models = models
        self._sentinels: set[str] = set()

    def start(self) -> None:
        """A buffer that holds NaN before any step does so on purpose, as a mark for "not set"."""
        self._sentinels = set(_with_nan(dict(_buffers(self._models))))

    def has_nan_weight(self) -> bool:
        return any(_with_nan(dict(_weights(self._models))))

    def objection(self) -> str | None:
        """Words for a tensor that holds NaN, if one does."""
        for name in _with_nan(dict(_weights(self._models))):
            return f"parameter {name!r}"
        for name in _with_nan(dict(_buffers(self._models))):
            if name not in self._sentinels:
                return f"buffer {name!r}"
        return None


def refusal(objection: str, step: int) -> PoisonedWeights:
    advice = "An optimizer with skip_nonfinite=True does not apply such gradients."
    if objection.startswith("buffer"):
        advice = (
            'A forward pass has overflowed. With on_nonfinite="skip", a step whose loss in '
            'minimize() is not finite leaves the buffers as they were; "ignore" saves them anyway.'
        )
    return PoisonedWeights(
        f"The {objection} holds NaN after step {step}, which was not saved. {advice}"
    )


@torch.no_grad()
def any_nan_weight(models: Mapping[str, Module]) -> Tensor | bool:
    """`NanCheck.has_nan_weight`, without waiting for the device."""
    weights = [weight for _, weight in _weights(models)]
    return gathered(foreach("norm")(weights)).isnan().any() if weights else False


def _weights(models: Mapping[str, Module]) -> Iterator[tuple[str, Tensor]]:
    for model_name, model in models.items():
        for name, param in model.named_parameters():
            if is_lazy(param) or not param.requires_grad or param.layout != torch.strided:
                continue
            if (local := local_tensor(param)).itemsize > 1 and local.numel():
                yield name if len(models) == 1 else f"{model_name}/{name}", local


def _buffers(models: Mapping[str, Module]) -> Iterator[tuple[str, Tensor]]:
    for model_name, model in models.items():
        for path, layer in model.named_modules():
            for key, buffer in own_buffers(layer).items():
                if buffer is None or is_lazy(buffer) or key in non_persistent_buffers(layer):
                    continue
                local, name = local_tensor(buffer), f"{path}.{key}".removeprefix(".")
                is_dense = local.layout == torch.strided and not local.is_meta and local.numel()
                if is_dense and local.is_floating_point() and local.itemsize > 1:
                    yield name if len(models) == 1 else f"{model_name}/{name}", local


def _with_nan(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    values = [tensor.detach() for tensor in tensors.values()]
    if any(map(is_on_accelerator, values)):
        norms = zip(tensors, read(foreach("norm")(values)), strict=True)
        return (name for name, norm in norms if math.isnan(norm))
    # A sum is the quickest pass. It is also NaN for infinities of both signs.
    pairs = zip(tensors, values, strict=True)
    return (name for name, value in pairs if value.sum().isnan() and value.isnan().any())
