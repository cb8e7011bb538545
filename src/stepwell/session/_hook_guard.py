"""Keeps a failing hook's half-done work out of the checkpoint that is saved before its error."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stepwell._compat.dtensor import local_tensor
from stepwell._rng import state as rng

_SAMPLE = 64  # elements


class _Mark(NamedTuple):
    generators: rng.Snapshot
    weights: Tensor | None


class HookGuard:
    """Notes the global generators and a sample of the weights as a block of the program's begins.

    A sample finds the usual case, a hook that swaps all the weights for their averages, in
    microseconds. Copying them all would cost as much as a save.
    """

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._optimizers = list(optimizers)
        self._marks: list[_Mark] = []  # outermost first, since a hook may call another
        self._failed: _Mark | None = None

    def __enter__(self) -> None:
        self._marks.append(_Mark(rng.capture(), self._sample()))

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        mark = self._marks.pop()
        self._failed = mark if isinstance(error, Exception) else None

    def undo(self) -> bool:
        """Put the generators back after a failure. False if the weights were changed too."""
        mark, self._failed = self._failed, None
        if mark is None:
            return True
        rng.restore(rng.to_state(mark.generators))
        before, now = mark.weights, self._sample()
        return before is None or (now is not None and torch.equal(before, now.to(before)))

    def _sample(self) -> Tensor | None:
        """From the last trained parameter, as a rule an output layer's, which every step moves."""
        for group in (group for each in self._optimizers for group in reversed(each.param_groups)):
            for param in reversed(group["params"]):
                if param.requires_grad and not is_lazy(param) and param.layout == torch.strided:
                    local: Tensor = local_tensor(param)
                    return local.detach().flatten()[-_SAMPLE:].clone()
        return None
