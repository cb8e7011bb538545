"""What the optimizers that stand in for torch's have in common."""

from __future__ import annotations

from typing import Any, Literal, Self, Unpack

from torch.optim.optimizer import ParamsT

from stepwell._arguments import choice, flag, number
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value
from stepwell.optim._base import FusedOptimizer
from stepwell.optim._options import Options
from stepwell.optim._rates import Group

Convention = Literal["torch", "tensorflow"]


class Default(float):
    """torch's default for an argument, which `convention="tensorflow"` replaces with its own."""

    tensorflow: float

    def __new__(cls, torch: float, *, tensorflow: float) -> Self:
        default = super().__new__(cls, torch)
        default.tensorflow = tensorflow
        return default


class DropIn(FusedOptimizer):
    """Keeps torch's own keys in each group, so that state dicts load in both directions.

    `foreach` and `fused` choose between torch's implementations, and change no result here. A
    subclass also inherits from torch's class, for code that asks `isinstance`, but runs none of it.
    """

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        convention: Convention,
        **options: Unpack[Options],
    ) -> None:
        self._like_tensorflow = choice("convention", convention, ["torch", "tensorflow"]) != "torch"
        self._clip_epsilon = 0.0 if self._like_tensorflow else 1e-6
        for name, value in defaults.items():
            if isinstance(value, Default):
                defaults[name] = value.tensorflow if self._like_tensorflow else float(value)
        super().__init__(params, defaults, **options)

    def check_settings(self, group: Group) -> None:
        for name in ("differentiable", "capturable"):
            if group.get(name):
                raise ValueError(
                    f"{name} must be False, got {group[name]!r}. It needs torch.optim's own class."
                )
        flag("maximize", group.get("maximize", False))
        for name in ("weight_decay", "eps", "momentum"):
            if name in group:
                number(name, group[name], at_least=0)


def penalised_gradient(w: Value, g: Value, h: Settings) -> Value:
    """The gradient to descend along, with the L2 penalty's."""
    if getattr(h, "maximize", False):
        g = -g
    return g + h.weight_decay * w if h.weight_decay else g
