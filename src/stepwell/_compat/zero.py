"""Tells whether torch's `ZeroRedundancyOptimizer` is calling an optimizer that it wraps.

It gives the wrapped optimizer no sign of that, so it is found on the stack.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any


def calling_wrapper() -> Any:
    """The `ZeroRedundancyOptimizer` of which a method is on the stack, or None."""
    kind = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    frame: FrameType | None = sys._getframe() if kind else None
    while kind and frame is not None:
        is_its_code = frame.f_globals.get("__name__") == kind.__module__
        if is_its_code and isinstance(wrapper := frame.f_locals.get("self"), kind):
            return wrapper
        frame = frame.f_back
    return None
