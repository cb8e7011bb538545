"""Works out which task of a cluster this process is, and which network it is on."""

from __future__ import annotations

import ipaddress
import json
import os
import socket
from typing import Any, NamedTuple

import psutil  # type: ignore[import-untyped, unused-ignore]

from stepwell import _arguments
from stepwell.distributed._cluster import ClusterSpec
from stepwell.errors import ClusterError

CHIEF_JOBS = ("chief", "master")  # "master" is the older name
TRAINING_JOBS = (*CHIEF_JOBS, "worker")
JOBS = (*TRAINING_JOBS, "ps", "evaluator")
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


class Place(NamedTuple):
    """One task of a cluster. An evaluator need not be listed in its cluster."""

    cluster: ClusterSpec
    job: str
    task: int

    @property
    def address(self) -> str:
        return self.cluster.task_address(self.job, self.task)

    @property
    def is_chief(self) -> bool:
        return trainers(self.cluster)[:1] == [(self.job, self.task)]


def trainers(cluster: ClusterSpec) -> list[tuple[str, int]]:
    """The job and index of each task that trains, in the order of their ranks: the chief first."""
    jobs = [job for job in TRAINING_JOBS if job in cluster.jobs]
    return [(job, task) for job in jobs for task in cluster.task_indices(job)]


def place_in(cluster: Any, job: str | None = None, task: int | None = None) -> Place:
    """Check `job` and `task`. Either may be None where the cluster leaves no choice."""
    spec = ClusterSpec(cluster)
    chiefs = [name for name, _ in trainers(spec) if name in CHIEF_JOBS]
    if len(chiefs) > 1:
        raise ValueError(f"A cluster can have one 'chief' or 'master' task, got {len(chiefs)}")
    if job is None:
        if len(spec.jobs) != 1:
            raise ValueError(f"Say which job this process belongs to: one of {spec.jobs}")
        job = spec.jobs[0]
    if job == "evaluator" and job not in spec.jobs:
        return Place(spec, job, _arguments.integer("task", 0 if task is None else task))
    if task is None:
        if len(indices := spec.task_indices(job)) != 1:
            raise ValueError(f"Say which task of job {job!r} this process is: one of {indices}")
        task = indices[0]
    place = Place(spec, job, _arguments.integer("task", task))
    host_and_port(place.address)
    return place


def from_tf_config(job: str | None = None, task: int | None = None) -> Place | None:
    """The place that TF_CONFIG gives, or None if it names no cluster. Arguments override it."""
    text = os.environ.get("TF_CONFIG", "").strip() or "{}"
    try:
        config = json.loads(text)
        if not isinstance(config, dict) or not isinstance(config.get("task", {}), dict):
            raise ValueError("It and its 'task' must be JSON objects")
        own = config.get("task", {})
        if not config.get("cluster"):
            if _index(own.get("index", 0)) != 0:
                raise ValueError("It gives a task's index, but no 'cluster'")
            return None
        cluster = config["cluster"]
        if isinstance(cluster, dict):
            cluster = {name: _indexed(tasks) for name, tasks in cluster.items()}
        place = place_in(
            cluster,
            own.get("type") if job is None else job,
            _index(own.get("index")) if task is None else task,
        )
        for name in place.cluster.jobs:
            _arguments.choice("A job's name", name, JOBS)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"TF_CONFIG cannot be used. {error}.\nIt is: {text}\nAn example: {_EXAMPLE}"
        ) from None
    return place


def _indexed(tasks: Any) -> Any:
    """JSON's keys are always strings."""
    return {_index(key): tasks[key] for key in tasks} if isinstance(tasks, dict) else tasks


def _index(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def host_and_port(address: str) -> tuple[str, int]:
    """Split "host:port" or "[::1]:port"."""
    host, _, port = address.removeprefix("grpc://").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise ValueError(f"A task's address must be 'host:port', got {address!r}")
    return host.strip("[]"), int(port)


def address_for(host: str) -> str:
    """This machine's IP address that is `host`, or from which `host` is reached."""
    try:
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        # IPv4 first, so that machines that order their answers differently still agree.
        family, kind, _, _, target = min(found, key=lambda each: each[0] != socket.AF_INET)
        if ipaddress.ip_address(target[0]).is_loopback:
            return str(target[0])
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # only asks the routing table: nothing is sent
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise ClusterError(f"This machine has no way to the host {host!r}: {error}") from None


def interface_for(host: str) -> str:
    """The name of the network interface that has the address `host`, or that leads to it."""
    own = ipaddress.ip_address(address_for(host).partition("%")[0])
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                address = ipaddress.ip_address(entry.address.partition("%")[0])
                if address == own or (address.is_loopback and own.is_loopback):
                    return str(name)
    raise ClusterError(f"No network interface has the address {own}, which leads to {host!r}")
