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
    """Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017), for large batches.

    The exclusions are regular expressions, searched in the names from `named_parameters()`.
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
