from __future__ import annotations

from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell._arguments import flag, number
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, where
from stepwell.optim._drop_in import Convention, DropIn, penalised_gradient
from stepwell.optim._options import Options
from stepwell.optim._quantised_slots import codes_name
from stepwell.optim._rates import Group, Rate
from stepwell.optim._trace import Slots


class SGD(DropIn, torch.optim.SGD):
    """Gradient descent with optional momentum; a drop-in for `torch.optim.SGD`.

    Nesterov's momentum is as in Sutskever et al., "On the importance of initialization and momentum
    in deep learning" (2013).

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The learning rate: a number, or a function of the step.
        momentum: The share of the last direction that is kept. With 0 there is no state.
        dampening: The share of each gradient, after the first, that is left out of the momentum.
        weight_decay: The L2 penalty, which is added to the gradient.
        nesterov: Whether to look one step ahead. It needs momentum, and no dampening.
        maximize: Whether to climb the gradient.
        foreach: Accepted for torch's sake. There is one implementation.
        differentiable: Must be False.
        fused: Whether to unscale `GradScaler`'s gradients within the step.
        convention: Whose defaults and numbers to follow: `"torch"` or `"tensorflow"`.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> optimizer = sw.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
    """

    _always_counts = False
    _always_buffers = False

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        convention: Convention = "torch",
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )
        super().__init__(params, defaults, convention, **options)

    def rule(self, w: Value, g: Value, s: Slots, h: Settings) -> Value:
        g = penalised_gradient(w, g, h)
        if not (self._always_buffers or h.momentum):
            return w - h.lr * g
        # The first gradient enters the buffer undamped.
        share = where(s.step == 1, 1, 1 - h.dampening) if h.dampening else 1
        s.momentum_buffer = h.momentum * s.momentum_buffer + share * g
        return w - h.lr * (g + h.momentum * s.momentum_buffer if h.nesterov else s.momentum_buffer)

    def initial_slot(self, name: str, param: Tensor, group: Group) -> float:
        # torch keeps no counter for SGD: there, a buffer is the sign of an earlier step.
        slots = self.state[param]
        buffers = map(slots.get, ("momentum_buffer", codes_name("momentum_buffer")))
        has_stepped = any(each is not None for each in buffers)
        if not has_stepped and isinstance(counter := slots.get("step"), Tensor):
            counter.zero_()  # the user has dropped the buffer, to start again
        return float(name == "step" and has_stepped)

    def _moves_all_rows(self, group: Group) -> bool:
        # torch's momentum carries every row on. With weight decay it refuses sparse gradients.
        return not self._like_tensorflow and bool(group["momentum"]) and not group["weight_decay"]

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        number("dampening", group["dampening"])
        flag("nesterov", group["nesterov"])

    def _check_new_group(self, group: Group) -> None:
        # Later, a scheduler may take the momentum down to zero, as it may in torch.
        super()._check_new_group(group)
        buffered = self._always_buffers or group["momentum"]
        if group["nesterov"] and (not buffered or group["dampening"]):
            raise ValueError(
                "nesterov=True needs momentum > 0 and dampening=0, got "
                f"momentum={group['momentum']!r} and dampening={group['dampening']!r}"
            )


class Momentum(SGD):
    """TensorFlow's MomentumOptimizer keeps its slot even while the momentum is zero."""

    _always_buffers = True
