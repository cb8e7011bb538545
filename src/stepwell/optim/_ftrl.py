from __future__ import annotations

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell._arguments import flag, number
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value
from stepwell.optim._drop_in import penalised_gradient
from stepwell.optim._options import Options
from stepwell.optim._quantised_slots import FROM_SLOTS_ALONE
from stepwell.optim._rates import Group, Rate
from stepwell.optim._regularised import Regularised, shrunk
from stepwell.optim._slots import SlotSpec
from stepwell.optim._tensors import unwrap
from stepwell.optim._trace import Slots


class Ftrl(Regularised):
    """Follow the regularised leader, for sparse linear models. It has TensorFlow's numbers.

    It computes each weight from the slots alone, so without `warm_start` its first step forgets a
    loaded weight. It is by McMahan et al., "Ad Click Prediction: a View from the Trenches" (2013).

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The learning rate, above zero: a number, or a function of the step.
        lr_power: The power of the sum of squared gradients by which a weight's rate falls. Any but
            -0.5 is many times slower.
        initial_accumulator_value: Where the sums of squared gradients start.
        l1: The L1 penalty, which makes weights exactly zero. It acts against the sum of all
            gradients so far, so it weakens with each pass over the data.
        l2: The L2 penalty, which acts against the same sum.
        l2_shrinkage: An L2 penalty that joins each gradient, but not the sum of their squares.
        beta: Added to the root of that sum, which damps a weight's first steps.
        weight_decay: A further L2 penalty, which is added to the gradient.
        warm_start: Whether the slots start where they give the present weights.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> optimizer = sw.optim.Ftrl(model.parameters(), lr=0.1, l1=0.5, l2=1.0)
    """

    _divides_by_rate = True

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        *,
        lr_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1: float = 0,
        l2: float = 0,
        l2_shrinkage: float = 0,
        beta: float = 0,
        weight_decay: float = 0,
        warm_start: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            lr_power=lr_power,
            initial_accumulator_value=initial_accumulator_value,
            l1=l1,
            l2=l2,
            l2_shrinkage=l2_shrinkage,
            beta=beta,
            weight_decay=weight_decay,
            warm_start=warm_start,
        )
        super().__init__(params, defaults, **options)

    def rule(self, w: Value, g: Value, s: Slots, h: Settings) -> Value:
        power = 0.5 if h.lr_power == -0.5 else -h.lr_power  # a square root is far faster
        g = penalised_gradient(w, g, h)
        before = s.sum_of_squares**power
        s.sum_of_squares += g * g
        after = s.sum_of_squares**power
        if h.l2_shrinkage:
            g = g + 2 * h.l2_shrinkage * w
        s.linear += g - (after - before) / h.lr * w
        return shrunk(-s.linear, h.l1, after / h.lr + (2 * h.l2 + h.beta / h.lr))

    def initial_slot(self, name: str, param: Tensor, group: Group) -> Tensor | float:
        if name != "linear" or not group["warm_start"]:
            return super().initial_slot(name, param, group)
        root = group["initial_accumulator_value"] ** -group["lr_power"]
        divisor = (root + group["beta"]) / float(group["lr"]) + 2 * group["l2"]
        linear = param.detach().to(SlotSpec(name).dtype_for(param), copy=True)
        weights = unwrap(linear)
        weights.copy_(-weights * divisor - weights.sign() * group["l1"])
        return linear

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        number("lr_power", group["lr_power"], at_most=0)
        number("l2_shrinkage", group["l2_shrinkage"], at_least=0)
        number("beta", group["beta"], at_least=0)
        flag("warm_start", group["warm_start"])

    def _objection_to_8_bits(self, group: Group) -> str | None:
        return FROM_SLOTS_ALONE
