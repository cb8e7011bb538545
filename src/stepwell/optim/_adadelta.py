from __future__ import annotations

from typing import Unpack

import torch
from torch.optim.optimizer import ParamsT

from stepwell._arguments import number
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, sqrt
from stepwell.optim._drop_in import Convention, Default, DropIn, penalised_gradient
from stepwell.optim._options import Options
from stepwell.optim._rates import Group, Rate
from stepwell.optim._trace import Slots


class Adadelta(DropIn, torch.optim.Adadelta):
    """Steps sized by the ratio of past steps to past gradients; a drop-in for torch's.

    It is by Zeiler, "ADADELTA: An Adaptive Learning Rate Method" (2012).

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: A factor on each step: a number, or a function of the step. TensorFlow's default is
            0.001.
        rho: The decay of the mean squares of gradients and of steps. TensorFlow's default is 0.95.
        eps: Added to both mean squares, under the root. TensorFlow's default is 1e-8.
        weight_decay: The L2 penalty, which is added to the gradient.
        foreach: Accepted for torch's sake. There is one implementation.
        capturable: Must be False.
        maximize: Whether to climb the gradient.
        differentiable: Must be False.
        convention: Whose defaults and numbers to follow: `"torch"` or `"tensorflow"`.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> optimizer = sw.optim.Adadelta(model.parameters(), rho=0.95)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = Default(1.0, tensorflow=1e-3),
        rho: float = Default(0.9, tensorflow=0.95),
        eps: float = Default(1e-6, tensorflow=1e-8),
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        convention: Convention = "torch",
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            rho=rho,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
            capturable=capturable,
            foreach=foreach,
            differentiable=differentiable,
        )
        super().__init__(params, defaults, convention, **options)

    def rule(self, w: Value, g: Value, s: Slots, h: Settings) -> Value:
        g = penalised_gradient(w, g, h)
        s.square_avg = h.rho * s.square_avg + (1 - h.rho) * g * g
        delta = sqrt(s.acc_delta + h.eps) / sqrt(s.square_avg + h.eps) * g
        s.acc_delta = h.rho * s.acc_delta + (1 - h.rho) * delta * delta
        return w - h.lr * delta

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        number("rho", group["rho"], at_least=0, at_most=1)
