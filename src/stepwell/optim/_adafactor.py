from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import torch
from torch.optim.optimizer import ParamsT

from stepwell._arguments import number
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, maximum, mean, minimum, sqrt
from stepwell.optim._drop_in import DropIn
from stepwell.optim._options import Options
from stepwell.optim._rates import Group, Rate
from stepwell.optim._trace import Slots, Weight


class Adafactor(DropIn, torch.optim.Adafactor):
    """Adaptive rates from a second moment for each row and column; a drop-in for torch's.

    It is by Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost"
    (2018). The state of an m by n matrix has m + n numbers.

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The largest step, relative to the weights' root mean square: a number, or a function
            of the step. After n steps it is capped at 1 / sqrt(n).
        beta2_decay: The n-th gradient enters the second moment with weight n ** beta2_decay.
        eps: The least root of the second moment, by default the epsilon of the parameter's dtype;
            and the least root mean square that the weights count as having.
        d: The largest root mean square of the normalised gradient.
        weight_decay: Decoupled weight decay.
        foreach: Accepted for torch's sake. There is one implementation.
        maximize: Whether to climb the gradient.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> optimizer = sw.optim.Adafactor(model.parameters(), lr=1e-2, clip_norm=1.0)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr,
            beta2_decay=beta2_decay,
            eps=eps,
            d=d,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
        )
        super().__init__(params, defaults, "torch", **options)

    def rule(self, w: Weight, g: Value, s: Slots, h: Settings) -> Value:
        given, least_size = h.eps
        least = torch.finfo(w.dtype).eps if given is None else given
        share = s.step**h.beta2_decay
        if w.ndim > 1:
            s.row_var += share * (mean(g * g, over="rows") - s.row_var)
            s.col_var += share * (mean(g * g, over="columns") - s.col_var)
            variance = s.row_var * s.col_var / maximum(mean(s.row_var, over="columns"), least)
        else:
            s.variance += share * (g * g - s.variance)
            variance = s.variance
        update = (-g if h.maximize else g) / sqrt(maximum(variance, least * least))
        rate = minimum(h.lr, s.step**-0.5) * maximum(sqrt(mean(w * w)), least_size)
        decayed = w * (1 - h.lr * h.weight_decay) if h.weight_decay else w
        return decayed - rate / maximum(sqrt(mean(update * update)) / h.d, 1) * update

    def check_settings(self, group: Group) -> None:
        eps = group["eps"]
        if not isinstance(eps, Sequence) or len(eps) != 2:
            raise TypeError(f"eps must be a pair, such as (None, 1e-3), got {eps!r}")
        if eps[0] is not None:
            number("eps[0]", eps[0], at_least=0)
        number("eps[1]", eps[1], at_least=0)
        super().check_settings({**group, "eps": eps[1]})
        number("beta2_decay", group["beta2_decay"], at_most=0)
        number("d", group["d"], at_least=1, finite=False)
