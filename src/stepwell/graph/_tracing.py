"""Runs a program under torch's tracers, so that it leaves as torch's own operations.

A graph computes its shapes with tensors, and a tracer cannot read a tensor's values. So whatever
follows from constants and sizes alone is worked out beside the trace, with the tracer's own symbol
for each size that is free, and is handed to the ops that ask for it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepwell._compat.compiler import as_traced_constant, outside_the_trace
from stepwell.graph._devices import CPU, moved, on_device, placed
from stepwell.graph._ops._arrays import items_of, strings, through_codes
from stepwell.graph._ops._checks import is_traced
from stepwell.graph._ops.table import table
from stepwell.graph._program import Program

_Symbols = NDArray[Any]  # integers, and the tracer's symbols for them
_Function = Callable[..., Any]

_SIZES: dict[str, _Function] = {
    **dict.fromkeys(["Shape", "ShapeN", "VariableShape"], lambda x: list(x.shape)),
    "Size": lambda x: math.prod(x.shape),
    "Rank": lambda x: x.ndim,
}
# The ops that only move sizes, with the inputs that they take them from.
_MOVING = {
    **dict.fromkeys(
        {"ExpandDims", "Gather", "GatherV2", "Reshape", "ReverseV2", "Slice", "SplitV", "Squeeze"}
        | {"StopGradient", "StridedSlice", "Tile", "Transpose", "Unpack"},
        slice(1),
    ),
    **dict.fromkeys(["Concat", "Fill", "Select", "SelectV2", "Split"], slice(1, None)),
    "ConcatV2": slice(-1),
    "Pack": slice(None),
}
_ARITHMETIC: dict[str, _Function] = {
    **dict.fromkeys(["Add", "AddV2"], operator.add),
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Maximum": torch.sym_max,
    "Minimum": torch.sym_min,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_COMPARISONS: dict[str, _Function] = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "NotEqual": operator.ne,
}
_CHECKS = ("Assert", "CheckNumerics")
_READS: dict[Any, _Function] = {
    Tensor.item: lambda values: values.item(),
    Tensor.__bool__: lambda values: bool(values.item()),
    Tensor.__float__: lambda values: float(values.item()),
    Tensor.__index__: lambda values: int(values.item()),
    Tensor.__int__: lambda values: int(values.item()),
}


class Known:
    """A value that does not depend on the data: a tensor outside the trace, or symbols."""

    def __init__(self, value: Tensor | _Symbols, dtype: torch.dtype | None = None) -> None:
        if isinstance(value, np.ndarray) and all(type(x) in (int, bool) for x in value.flat):
            value = torch.tensor(value.tolist(), dtype=dtype, device=CPU).reshape(value.shape)
        self.value = value
        self.dtype = value.dtype if isinstance(value, Tensor) else dtype
        self.traced: Tensor | None = None

    def symbols(self) -> _Symbols:
        return strings(items_of(self.value), self.value.shape)

    def tolist(self) -> Any:
        with outside_the_trace():
            return self.value.tolist()

    def __bool__(self) -> bool:
        with outside_the_trace():
            return bool(self.value.item())


def traced(
    program: Program,
    fed: Sequence[Any],
    variables: Sequence[Any],
    device: torch.device,
    floats: torch.dtype,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """As a call of the program. An input that the caller gave as a number comes as `Known`."""
    tracer = _Tracer(device)
    with outside_the_trace():
        run = program.bound(tracer.op, lambda each: _known(placed(each, device, floats)), floats)
    with tracer:
        outputs, news = run(fed, variables)
        return tuple(moved(tracer.tensor(each), device) for each in outputs), news


class _Tracer(TorchFunctionMode):
    """Answers the ops' reads of tensors that stand for known values."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._known: dict[int, Known] = {}  # by the id of the tensor, which the value keeps alive

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func not in _READS or not is_traced(args[0]):
            return func(*args, **(kwargs or {}))
        if id(args[0]) not in self._known:
            raise ValueError("a size or a branch depends on the data, and so cannot be traced")
        with outside_the_trace():
            return _READS[func](self._known[id(args[0])].value)

    def op(self, name: str, function: _Function) -> _Function:
        is_pure = name in table() and not table()[name].random and "Assign" not in name
        on_data = function if self._device == CPU else on_device(name, function, self._device)

        def run(*inputs: Any) -> Any:
            if name in _SIZES:
                return _sizes(name, function, inputs)
            if is_pure and all(isinstance(each, Known) for each in inputs):
                if all(isinstance(each.value, Tensor) for each in inputs):
                    with outside_the_trace():
                        return _known(on_data(*(each.value for each in inputs)))
                if (result := _on_symbols(name, function, inputs)) is not None:
                    return result
            if name in _CHECKS and torch.compiler.is_exporting():
                return inputs[0]
            return on_data(*map(self.tensor, inputs))

        return run

    def tensor(self, value: Any) -> Any:
        """A value as a tensor in the trace."""
        if not isinstance(value, Known):
            return value
        if value.traced is None:
            if isinstance(value.value, Tensor):
                value.traced = as_traced_constant(value.value)
            else:
                parts = [torch.full((), x, dtype=value.dtype, device=CPU) for x in value.value.flat]
                value.traced = torch.stack(parts).reshape(value.value.shape)
            self._known[id(value.traced)] = value
            vars(value.traced)["tolist"] = value.tolist  # which the tracers' tensors do by items
        return value.traced


def _known(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_known, value))
    return Known(value) if isinstance(value, Tensor) else value


def _sizes(name: str, function: _Function, inputs: Sequence[Any]) -> tuple[Known, ...]:
    dtype = getattr(function, "keywords", {}).get("out_type", torch.int32)
    found = [_SIZES[name](each.value if isinstance(each, Known) else each) for each in inputs]
    with outside_the_trace():
        return tuple(
            Known(
                strings(each, [len(each)]) if isinstance(each, list) else strings([each], ()), dtype
            )
            for each in found
        )


def _on_symbols(name: str, function: _Function, inputs: Sequence[Known]) -> Any:
    """The op's result for sizes of which some are free; or None, if only the trace can have it."""
    with outside_the_trace():
        arrays = [each.symbols() for each in inputs]
    dtype = next(each.dtype for each in inputs if not isinstance(each.value, Tensor))
    attributes, shape = getattr(function, "keywords", {}), arrays[0].shape
    if name in _MOVING:
        sizes = range(len(inputs))[_MOVING[name]]
        given = [arrays[at] if at in sizes else each.value for at, each in enumerate(inputs)]
        if not all(at in sizes or isinstance(each, Tensor) for at, each in enumerate(given)):
            return None
        with outside_the_trace():
            return tuple(Known(each, dtype) for each in through_codes(function, None)(*given))
    if name in _ARITHMETIC or name in _COMPARISONS:
        shape = (arrays := list(np.broadcast_arrays(*arrays)))[0].shape
        values = list(map(_ARITHMETIC.get(name) or _COMPARISONS[name], *map(items_of, arrays)))
        if name in _COMPARISONS:  # the tracer settles these, or records them as conditions
            values, dtype = list(map(bool, values)), torch.bool
    elif name in ("Prod", "Sum") and len(shape) == 1 and arrays[1].size == 1:
        values = [functools.reduce(operator.mul if name == "Prod" else operator.add, arrays[0])]
        shape = (1,) * attributes.get("keep_dims", False)
    elif name == "Cast" and attributes["DstT"] in (torch.int32, torch.int64):
        values, dtype = items_of(arrays[0]), attributes["DstT"]
    else:
        return None
    with outside_the_trace():
        return Known(strings(values, shape), dtype)
