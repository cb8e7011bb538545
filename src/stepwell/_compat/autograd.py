"""Autograd's engine."""

from __future__ import annotations

from collections.abc import Callable

from torch.autograd import Variable


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass, have `callback` called when that ends without an error."""
    Variable._execution_engine.queue_callback(callback)
