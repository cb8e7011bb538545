"""Runs a kernel on several threads at once.

A pool of our own would fight torch's, whose threads spin between operations. So kernels run on
torch's OpenMP threads where those can be reached, and on plain threads elsewhere.
"""

from __future__ import annotations

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from stepwell._compat.tensor_memory import c_function
from stepwell.kernels.cpu.compiler import Kernel
from stepwell.kernels.cpu.float_mode import in_callers_mode


def _find_openmp() -> Any:
    try:
        # Looked up through torch's own library, to get the very copy that torch uses.
        parallel = c_function("GOMP_parallel")
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


_openmp = _find_openmp()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="stepwell-kernel")


def _forget_threads() -> None:
    # A forked child has none of its parent's threads, and OpenMP would wait for them for ever.
    global _openmp
    _openmp = None
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def run(kernel: Kernel, argument: int, most_threads: int) -> None:
    """Call `kernel(argument)` on each of torch's threads, without the GIL, and wait for all."""
    if most_threads == 1 or (threads := torch.get_num_threads()) == 1:
        kernel(argument)
        return
    kernel, argument = in_callers_mode(kernel, argument)
    if _openmp is not None:
        # Always the whole team: asking for fewer makes OpenMP end the rest and start them again.
        _openmp(kernel, argument, threads, 0)
    else:
        helpers = [_pool().submit(kernel, argument) for _ in range(min(threads, most_threads) - 1)]
        try:
            kernel(argument)
        finally:
            wait(helpers)
