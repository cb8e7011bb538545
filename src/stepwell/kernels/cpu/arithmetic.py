"""LLVM code for a rule's operations, on vectors of any width."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()

IN_MEMORY = {
    torch.float32: F32,
    torch.float64: F64,
    torch.float16: ir.HalfType(),
    torch.bfloat16: I16,  # converted by shifts, which every CPU has
    torch.int8: I8,
    torch.uint8: I8,
}
_INSTRUCTIONS = {
    "add": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    "div": "fdiv",
    "neg": "fneg",
    "and": "and_",
    "or": "or_",
    "not": "not_",
    "where": "select",
}
_INTRINSICS = {"sqrt": "llvm.sqrt", "abs": "llvm.fabs", "pow": "llvm.pow"}
_PREDICATES = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}


class Lanes:
    """Emits IEEE arithmetic, never fused or reordered, so the bits do not depend on the CPU."""

    def __init__(self, builder: Any, width: int, precision: Any) -> None:
        self._builder = builder
        self.width = width
        self._precision = precision

    def of(self, element: Any) -> Any:
        return ir.VectorType(element, self.width)

    def constant(self, element: Any, value: float) -> Any:
        return self.of(element)([value] * self.width)

    def apply(self, op: str, args: Sequence[Any]) -> Any:
        builder = self._builder
        if op in _INSTRUCTIONS:
            return getattr(builder, _INSTRUCTIONS[op])(*args)
        if op in _INTRINSICS:
            name = f"{_INTRINSICS[op]}.v{self.width}{self._precision.intrinsic_name}"
            return call(builder, name, args[0].type, args)
        if op == "ne":
            return builder.fcmp_unordered("!=", *args)
        return builder.fcmp_ordered(_PREDICATES[op], *args)

    def spread(self, single: Any) -> Any:
        """A one-lane float64 or condition, in every lane."""
        if single.type.element == F64 and self._precision == F32:
            single = self._builder.fptrunc(single, ir.VectorType(F32, 1))
        return self._builder.shuffle_vector(single, single, self.constant(I32, 0))

    def load(self, address: Any, dtype: torch.dtype) -> Any:
        stored = self._builder.load(address, typ=self.of(IN_MEMORY[dtype]), align=1)
        if not dtype.is_floating_point:
            convert = self._builder.sitofp if dtype.is_signed else self._builder.uitofp
            return convert(stored, self.of(self._precision))
        return self.widen(stored)

    def store(self, value: Any, address: Any, dtype: torch.dtype) -> None:
        self._builder.store(self.narrow(value, dtype), address, align=1)

    def widen(self, stored: Any) -> Any:
        builder = self._builder
        if stored.type.element == I16:
            bits = builder.shl(builder.zext(stored, self.of(I32)), self.constant(I32, 16))
            stored = builder.bitcast(bits, self.of(F32))
        return builder.fpext(stored, self.of(self._precision))

    def narrow(self, value: Any, dtype: torch.dtype) -> Any:
        builder = self._builder
        if dtype == torch.float64:
            return value
        value = builder.fptrunc(value, self.of(F32))
        if dtype != torch.bfloat16:
            return builder.fptrunc(value, self.of(IN_MEMORY[dtype]))
        # Round to nearest, ties to even. A NaN would be carried into an infinity or a zero.
        bits = builder.bitcast(value, self.of(I32))
        sixteen = self.constant(I32, 16)
        odd = builder.and_(builder.lshr(bits, sixteen), self.constant(I32, 1))
        rounded = builder.lshr(
            builder.add(bits, builder.add(odd, self.constant(I32, 0x7FFF))), sixteen
        )
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(
            builder.select(is_nan, self.constant(I32, 0x7FC0), rounded), self.of(I16)
        )

    def from_float64(self, number: Any) -> Any:
        """A scalar, in the first lane."""
        return self._builder.insert_element(self.of(F64)(None), number, I32(0))

    def add(self, totals: Any, value: Any) -> Any:
        return self._builder.fadd(totals, self._builder.fpext(value, self.of(F64)))

    def add_squares(self, totals: Any, value: Any) -> Any:
        wide = self._builder.fpext(value, self.of(F64))
        return self._builder.fadd(totals, self._builder.fmul(wide, wide))

    def total(self, totals: Any) -> Any:
        """The sum of the lanes, as a tree of fixed shape."""
        builder, half = self._builder, self.width
        while half := half // 2:
            low, high = (
                builder.shuffle_vector(totals, totals, ir.VectorType(I32, half)([*lanes]))
                for lanes in (range(half), range(half, 2 * half))
            )
            totals = builder.fadd(low, high)
        return builder.extract_element(totals, I32(0))


def call(builder: Any, name: str, returns: Any, args: Sequence[Any]) -> Any:
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(returns or ir.VoidType(), [arg.type for arg in args]), name
    )
    return builder.call(function, args)


def prefetch(builder: Any, place: Any, *, level: int = 2) -> None:
    """For reading, into this level of the data cache. It cannot fault."""
    call(builder, "llvm.prefetch.p0", None, [place, I32(0), I32(4 - level), I32(1)])
