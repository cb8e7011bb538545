"""Keeps `torch.compile` out of a function, and lets traced code compute with real tensors."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

try:  # which loads dynamo at the first call, where the public decorator takes seconds at import
    from torch._C._dynamo.eval_frame import get_eval_frame_callback as _compiler_at_work
    from torch._compile import _disable_dynamo as _disable
except ImportError:
    _disable, _compiler_at_work = torch.compiler.disable, object  # type: ignore[assignment]

__all__ = ["as_traced_constant", "is_stand_in", "not_traced", "outside_the_trace"]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def not_traced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """As `torch.compiler.disable`, which costs a tenth of a small step, but only under compile."""
    guarded: Callable[_P, _R] = _disable(function)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if is_dynamo_compiling() or _compiler_at_work() is not None:
            return guarded(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def outside_the_trace() -> Any:
    """A context in which tensors are real and nothing is recorded, whatever tracer is at work."""
    return _disable_current_modes()


def as_traced_constant(tensor: torch.Tensor) -> torch.Tensor:
    """A real tensor as a constant of the trace, which is what `torch.tensor` does with its own."""
    lifted: torch.Tensor = torch.ops.aten.lift_fresh_copy(tensor)
    return lifted


def is_stand_in(tensor: torch.Tensor) -> bool:
    """Whether a tensor is one of those without values that the tracers compute with."""
    return is_fake(tensor)
