"""Makes torch's default process group, however the processes were started."""

from __future__ import annotations

import atexit
import datetime
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from stepwell import _arguments
from stepwell.distributed._health import failure_detection
from stepwell.distributed._launch import environment, rendezvous
from stepwell.errors import ClusterError


def init(
    cluster: Any = None,
    *,
    job: str | None = None,
    task: int | None = None,
    backend: str | None = None,
    timeout: float = 600,
) -> None:
    """Join the other processes of a synchronous run, as torch's default process group.

    Without `cluster` they are found from torchrun's variables, TF_CONFIG or srun's variables, in
    that order. In a process that is alone, or that has a group already, this does nothing. Where
    there is CUDA, it makes this rank's GPU the current device, so call it before you move a model
    there.

    Args:
        cluster: A `ClusterSpec`, or a dict of addresses by job.
        job: This process's job in `cluster`.
        task: Its number within that job.
        backend: The name of one of torch's backends. By default CPU tensors travel by gloo, and
            CUDA tensors by NCCL if each rank has a GPU of its own.
        timeout: The seconds that any wait for another rank may take, here or later.

    Raises:
        ClusterError: If a rank does not arrive in time, or the ranks cannot connect.

    Example:
        >>> sw.distributed.init()
        >>> sw.distributed.rank(), sw.distributed.world_size()
        (0, 1)
    """
    timeout = _arguments.number("timeout", timeout, above=0)
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be a name such as 'gloo' or 'nccl', got {backend!r}")
    if _has_group() or (info := environment.find(cluster, job, task)) is None:
        return
    for name in (part.rpartition(":")[2] for part in (backend or "gloo").split(",")):
        if not (dist.is_available() and dist.is_backend_available(name)):
            raise ValueError(f"This build of torch has no distributed backend {name!r}")
    agreed = rendezvous.join(info, _choose_gpu(info.local_rank), timeout)
    if "nccl" in (backend or "") and not agreed.each_has_a_gpu:
        raise ClusterError(
            f"backend={backend!r} needs a GPU for each of the {info.size} ranks, but some share "
            "one or have none. Start fewer ranks on each machine, or leave backend out."
        )
    if backend is None:
        with_nccl = agreed.each_has_a_gpu and dist.is_nccl_available()
        backend = "cpu:gloo,cuda:nccl" if with_nccl else "gloo"
    # Only through the environment do groups that are made later follow too.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", agreed.interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={agreed.interface}")
    limit = datetime.timedelta(seconds=timeout)
    try:
        dist.init_process_group(
            backend, store=agreed.store, rank=info.rank, world_size=info.size, timeout=limit
        )
    except RuntimeError as error:
        raise ClusterError(
            f"All {info.size} ranks arrived, but rank {info.rank} could not connect to the others "
            f"through the interface {os.environ['GLOO_SOCKET_IFNAME']!r}. One may have ended, or "
            f"a firewall may be in the way; GLOO_SOCKET_IFNAME chooses another interface. {error}"
        ) from error
    atexit.register(_leave, weakref.ref(dist.group.WORLD), os.getpid())
    failure_detection.start_heartbeat()


def rank() -> int:
    """This process's number among the ranks, from 0. Without a process group it is 0."""
    return dist.get_rank() if _has_group() else 0


def world_size() -> int:
    """How many ranks there are. Without a process group it is 1."""
    return dist.get_world_size() if _has_group() else 1


def is_chief() -> bool:
    """Whether this is rank 0, the one that should print and write."""
    return rank() == 0


def joined_several() -> bool:
    """Whether there are several ranks. Under torchrun a session would join them, so this does."""
    if os.environ.get("TORCHELASTIC_RUN_ID"):
        init()
    return world_size() > 1


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _choose_gpu(local_rank: int) -> str | None:
    """Make this rank's GPU current, and return its UUID. A scheduler may have hidden the rest."""
    if not torch.cuda.is_available():
        return None
    index = local_rank % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return str(torch.cuda.get_device_properties(index).uuid)


def _leave(group: weakref.ref[Any], pid: int) -> None:
    # Under NCCL this waits for the other ranks, which may be waiting for a rank that has failed.
    is_ours = os.getpid() == pid and _has_group() and group() is dist.group.WORLD
    if is_ours and not failure_detection.has_failed():
        dist.destroy_process_group()
