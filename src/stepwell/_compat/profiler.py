"""torch's profiler."""

import torch


def is_profiling() -> bool:
    """Whether a profiler is recording this thread."""
    return torch._C._autograd._profiler_enabled()
