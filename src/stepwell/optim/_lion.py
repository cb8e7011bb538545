from __future__ import annotations

from typing import Unpack

from torch.optim.optimizer import ParamsT

from stepwell._arguments import number
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, sign
from stepwell.optim._adam import as_pair, check_betas
from stepwell.optim._base import FusedOptimizer
from stepwell.optim._options import Options
from stepwell.optim._rates import Group, Rate
from stepwell.optim._trace import Slots


class Lion(FusedOptimizer):
    """Steps by the sign of the momentum, with half of Adam's state.

    It is by Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023). It wants a rate
    three to ten times lower than AdamW's, and a weight decay as much higher.

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The size of each weight's step: a number, or a function of the step.
        betas: The momentum's share in the step's direction, and its own decay.
        weight_decay: Decoupled weight decay.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> optimizer = sw.optim.Lion(model.parameters(), lr=1e-4, weight_decay=0.5)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, betas=as_pair(betas), weight_decay=weight_decay)
        super().__init__(params, defaults, **options)

    def rule(self, w: Value, g: Value, s: Slots, h: Settings) -> Value:
        beta1, beta2 = h.betas
        direction = sign(beta1 * s.exp_avg + (1 - beta1) * g)
        s.exp_avg = beta2 * s.exp_avg + (1 - beta2) * g
        decayed = w * (1 - h.lr * h.weight_decay) if h.weight_decay else w
        return decayed - h.lr * direction

    def check_settings(self, group: Group) -> None:
        check_betas(group["betas"])
        number("weight_decay", group["weight_decay"], at_least=0)
