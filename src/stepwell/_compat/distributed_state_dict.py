"""Tells whether `get_optimizer_state_dict` or one of its kin is calling an optimizer.

They need other behaviour from `step()` and `state_dict()` than any other caller does, and torch
offers no hook, so the caller is found on the stack.
"""

from __future__ import annotations

import importlib.util
import sys
import warnings
from types import FrameType

_PACKAGE = "torch.distributed.checkpoint"
_MODULE = f"{_PACKAGE}.state_dict"
# These public names stay on the stack, wherever in the package torch moves their code.
_ENTRY_POINTS = frozenset(
    {"get_state_dict", "set_state_dict", "get_optimizer_state_dict", "set_optimizer_state_dict"}
)


def is_calling() -> bool:
    """Whether one of torch's functions for distributed state dicts is on the stack."""
    if _PACKAGE not in sys.modules:
        return False
    in_package = False
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if str(module := frame.f_globals.get("__name__")).startswith(_PACKAGE):
            if module == _MODULE or frame.f_code.co_name in _ENTRY_POINTS:
                return True
            in_package = True
        frame = frame.f_back
    if in_package and _MODULE not in sys.modules and importlib.util.find_spec(_MODULE) is None:
        warnings.warn(
            f"This torch has no {_MODULE}, so stepwell cannot tell what its distributed "
            "checkpoint asks of the optimizer. Weight averages and a schedule's position may be "
            "lost. Upgrade stepwell, or save optimizer.state_dict() itself.",
            RuntimeWarning,
            stacklevel=2,
        )
    return False
