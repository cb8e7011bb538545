from __future__ import annotations

from typing import Any, Unpack

import torch
from torch.optim.optimizer import ParamsT

from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, sqrt
from stepwell.optim._adam import as_pair, check_betas, corrected_rate, moments
from stepwell.optim._drop_in import Convention, DropIn, penalised_gradient
from stepwell.optim._options import Options
from stepwell.optim._rates import Group, Rate
from stepwell.optim._trace import Slots


class SparseAdam(DropIn, torch.optim.SparseAdam):
    """Lazy Adam: only the rows that a sparse gradient touches move, and only their moments decay.

    It is a drop-in for `torch.optim.SparseAdam` that takes dense gradients too. The rule is that of
    Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015).

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: The learning rate: a number, or a function of the step.
        betas: The decays of the moving means of the gradient and of its square.
        eps: Added to the root of the mean square, before its bias is corrected.
        maximize: Whether to climb the gradient.
        weight_decay: The L2 penalty, which is added to the gradient of the touched rows.
        convention: Whose defaults and numbers to follow: `"torch"` or `"tensorflow"`.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range.

    Example:
        >>> table = torch.nn.Embedding(100_000, 16, sparse=True)
        >>> optimizer = sw.optim.SparseAdam(table.parameters(), lr=1e-3)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        weight_decay: float = 0,
        convention: Convention = "torch",
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr, betas=as_pair(betas), eps=eps, maximize=maximize, weight_decay=weight_decay
        )
        super().__init__(params, defaults, convention, **options)

    def rule(self, w: Value, g: Value, s: Slots, h: Settings) -> Value:
        mean, square = moments(penalised_gradient(w, g, h), s, h)
        return w - corrected_rate(s, h) * mean / (sqrt(square) + h.eps)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for key, state in saved["state"].items():
            if "step" in state:  # torch's SparseAdam, unlike the others, counts with an int
                saved["state"][key] = {**state, "step": int(state["step"])}
        return saved

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        check_betas(group["betas"])
