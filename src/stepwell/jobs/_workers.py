"""A job's [cluster], and this process's part in it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from stepwell._arguments import integer, number
from stepwell.data._parts import Parts
from stepwell.errors import ClusterError
from stepwell.jobs import _code, _schema
from stepwell.jobs._logging import log_line
from stepwell.jobs._problems import Problems

if TYPE_CHECKING:
    from stepwell.distributed import Server
    from stepwell.distributed._launch.placement import Place

_SIGNS_OF_A_CLUSTER = ("WORLD_SIZE", "TF_CONFIG", "SLURM_STEP_NUM_TASKS")


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    settings: _schema.Cluster
    units: list[type[Module]]


def configure(settings: _schema.Cluster, problems: Problems) -> ClusterConfig:
    with problems.catching("cluster.timeout"):
        number("timeout", settings.timeout, above=0)
    if settings.aggregate is not None:
        with problems.catching("cluster.aggregate"):
            integer("aggregate", settings.aggregate, at_least=1)
    if settings.units and settings.strategy != "shard":
        problems.add("cluster.units", 'this goes with strategy = "shard"')
    if settings.overlap and settings.strategy != "replicate":
        problems.add("cluster.overlap", 'this goes with strategy = "replicate"')
    units = []
    for at, reference in enumerate(settings.units):
        found = _code.find(reference, key := f"cluster.units.{at}", problems)
        if isinstance(found, type) and issubclass(found, Module):
            units.append(found)
        elif found is not None:
            problems.add(key, f"{reference} is no subclass of torch.nn.Module")
    return ClusterConfig(settings, units)


@dataclasses.dataclass(frozen=True)
class Worker:
    """One of the processes that train. By default it is the only one."""

    rank: int = 0
    count: int = 1
    place: Place | None = None  # where there are parameter servers

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def is_in_step(self) -> bool:
        """Whether it is one of several that make every step, save and evaluation together."""
        return self.count > 1 and self.place is None

    @property
    def only_trains(self) -> bool:
        """Whether it only sends gradients to servers, and leaves all else to the chief."""
        return self.place is not None and not self.is_chief

    def join(self, cluster: ClusterConfig, device: torch.device) -> None:
        if self.is_in_step:
            from stepwell.distributed import init

            init(
                timeout=cluster.settings.timeout, backend=None if device.type == "cuda" else "gloo"
            )

    def share_of(self, data: Any, cluster: ClusterConfig) -> Any:
        if self.count == 1:
            return data
        from stepwell.distributed._data.splitting import part_of

        Parts(data).assume_rank(self.rank, self.count)
        return part_of(data, self.rank, self.count) if cluster.settings.split_data else data

    def shards(self, cluster: ClusterConfig) -> bool:
        return self.is_in_step and cluster.settings.strategy == "shard"

    def shard(self, model: Module, cluster: ClusterConfig, device: torch.device) -> None:
        if cluster.settings.strategy != "shard":
            return
        if self.place is not None:
            raise ValueError('strategy = "shard" does not go with parameter servers')
        from stepwell.distributed._gradients.fsdp import mesh_on, shard

        shard(model, units=cluster.units, mesh=mesh_on(device.type) if self.is_in_step else None)

    def connect(self, model: Module, optimizer: Any, cluster: ClusterConfig) -> Module:
        """What to call in a step: `model`, or its wrapper."""
        settings = cluster.settings
        if self.place is not None:
            from stepwell.distributed import use_servers

            options: dict[str, Any] = dict(aggregate=settings.aggregate, timeout=settings.timeout)
            use_servers(server_at(self.place), model, optimizer, **options)
        elif self.is_in_step and settings.aggregate not in (None, self.count):
            log_line("cluster.aggregate: this has no effect without parameter servers")
        if self.is_in_step and settings.overlap:
            from stepwell.distributed import replicate

            return replicate(model)
        return model

    def in_a_step(self, cluster: ClusterConfig) -> int:
        """How many workers' gradients make one step."""
        return self.count if self.place is None else cluster.settings.aggregate or 1

    def longest(self, batches: int | None) -> int | None:
        """The most batches that any of the workers that are in step has in an epoch."""
        if not self.is_in_step:
            return batches
        from stepwell.distributed._control_group import control_group

        lengths = control_group("calls").gather("the other workers' data", batches)
        return None if None in lengths else max(lengths)


def from_environment() -> Worker | Place:
    """This process, as whatever started it says. A Place is of a task that does not train."""
    if not any(map(os.environ.get, _SIGNS_OF_A_CLUSTER)):
        return Worker()
    from stepwell.distributed._launch import environment, placement

    with _as_cluster_error():
        place = None if os.environ.get("WORLD_SIZE") else placement.from_tf_config()
        if place is not None and place.job not in placement.TRAINING_JOBS:
            return place
        if place is not None and "ps" in place.cluster.jobs and place.cluster.num_tasks("ps"):
            tasks = placement.trainers(place.cluster)
            return Worker(tasks.index((place.job, place.task)), len(tasks), place)
        info = environment.find(None, None, None)
    return Worker() if info is None else Worker(info.rank, info.size)


def server_at(place: Place) -> Server:
    from stepwell.distributed import Server

    with _as_cluster_error():
        return Server(place.cluster, job_name=place.job, task_index=place.task)


@contextlib.contextmanager
def _as_cluster_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ClusterError(str(error)) from None
