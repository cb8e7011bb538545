"""Triton expressions for a rule's operations. With fusion off, they are IEEE arithmetic."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import torch

IN_MEMORY = {
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.uint16",
    torch.uint8: "tl.uint8",
    torch.int8: "tl.int8",
}
_IN_FLOAT64 = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "{} * -1.0",  # some versions of Triton take -x for 0 - x, which loses a zero's sign
    "abs": "tl.abs({})",
    "sqrt": "tl.sqrt({})",
    "pow": "libdevice.pow({}, {})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "~{}",
    "where": "tl.where({}, {}, {})",
}
# The usual two are approximate in float32.
_IN_FLOAT32 = {**_IN_FLOAT64, "div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
_ROUNDERS = {torch.bfloat16: "rounded_bfloat16", torch.float16: "rounded_float16"}


def apply(op: str, args: Sequence[str], precision: torch.dtype) -> str:
    return (_IN_FLOAT64 if precision == torch.float64 else _IN_FLOAT32)[op].format(*args)


def constant(value: float) -> str:
    if math.isfinite(value) and repr(value) != "-0.0":
        return f"tl.full([], {value!r}, tl.float64)"
    (bits,) = struct.unpack("q", struct.pack("d", value))
    return f"tl.full([], {bits}, tl.int64).to(tl.float64, bitcast=True)"


def widened(stored: str, dtype: torch.dtype, precision: torch.dtype) -> str:
    if dtype == torch.bfloat16:
        stored, dtype = f"from_bfloat16({stored})", torch.float32
    return _cast(stored, dtype, precision)


def narrowed(value: str, precision: torch.dtype, dtype: torch.dtype) -> str:
    if dtype in _ROUNDERS:  # by way of float32, as torch does
        value, precision = _cast(value, precision, torch.float32), torch.float32
    return f"to_bfloat16({value})" if dtype == torch.bfloat16 else _cast(value, precision, dtype)


def as_stored(value: str, precision: torch.dtype, dtype: torch.dtype) -> str:
    return widened(narrowed(value, precision, dtype), dtype, precision)


def rounded(value: str, bits: str, half: int, precision: torch.dtype, dtype: torch.dtype) -> str:
    if dtype not in _ROUNDERS:
        return as_stored(value, precision, dtype)
    noise = f"{bits} >> 16" if half else f"{bits} & 0xFFFF"
    chosen = f"{_ROUNDERS[dtype]}({_cast(value, precision, torch.float32)}, {noise})"
    return widened(narrowed(chosen, torch.float32, dtype), dtype, precision)


def _cast(value: str, source: torch.dtype, target: torch.dtype) -> str:
    return value if source == target else f"{value}.to({IN_MEMORY[target]})"
