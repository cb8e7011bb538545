"""What the optimizers with L1 and L2 regularisation, which give exact zeros, have in common."""

from __future__ import annotations

from torch import Tensor

from stepwell._arguments import number
from stepwell.kernels.values import Value, where
from stepwell.optim._base import FusedOptimizer
from stepwell.optim._rates import Group


class Regularised(FusedOptimizer):
    """The base of the optimizers with penalties, which torch lacks. They follow TensorFlow."""

    _like_tensorflow = True

    def initial_slot(self, name: str, param: Tensor, group: Group) -> Tensor | float:
        return float(group["initial_accumulator_value"]) if name == "sum_of_squares" else 0.0

    def check_settings(self, group: Group) -> None:
        for name in ("l1", "l2", "weight_decay", "initial_accumulator_value"):
            if name in group:
                number(name, group[name], at_least=0)


def shrunk(x: Value, threshold: Value, divisor: Value) -> Value:
    """`x` moved towards zero by `threshold`, stopping there, over `divisor`."""
    return where(abs(x) <= threshold, 0, (x - where(x > 0, threshold, -threshold)) / divisor)
