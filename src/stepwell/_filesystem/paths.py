"""Tells which filesystem a path is on, and does the common things to a path on any."""

from __future__ import annotations

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

from stepwell import storage
from stepwell._arguments import as_text
from stepwell._filesystem import client
from stepwell._filesystem.interface import GENERATIONS, LOCK, AnyPath, Bytes, FileSystem, Info
from stepwell._filesystem.local import LocalFileSystem
from stepwell._filesystem.remote import RemoteFileSystem
from stepwell._urls import Url, is_url

Location: TypeAlias = Path | Url

_LOCAL, _REMOTE = LocalFileSystem(), RemoteFileSystem()


def location(name: str, value: object) -> Location:
    """The absolute path or the URL that the argument `name` means."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got {value!r}")
    if not (text := as_text(name, value)):
        raise ValueError(f"{name} must be a path, got an empty string")
    if not is_url(text):
        return Path(text).absolute()
    if not is_url(text.rstrip("/")):
        raise ValueError(f"{name} must name a bucket or a host, got {text!r}")
    client.backends(text)
    return at(text)


def at(path: AnyPath) -> Location:
    """A path that has been checked already, as an object."""
    return Url(str(path).rstrip("/")) if is_url(path) else Path(str(path))


def canonical(path: str | os.PathLike[str]) -> str:
    """The same for every spelling of a path."""
    return str(at(path)) if is_url(path) else os.path.realpath(path)


def of(path: AnyPath) -> FileSystem:
    return _REMOTE if is_url(path) else _LOCAL


def exists(path: AnyPath) -> bool:
    return _kind(path) is not None


def is_file(path: AnyPath) -> bool:
    return _kind(path) == "file"


def is_dir(path: AnyPath) -> bool:
    return _kind(path) == "folder"


def was_claimed(folder: AnyPath) -> bool:
    """Whether a run has ever written in `folder`, here or where it was copied from."""
    return exists(at(folder) / LOCK) or exists(at(folder) / GENERATIONS)


def check_bucket(path: AnyPath) -> None:
    """Raise unless a URL's bucket exists. Some stores would make a mistyped one."""
    if is_url(path):
        client.check_bucket(str(path))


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


def read_at(stream: IO[bytes], offset: int, size: int) -> bytes:
    """Read from a stream without trusting its position, which a forked child may share."""
    if hasattr(os, "pread") and isinstance(getattr(stream, "raw", stream), io.FileIO):
        return os.pread(stream.fileno(), size, offset)
    stream.seek(offset)
    return stream.read(size)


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


def _kind(path: AnyPath) -> str | None:
    """As in `os.path`, what a disk will not tell of is absent. A store's failure is raised."""
    try:
        info = of(path).info(path)
    except (OSError, ValueError):
        if is_url(path):
            raise
        return None
    return None if info is None else info.kind
