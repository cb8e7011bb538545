"""Compiled loops that check the frames of records and gather their payloads."""

from __future__ import annotations

from typing import Any

import numpy as np

from stepwell._jit import compiled, inlined
from stepwell.data._records._intrinsics import HAS_CRC, copy, crc8, crc64, load8, load32, load64
from stepwell.formats.record_runs import FRAME_BYTES
from stepwell.formats.records import FOOTER_BYTES, HEADER_BYTES

_MOST_IN_A_RUN = 1 << 14


def scan(data: bytes, at: int, longest: int) -> Any:
    """The bounds of the sound records from `at` on."""
    bounds = np.empty(_MOST_IN_A_RUN + 1, np.int64)
    return bounds[: _scan(np.frombuffer(data, np.uint8), at, min(longest, len(data)), bounds) + 1]


@compiled
def _scan(data: Any, at: int, longest: int, bounds: Any) -> int:
    count = 0
    bounds[0] = at
    while count + 1 < len(bounds) and at + FRAME_BYTES <= len(data):
        length = load64(data, at)
        if length < 0 or length > longest or at + FRAME_BYTES + length > len(data):
            break
        end = at + HEADER_BYTES + length
        if not _is_sound(data, at, at + 8) or not _is_sound(data, at + HEADER_BYTES, end):
            break
        at = end + FOOTER_BYTES
        count += 1
        bounds[count] = at
    return count


@compiled
def pack(data: Any, starts: Any, ends: Any, target: Any, to: int) -> None:
    """Lay the given stretches of `data` end to end in `target`, from `to` on."""
    i = 0
    while i < len(starts):
        copy(target, to, data, starts[i], ends[i] - starts[i])
        to += ends[i] - starts[i]
        i += 1


@inlined
def _is_sound(data: Any, at: int, end: int) -> bool:
    """Whether the bytes up to `end` have the masked CRC32C that is stored there."""
    crc: Any = np.int64(0xFFFFFFFF)
    while at + 8 <= end:
        crc = _add_word(crc, load64(data, at))
        at += 8
    while at < end:
        crc = _add_byte(crc, load8(data, at))
        at += 1
    crc ^= 0xFFFFFFFF
    masked: int = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    return masked == load32(data, end)


def _tables() -> Any:
    """Row k has the CRC of each byte followed by k zeros."""
    rows, crc = [], np.arange(256, dtype=np.uint32)
    for _ in range(8):
        for _ in range(8):
            crc = (crc >> 1) ^ (crc & 1) * np.uint32(0x82F63B78)
        rows.append(crc)
    return np.stack(rows)


_TABLES = _tables()


@inlined
def _look_up_byte(crc: int, byte: int) -> Any:
    return _TABLES[0, (crc ^ byte) & 0xFF] ^ crc >> 8


@inlined
def _look_up_word(crc: int, word: int) -> Any:
    total = 0
    for byte in range(8):
        total ^= _TABLES[7 - byte, (word ^ crc) >> 8 * byte & 0xFF]
    return total


_add_byte: Any = crc8 if HAS_CRC else _look_up_byte
_add_word: Any = crc64 if HAS_CRC else _look_up_word
