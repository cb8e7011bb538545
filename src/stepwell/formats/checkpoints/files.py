"""Reads parts of a file that may hold anything, and says where it is wrong."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from stepwell import _filesystem as fs
from stepwell.errors import CheckpointError

# All else that is allocated is in proportion to the size of the files.
LIMITS = {"STEPWELL_MAX_INDEX_BYTES": 256 << 20, "STEPWELL_MAX_STATE_BYTES": 16 << 20}
_LFS_POINTER = b"version https://git-lfs"


class DamagedFileError(CheckpointError):
    """A file is missing, cut or changed, as opposed to one that we may not or cannot read."""


def limit(name: str) -> int:
    """One of `LIMITS`, or the environment variable of that name."""
    if not (text := os.environ.get(name)):
        return LIMITS[name]
    if not text.isdecimal():
        raise ValueError(f"{name} must be a number of bytes, got {text!r}")
    return int(text)


class InputFile:
    """A file that stays open while it is referred to, and so outlives a pruning."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._file = fs.of(path).open(path)
        except FileNotFoundError:
            raise DamagedFileError(f"{path} is missing.") from None
        except fs.NotAFileError:
            raise DamagedFileError(f"{path} is not an ordinary file.") from None
        except OSError as error:
            raise CheckpointError(f"{path} could not be read: {error}") from error
        weakref.finalize(self, self._file.close)
        self.size = self._file.info.size

    def was_replaced(self) -> bool:
        return self._file.was_replaced()

    def damaged(self, offset: int, reason: str) -> DamagedFileError:
        start = memoryview(bytearray(len(_LFS_POINTER)))
        with contextlib.suppress(OSError):
            self._file.read_at(0, start)
        if start == _LFS_POINTER:
            reason = "it is only a pointer of Git LFS; fetch the file with `git lfs pull`"
        return DamagedFileError(f"{self.path} is damaged at offset {offset}: {reason}.")

    def over_limit(self, offset: int, name: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path} passes the limit of {limit(name)} bytes at offset {offset}. If you trust "
            f"the file, set the environment variable {name} to more."
        )

    def require(self, offset: int, size: int, what: str) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise self.damaged(offset, f"{what} has {size} bytes, but the file ends at {self.size}")

    def read(self, offset: int, size: int, what: str) -> NDArray[np.uint8]:
        self.require(offset, size, what)
        data = np.empty(size, np.uint8)
        self.read_into(data, offset)
        return data

    def read_into(self, target: NDArray[np.uint8], offset: int) -> None:
        rest = target.data
        while rest:
            try:
                count = self._file.read_at(offset, rest)
            except OSError as error:
                raise CheckpointError(
                    f"{self.path} could not be read at offset {offset}: {error}"
                ) from error
            if not count:
                raise self.damaged(offset, "it was cut short after it was opened")
            rest, offset = rest[count:], offset + count

    def parse(self, message: Any, encoded: bytes | memoryview, offset: int) -> Any:
        try:
            return message.FromString(bytes(encoded))
        except (DecodeError, UnicodeDecodeError):
            raise self.damaged(offset, f"a value is no {message.DESCRIPTOR.name}") from None

    def check_version(self, version: Any, offset: int) -> None:
        """Both formats are still at their first version."""
        if version.min_consumer > 1 or 1 in version.bad_consumers:
            raise CheckpointError(
                f"{self.path} asks at offset {offset} for a reader of version "
                f"{max(version.min_consumer, 2)}, and this one is of version 1. Upgrade stepwell."
            )
