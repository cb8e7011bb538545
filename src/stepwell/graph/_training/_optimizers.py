"""stepwell's optimizers, with the rest of what a graph's train op does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell import optim
from stepwell._compat.sparse import coo_tensor, uncoalesced_indices, uncoalesced_values
from stepwell.errors import StepwellError
from stepwell.graph._ops.lookups import keep_sparse
from stepwell.graph._training._findings import Stage
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, sqrt
from stepwell.optim import FusedOptimizer, _sgd
from stepwell.optim._adam import corrected_rate, moments
from stepwell.optim._drop_in import penalised_gradient
from stepwell.optim._interface import Gradients, Group, StepInputs
from stepwell.optim.rules import Slots


class Recovered(FusedOptimizer):
    losses: Sequence[str] = ()  # the tensors whose sum it minimised
    _stages: Sequence[Sequence[Stage]] = ()  # by parameter, where the fused options will not do
    _counters: Sequence[Tensor] = ()  # such as the global step, which a model may read
    _sparse: Sequence[Tensor] = ()

    def _ask_for_rows(self) -> None:
        for param in self._sparse:
            keep_sparse(param, apart=bool(self._stages))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._ask_for_rows()  # a copy of a parameter has lost its mark

    def step_in_backward(self, enabled: bool = True) -> None:
        if enabled and any(self._stages):
            raise StepwellError(
                "step_in_backward() cannot work with a graph that clips or scales its gradients, "
                "which is done when all are there. Use an optimizer of your own, with "
                "update_clip_norm or clip_value."
            )
        super().step_in_backward(enabled)

    def _before_step(self, inputs: StepInputs) -> StepInputs:
        if not self._stages:
            return inputs
        scale = 1.0 if inputs.grad_scale is None else float(inputs.grad_scale)
        return inputs._replace(gradients=staged(inputs.gradients, self._stages, scale))

    def _after_step(self) -> None:
        for counter in self._counters:
            counter.detach().add_(1)


@torch.no_grad()
def staged(gradients: Gradients, stages: Sequence[Sequence[Stage]], scale: float) -> Gradients:
    """Put gradients through their stages. A sparse one is clipped before its rows are added."""
    values, left = {}, {}
    # A group that the user has added since has no stages.
    for index, (gradient, own) in enumerate(zip(gradients, stages, strict=False)):
        if gradient is not None:
            values[index] = uncoalesced_values(gradient) if gradient.is_sparse else gradient
            left[index] = list(own)
    while any(left.values()):
        waiting = defaultdict(list)
        for index, rest in left.items():
            while rest and not rest[0].group:
                values[index] = _alone(values[index], rest.pop(0), scale)
            if rest:
                waiting[rest[0]].append(index)
        # A norm is due when none of its gradients has another one to pass first.
        later = {stage for rest in left.values() for stage in rest[1:]}
        for stage in [each for each in waiting if each not in later] or waiting:
            factor = _shrinking([values[index] for index in waiting[stage]], stage.amount * scale)
            for index in waiting[stage]:
                values[index] = values[index] * factor
                left[index].pop(0)
    return [_like(gradient, values.get(index)) for index, gradient in enumerate(gradients)]


def _alone(values: Tensor, stage: Stage, scale: float) -> Tensor:
    if stage.kind == "multiplier":
        return values * stage.amount
    if stage.kind == "value":
        return values.clamp(stage.lowest * scale, stage.amount * scale)
    return values * _shrinking([values], stage.amount * scale)


def _shrinking(tensors: list[Tensor], limit: float) -> Tensor:
    norms = [
        torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32))
        for each in tensors
    ]
    factor: Tensor = limit / torch.linalg.vector_norm(torch.stack(norms))
    return factor.clamp(max=1)


def _like(gradient: Tensor | None, values: Tensor | None) -> Tensor | None:
    if gradient is None or values is None:
        return gradient
    if not gradient.is_sparse:
        return values
    indices = uncoalesced_indices(gradient)
    return coo_tensor(indices, values, gradient.shape)


class SGD(Recovered, optim.SGD): ...


class Momentum(Recovered, _sgd.Momentum): ...


class Adam(Recovered, optim.Adam): ...


class Nadam(Recovered, optim.Adam):
    """tf.contrib's Nadam, whose mean is one step ahead. Keras's and torch's differ from it."""

    def rule(self, w: Value, g: Value, s: Slots, h: Settings) -> Value:
        g = penalised_gradient(w, g, h)
        mean, square = moments(g, s, h)
        beta1, _ = h.betas
        ahead = beta1 * mean + (1 - beta1) * g
        return w - corrected_rate(s, h) * ahead / (sqrt(square) + h.eps)

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        if group["amsgrad"] or group["decoupled_weight_decay"]:
            raise ValueError("Nadam takes neither amsgrad nor decoupled_weight_decay")


class SparseAdam(Recovered, optim.SparseAdam): ...


class Adagrad(Recovered, optim.Adagrad): ...


class Adadelta(Recovered, optim.Adadelta): ...


class RMSprop(Recovered, optim.RMSprop): ...


class Ftrl(Recovered, optim.Ftrl): ...


class AdagradDA(Recovered, optim.AdagradDA): ...


class ProximalSGD(Recovered, optim.ProximalSGD): ...


class ProximalAdagrad(Recovered, optim.ProximalAdagrad): ...


CLASSES: dict[str, type[Recovered]] = {
    "GradientDescent": SGD,
    "Momentum": Momentum,
    "Adam": Adam,
    "Nadam": Nadam,
    "LazyAdam": SparseAdam,
    "Adagrad": Adagrad,
    "Adadelta": Adadelta,
    "RMSProp": RMSprop,
    "Ftrl": Ftrl,
    "AdagradDA": AdagradDA,
    "ProximalGradientDescent": ProximalSGD,
    "ProximalAdagrad": ProximalAdagrad,
}
