"""`replica_device_setter`: which parameter server holds each variable."""

from __future__ import annotations

import itertools
import re
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepwell._arguments import integer
from stepwell._variables import Variables, name_of
from stepwell.distributed._cluster import ClusterSpec
from stepwell.distributed._servers.service import JOB
from stepwell.v1._default_graph import default_graph

if TYPE_CHECKING:
    from stepwell.v1._optimizers.base import Optimizer
    from stepwell.v1._sessions.connection import Connection

Strategy = Callable[[Any], int]
_VARIABLE = "VariableV2"
_VARIABLE_OPS = {"Variable", _VARIABLE, "VarHandleOp"}
_setters = WeakIdKeyDictionary()  # by graph: the last one made


class DeviceSetter:
    """Call it with a variable for the name of its device. The first answer holds for good."""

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

    def connect(
        self,
        master: str,
        variables: Variables,
        optimizer: Optimizer | None = None,
        *,
        is_chief: bool = True,
        restore: Callable[[], object] | None = None,
        timeout: float = 600.0,
    ) -> Connection:
        """A `with` block in which `optimizer` updates `variables` on the servers.

        The chief calls `restore` and loads the servers, and the other workers wait for that.
        """
        from stepwell.v1._sessions.connection import Connection

        return Connection(master, variables, optimizer, is_chief, restore, timeout, self)

    def _task_of(self, variable: Tensor) -> int:
        if not isinstance(variable, Tensor):
            raise TypeError(f"A device setter places tensors, got {variable!r}")
        if variable not in self._chosen:
            # As much of TensorFlow's operation as strategies read.
            op = types.SimpleNamespace(
                name=name_of(variable) or "Variable", type=_VARIABLE, device="", outputs=[variable]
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


def replica_device_setter(
    ps_tasks: int = 0,
    ps_device: str = "/job:ps",
    worker_device: str = "/job:worker",
    merge_devices: bool = True,
    cluster: Any = None,
    ps_ops: Sequence[str] | None = None,
    ps_strategy: Strategy | str | None = None,
) -> DeviceSetter | None:
    """Place variables on the parameter servers, in turn. None if there are no servers.

    `ps_strategy` is "by_size", or a function from an operation (with `name`, and the variable as
    `outputs[0]`) to a task. `worker_device` and `merge_devices` change nothing.
    """
    found = re.search(r"/job:([^/]+)", ps_device)
    job = found[1] if found else None
    if cluster is not None:
        spec = ClusterSpec(cluster)
        ps_tasks = spec.num_tasks(job) if job is not None and job in spec.jobs else 0
    if not integer("ps_tasks", ps_tasks):
        return None
    if job != JOB:
        raise ValueError(f"ps_device must name the job {JOB!r}, got {ps_device!r}")
    if re.search("gpu", ps_device, re.IGNORECASE):
        raise ValueError(f"Servers keep variables on the CPU, but ps_device is {ps_device!r}")
    if ps_ops is not None and _VARIABLE_OPS.isdisjoint(ps_ops):
        raise ValueError(f"Servers hold only variables, but ps_ops has no {_VARIABLE!r}: {ps_ops}")
    cpu = re.search(r"cpu:(\d+)", ps_device, re.IGNORECASE)
    setter = DeviceSetter(int(ps_tasks), ps_strategy, f"/device:CPU:{cpu[1]}" if cpu else "")
    _setters[default_graph()] = setter
    return setter


def current_setter() -> DeviceSetter | None:
    setter: DeviceSetter | None = _setters.get(default_graph())
    return setter
