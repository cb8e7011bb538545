"""All that touches Triton or CUDA itself: loading kernels, launching them, and giving up."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import linecache
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell import _kernel_cache as cache
from stepwell.errors import StepwellError
from stepwell.kernels.cuda.abi import WARPS

# Tests put "cpu" here, and run the kernels in Triton's interpreter.
_DEVICE_TYPE = "cuda"
_given_up = False


class Unusable(Exception):
    """A kernel failed its first use. Nothing has changed, and a new plan will do without Triton."""


def serves(device: torch.device) -> bool:
    """Whether tensors on this device are for our kernels."""
    if device.type != _DEVICE_TYPE or _given_up:
        return False
    try:
        _options()
    except Exception as error:  # a broken installation raises all sorts
        give_up(f"Triton cannot be imported ({error})")
    return not _given_up


def give_up(reason: str) -> None:
    global _given_up
    warned, _given_up = _given_up, True
    if not warned:
        warnings.warn(
            f"stepwell's fused GPU kernels are off: {reason}. Steps use batched torch operations "
            "instead, which are slower and wait for the GPU at each norm.",
            RuntimeWarning,
            stacklevel=2,
        )


def refuse_capture() -> None:
    """A replay would repeat one step's settings, from a buffer that has since been given back."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise StepwellError(
            "step() cannot be captured in a CUDA graph. Capture the forward and backward passes, "
            "and call step() after each replay."
        )


@functools.cache
def load(source: str) -> Any:
    """The `kernel` in this source. Triton compiles it at its first launch, and caches that."""
    name = f"triton_{hashlib.sha256(source.encode()).hexdigest()}"
    if cache.read(name) is None:  # for whoever has to debug it
        cache.write(name, source.encode())
    # Triton asks `inspect` for the text. Served from memory, it needs no folder that works.
    linecache.cache[f"{name}.py"] = (len(source), None, source.splitlines(True), f"{name}.py")
    module: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"{name}.py", "exec", dont_inherit=True), module)
    if not isinstance(module["kernel"], module["triton"].JITFunction):
        # The interpreter would follow the tables' addresses in the host's memory, and crash.
        raise RuntimeError("TRITON_INTERPRET is set")
    return module["kernel"]


def launch(kernel: Any, programs: int, arguments: Sequence[Tensor]) -> None:
    """Queue the kernel on the current stream of its arguments' device."""
    with torch.cuda.device(arguments[0].device):
        kernel[(programs,)](*arguments, **_options())


def upload(target: Tensor, values: np.ndarray) -> Tensor:
    """Queue a copy into `target`. The caller may change `values` at once."""
    # torch's allocator lends a pinned block again only when the copy from it has finished.
    staged = torch.empty(len(values), dtype=target.dtype, device="cpu", pin_memory=target.is_cuda)
    staged.numpy()[:] = values
    return target.copy_(staged, non_blocking=True)


def current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


@contextlib.contextmanager
def waiting_allowed(device: torch.device) -> Iterator[None]:
    """Lifts `set_sync_debug_mode`, whose error would pass for a kernel's failure."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


@functools.cache
def _options() -> dict[str, Any]:
    """The compiler's options: no fused multiply-add, and no flushing of subnormal numbers."""
    importlib.import_module("stepwell.kernels.cuda.library")
    # The hash of the random bits wraps round, which TRITON_DEBUG would make a fatal assertion.
    options = {"num_warps": WARPS, "enable_fp_fusion": False, "sanitize_overflow": False}
    if torch.version.hip is None:
        known = importlib.import_module("triton.backends.nvidia.compiler").CUDAOptions
        if hasattr(known, "enable_reflect_ftz"):
            options["enable_reflect_ftz"] = False
    return options
