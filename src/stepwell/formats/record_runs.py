"""Reads a TFRecord file, compressed or not, as runs of sound records with the damage between them.

A scanner, which may be compiled, only finds where a run ends. Why it ends is worked out here.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Generator, Iterator
from typing import IO, Any, NamedTuple

from stepwell import _filesystem as fs
from stepwell.formats import compression, records
from stepwell.formats.crc import masked_crc32c
from stepwell.formats.records import (
    FOOTER_BYTES,
    HEADER_BYTES,
    CutRecordError,
    RecordError,
    length_at,
)

MAX_RECORD_BYTES = 1 << 28
FRAME_BYTES = HEADER_BYTES + FOOTER_BYTES

# Given data, a start and the longest payload allowed, it returns the bounds of a run.
Scanner = Callable[[bytes, int, int], Any]

# The top three bytes of a length, before a checksum. This passes quickly over a hole of zeros.
_LIKE_A_HEADER = re.compile(rb"\0\0\0(?!\0\0\0\0)")
_BYTES_BEFORE_THE_MATCH = 5
_STREAM_BYTES = 1 << 16


class Run(NamedTuple):
    """Record i, with its frame, is `data[bounds[i] : bounds[i + 1]]`."""

    data: bytes
    bounds: Any
    offset: int  # of `data` in the file's decompressed content

    def payloads(self) -> Iterator[tuple[int, bytes]]:
        """Each record's offset and payload."""
        for start, end in zip(self.bounds, self.bounds[1:], strict=False):
            yield self.offset + start, self.data[start + HEADER_BYTES : end - FOOTER_BYTES]


def scan_in_python(data: bytes, at: int, longest: int) -> list[int]:
    bounds = [at]
    while (length := length_at(data, at)) is not None and length <= longest:
        end = at + HEADER_BYTES + length
        footer = data[end : end + FOOTER_BYTES]
        if len(footer) < FOOTER_BYTES:
            break
        if masked_crc32c(data[at + HEADER_BYTES : end]) != int.from_bytes(footer, "little"):
            break
        bounds.append(at := end + FOOTER_BYTES)
    return bounds


def read_runs(
    path: str,
    *,
    offset: int = 0,
    max_record_bytes: int = MAX_RECORD_BYTES,
    scan: Scanner = scan_in_python,
) -> Generator[Run | RecordError, None, None]:
    """Damage is yielded, once for each stretch, so that the caller can raise it or go on."""
    with fs.waiting_out():  # it was found when the reading began
        file = fs.open_stream(path)
    with file:
        kind = compression.detect(file)
        pieces = compression.pieces(file, kind, offset)
        yield from _Reader(path, kind, pieces, offset, max_record_bytes).runs(scan)


def read_stream(
    stream: IO[bytes], path: str, *, max_record_bytes: int = records.MAX_RECORD_BYTES
) -> Iterator[tuple[int, bytes]]:
    """Yield each offset and payload of uncompressed records, and raise at the first damage.

    `path` is for messages. Records that are added meanwhile are read too.
    """
    pieces = iter(functools.partial(stream.read, _STREAM_BYTES), b"")
    for run in _Reader(path, "none", pieces, 0, max_record_bytes).runs(scan_in_python):
        if isinstance(run, RecordError):
            raise run
        yield from run.payloads()


def read_file(path: object) -> Iterator[bytes]:
    """Yield the payloads of an uncompressed file, as `read_stream` does."""
    with fs.open_stream(path) as stream:
        for _, payload in read_stream(stream, str(path)):
            yield payload


class _Reader:
    def __init__(
        self, path: str, kind: str, pieces: Iterator[bytes], offset: int, longest: int
    ) -> None:
        self._path, self._kind, self._pieces, self._longest = path, kind, pieces, longest
        self._data, self._offset, self._at = b"", offset, 0
        self._broken: compression.BrokenStreamError | None = None
        self._searched = 0  # the offset up to which damaged records were searched for others

    def runs(self, scan: Scanner) -> Iterator[Run | RecordError]:
        while self._have(HEADER_BYTES):
            length = length_at(self._data, self._at)
            if length is None:
                hint = "" if self._offset + self._at else ". Is this a TFRecord file?"
                yield self._error(f"is damaged: its length fails its checksum{hint}")
                self._find_header()
            elif length > self._longest:
                raise self._error(
                    f"has {length} bytes, more than max_record_bytes={self._longest}. "
                    "Raise that limit if you trust the file"
                )
            elif not self._have(length + FRAME_BYTES):
                found = len(self._data) - self._at
                yield self._cut(f"is cut short, after {found} of {length + FRAME_BYTES} bytes")
                self._pass_over(length)
            elif len(bounds := scan(self._data, self._at, self._longest)) > 1:
                yield Run(self._data, bounds, self._offset)
                self._at = int(bounds[-1])
            else:
                yield self._error("is damaged: its payload fails its checksum")
                self._pass_over(length)
        if self._at < len(self._data) or self._broken:
            yield self._cut("is cut short in its header")

    def _have(self, size: int) -> bool:
        """Read until `size` bytes are at hand. A false size claims only what the file fills."""
        missing = size - (len(self._data) - self._at)
        if missing <= 0:
            return True
        pieces = [self._data[self._at :]]
        try:
            for piece in self._pieces:
                pieces.append(piece)
                if (missing := missing - len(piece)) <= 0:
                    break
        except compression.BrokenStreamError as error:
            self._broken = error.with_traceback(None)
        if len(pieces) > 1:
            self._data, self._offset, self._at = b"".join(pieces), self._offset + self._at, 0
        return missing <= 0

    def _pass_over(self, length: int) -> None:
        """Leave a record whose header is sound and whose payload is not."""
        size = length + FRAME_BYTES
        self._have(size + HEADER_BYTES)
        start, end = self._offset + self._at, self._at + size
        if end == len(self._data) or length_at(self._data, end) is not None:
            self._at = end
            return
        if start < self._searched:  # searching the same bytes again could take quadratic time
            self._at = min(end, len(self._data))
        else:  # bytes may be missing, so that the next record starts within this one
            self._at, self._searched = self._at + HEADER_BYTES, start + size
        self._find_header()

    def _find_header(self) -> None:
        while self._have(HEADER_BYTES):
            data, at = self._data, self._at
            while match := _LIKE_A_HEADER.search(data, at + _BYTES_BEFORE_THE_MATCH):
                at = match.start() - _BYTES_BEFORE_THE_MATCH
                if length_at(data, at) is not None:
                    self._at = at
                    return
                at += 1
            self._at = len(data) - HEADER_BYTES + 1
        self._at, self._broken = len(self._data), None  # the rest belongs to the same damage

    def _cut(self, problem: str) -> RecordError:
        broken, self._broken = self._broken, None
        if isinstance(broken, compression.CutStreamError):
            return self._error(f"is cut short: {broken}", CutRecordError)
        if broken:
            return self._error(f"is damaged: {broken}")
        return self._error(problem, CutRecordError)

    def _error(self, problem: str, kind: type[RecordError] = RecordError) -> RecordError:
        offset = self._offset + self._at
        where = "" if self._kind == "none" else " of the decompressed data"
        message = f"{self._path}: the record at offset {offset}{where} {problem}"
        return kind(message, self._path, offset)
