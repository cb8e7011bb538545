"""Tells how a file of records is compressed, and reads it a bounded piece at a time."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from typing import IO, Any

from stepwell import _filesystem as fs
from stepwell.formats.records import HEADER_BYTES, length_at

PIECE_BYTES = 1 << 20
WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}

_HEAD_BYTES = 1 << 12
_INPUT_BYTES = 1 << 17


class BrokenStreamError(Exception):
    """Nothing more can be decompressed. All that came before the fault has been delivered."""


class CutStreamError(BrokenStreamError):
    """The file ends before its compressed stream does."""


def detect(file: IO[bytes]) -> str:
    """Return "gzip", "zlib" or "none", and leave `file` at its start."""
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    # First, since a record's length can look like either magic number.
    if len(head) < 2 or length_at(head, 0) is not None:
        return "none"
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    if head[0] & 0x8F != 8 or int.from_bytes(head[:2], "big") % 31:
        return "none"
    if any(head[4:8]):
        return "zlib"
    with contextlib.suppress(zlib.error):  # it may also be a length with a damaged checksum
        if length_at(zlib.decompressobj().decompress(head, HEADER_BYTES), 0) is not None:
            return "zlib"
    return "none"


def pieces(file: IO[bytes], compression: str, offset: int = 0) -> Iterator[bytes]:
    """Yield the content from `offset` on, in pieces of about PIECE_BYTES at most."""
    if compression == "none":
        yield from _read_from(file, offset, PIECE_BYTES)
        return
    for piece in _inflate(file, compression):
        if offset < len(piece):
            yield piece[offset:]
        offset = max(0, offset - len(piece))


def _read_from(file: IO[bytes], offset: int, size: int) -> Iterator[bytes]:
    while piece := fs.read_at(file, offset, size):
        yield piece
        offset += len(piece)


def _inflate(file: IO[bytes], compression: str) -> Iterator[bytes]:
    inflater = zlib.decompressobj(WINDOW_BITS[compression])
    inputs, data = _read_from(file, 0, _INPUT_BYTES), b""
    while True:
        data = data or next(inputs, b"")
        if inflater.eof:
            if not data:
                return
            if not (data := data.lstrip(b"\0")):  # padding, which gzip itself allows
                continue
            inflater = zlib.decompressobj(WINDOW_BITS[compression])
        before = inflater.copy()
        try:
            piece = inflater.decompress(data, PIECE_BYTES)
        except zlib.error as error:
            yield _salvage(before, data)
            reason = str(error).rpartition(": ")[2]
            raise BrokenStreamError(f"the {compression} stream is broken ({reason})") from None
        if not (piece or data or inflater.eof):
            raise CutStreamError(f"the {compression} stream ends early")
        yield piece
        data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail


def _salvage(inflater: Any, data: bytes) -> bytes:
    """What comes before the fault in `data`. A call that fails drops its own output."""
    saved = bytearray()
    with contextlib.suppress(zlib.error):
        for at in range(len(data)):
            saved += inflater.decompress(data[at : at + 1])
    return bytes(saved)
