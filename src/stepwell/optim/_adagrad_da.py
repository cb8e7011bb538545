from __future__ import annotations

from typing import Unpack

from torch.optim.optimizer import ParamsT

from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, sqrt
from stepwell.optim._drop_in import penalised_gradient
from stepwell.optim._options import Options
from stepwell.optim._quantised_slots import FROM_SLOTS_ALONE
from stepwell.optim._rates import Group, Rate
from stepwell.optim._regularised import Regularised, shrunk
from stepwell.optim._trace import Slots


class AdagradDA(Regularised):
    """Adagrad with dual averaging, for sparse linear models. It has TensorFlow's numbers.

    It computes each weight from the slots alone, so its first step forgets a loaded weight. It is
    by Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization" (2011).

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The learning rate: a number, or a function of the step.
        initial_accumulator_value: Where the sums of squared gradients start.
        l1: The L1 penalty, which makes weights exactly zero.
        l2: The L2 penalty, which is applied in closed form.
        weight_decay: A further L2 penalty, which is added to the gradient.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> optimizer = sw.optim.AdagradDA(model.parameters(), lr=0.1, l1=1e-4)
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
        s.sum += g
        s.sum_of_squares += g * g
        return h.lr * shrunk(-s.sum, s.step * h.l1, s.step * h.lr * h.l2 + sqrt(s.sum_of_squares))

    def _objection_to_8_bits(self, group: Group) -> str | None:
        return FROM_SLOTS_ALONE
