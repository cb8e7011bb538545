"""TFRecord framing: a length, its checksum, the payload and its checksum, all little-endian."""

from __future__ import annotations

import os
import struct
from pathlib import Path

from stepwell import storage
from stepwell.errors import DataError
from stepwell.formats.crc import masked_crc32c

MAX_RECORD_BYTES = 1 << 31  # no protocol buffer is larger
HEADER_BYTES = 12
FOOTER_BYTES = 4

_LENGTH = struct.Struct("<Q")
_CRC = struct.Struct("<I")
_HEADER = struct.Struct("<QI")


class RecordError(DataError):
    """The record that starts at `offset` of the file `path` cannot be read."""

    def __init__(self, message: str, path: str = "", offset: int = 0) -> None:
        super().__init__(message)
        self.path, self.offset = path, offset


class CutRecordError(RecordError):
    """The file ends inside a record, as it does when its writer is at work or was killed."""


def frame(payload: bytes) -> bytes:
    """The bytes that stand for `payload` in a file."""
    length = _LENGTH.pack(len(payload))
    return b"".join(
        (length, _CRC.pack(masked_crc32c(length)), payload, _CRC.pack(masked_crc32c(payload)))
    )


def length_at(data: bytes, at: int) -> int | None:
    """The payload's length, if a whole and sound header starts at `at`."""
    if len(data) - at < HEADER_BYTES:
        return None
    length, crc = _HEADER.unpack_from(data, at)
    return length if masked_crc32c(data[at : at + _LENGTH.size]) == crc else None


class RecordWriter:
    """Writes a new file. A record is with the system when `write` returns, so a kill loses none.

    A failed write, as on a full disk, leaves the file fit to go on with: the rest of that record
    is written before any other, and records are refused until then.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = storage.create(Path(path))
        self._unwritten = memoryview(b"")

    def write(self, *payloads: bytes) -> None:
        self._drain()
        self._unwritten = memoryview(b"".join(map(frame, payloads)))
        self._drain()

    def sync(self) -> None:
        """Make what was written survive a power cut."""
        self._drain()
        storage.sync_file(self._file)

    def close(self) -> None:
        with self._file:
            self._drain()

    def _drain(self) -> None:
        while self._unwritten:
            self._unwritten = self._unwritten[storage.append(self._file, self._unwritten) :]
