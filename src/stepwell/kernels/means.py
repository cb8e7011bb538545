"""Finds which of a rule's slots are small, and spells its means as sums that kernels can take.

A rule reads a slot before it assigns it, so the slot's extent is known only after the trace.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from stepwell.kernels import values
from stepwell.kernels.extent import Extent
from stepwell.kernels.program import walk
from stepwell.kernels.values import MEAN_DIMS, Value, extent_of


def resolve(
    result: Value, slots: Mapping[str, Value]
) -> tuple[Value, dict[str, Value], dict[str, Extent]]:
    """The rule's result and new slots without "mean" operations, and each slot's extent."""
    # A slot that only ever holds a number, such as `s.count + 1`, has the parameter's shape.
    means = _made_from_means(slots)
    extents = {name: Extent.TENSOR if name in means else Extent.ELEMENT for name in slots}
    while True:
        rewriter = _Rewriter(extents)
        stores = {name: rewriter.rewritten(value) for name, value in slots.items()}
        widened = {name: extents[name] | extent_of(value) for name, value in stores.items()}
        if widened == extents:
            return rewriter.rewritten(result), stores, extents
        extents = widened


def _made_from_means(slots: Mapping[str, Value]) -> set[str]:
    """The slots whose new value takes a mean, or reads a slot that does."""
    found: set[str] = set()
    for _ in slots:
        found = {
            name
            for name, stored in slots.items()
            for value in walk([stored], across_passes=False)
            if value.op == "mean" or (value.op == "tensor" and value.data in found)
        }
    return found


class _Rewriter:
    """Keeps the identity of every value that it need not change."""

    def __init__(self, extents: Mapping[str, Extent]) -> None:
        self._extents = extents
        self._done: dict[int, Value] = {}

    def rewritten(self, value: Value) -> Value:
        if id(value) not in self._done:
            self._done[id(value)] = self._rewrite(value, [*map(self.rewritten, value.args)])
        return self._done[id(value)]

    def _rewrite(self, value: Value, args: list[Value]) -> Value:
        if value.op == "tensor":
            name = str(value.data)
            extent = self._extents.get(name, Extent.ELEMENT)
            if extent == Extent.ELEMENT:
                return value
            return values.tensor(name, extent) if extent else values.counter(name)
        if value.op == "mean":
            return _mean(args[0], MEAN_DIMS[str(value.data)])
        if value.op == "norm" and extent_of(args[0]) != Extent.ELEMENT:
            return _norm_of_small(args[0])
        if all(new is old for new, old in zip(args, value.args, strict=True)):
            return value
        return Value(value.op, *args, data=value.data)


def _mean(x: Value, dim: int | None) -> Value:
    if not (x.per_element if dim is None else extent_of(x).varies_along(dim)):
        return x
    count = values.maximum(values.size(dim), 1)
    if dim is not None:
        return values.total(x, dim) * (1 / count)
    if x.op == "mul" and x.args[0] is x.args[1]:  # a norm's squares cannot overflow
        return values.norm(x.args[0]) ** 2 / count
    return Value("sum", x) / count


def _norm_of_small(x: Value) -> Value:
    """A kernel's norm counts each value once for every element of the parameter that it covers."""
    if not x.per_element:
        return abs(x)
    repeats = [values.size(dim) for dim in (-1, -2) if not extent_of(x).varies_along(dim)]
    return values.norm(x) / values.sqrt(values.maximum(functools.reduce(Value.__mul__, repeats), 1))
