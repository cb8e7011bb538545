from __future__ import annotations

from typing import Unpack

from torch.optim.optimizer import ParamsT

from stepwell._arguments import number
from stepwell._variables import Patterns
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, sqrt
from stepwell.optim._adam import as_pair, check_betas, moments
from stepwell.optim._layerwise import Layerwise, trust
from stepwell.optim._options import Options
from stepwell.optim._rates import Group, Rate
from stepwell.optim._trace import Slots


class LAMB(Layerwise):
    """Adam with each tensor's update scaled to the norm of its weights, for very large batches.

    It is by You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes"
    (2020).

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The learning rate: a number, or a function of the step.
        betas: The decays of the moving means of the gradient and of its square.
        eps: Added to the root of the mean square, so that the step stays finite.
        weight_decay: This times the weights is added to the update, before it is scaled.
        exclude_from_weight_decay: Regular expressions for the names of parameters that get no
            weight decay. They are searched in the names from `named_parameters()`.
        exclude_from_layer_adaptation: The same for parameters whose rate is not scaled. If there
            are none, those of `exclude_from_weight_decay` apply.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> optimizer = sw.optim.LAMB(model.named_parameters(), lr=2e-3, weight_decay=0.01,
        ...                           exclude_from_weight_decay=["bias", "norm"])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        exclude_from_weight_decay: Patterns = None,
        exclude_from_layer_adaptation: Patterns = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, betas=as_pair(betas), eps=eps, weight_decay=weight_decay)
        super().__init__(
            params, defaults, exclude_from_weight_decay, exclude_from_layer_adaptation, **options
        )

    def rule(self, w: Value, g: Value, s: Slots, h: Settings) -> Value:
        beta1, beta2 = h.betas
        mean, square = moments(g, s, h)
        root = sqrt(square) * (1 - beta2**s.step) ** -0.5
        update = mean * (1 - beta1**s.step) ** -1 / (root + h.eps)
        if h.weight_decay:
            update = update + h.weight_decay * w
        return w - (h.lr * trust(w, update) if h.layer_adaptation else h.lr) * update

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        check_betas(group["betas"])
        number("eps", group["eps"], at_least=0)
