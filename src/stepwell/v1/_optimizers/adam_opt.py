from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell import optim
from stepwell._arguments import flag, integer
from stepwell._variables import Variables, collect, compiled_patterns, name_of, required_name
from stepwell.optim._interface import LAST_UPDATE, checked_mask, state_of
from stepwell.v1._optimizers.adam_powers import AdamLike
from stepwell.v1._optimizers.base import Live, Loss, Pair, by_variable


class AdamOpt:
    """Adam whose update is clipped to norm 1 per variable, masked, and kept for inspection.

    `masks` maps patterns, searched in the variables' names, to masks; the first match wins. The
    research code that this follows is reproduced by `mask_updates=False`, which masks only in
    `apply_gradients`, and `freeze_step=True`, which never advances the bias correction.
    """

    def __init__(
        self,
        variables: Variables,
        learning_rate: Live = 0.001,
        *,
        masks: Mapping[str, Any] | None = None,
        mask_updates: bool = True,
        freeze_step: bool = False,
    ) -> None:
        self._variables = collect("variables", variables)
        if not self._variables:
            raise ValueError(f"variables must hold at least one tensor, got {variables!r}")
        self._names = _distinct_names(self._variables)
        self._masks = _match(masks or {}, self._variables)
        self._adam = _ClippedAdam(learning_rate, frozen=flag("freeze_step", freeze_step))
        assert self._adam._fused is not None
        self._fused = self._adam._fused
        self._fused.param_groups[0].update(
            params=list(self._variables), param_names=list(self._names)
        )
        if flag("mask_updates", mask_updates):
            for variable, mask in self._masks.items():
                self._fused.set_mask(variable, mask)
        self._adam._attach(self._variables)
        self._last_pairs: list[Pair] = []

    @property
    def variables(self) -> list[Tensor]:
        """The variables that it updates."""
        return list(self._variables)

    @property
    def m(self) -> dict[str, Tensor]:
        """The live first moments, by the variables' names."""
        return self._live_slots(0)

    @property
    def v(self) -> dict[str, Tensor]:
        """The live second moments, by the variables' names."""
        return self._live_slots(1)

    @property
    def delta_grads(self) -> dict[str, Tensor]:
        """The live last updates, by the variables' names."""
        return self._live_slots(2)

    @property
    def t(self) -> int:
        """The number of updates so far, which the bias correction goes by. It can be set."""
        return state_of(self._fused).counts.updates

    @t.setter
    def t(self, value: int) -> None:
        state_of(self._fused).counts.updates = integer("t", value)

    @property
    def learning_rate(self) -> Live:
        """The rate as it was given. It can be set."""
        rate: Live = self._adam._live.get("lr", self._fused.param_groups[0]["lr"])
        return rate

    @learning_rate.setter
    def learning_rate(self, value: Live) -> None:
        self._adam._live["lr"] = value  # which is read and checked at each step

    def compute_gradients(self, loss: Loss) -> None:
        """Make one whole update, in spite of the name."""
        pairs = self._adam.compute_gradients(loss, self._variables)
        self._adam.apply_gradients(pairs)
        self._last_pairs = pairs

    def optimize(self, loss: Loss) -> None:
        """Make one whole update."""
        self.compute_gradients(loss)

    @torch.no_grad()
    def apply_gradients(self, pairs: Iterable[Pair]) -> None:
        """Add each (delta, variable) pair's delta, masked, to its variable."""
        deltas = by_variable(pairs)
        for variable, delta in deltas.items():
            if delta.shape != variable.shape:
                raise ValueError(
                    f"A delta has shape {tuple(delta.shape)}, but its variable "
                    f"{name_of(variable)!r} has {tuple(variable.shape)}"
                )
        for variable, delta in deltas.items():
            mask = self._masks.get(variable)
            variable += delta if mask is None else (delta.to_dense() * mask).where(mask != 0, 0)

    def reset_params(self) -> None:
        """Zero the moments, the last updates and the step count."""
        self._fused.reset_state()

    def return_delta_grads(self) -> dict[str, Tensor]:
        """A copy of each variable's last update, by name."""
        return dict(zip(self._names, map(self._fused.last_update, self._variables), strict=True))

    def return_means(self) -> dict[str, Tensor]:
        """A copy of each variable's first moment, by name."""
        means = {}
        for name, variable in zip(self._names, self._variables, strict=True):
            mean = self._adam.get_slot(variable, "m")
            means[name] = torch.zeros_like(variable) if mean is None else mean.clone()
        return means

    def return_grads_and_vars(self) -> list[Pair]:
        """The (gradient, variable) pairs of the last update."""
        return list(self._last_pairs)

    def _live_slots(self, place: int) -> dict[str, Tensor]:
        slots = {}
        for name, variable in zip(self._names, self._variables, strict=True):
            if self._adam._kept(variable) is None:
                self._adam._keep(variable, [torch.zeros_like(variable) for _ in range(3)])
            slots[name] = (self._adam._kept(variable) or [])[place]
        return slots


class _ClippedAdam(AdamLike):
    def __init__(self, learning_rate: Live, *, frozen: bool) -> None:
        super().__init__(False, "AdamOpt")
        self._frozen = frozen
        options = dict(convention="tensorflow", update_clip_norm=1.0, track_updates=True)
        self._wrap(optim.Adam, lr=learning_rate, **options)

    def _slots_in_use(self) -> dict[str, str]:
        return {**self._slot_keys, "delta": LAST_UPDATE}

    def _step(self) -> int | None:
        return 1 if self._frozen else None


def _distinct_names(variables: list[Tensor]) -> list[str]:
    """Unnamed variables are Variable, Variable_1 and so on, as in TensorFlow."""
    names: list[str] = []
    for variable in variables:
        name = base = name_of(variable) or "Variable"
        repeats = 0
        while name in names:
            repeats += 1
            name = f"{base}_{repeats}"
        names.append(name)
    return names


def _match(masks: Mapping[str, Any], variables: list[Tensor]) -> dict[Tensor, Tensor]:
    matched: dict[Tensor, Tensor] = {}
    for pattern, mask in zip(compiled_patterns("masks", masks), masks.values(), strict=True):
        names = {variable: required_name(variable, "masks") for variable in variables}
        found = [variable for variable in variables if pattern.search(names[variable])]
        if not found:
            known = ", ".join(names.values())
            warnings.warn(f"The mask {pattern.pattern!r} matches none of: {known}", stacklevel=3)
        for variable in found:
            if variable not in matched:
                matched[variable] = checked_mask(mask, variable, repr(names[variable])).real
    return matched
