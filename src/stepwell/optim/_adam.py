from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell._arguments import flag, number
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, maximum, sqrt
from stepwell.optim._drop_in import Convention, DropIn, penalised_gradient
from stepwell.optim._options import Options
from stepwell.optim._rates import Group, Rate
from stepwell.optim._trace import Slots


class Adam(DropIn, torch.optim.Adam):
    """Rates that follow the mean and the size of each weight's gradient; a drop-in for torch's.

    It is by Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015).

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The learning rate: a number, or a function of the step.
        betas: The decays of the moving means of the gradient and of its square.
        eps: Added to the root of the mean square, so that the step stays finite.
        weight_decay: The L2 penalty, which is added to the gradient.
        amsgrad: Whether to divide by the largest mean square so far (Reddi et al., 2018).
        foreach: Accepted for torch's sake. There is one implementation.
        maximize: Whether to climb the gradient.
        capturable: Must be False.
        differentiable: Must be False.
        fused: Whether to unscale `GradScaler`'s gradients within the step.
        decoupled_weight_decay: Whether to decay the weights directly, as `AdamW` does.
        convention: Whose defaults and numbers to follow: `"torch"` or `"tensorflow"`.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> optimizer = sw.optim.Adam(model.parameters(), lr=1e-3, clip_norm=1.0)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        convention: Convention = "torch",
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=as_pair(betas),
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, defaults, convention, **options)

    def rule(self, w: Value, g: Value, s: Slots, h: Settings) -> Value:
        if not h.decoupled_weight_decay:
            g = penalised_gradient(w, g, h)
        else:
            g = -g if h.maximize else g
            w = w * (1 - h.lr * h.weight_decay) if h.weight_decay else w
        mean, square = moments(g, s, h)
        if h.amsgrad:
            s.max_exp_avg_sq = square = maximum(s.max_exp_avg_sq, square)
        if self._like_tensorflow:
            return w - corrected_rate(s, h) * mean / (sqrt(square) + h.eps)
        return w - adam_step(mean, square, s, h)

    def _moves_all_rows(self, group: Group) -> bool:
        return self._like_tensorflow

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        check_betas(group["betas"])
        flag("amsgrad", group["amsgrad"])
        flag("decoupled_weight_decay", group["decoupled_weight_decay"])


class AdamW(Adam, torch.optim.AdamW):
    """Adam with weight decay that bypasses the gradient; a drop-in for `torch.optim.AdamW`.

    It is the usual first choice for a neural network. It is by Loshchilov and Hutter, "Decoupled
    Weight Decay Regularization" (2019).

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The learning rate: a number, or a function of the step.
        betas: The decays of the moving means of the gradient and of its square.
        eps: Added to the root of the mean square, so that the step stays finite.
        weight_decay: Each step shrinks the weights by this fraction, times the learning rate.
        amsgrad: Whether to divide by the largest mean square so far (Reddi et al., 2018).
        maximize: Whether to climb the gradient.
        foreach: Accepted for torch's sake. There is one implementation.
        capturable: Must be False.
        differentiable: Must be False.
        fused: Whether to unscale `GradScaler`'s gradients within the step.
        convention: Whose defaults and numbers to follow: `"torch"` or `"tensorflow"`.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> rate = sw.schedules.warmup_stable_decay(1e-3, 10_000)
        >>> optimizer = sw.optim.AdamW(model.parameters(), lr=rate, clip_norm=1.0, ema_decay=0.999)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        convention: Convention = "torch",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            convention=convention,
            **options,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # it stays AdamW after loading Adam's state
            group["decoupled_weight_decay"] = True


def moments(g: Value, s: Slots, h: Settings) -> tuple[Value, Value]:
    """Update and return the moving means of the gradient and of its square."""
    beta1, beta2 = h.betas
    s.exp_avg += (1 - beta1) * (g - s.exp_avg)
    s.exp_avg_sq = beta2 * s.exp_avg_sq + (1 - beta2) * g * g
    return s.exp_avg, s.exp_avg_sq


def adam_step(mean: Value, square: Value, s: Slots, h: Settings) -> Value:
    """What Adam subtracts from the weight, given the two moments."""
    beta1, beta2 = h.betas
    rate = h.lr / (1 - beta1**s.step)
    return rate * mean / (sqrt(square) * (1 - beta2**s.step) ** -0.5 + h.eps)


def corrected_rate(s: Slots, h: Settings) -> Value:
    """The rate with both bias corrections in it, which leaves eps uncorrected."""
    beta1, beta2 = h.betas
    return h.lr * sqrt(1 - beta2**s.step) / (1 - beta1**s.step)


def as_pair(betas: Any) -> Any:
    """An array of betas as a tuple, which torch accepts too."""
    return tuple(betas.tolist()) if getattr(betas, "ndim", 0) == 1 else betas


def check_betas(betas: object) -> None:
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise TypeError(f"betas must be a pair of numbers, got {betas!r}")
    for index, beta in enumerate(betas):
        number(f"betas[{index}]", beta, at_least=0, below=1)
