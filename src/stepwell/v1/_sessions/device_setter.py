"""`replica_device_setter`, and the object that it returns."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from stepwell._arguments import integer
from stepwell._variables import Variables
from stepwell.distributed._cluster import ClusterSpec
from stepwell.distributed._servers.service import JOB
from stepwell.v1._default_graph import default_graph
from stepwell.v1._optimizers.base import Optimizer
from stepwell.v1._sessions.connection import Connection
from stepwell.v1._sessions.placement import VARIABLE_OP, Placement, Strategy, placements

_VARIABLE_OPS = {"Variable", VARIABLE_OP, "VarHandleOp"}


class DeviceSetter(Placement):
    """Call it with a variable for the name of its device. The first answer holds for good."""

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
        return Connection(master, variables, optimizer, is_chief, restore, timeout, self)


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
        raise ValueError(
            f"Servers hold only variables, but ps_ops has no {VARIABLE_OP!r}: {ps_ops}"
        )
    cpu = re.search(r"cpu:(\d+)", ps_device, re.IGNORECASE)
    setter = DeviceSetter(int(ps_tasks), ps_strategy, f"/device:CPU:{cpu[1]}" if cpu else "")
    placements[default_graph()] = setter
    return setter
