"""Notices updates that a session's checkpoints would leave out."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer as TorchOptimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from stepwell._variables import name_of
from stepwell.errors import CheckpointError
from stepwell.optim._interface import state_of
from stepwell.optim._named_slots import slot_owners
from stepwell.v1._optimizers.base import Optimizer
from stepwell.v1._saving.saver import Saver


class Coverage:
    """A variable is covered if any of `savers` has it."""

    def __init__(self, savers: Sequence[Saver]) -> None:
        self._savers = savers
        self._covered: set[Tensor] = set()
        self._warned: set[type] = set()
        self.unsafe_to_save = False  # whether the last block failed after an update

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Check each optimizer that steps in the block, before any hook can save the result."""
        before, thread = steps_made(), threading.get_ident()
        stepped: list[TorchOptimizer] = []

        def note(optimizer: TorchOptimizer, *_: Any) -> None:
            if threading.get_ident() == thread:
                stepped.append(optimizer)

        try:
            with register_optimizer_step_post_hook(note):
                yield
        finally:
            moved = stepped_since(before)
            self.unsafe_to_save = bool(moved or stepped)
        for optimizer in moved:
            self._check(optimizer.get_name(), list(optimizer._known_variables()))
        for other in stepped:
            params = [param for group in other.param_groups for param in group["params"]]
            self._check(type(other).__name__, [each for each in params if each.requires_grad])
            self._check_state(other)
        self.unsafe_to_save = False

    def _uncovered(self, tensors: list[Tensor]) -> list[Tensor]:
        left = new = [tensor for tensor in tensors if tensor not in self._covered]
        for saver in self._savers:
            left = left and saver._uncovered(left)
        self._covered.update(set(new) - set(left))
        return left

    def _check(self, optimizer: str, variables: list[Tensor]) -> None:
        if left := self._uncovered(variables):
            names = (name_of(each) or f"one of shape {tuple(each.shape)}" for each in left[:8])
            raise CheckpointError(
                f"{optimizer} updates variables that this session does not save: "
                f"{', '.join(dict.fromkeys(names))}. Give them to the saver too, as in "
                "Saver({'model': model, 'other': other})."
            )

    def _check_state(self, optimizer: TorchOptimizer) -> None:
        if (kind := type(optimizer)) in self._warned:
            return
        state = (value for slots in optimizer.state.values() for value in slots.values())
        if self._uncovered([each for each in state if isinstance(each, Tensor) and each.ndim]):
            self._warned.add(kind)
            warnings.warn(
                f"A Saver leaves out the state of {kind.__module__}.{kind.__name__}, which starts "
                "afresh after a restart. Use one of stepwell.v1's optimizers, or stepwell.Session.",
                stacklevel=2,
            )


def stepped_since(before: dict[Optimizer, int]) -> list[Optimizer]:
    return [each for each, steps in steps_made().items() if steps != before.get(each, 0)]


def steps_made() -> dict[Optimizer, int]:
    return {
        each: each._own_state().steps if each._fused is None else state_of(each._fused).counts.steps
        for each in slot_owners()
        if isinstance(each, Optimizer)
    }
