from __future__ import annotations

from typing import Unpack

from torch.optim.optimizer import ParamsT

from stepwell._arguments import number
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, sqrt
from stepwell.optim._drop_in import penalised_gradient
from stepwell.optim._options import Options
from stepwell.optim._rates import Group, Rate
from stepwell.optim._regularised import Regularised, shrunk
from stepwell.optim._trace import Slots


class ProximalAdagrad(Regularised):
    """Adagrad with a proximal step, which gives exact zeros. It has TensorFlow's numbers.

    It follows Duchi and Singer, "Efficient Learning using Forward-Backward Splitting" (2009).

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The learning rate: a number, or a function of the step.
        initial_accumulator_value: Where the sums of squared gradients start, above zero.
        l1: The L1 penalty, which makes weights exactly zero.
        l2: The L2 penalty, which is applied in closed form.
        weight_decay: A further L2 penalty, which is added to the gradient.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> optimizer = sw.optim.ProximalAdagrad(model.parameters(), lr=0.1, l1=1e-3)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        *,
        initial_accumulator_value: float = 0.1,
        l1: float = 0,
        l2: float = 0,
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            initial_accumulator_value=initial_accumulator_value,
            l1=l1,
            l2=l2,
            weight_decay=weight_decay,
        )
        super().__init__(params, defaults, **options)

    def rule(self, w: Value, g: Value, s: Slots, h: Settings) -> Value:
        g = penalised_gradient(w, g, h)
        s.sum_of_squares += g * g
        rate = h.lr / sqrt(s.sum_of_squares)
        return shrunk(w - rate * g, rate * h.l1, 1 + rate * h.l2)

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        number("initial_accumulator_value", group["initial_accumulator_value"], above=0)
