"""Refuses the values that a graph makes up if they are too large, before they are allocated.

A few bytes of a file can ask for any size. The system may grant it, and then kill the process.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepwell.errors import GraphError

_SURELY_SMALL = 2**26  # elements


class TooLargeError(GraphError):
    """A value would not fit in the budget."""


class Budget:
    """Half of the machine's memory, for a program's constants or a run's initial values."""

    def __init__(self) -> None:
        self._left: int = psutil.virtual_memory().total // 2

    def check(self, size: int, subject: object) -> None:
        if size > self._left:
            raise TooLargeError(
                f"{subject!s:.200} would take {min(size, 2**99) / 2**30:.3g} GiB, which puts the "
                "graph's constants over half of this machine's memory."
            )

    def spend(self, value: Any, subject: object) -> None:
        size = 0 if getattr(value, "is_sparse", False) else getattr(value, "nbytes", 0)
        self.check(size, subject)
        self._left -= size

    def watching(self, op: str, inputs: Sequence[Any], subject: object) -> Any:
        """A context in which an op on these inputs may allocate only what is left."""
        if math.prod(_reach(op, each) for each in inputs) <= _SURELY_SMALL:
            return contextlib.nullcontext()
        return _DryRuns(lambda size: self.check(size, subject))


def _reach(op: str, value: Any) -> float:
    """The most by which one input can multiply the size of an op's result."""
    count = float(max(math.prod(getattr(value, "shape", ())), 1))
    if not isinstance(value, Tensor) or count > 64 or value.is_complex():
        return count
    if value.is_floating_point():  # which sets a size only as a range's bound or step
        return math.inf if op == "Range" else count
    return count * math.prod(float(abs(each) or 1) for each in value.reshape(-1).tolist())


class _DryRuns(TorchFunctionMode):
    """Makes each of torch's calls on the meta device first, to learn the size of its result."""

    def __init__(self, check: Callable[[int], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, size = kwargs or {}, 0
        given = {key: "meta" if key == "device" else _empty(each) for key, each in kwargs.items()}
        with contextlib.suppress(Exception), torch.device("meta"):  # some calls need values
            size = func(*map(_empty, args), **given).untyped_storage().nbytes()
        self._check(size)
        return func(*args, **kwargs)


def _empty(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_empty, value))
    return value.to("meta") if isinstance(value, Tensor) else value
