"""Which parameter server holds each variable."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepwell._arguments import integer
from stepwell._variables import name_of
from stepwell.distributed._servers.service import JOB
from stepwell.v1._default_graph import default_graph

Strategy = Callable[[Any], int]
VARIABLE_OP = "VariableV2"
placements = WeakIdKeyDictionary()  # by graph: the last one made


class Placement:
    """Assigns each variable to a server's task, once and for good."""

    def __init__(self, tasks: int, ps_strategy: Strategy | str | None, device: str = "") -> None:
        self._tasks, self._device = tasks, device
        self._chosen = WeakIdKeyDictionary()
        self._turns, self._loads = itertools.cycle(range(tasks)), [0] * tasks
        if ps_strategy is None or ps_strategy == "by_size":
            ps_strategy = self._lightest if ps_strategy else lambda _: next(self._turns)
        if not callable(ps_strategy):
            raise TypeError(f'ps_strategy must be callable, "by_size" or None, got {ps_strategy!r}')
        self._strategy = ps_strategy

    def __call__(self, variable: Tensor) -> str:
        return f"/job:{JOB}/task:{self._task_of(variable)}{self._device}"

    def _task_of(self, variable: Tensor) -> int:
        if not isinstance(variable, Tensor):
            raise TypeError(f"A device setter places tensors, got {variable!r}")
        if variable not in self._chosen:
            # As much of TensorFlow's operation as strategies read.
            op = types.SimpleNamespace(
                name=name_of(variable) or "Variable",
                type=VARIABLE_OP,
                device="",
                outputs=[variable],
            )
            task = integer("The task that ps_strategy chose", self._strategy(op))
            if task >= self._tasks:
                raise ValueError(f"ps_strategy chose task {task}, but there are {self._tasks}")
            self._chosen[variable] = task
        chosen: int = self._chosen[variable]
        return chosen

    def _lightest(self, op: Any) -> int:
        task = self._loads.index(min(self._loads))
        self._loads[task] += op.outputs[0].nbytes
        return task


def current_placement() -> Placement | None:
    placement: Placement | None = placements.get(default_graph())
    return placement
