"""What torch knows about a process group but does not publish, and the wording of its failures."""

from __future__ import annotations

import re
import sys
from typing import Any

import torch
import torch.distributed as dist

# torch's type stubs lack most of a store's methods.
c10d: Any = dist
Store = Any

# gloo's failures are plain RuntimeErrors, which begin with the place in its source.
_FROM_A_TRANSPORT = re.compile(r"gloo[/\\][\w/\\]+\.(cc|h)\b|Gloo connectFullMesh|pair closure")
_TIMED_OUT = re.compile(r"time(d )?out", re.IGNORECASE)


def tcp_store(host: str, port: int, **options: Any) -> Store:
    """A `TCPStore`. By default that uses libuv, which torch's builds for Windows lack."""
    return c10d.TCPStore(host, port, use_libuv=sys.platform != "win32", **options)


def default_store() -> Store:
    """The store through which the default group was made."""
    return dist.distributed_c10d._get_default_store()


def default_timeout() -> float:
    """The seconds that a wait of the default group may take."""
    group: Any = dist.group.WORLD
    for device in () if group is None else group._device_types:
        if (options := getattr(group._get_backend(device), "options", None)) is not None:
            return float(options._timeout.total_seconds())
    return 600.0


def collective_count(group: Any) -> int:
    """How many calls this rank has made on a group, or 0 if that is unknown."""
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):  # its backend does not count them, or it is gone
        return 0


def sending_device() -> torch.device:
    """A device that the default group can send from: the CPU, if it has a backend for that."""
    return torch.device(dist.distributed_c10d._get_object_coll_device())


def is_communication_error(error: BaseException) -> bool:
    """Whether a store, a backend or gloo's transport raised `error`."""
    return isinstance(error, RuntimeError) and (
        isinstance(error, dist.DistError) or bool(_FROM_A_TRANSPORT.search(str(error)))
    )


def is_timeout(error: BaseException) -> bool:
    """Whether a communication error is the end of a wait, as opposed to a broken link."""
    return bool(_TIMED_OUT.search(str(error)))
