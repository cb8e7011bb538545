"""Has one of tf.train's optimizers work on the parameter servers. Sessions are built on this."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Self

from torch import Tensor
from torch.nn import Module

from stepwell._variables import Variables, collect, name_of
from stepwell.distributed._launch.placement import trainers
from stepwell.distributed._servers.replica import new_replica
from stepwell.distributed._servers.server import server_at
from stepwell.distributed._servers.service import JOB
from stepwell.optim._named_slots import slot_owners
from stepwell.v1._global_step import get_global_step
from stepwell.v1._optimizers.base import Optimizer, Pair
from stepwell.v1._optimizers.sync_replicas import SyncReplicasOptimizer, wrapper_of
from stepwell.v1._saving.gathering import connections
from stepwell.v1._sessions.placement import Placement, current_placement


def has_servers(master: str | None) -> bool:
    """Whether a session with this `master` needs a `Connection`."""
    return bool(master) and JOB in server_at(master or "")._place.cluster.jobs


class Connection:
    """A session's link to its servers. After any `RecoverableError`, call `prepare` again."""

    def __init__(
        self,
        master: str,
        variables: Variables,
        optimizer: Optimizer | None,
        is_chief: bool,
        restore: Callable[[], object] | None,
        timeout: float,
        setter: Placement | None = None,
    ) -> None:
        place, self._restore = server_at(master)._place, restore
        if is_chief != place.is_chief:
            raise ValueError(
                f"is_chief is {is_chief} on {place.job} {place.task}, but the chief is the task "
                "'chief', or without one the first worker"
            )
        self._variables = collect("variables", variables)
        optimizer = optimizer or _only_optimizer(self._variables)
        sync = optimizer if isinstance(optimizer, SyncReplicasOptimizer) else wrapper_of(optimizer)
        self._sync, self._optimizer = sync, sync._opt if sync else optimizer
        if (fused := self._optimizer._fused) is None:
            raise TypeError(f"Servers cannot run {type(self._optimizer).__name__}: it has no rule")
        if sync is not None:
            sync._check_workers(len(trainers(place.cluster)))
        servers = place.cluster.num_tasks(JOB)
        chooser = setter or current_placement() or Placement(servers, None)
        if chooser._tasks != servers:
            raise ValueError(f"ps_tasks is {chooser._tasks}, but the cluster has {servers} servers")
        group = fused.param_groups[0]
        known = set(group["params"])
        new = [variable for variable in self._variables if variable not in known]
        group["params"] += new
        group["param_names"] += map(name_of, new)
        self._replica = new_replica(
            place,
            variables if isinstance(variables, Module) else None,
            fused,
            sync._replicas_to_aggregate if sync else None,
            lambda _, variable: chooser._task_of(variable),
            timeout,
            row_means=True,
            by_rows=sync is None or sync._variable_averages is None,  # which reads whole tables
        )
        self._link, self._attachment = self._replica._link, contextlib.ExitStack()

    def __enter__(self) -> Self:
        self.prepare()
        connections.append(self)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """After an error the others go on waiting for this worker, which may be restarted."""
        connections.remove(self)
        with self._attachment:
            if error_type is None:
                self.gather()
                self._link.leave(release=False)

    def prepare(self) -> None:
        """As the chief, restore and load the servers. Otherwise wait for that."""
        self._attachment.close()
        if self._replica.is_chief:
            if self._restore is not None:
                self._restore()
            self._optimizer._attach(self._variables)
            step = get_global_step()
            self._link.lead(0 if step is None else int(step), {})
        else:
            self._link.follow()
        self._show_step(get_global_step())
        self._attachment.enter_context(self._replica._attached())
        vars(self._optimizer)["apply_gradients"] = self._apply_gradients
        self._attachment.callback(vars(self._optimizer).pop, "apply_gradients")

    def gather(self) -> None:
        """Fetch whole tables, slots and the global step, all as of one step, as a saver needs."""
        with self._replica._guarded():
            self._link.catch_up()
        self._show_step(get_global_step())

    def _apply_gradients(
        self,
        grads_and_vars: Iterable[Pair],
        global_step: Tensor | None = None,
        name: str | None = None,
    ) -> None:
        before = self._link.step
        if isinstance(global_step, Tensor) and global_step.numel() == 1 and global_step > before:
            raise ValueError(
                f"global_step is {int(global_step)}, but the servers are at step {before}. They "
                "start from get_or_create_global_step(), as it is when the chief connects."
            )
        type(self._optimizer).apply_gradients(self._optimizer, grads_and_vars, global_step, name)
        self._show_step(global_step)
        if self._sync is not None and self._replica.is_chief and self._link.step > before:
            self._sync._average()

    def _show_step(self, global_step: Tensor | None) -> None:
        if global_step is not None:
            global_step.fill_(self._link.step)


def _only_optimizer(variables: list[Tensor]) -> Optimizer:
    covered = set(variables)
    found = [
        each
        for each in slot_owners()
        if isinstance(each, Optimizer)
        and (not (known := each._known_variables()) or not covered.isdisjoint(known))
    ]
    if len(found) != 1:
        raise ValueError(
            f"Parameter servers run one optimizer, made before the session, but there are "
            f"{len(found)}: {[each.get_name() for each in found]}"
        )
    return found[0]
