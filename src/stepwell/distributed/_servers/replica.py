"""Hands an optimizer's work to the servers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stepwell._arguments import choice, integer, number
from stepwell._compat.dtensor import is_distributed
from stepwell.data._parts import Parts
from stepwell.distributed._data.splitting import part_of
from stepwell.distributed._launch.placement import Place, trainers
from stepwell.distributed._servers.layout import SHADOWED, STRATEGIES, Layout, Placement, tables_in
from stepwell.distributed._servers.link import Link
from stepwell.distributed._servers.server import Server
from stepwell.distributed._servers.service import JOB
from stepwell.distributed._servers.wire import Interrupted
from stepwell.errors import StepwellError
from stepwell.optim import FusedOptimizer
from stepwell.optim._interface import StepInputs, parameters_in, state_of


class Replica:
    """This process among those that train, as `use_servers` returns it. The chief has rank 0."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._on_interruption: Callable[[Interrupted], object] | None = None
        self._whole = 0  # how many blocks are open in which the tables are all here

    @property
    def rank(self) -> int:
        """This worker's number, by which to share out the data."""
        return self._link.rank

    @property
    def size(self) -> int:
        """The number of workers, with the chief."""
        return len(self._link.config.workers)

    @property
    def is_chief(self) -> bool:
        """Whether this is the worker that restores, saves and logs."""
        return self.rank == 0

    @property
    def dropped_gradients(self) -> int:
        """How many of this worker's gradients came too late to be used."""
        return self._link.dropped

    def split(self, data: Any) -> Any:
        """This worker's part of `data`, as from `split`. To shuffle, seed all workers alike.

        Args:
            data: A DataLoader, or any other iterable of batches.
        """
        Parts(data).assume_rank(self.rank, self.size)
        return part_of(data, self.rank, self.size)

    @property
    def _is_attached(self) -> bool:
        return state_of(self._link.optimizer).remote_step is not None

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        """Within this block, steps and lookups go to the servers."""
        optimizer = self._link.optimizer
        state_of(optimizer).remote_step = self._step
        vars(optimizer).update(
            average_buffers=_refuse_buffers,
            averaged=self._averaged,
            last_update=self._last_update,
            reset_state=functools.partial(_refuse, "reset_state"),
            set_mask=functools.partial(_refuse, "set_mask"),
        )
        handles = [
            table.register_forward_pre_hook(_Lookup(self, index), with_kwargs=True)
            for index, table in self._link.layout.tables.items()
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
            state_of(optimizer).remote_step = None
            for name in SHADOWED:
                del vars(optimizer)[name]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Interrupted as error:
            self._link.report(error)
            if self._on_interruption is None:
                raise
            self._on_interruption(error)

    def _step(self, inputs: StepInputs) -> None:
        optimizer, known = self._link.optimizer, self._link.layout.params
        if self._whole:
            raise StepwellError("step() was called inside averaged(), which would undo it")
        if len(params := parameters_in(optimizer.param_groups)) != len(known):
            raise StepwellError(
                f"The optimizer has {len(params)} parameters, but the servers were given "
                f"{len(known)}. Add them all before training starts."
            )
        gradients = inputs.gradients
        if inputs.found_inf:  # GradScaler's scale is this worker's own
            return
        if (scale := inputs.grad_scale) is not None:
            gradients = [each if each is None else each / float(scale) for each in gradients]
        with self._guarded():
            self._link.push(gradients, inputs.step)

    @contextlib.contextmanager
    def _averaged(self) -> Iterator[None]:
        if not self._whole:
            with self._guarded():
                self._link.gather()
        self._whole += 1
        try:
            with FusedOptimizer.averaged(self._link.optimizer):
                yield
        finally:
            self._whole -= 1

    def _last_update(self, param: Tensor) -> Tensor:
        if not self._whole:
            with self._guarded():
                self._link.gather()
        return FusedOptimizer.last_update(self._link.optimizer, param)


class _Lookup:
    """Fetches a table's rows before they are read. A copy of the model fetches nothing."""

    def __init__(self, replica: Replica | None = None, index: int = 0) -> None:
        self._replica, self._index = replica, index

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (replica := self._replica) is not None and not replica._whole:
            with replica._guarded():
                replica._link.pull_rows(self._index, args[0] if args else kwargs["input"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lookup, ()


def use_servers(
    server: Server,
    model: nn.Module | Mapping[str, nn.Module],
    optimizer: FusedOptimizer,
    *,
    aggregate: int | None = None,
    placement: Placement = "by_size",
    timeout: float = 600.0,
) -> Replica:
    """Have the cluster's "ps" tasks make an optimizer's updates, in the `Session` that it joins.

    Args:
        server: This worker's own task.
        model: A module, or a dict of modules by name.
        optimizer: One of stepwell's optimizers. It must be the session's only one.
        aggregate: With None, training is asynchronous: each gradient is a step, however old its
            weights. With N, a step is the mean of the first N gradients of the current weights.
            Later ones are dropped, so workers beyond N stand in for slow ones.
        placement: "by_size" evens out the servers' bytes, and "round_robin" takes them in turn. A
            function of a parameter's name and the parameter may return a server's number instead.
        timeout: The seconds that any one wait may last. A server gets at least 10 to answer a call.

    Returns:
        This worker's place among the others.

    Raises:
        ValueError: If the cluster has no "ps" job, or `aggregate` exceeds the workers.

    Example:
        >>> server = sw.distributed.Server(cluster, job_name="worker", task_index=0)
        >>> replica = sw.distributed.use_servers(server, model, optimizer, aggregate=2)
        >>> data = replica.split(loader)
    """
    if not isinstance(server, Server):
        raise TypeError(f"server must be a stepwell.distributed.Server, got {server!r}")
    if isinstance(model, Mapping):
        model = nn.ModuleDict(model)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Module, or a dict of them by name; got {model!r}")
    replica = new_replica(server._place, model, optimizer, aggregate, placement, timeout)
    if aggregate is not None and aggregate > replica.size:
        raise ValueError(
            f"aggregate must be at most {replica.size}, the number of workers, got {aggregate!r}. "
            "For larger batches, use the Session's accumulate."
        )
    vars(optimizer)["_replica"] = replica  # until a session takes it
    return replica


def new_replica(
    place: Place,
    model: nn.Module | None,
    optimizer: FusedOptimizer,
    aggregate: int | None,
    placement: Placement,
    timeout: float,
    *,
    row_means: bool = False,
    by_rows: bool = True,
) -> Replica:
    cluster = place.cluster
    if JOB not in cluster.jobs or not cluster.num_tasks(JOB):
        raise ValueError(f"The cluster needs a job named {JOB!r}, but has {cluster.jobs}")
    if (place.job, place.task) not in trainers(cluster):
        raise ValueError(
            f"Only a task of the jobs 'chief' and 'worker' trains, but this is {place.job} "
            f"{place.task}. A parameter server calls server.join()."
        )
    if not isinstance(optimizer, FusedOptimizer):
        raise TypeError(f"Servers run only stepwell's optimizers, got {type(optimizer)}")
    if state_of(optimizer).options.gradient_noise:
        raise ValueError("Servers cannot add gradient_noise. Add noise on the workers.")
    if state_of(optimizer).buffer_averages.buffers:
        _refuse_buffers()
    if any(map(is_distributed, parameters_in(optimizer.param_groups))):
        raise ValueError("Servers cannot hold parameters that are already sharded as DTensors")
    if any(map(is_lazy, parameters_in(optimizer.param_groups))):
        raise ValueError("Servers need each parameter's shape. Call the lazy model once first.")
    if not callable(placement):
        choice("placement", placement, STRATEGIES)
    if aggregate is not None:
        aggregate = integer("aggregate", aggregate, at_least=1)
    timeout = number("timeout", timeout, above=0)
    model = nn.Module() if model is None else model
    tables = tables_in(model)
    layout = Layout(optimizer, model, tables if by_rows else {}, cluster.num_tasks(JOB), placement)
    layout.blueprint()  # to be refused now, on every worker
    return Replica(
        Link(place, optimizer, layout, aggregate=aggregate, timeout=timeout, row_means=row_means)
    )


def _refuse_buffers(*_: object, **__: object) -> NoReturn:
    raise ValueError("Servers cannot average buffers, which stay on the workers")


def _refuse(method: str, *_: object, **__: object) -> NoReturn:
    raise StepwellError(
        f"{method}() would not reach the servers. Call it before the session is entered, or in "
        "its init=."
    )
