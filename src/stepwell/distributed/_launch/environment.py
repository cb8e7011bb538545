"""Reads a process's rank, and where the ranks meet, from whatever started it."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from stepwell.distributed._launch import placement

_LOOPBACK = "127.0.0.1"


class RankInfo(NamedTuple):
    """This process's place among the ranks, and the address of their store."""

    rank: int
    size: int
    local_rank: int  # among the ranks of this machine
    host: str  # of the store
    port: int
    hosts: Sequence[str]  # any that show which network to use, the most telling first
    names: Sequence[str] = ()  # by rank, where more is known than the number
    launcher_has_store: bool = False


def find(cluster: Any, job: str | None, task: int | None) -> RankInfo | None:
    """This process's rank, or None if it trains alone."""
    if cluster is not None:
        return _in_cluster(placement.place_in(cluster, job, task))
    # torchrun comes first, since it may itself be one task of SLURM or of TF_CONFIG.
    if job is None and task is None and os.environ.get("WORLD_SIZE"):
        return _under_srun() if _is_exported_for_srun() else _under_torchrun()
    if (place := placement.from_tf_config(job, task)) is not None:
        return _in_cluster(place)
    if job is not None or task is not None:
        raise ValueError("job= and task= need a cluster: pass one, or set TF_CONFIG")
    return _under_srun()


def launcher_has_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _is_exported_for_srun() -> bool:
    """Whether WORLD_SIZE comes from a batch script, which cannot give each task its own RANK."""
    tasks = _number("SLURM_STEP_NUM_TASKS", 1)
    if tasks == 1 or "TORCHELASTIC_RESTART_COUNT" in os.environ:
        return False
    if (size := _number("WORLD_SIZE")) not in (1, tasks) and not os.environ.get("RANK"):
        raise ValueError(
            f"WORLD_SIZE is {size}, but srun started {tasks} tasks, and RANK is not set. Start one "
            "task for each rank, or run torchrun in each task."
        )
    # RANK=$SLURM_PROCID in the script is 0 for all.
    return size == tasks and _number("RANK", 0) in (0, _number("SLURM_PROCID", 0))


def _in_cluster(place: placement.Place) -> RankInfo | None:
    cluster = place.cluster
    if "ps" in cluster.jobs and cluster.num_tasks("ps"):
        raise ValueError(
            "This cluster has 'ps' tasks, but init() is for synchronous training among workers. "
            "For parameter servers, start a stepwell.distributed.Server in each task instead."
        )
    if place.job == "evaluator":
        return None
    tasks = placement.trainers(cluster)
    if others := [job for job in cluster.jobs if job not in placement.JOBS]:
        if len(cluster.jobs) > 1:
            raise ValueError(
                f"init() does not know what job {others[0]!r} does. Where there are several jobs, "
                "name them 'chief', 'worker' and 'evaluator'."
            )
        tasks = [(place.job, task) for task in cluster.task_indices(place.job)]
    for job in dict(tasks):
        if None in (addresses := cluster.job_tasks(job)):
            raise ValueError(
                f"Job {job!r} lacks task {addresses.index(None)}. Synchronous training needs the "
                "whole cluster listed in every process."
            )
    if len(tasks) == 1:
        return None
    addresses = [cluster.task_address(*each) for each in tasks]
    hosts, ports = zip(*(placement.host_and_port(str(each)) for each in addresses), strict=True)
    if ports[0] == 0:
        raise ValueError(f"The others cannot find the chief at {addresses[0]!r}: give it a port")
    rank = tasks.index((place.job, place.task))
    return RankInfo(
        rank,
        len(tasks),
        _number("LOCAL_RANK", hosts[:rank].count(hosts[rank])),
        hosts[0],
        ports[0],
        hosts=list(dict.fromkeys([hosts[rank], *hosts])),
        names=[f"{job} {task} at {at}" for (job, task), at in zip(tasks, addresses, strict=True)],
    )


def _under_torchrun() -> RankInfo | None:
    if (size := _number("WORLD_SIZE")) == 1:
        return None
    rank = _number("RANK", below=size)
    host, port = _variable("MASTER_ADDR"), _number("MASTER_PORT", below=2**16)
    has_store = launcher_has_store()
    all_here = has_store and _number("LOCAL_WORLD_SIZE", 0) == size
    hosts = [_LOOPBACK if all_here else host]
    return RankInfo(rank, size, _number("LOCAL_RANK", rank), host, port, hosts, (), has_store)


def _under_srun() -> RankInfo | None:
    # A batch script has SLURM_NTASKS too, and `srun --pty` gives its terminal to one task alone.
    size = _number("SLURM_STEP_NUM_TASKS", 1)
    if size == 1 or "SLURM_PTY_PORT" in os.environ:
        return None
    nodes = expand_nodes(_variable("SLURM_STEP_NODELIST"))
    hosts = nodes[:2] if len(nodes) > 1 else [_LOOPBACK]
    host = os.environ.get("MASTER_ADDR") or hosts[0]
    # Steps that share a node get different ports, below those that Linux hands out itself.
    step = _number("SLURM_JOB_ID") * 37 + _number("SLURM_STEP_ID", 0)
    port = _number("MASTER_PORT", 20_000 + step % 10_000, below=2**16)
    rank = _number("SLURM_PROCID", below=size)
    return RankInfo(rank, size, _number("SLURM_LOCALID", 0), host, port, [host, *hosts])


def expand_nodes(nodes: str) -> list[str]:
    """SLURM's "a[08-09,12],b" is a08, a09, a12 and b."""
    names = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodes):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_expand_ranges(part) if n % 2 else [part] for n, part in enumerate(parts)]
        names += ["".join(each) for each in itertools.product(*choices)]
    return names


def _expand_ranges(ranges: str) -> list[str]:
    bounds = [each.split("-") for each in ranges.split(",")]
    return [str(n).zfill(len(b[0])) for b in bounds for n in range(int(b[0]), int(b[-1]) + 1)]


def _variable(name: str) -> str:
    if not (text := os.environ.get(name, "").strip()):
        raise ValueError(
            f"The environment describes a run of several processes, but {name} is not set"
        )
    return text


def _number(name: str, default: int | None = None, *, below: int | None = None) -> int:
    if default is not None and not os.environ.get(name):
        return default
    text = _variable(name)
    if not text.isdecimal() or (below is not None and int(text) >= below):
        limit = "" if below is None else f" below {below}"
        raise ValueError(f"The variable {name} must be a whole number{limit}, got {text!r}")
    return int(text)
