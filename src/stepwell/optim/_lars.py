from __future__ import annotations

from typing import Unpack

from torch.optim.optimizer import ParamsT

from stepwell._arguments import flag, number
from stepwell._variables import Patterns
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value
from stepwell.optim._drop_in import penalised_gradient
from stepwell.optim._layerwise import Layerwise, trust
from stepwell.optim._options import Options
from stepwell.optim._rates import Group, Rate
from stepwell.optim._trace import Slots


class LARS(Layerwise):
    """Momentum with each tensor's step scaled to the norm of its weights, for very large batches.

    It is by You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks" (2017).

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The learning rate: a number, or a function of the step.
        momentum: The share of the last direction that is kept.
        weight_decay: The L2 penalty, which is added to the gradient.
        nesterov: Whether to look one step ahead.
        eta: The trust coefficient: the step's norm as a fraction of the weights', at a rate of 1.
        classic_momentum: Whether to scale each gradient before it enters the momentum. Otherwise
            the momentum itself is scaled.
        exclude_from_weight_decay: Regular expressions for the names of parameters that get no
            weight decay. They are searched in the names from `named_parameters()`.
        exclude_from_layer_adaptation: The same for parameters whose rate is not scaled. If there
            are none, those of `exclude_from_weight_decay` apply.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> optimizer = sw.optim.LARS(model.named_parameters(), lr=4.8, weight_decay=1e-6,
        ...                           exclude_from_weight_decay=["bias", "bn"])
    """

    _always_counts = False

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1.0,
        momentum: float = 0.9,
        *,
        weight_decay: float = 0,
        nesterov: bool = False,
        eta: float = 0.001,
        classic_momentum: bool = True,
        exclude_from_weight_decay: Patterns = None,
        exclude_from_layer_adaptation: Patterns = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            nesterov=nesterov,
            eta=eta,
            classic_momentum=classic_momentum,
        )
        super().__init__(
            params, defaults, exclude_from_weight_decay, exclude_from_layer_adaptation, **options
        )

    def rule(self, w: Value, g: Value, s: Slots, h: Settings) -> Value:
        def scaled(x: Value) -> Value:
            return (h.lr * trust(w, x, h.eta) if h.layer_adaptation else h.lr) * x

        def with_momentum(x: Value) -> Value:
            s.momentum_buffer = h.momentum * s.momentum_buffer + x
            return h.momentum * s.momentum_buffer + x if h.nesterov else s.momentum_buffer

        g = penalised_gradient(w, g, h)
        return w - (with_momentum(scaled(g)) if h.classic_momentum else scaled(with_momentum(g)))

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        number("momentum", group["momentum"], at_least=0)
        number("eta", group["eta"], above=0)
        flag("nesterov", group["nesterov"])
        flag("classic_momentum", group["classic_momentum"])
