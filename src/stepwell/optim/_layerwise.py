"""What the optimizers that scale each tensor's step by its own norm have in common."""

from __future__ import annotations

from typing import Any, Unpack

from torch.optim.optimizer import ParamsT

from stepwell._arguments import flag, number
from stepwell._variables import Patterns, compiled_patterns
from stepwell.kernels.values import Operand, Value, norm, where
from stepwell.optim._base import FusedOptimizer
from stepwell.optim._options import Options
from stepwell.optim._rates import Group
from stepwell.optim._view import members_of


class Layerwise(FusedOptimizer):
    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        exclude_from_weight_decay: Patterns,
        exclude_from_layer_adaptation: Patterns,
        **options: Unpack[Options],
    ) -> None:
        self._undecayed = compiled_patterns("exclude_from_weight_decay", exclude_from_weight_decay)
        self._unadapted = (
            compiled_patterns("exclude_from_layer_adaptation", exclude_from_layer_adaptation)
            or self._undecayed
        )
        super().__init__(params, {**defaults, "layer_adaptation": True}, **options)
        for member in members_of(self.param_groups):  # fail now, not at the first step
            self._overrides(member.name)

    def check_settings(self, group: Group) -> None:
        number("weight_decay", group["weight_decay"], at_least=0)
        flag("layer_adaptation", group["layer_adaptation"])

    def _overrides(self, name: str | None) -> dict[str, object]:
        if name is None and self._unadapted:
            raise ValueError(
                f"The exclusion {self._unadapted[0].pattern!r} needs parameters with names. "
                "Pass model.named_parameters()."
            )
        exclusions = [
            ("weight_decay", 0, self._undecayed),
            ("layer_adaptation", False, self._unadapted),
        ]
        return {
            setting: off
            for setting, off, patterns in exclusions
            if any(pattern.search(name or "") for pattern in patterns)
        }


def trust(w: Value, x: Value, scale: Operand = 1) -> Value:
    """The trust ratio: scale·‖w‖/‖x‖, or 1 if either norm is 0."""
    weight_norm, other_norm = norm(w), norm(x)
    return where((weight_norm == 0) | (other_norm == 0), 1, scale * weight_norm / other_norm)
