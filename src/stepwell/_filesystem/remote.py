"""An object store, or anything else that fsspec reaches. Nothing can be renamed there.

A transaction writes its files in place, and its seal last. A folder without one is unfinished.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import io
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from stepwell import storage
from stepwell._filesystem import client, growing
from stepwell._filesystem.claims import check_guard, is_guarded
from stepwell._filesystem.generations import Generation
from stepwell._filesystem.interface import (
    TRANSACTION,
    UPLOAD_MARK,
    AnyPath,
    Bytes,
    Info,
    NotAFileError,
)
from stepwell._filesystem.remote_file import RemoteFile, RemoteStream
from stepwell._urls import Url


class RemoteFileSystem:
    def info(self, path: AnyPath) -> Info | None:
        found = client.info(_url(path))
        return None if found and found.kind != "folder" and str(path).endswith("/") else found

    def names_in(self, folder: AnyPath) -> list[str]:
        return sorted(client.listing(_url(folder)))

    def files_in(self, folder: AnyPath, *, recursive: bool = False) -> dict[str, Info]:
        found = client.listing(_url(folder), recursive=recursive)
        return {name: info for name, info in found.items() if info.kind == "file"}

    def glob(self, pattern: str) -> list[str]:
        return client.glob(pattern)

    def open(self, path: AnyPath, *, follow_links: bool = True) -> RemoteFile:
        if (info := client.info(url := _url(path))) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(url))
        if info.kind != "file":
            raise NotAFileError(f"{url} is not a file of a known size")
        return RemoteFile(url, info)

    def open_stream(self, path: AnyPath) -> IO[bytes]:
        return io.BufferedReader(RemoteStream(self.open(path)))

    def ensure_folder(self, path: AnyPath) -> None:
        """A folder comes with its first file."""

    def write_file(self, path: AnyPath, pieces: Sequence[Bytes]) -> None:
        client.write(_url(path), pieces)

    def sync_folder(self, path: AnyPath) -> None:
        growing.sync_all(_url(path))

    def replace_file(self, path: AnyPath, pieces: Iterable[Bytes]) -> None:
        check_guard()
        client.write(_url(path), list(pieces))

    def draft_in(self, folder: AnyPath, kind: str) -> Path:
        own = hashlib.sha256(os.fsencode(_url(folder))).hexdigest()[:16]
        (drafts := Path(_drafts(os.getpid()).name, own)).mkdir(parents=True, exist_ok=True)
        return storage.temporary_in(drafts, kind)

    def publish(self, draft: Path, target: AnyPath) -> None:
        url = _url(target)
        if is_guarded():
            self.sync_folder(url.parent)
        # In this order: what was there before the claim was checked is no newer run's.
        overwrite = not is_guarded() or client.info(url) is not None
        check_guard()
        if not client.upload(draft, url, overwrite=overwrite):
            check_guard()
            client.upload(draft, url, overwrite=True)
        storage.remove(draft)

    def move(self, source: AnyPath, target: AnyPath, *, seal: str | None = None) -> None:
        check_guard()
        old, new = _url(source), _url(target)
        if seal is None:
            client.copy(old, new)
            self.remove(old)
            return
        for name in sorted(self.files_in(old, recursive=True), key=lambda name: name == seal):
            client.copy(old / name, new / name)
        self.discard(old, seal)

    def remove(self, path: AnyPath) -> None:
        check_guard()
        client.remove(_url(path))

    @contextlib.contextmanager
    def transaction(self, target: AnyPath) -> Iterator[_Transaction]:
        """What a failure leaves is for `discard`, since the store may be out of reach."""
        check_guard()
        if not client.create(_url(target) / UPLOAD_MARK, uuid.uuid4().hex.encode()):
            raise FileExistsError(f"Another run is writing {target}")
        yield _Transaction(_url(target))

    def is_unfinished(self, folder: AnyPath, seal: str) -> bool:
        return client.info(_url(folder) / seal) is None

    def discard(self, folder: AnyPath, seal: str, *, keep_name: bool = False) -> None:
        url = _url(folder)
        names = list(self.files_in(url, recursive=True))  # first, so none is a newer run's
        if names:  # some stores go on listing a folder that is empty
            check_guard()
        for name in sorted(names, key=lambda name: (name != seal, name == UPLOAD_MARK)):
            if name != UPLOAD_MARK or not keep_name:
                client.remove(url / name)
        client.remove_empty_folder(url)

    def clear_temporaries(self, folder: AnyPath) -> None:
        for name in self.names_in(folder):
            if name.startswith(TRANSACTION):
                self.remove(_url(folder) / name)

    def claim(self, folder: AnyPath) -> Generation:
        return Generation(_url(folder))


class _Transaction:
    def __init__(self, target: Url) -> None:
        self._target, self.name = target, target.name

    def commit(self, seal: str, contents: bytes) -> None:
        growing.sync_all(self._target.parent)  # a checkpoint must not get ahead of the summaries
        check_guard()
        if not client.create(self._target / seal, contents):
            raise FileExistsError(f"Another run has written {self._target}")


@functools.cache
def _drafts(process: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="stepwell-drafts-")


def _url(path: AnyPath) -> Url:
    return Url(str(path).rstrip("/"))
