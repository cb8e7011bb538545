"""Tells which filesystem a path is on, and does the common things to a path on any."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

from stepwell import storage
from stepwell._filesystem.interface import AnyPath, Bytes, FileSystem, Info
from stepwell._filesystem.local import LocalFileSystem

Location: TypeAlias = Path

_LOCAL = LocalFileSystem()


def location(name: str, value: object) -> Location:
    """The absolute path that the argument `name` means."""
    return storage.local_path(name, value)


def at(path: AnyPath) -> Location:
    """A path that has been checked already, as an object."""
    return Path(str(path))


def of(path: AnyPath) -> FileSystem:
    return _LOCAL


def exists(path: AnyPath) -> bool:
    return os.path.exists(str(path))


def is_file(path: AnyPath) -> bool:
    return os.path.isfile(str(path))


def is_dir(path: AnyPath) -> bool:
    return os.path.isdir(str(path))


def size_of(path: AnyPath) -> int:
    return info_of(path).size


def info_of(path: AnyPath) -> Info:
    if (info := of(path).info(path)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return info


def names_in(folder: AnyPath) -> list[str]:
    return of(folder).names_in(folder)


def glob(pattern: str) -> list[str]:
    return of(pattern).glob(pattern)


def open_stream(path: AnyPath) -> IO[bytes]:
    return of(path).open_stream(path)


def read_bytes(path: AnyPath) -> bytes:
    with open_stream(path) as stream:
        return stream.read()


@contextlib.contextmanager
def drafted(path: AnyPath, kind: str = "file") -> Iterator[Path]:
    """A local path to write at. Unless the block fails, that file then becomes `path`."""
    filesystem = of(path)
    draft = filesystem.draft_in(os.path.dirname(str(path)), kind)
    try:
        yield draft
        filesystem.publish(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            storage.remove(draft)
        raise


def replace_file(path: AnyPath, *pieces: Bytes) -> None:
    """Write a file whole or not at all, and make its folder if need be."""
    filesystem = of(path)
    filesystem.ensure_folder(os.path.dirname(str(path)))
    filesystem.replace_file(path, pieces)
