from __future__ import annotations

from typing import Unpack

from torch.optim.optimizer import ParamsT

from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value
from stepwell.optim._drop_in import penalised_gradient
from stepwell.optim._options import Options
from stepwell.optim._rates import Rate
from stepwell.optim._regularised import Regularised, shrunk
from stepwell.optim._trace import Slots


class ProximalSGD(Regularised):
    """Gradient descent with a proximal step, which gives exact zeros. It has TensorFlow's numbers.

    It is by Duchi and Singer, "Efficient Learning using Forward-Backward Splitting" (2009).

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The learning rate: a number, or a function of the step.
        l1: The L1 penalty, which makes weights exactly zero.
        l2: The L2 penalty, which is applied in closed form.
        weight_decay: A further L2 penalty, which is added to the gradient.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> optimizer = sw.optim.ProximalSGD(model.parameters(), lr=0.1, l1=1e-3)
    """

    _always_counts = False

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        *,
        l1: float = 0,
        l2: float = 0,
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, dict(lr=lr, l1=l1, l2=l2, weight_decay=weight_decay), **options)

    def rule(self, w: Value, g: Value, s: Slots, h: Settings) -> Value:
        return shrunk(w - h.lr * penalised_gradient(w, g, h), h.lr * h.l1, 1 + h.lr * h.l2)
