from __future__ import annotations

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell._arguments import number
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, sqrt
from stepwell.optim._drop_in import Convention, Default, DropIn, penalised_gradient
from stepwell.optim._operands import prepare_slots
from stepwell.optim._options import Options
from stepwell.optim._rates import Group, Rate
from stepwell.optim._trace import Slots
from stepwell.optim._tracer import Tracer
from stepwell.optim._view import members_of


class Adagrad(DropIn):
    """Adagrad (Duchi, Hazan and Singer, 2011); a drop-in for `torch.optim.Adagrad`."""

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
        super().__init__(params, defaults, convention, **options)

    def rule(self, w: Value, g: Value, s: Slots, h: Settings) -> Value:
        g = penalised_gradient(w, g, h)
        s.sum += g * g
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
            self.state[member.param]["sum"].share_memory_()

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        number("lr_decay", group["lr_decay"], at_least=0)
        number("initial_accumulator_value", group["initial_accumulator_value"], at_least=0)
