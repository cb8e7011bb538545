"""Adam's count of updates t, which TensorFlow's files hold as beta1 and beta2 to the t + 1."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from stepwell.optim._interface import state_of
from stepwell.optim._named_slots import DeferredRestore, SlotOwner, attach
from stepwell.porting._slots import updates_from
from stepwell.v1._optimizers.base import Optimizer, _read

POWERS = ["beta1_power", "beta2_power"]
EXACT_COUNT = "/updates"  # follows the first name, where the powers no longer tell t


class AdamLike(Optimizer):
    """An optimizer with Adam's slots, and its one count of updates for all variables."""

    _slot_keys: ClassVar[dict[str, str]] = {"m": "exp_avg", "v": "exp_avg_sq"}

    def _betas(self) -> Sequence[float]:
        assert self._fused is not None
        betas: Sequence[float] = self._fused.param_groups[0]["betas"]
        return _read(self._live["betas"]) if "betas" in self._live else betas

    def _has_slots(self) -> bool:
        return any(map(self._kept, self._known_variables()))

    def _counters(self) -> tuple[list[Tensor], dict[str, Tensor]]:
        """TensorFlow's two powers, and the exact count where they would not give it back."""
        assert self._fused is not None
        updates, betas = state_of(self._fused).counts.updates, self._betas()
        powers = powers_at(updates, betas)
        if "betas" not in self._live and count_from(powers, betas) == updates:
            return powers, {}
        return powers, {EXACT_COUNT: torch.tensor(updates, device="cpu")}

    def _set_count(self, powers: Sequence[Tensor], exact: Tensor | None, guess: int = 0) -> None:
        assert self._fused is not None
        if exact is None and powers:
            guess = count_from(powers, self._betas(), guess)
        state_of(self._fused).counts.updates = guess if exact is None else int(exact)

    def _take_count(
        self, common: DeferredRestore, owners: Sequence[SlotOwner], *, use: bool = True
    ) -> None:
        """Take the count from a deferred restore whose slots this optimizer took."""
        peers = [each for each in owners if isinstance(each, AdamLike)]
        keys = common.find(self, POWERS, peers if self in peers else [*peers, self])
        powers = common.take(self, keys) if keys else []
        exact = common.waiting.pop(keys[0] + EXACT_COUNT, None) if keys else None
        if use:
            self._set_count(powers, exact, common.step)

    def _attach(self, variables: Iterable[Tensor]) -> None:
        variables = [each for each in variables if not self._kept(each)]
        fresh = bool(variables) and not self._has_slots()  # or the count has gone on since
        for index, (common, owners) in enumerate(attach(self, variables).items()):
            self._take_count(common, owners, use=fresh and not index)


def powers_at(updates: int, betas: Sequence[float]) -> list[Tensor]:
    """The beta powers, which are float32 whatever the variables are, as are their betas."""
    values = (float(np.float32(beta)) ** (updates + 1) for beta in betas)
    return [torch.tensor(value, dtype=torch.float32, device="cpu") for value in values]


def count_from(powers: Sequence[Tensor], betas: Sequence[float], step: int = 0) -> int:
    """The global `step` helps where the powers have underflowed, or a beta has been changed."""
    values = [float(power) for power in powers]
    if (updates := updates_from(values, betas, step)) is not None:
        return updates
    alone = [updates_from([value], [beta], step) for value, beta in zip(values, betas, strict=True)]
    return step if step in alone else alone[1] or alone[0] or step
