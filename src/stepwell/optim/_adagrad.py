from __future__ import annotations

from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell._arguments import flag, number
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, mean, sqrt
from stepwell.optim._drop_in import Convention, Default, DropIn, penalised_gradient
from stepwell.optim._operands import prepare_slots
from stepwell.optim._options import Options
from stepwell.optim._rates import Group, Rate
from stepwell.optim._trace import Slots, Weight
from stepwell.optim._tracer import Tracer
from stepwell.optim._view import members_of


class Adagrad(DropIn, torch.optim.Adagrad):
    """Rates that fall with each weight's sum of squared gradients; a drop-in for torch's.

    It is by Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and
    Stochastic Optimization" (2011).

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The learning rate: a number, or a function of the step.
        lr_decay: The n-th update's rate is divided by 1 + (n - 1) lr_decay.
        weight_decay: The L2 penalty, which is added to the gradient.
        initial_accumulator_value: Where the sums start. TensorFlow's default is 0.1.
        eps: Added to the sum's root. TensorFlow has none.
        foreach: Accepted for torch's sake. There is one implementation.
        maximize: Whether to climb the gradient.
        differentiable: Must be False.
        fused: Whether to unscale `GradScaler`'s gradients within the step.
        row_wise: Keep one sum for each row of a matrix, of its mean squared gradient, as FBGEMM
            does for embedding tables. A vector keeps a sum for each element.
        convention: Whose defaults and numbers to follow: `"torch"` or `"tensorflow"`.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> table = torch.nn.Embedding(100_000, 16, sparse=True)
        >>> optimizer = sw.optim.Adagrad(table.parameters(), lr=0.1, row_wise=True)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = Default(0, tensorflow=0.1),
        eps: float = Default(1e-10, tensorflow=0),
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        row_wise: bool = False,
        convention: Convention = "torch",
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            lr_decay=lr_decay,
            eps=eps,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )
        if flag("row_wise", row_wise):  # otherwise the groups have only torch's keys
            defaults["row_wise"] = True
        super().__init__(params, defaults, convention, **options)

    def rule(self, w: Weight, g: Value, s: Slots, h: Settings) -> Value:
        g = penalised_gradient(w, g, h)
        by_row = getattr(h, "row_wise", False) and w.ndim > 1
        s.sum += mean(g * g, over="rows") if by_row else g * g
        rate = h.lr / (1 + (s.step - 1) * h.lr_decay)
        return w - rate * g / (sqrt(s.sum) + h.eps)

    def initial_slot(self, name: str, param: Tensor, group: Group) -> float:
        return float(group["initial_accumulator_value"]) if name == "sum" else 0.0

    def share_memory(self) -> None:
        """Move the accumulators to shared memory, for training from several processes."""
        view = self._view()
        tracer = Tracer(view)
        for member in members_of(self.param_groups):
            prepare_slots(view, member, tracer.trace(member))
            for key, slot in self.state[member.param].items():
                if key.startswith("sum"):  # or its codes and scales
                    slot.share_memory_()

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        flag("row_wise", group.get("row_wise", False))
        number("lr_decay", group["lr_decay"], at_least=0)
        number("initial_accumulator_value", group["initial_accumulator_value"], at_least=0)
