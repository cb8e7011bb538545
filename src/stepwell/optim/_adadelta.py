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
    """Adadelta (Zeiler, 2012); a drop-in for `torch.optim.Adadelta`."""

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
