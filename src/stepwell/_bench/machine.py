"""The device that is measured: which it is, what it is called, and how much it can hold."""

from __future__ import annotations

import contextlib
import gc
import platform
import re
from pathlib import Path

import torch

from stepwell.errors import StepwellError

CPU = torch.device("cpu")
# A container's limit and what it holds, in the two versions of Linux's control groups.
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def usable_device(name: str) -> torch.device:
    """The device called `name`. "auto" is the accelerator if there is one."""
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or CPU
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise StepwellError(
            f"The device {name!r} cannot be used ({reason}). Try 'auto' or 'cpu'."
        ) from None
    return torch.device(name)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def describe_machine(device: torch.device = CPU) -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = found[1] if found else platform.processor()
    host = f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    if device.type == "cpu":
        return host
    name = getattr(torch.get_device_module(device), "get_device_name", str)(device)
    return f"{name}, with {host}"


def free_memory(device: torch.device) -> int:
    """The device's free bytes, once what an earlier measurement left has been given back."""
    gc.collect()
    if device.type == "cpu":
        return _free_on_host()
    module = torch.get_device_module(device)
    module.empty_cache()
    if device.type == "mps":  # which shares the host's memory
        allowed: int = module.recommended_max_memory() - module.driver_allocated_memory()
        return min(allowed, _free_on_host())
    return torch.accelerator.get_memory_info(device)[0]


def _free_on_host() -> int:
    # Only here, since the GPU check runs with few packages.
    import psutil  # type: ignore[import-untyped, unused-ignore]

    free: int = psutil.virtual_memory().available
    for limit, statistics, key in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):  # no container, or no limit
            used = dict(map(str.split, (_CGROUP / statistics).read_text().splitlines()))
            free = min(free, int((_CGROUP / limit).read_text()) - int(used[key]))
    return free
