from __future__ import annotations

from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell._arguments import flag, number
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, maximum, sqrt
from stepwell.optim._drop_in import Convention, Default, DropIn, penalised_gradient
from stepwell.optim._options import Options
from stepwell.optim._rates import Group, Rate
from stepwell.optim._trace import Slots


class RMSprop(DropIn, torch.optim.RMSprop):
    """Steps divided by the gradient's recent size; a drop-in for `torch.optim.RMSprop`.

    It is from Tieleman and Hinton's lecture 6.5 in "Neural Networks for Machine Learning" (2012).

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The learning rate: a number, or a function of the step.
        alpha: The decay of the gradient's mean square. TensorFlow's default is 0.9.
        eps: Added to the root of the mean square. TensorFlow adds it under the root, and its
            default is 1e-10.
        weight_decay: The L2 penalty, which is added to the gradient.
        momentum: The share of the last direction that is kept.
        centered: Whether to divide by the gradient's standard deviation instead (Graves, 2013).
        capturable: Must be False.
        foreach: Accepted for torch's sake. There is one implementation.
        maximize: Whether to climb the gradient.
        differentiable: Must be False.
        convention: Whose defaults and numbers to follow: `"torch"` or `"tensorflow"`.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> optimizer = sw.optim.RMSprop(model.parameters(), lr=1e-3, momentum=0.9)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        alpha: float = Default(0.99, tensorflow=0.9),
        eps: float = Default(1e-8, tensorflow=1e-10),
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        convention: Convention = "torch",
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            alpha=alpha,
            eps=eps,
            centered=centered,
            weight_decay=weight_decay,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )
        super().__init__(params, defaults, convention, **options)

    def rule(self, w: Value, g: Value, s: Slots, h: Settings) -> Value:
        g = penalised_gradient(w, g, h)
        s.square_avg = variance = h.alpha * s.square_avg + (1 - h.alpha) * g * g
        if h.centered:
            s.grad_avg += (1 - h.alpha) * (g - s.grad_avg)
            variance = variance - s.grad_avg**2
            if self._fused_state.options.state_dtype is not None:
                # A smaller difference is lost in the two slots' rounding, and may be negative.
                variance = maximum(variance, s.square_avg / 64)
        if self._like_tensorflow:
            s.momentum_buffer = h.momentum * s.momentum_buffer + h.lr * g / sqrt(variance + h.eps)
            return w - s.momentum_buffer
        direction = g / (sqrt(variance) + h.eps)
        if h.momentum:
            s.momentum_buffer = direction = h.momentum * s.momentum_buffer + direction
        return w - h.lr * direction

    def initial_slot(self, name: str, param: Tensor, group: Group) -> float:
        return 1.0 if name == "square_avg" and self._like_tensorflow else 0.0

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        number("alpha", group["alpha"], at_least=0)
        flag("centered", group["centered"])

    def _objection_to_8_bits(self, group: Group) -> str | None:
        if not group["centered"]:
            return None
        return "centered=True subtracts one slot from another, and rounding would swamp the result"
