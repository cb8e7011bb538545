"""Writes a TFRecord file that appears under its name only when it is whole."""

from __future__ import annotations

import contextlib
import os
import reprlib
import warnings
import weakref
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from stepwell import _arguments, storage
from stepwell import _filesystem as fs
from stepwell.data._records._encoding import encode
from stepwell.errors import DataError
from stepwell.formats.compression import PIECE_BYTES, WINDOW_BITS
from stepwell.formats.records import frame

_BY_SUFFIX = {".gz": "gzip", ".gzip": "gzip", ".zlib": "zlib", ".zz": "zlib"}


class TFRecordWriter:
    """Writes a TFRecord file. Use it in a `with` block, or call `close`.

    The file gets its name only when it is closed, so an error leaves `path` as it was.

    Args:
        path: The file, which replaces any old one.
        compression: "gzip", "zlib" or "none". By default it is gzip for a name that ends in .gz or
            .gzip, and zlib for .zlib or .zz.

    Example:
        >>> with sw.data.TFRecordWriter("part-0.tfrecord") as writer:
        ...     writer.write({"label": 1, "ids": [4, 7, 9], "site": "example.org"})
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        compression: Literal["gzip", "zlib", "none"] | None = None,
    ) -> None:
        text = _arguments.as_text("path", path)
        self._path = fs.location("path", fs.canonical(text))
        kind: Any = compression
        if kind is None:
            kind = _BY_SUFFIX.get(Path(text).suffix, "none")
        kind = (kind.lower() or "none") if isinstance(kind, str) else kind  # as TensorFlow spells
        _arguments.choice("compression", kind, ("gzip", "zlib", "none"))
        if fs.exists(self._path) and not fs.is_file(self._path):
            raise ValueError(f"path must name a file, but {text} is a folder or a device")
        filesystem = fs.of(self._path)
        filesystem.ensure_folder(self._path.parent)
        self._draft = _Draft(filesystem.draft_in(self._path.parent, "records"), kind)
        self._unclosed = weakref.finalize(self, _keep, self._draft, self._path, os.getpid())
        self._failed = False

    def write(self, record: Any, *, feature_lists: Mapping[str, Any] | None = None) -> None:
        """Add one record.

        Args:
            record: Bytes, a proto, or a dict that becomes an Example. Its values are numbers,
                strings, or arrays, tensors and lists of them.
            feature_lists: A list of steps for each name. The record is then a SequenceExample, with
                `record` as its context.

        Raises:
            ValueError: If the writer is closed.
        """
        self._check_not_failed()
        if not self._unclosed.alive:
            raise ValueError(f"The writer of {self._path} is closed")
        payload = _payload(record, feature_lists)
        try:
            self._draft.add(frame(payload))
        except BaseException:
            self._discard()
            raise

    def close(self) -> None:
        """Finish the file, make it durable, and give it its name."""
        self._check_not_failed()
        if not self._unclosed.alive:
            return
        try:
            self._draft.finish()
            fs.of(self._path).publish(self._draft.path, self._path)
        except BaseException:
            self._discard()
            raise
        self._unclosed.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif self._unclosed.alive:
            self._discard()

    def _discard(self) -> None:
        self._failed = True
        self._unclosed.detach()
        with contextlib.suppress(OSError):
            self._draft.file.close()
        with contextlib.suppress(OSError):
            storage.remove(self._draft.path)

    def _check_not_failed(self) -> None:
        if self._failed:
            raise DataError(f"{self._path} was not written, because of an earlier error")


class _Draft:
    def __init__(self, path: Path, compression: str) -> None:
        self.path, self.file = path, storage.create(path)
        self._pending = bytearray()
        bits = WINDOW_BITS.get(compression)
        self._deflater = zlib.compressobj(wbits=bits) if bits else None

    def add(self, data: bytes) -> None:
        self._pending += self._deflater.compress(data) if self._deflater else data
        if len(self._pending) >= PIECE_BYTES:
            self._flush()

    def finish(self) -> None:
        with self.file:
            if self._deflater:
                self._pending += self._deflater.flush()
            self._flush()
            storage.sync_file(self.file)

    def _flush(self) -> None:
        pending, self._pending = self._pending, bytearray()
        storage.write(self.file, memoryview(pending))


def _keep(draft: _Draft, path: fs.Location, process: int) -> None:
    """Whether all was written cannot be known, so the records are kept but not given the name."""
    if os.getpid() == process:
        draft.finish()
        warnings.warn(
            f"The writer of {path} was never closed, so its records are in {draft.path}. "
            "Use it in a with block, or call close().",
            stacklevel=1,
        )


def _payload(record: Any, feature_lists: Mapping[str, Any] | None) -> bytes:
    if feature_lists is not None and not isinstance(feature_lists, Mapping):
        raise TypeError(f"feature_lists must be a dict, got {reprlib.repr(feature_lists)}")
    if isinstance(record, Mapping):
        return encode(record, feature_lists)
    if feature_lists is not None:
        raise TypeError(f"With feature_lists, record must be a dict, got {reprlib.repr(record)}")
    if isinstance(record, bytes | bytearray | memoryview):
        return bytes(record)
    if hasattr(record, "SerializeToString"):
        return bytes(record.SerializeToString(deterministic=True))
    raise TypeError(f"record must be bytes, a proto or a dict, got {reprlib.repr(record)}")
