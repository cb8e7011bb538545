"""The fields of protobuf's wire format, for compiled code."""

from __future__ import annotations

from typing import Any

from stepwell._jit import compiled, inlined
from stepwell.data._records._intrinsics import load8

VARINT, _FIXED64, SIZED, _GROUP, _GROUP_END, FIXED32 = range(6)
MALFORMED, TOO_DEEP = -1, -2


@inlined
def field(data: Any, at: int, end: int, groups: Any) -> tuple[int, int, int]:
    """The tag, or a fault, and where the body starts and ends. After a fault, both are `end`."""
    if at + 2 <= end:
        tag, size = load8(data, at), load8(data, at + 1)
        if (tag & 0x87 == SIZED) & (tag >= 8) & (size < 0x80) & (at + 2 + size <= end):
            return tag, at + 2, at + 2 + size
    return _any_field(data, at, end, groups)


@compiled
def _any_field(data: Any, at: int, end: int, groups: Any) -> tuple[int, int, int]:
    depth = 0
    while True:
        tag, body = varint(data, at, end)
        if body > end or body - at > 5 or tag < 8 or tag >> 32:
            return MALFORMED, end, end
        wire, at = tag & 7, body
        if wire == VARINT or wire == SIZED:  # noqa: SIM109 (`in` is slow to compile)
            size, at = varint(data, body, end)
            if wire == SIZED:
                if size < 0 or size > end - at:
                    return MALFORMED, end, end
                body, at = at, at + size
        elif wire == _FIXED64 or wire == FIXED32:  # noqa: SIM109
            at += 8 if wire == _FIXED64 else 4
        elif wire == _GROUP:
            if depth == len(groups):
                return TOO_DEEP, end, end
            groups[depth] = tag + 1  # the tag that ends it
            depth += 1
        elif depth > 0 and tag == groups[depth - 1]:
            depth -= 1
        else:
            return MALFORMED, end, end
        if at > end:
            return MALFORMED, end, end
        if depth == 0:
            return tag, body, at


@inlined
def varint(data: Any, at: int, end: int) -> tuple[int, int]:
    """The value and where it ends, which is past `end` if it is cut or too long."""
    value = shift = 0
    while at < end and shift < 70:
        byte = load8(data, at)
        value |= (byte & 0x7F) << shift
        at += 1
        if byte < 0x80:
            return value, at
        shift += 7
    return 0, end + 1
