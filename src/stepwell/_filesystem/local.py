"""A disk. A transaction is a temporary folder that is renamed, and a claim is a lock."""

from __future__ import annotations

import contextlib
import errno
import glob
import io
import os
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Literal

from stepwell import storage
from stepwell._filesystem.claims import ClaimLostError, check_guard
from stepwell._filesystem.interface import (
    LOCK,
    TRANSACTION,
    TRANSACTION_KIND,
    UPLOAD_MARK,
    AnyPath,
    Bytes,
    Info,
    NotAFileError,
)

_MOST_AT_ONCE = 1 << 30  # bytes; some systems refuse a larger read


class LocalFileSystem:
    def info(self, path: AnyPath) -> Info | None:
        try:
            return _info(os.stat(str(path)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names_in(self, folder: AnyPath) -> list[str]:
        try:
            return sorted(os.listdir(str(folder) or "."))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files_in(self, folder: AnyPath, *, recursive: bool = False) -> dict[str, Info]:
        root, files = _path(folder), {}
        names = (p.relative_to(root).as_posix() for p in root.rglob("*"))
        for name in sorted(names) if recursive else self.names_in(folder):
            with contextlib.suppress(OSError):  # removed just now, or a link that leads nowhere
                if (info := _info(os.stat(root / name))).kind == "file":
                    files[name] = info
        return files

    def glob(self, pattern: str) -> list[str]:
        return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))

    def open(self, path: AnyPath, *, follow_links: bool = True) -> LocalFile:
        return LocalFile(str(path), follow_links)

    def open_stream(self, path: AnyPath) -> IO[bytes]:
        return open(str(path), "rb")

    def ensure_folder(self, path: AnyPath) -> None:
        storage.ensure_folder(_path(path))

    def write_file(self, path: AnyPath, pieces: Sequence[Bytes]) -> None:
        storage.write_file(_path(path), pieces)

    def sync_folder(self, path: AnyPath) -> None:
        storage.sync_folder(_path(path))

    def replace_file(self, path: AnyPath, pieces: Iterable[Bytes]) -> None:
        check_guard()
        storage.replace_file(_path(path), *pieces)

    def draft_in(self, folder: AnyPath, kind: str) -> Path:
        return storage.temporary_in(_path(folder), kind)

    def publish(self, draft: Path, target: AnyPath) -> None:
        self.move(draft, target)

    def move(self, source: AnyPath, target: AnyPath, *, seal: str | None = None) -> None:
        check_guard()
        old, new = _path(source), _path(target)
        storage.rename(old, new)
        for folder in dict.fromkeys([new.parent, old.parent]):
            storage.sync_folder(folder)

    def remove(self, path: AnyPath) -> None:
        check_guard()
        storage.remove(_path(path))

    @contextlib.contextmanager
    def transaction(self, target: AnyPath) -> Iterator[_Transaction]:
        check_guard()
        transaction = _Transaction(_path(target))
        try:
            storage.create_folder(transaction.temporary)
            yield transaction
        except BaseException:
            with contextlib.suppress(OSError):  # the next start tries again
                storage.remove(transaction.temporary)
            raise

    def is_unfinished(self, folder: AnyPath, seal: str) -> bool:
        inside = _path(folder)
        return os.path.exists(inside / UPLOAD_MARK) and not os.path.lexists(inside / seal)

    def discard(self, folder: AnyPath, seal: str, *, keep_name: bool = False) -> None:
        check_guard()
        path = _path(folder)
        storage.rename(path, storage.temporary_in(path.parent, TRANSACTION_KIND))

    def clear_temporaries(self, folder: AnyPath) -> None:
        if temporaries := list(_path(folder).glob(f"{TRANSACTION}*")):
            check_guard()
            # Or a power cut could bring a discarded folder's name back, without its files.
            storage.sync_folder(_path(folder))
            for path in temporaries:
                storage.remove(path)

    def claim(self, folder: AnyPath) -> _Lock:
        self.ensure_folder(folder)
        return _Lock(_path(folder))


class LocalFile:
    """An open file on a disk, which stays readable after it is removed."""

    def __init__(self, path: str, follow_links: bool) -> None:
        if not stat.S_ISREG(os.stat(path, follow_symlinks=follow_links).st_mode):
            raise NotAFileError(f"{path} is not an ordinary file")
        # In case the name has just been given to a pipe or a link.
        more = getattr(os, "O_NONBLOCK", 0) | (0 if follow_links else getattr(os, "O_NOFOLLOW", 0))
        self._path = path
        self._file = io.FileIO(path, opener=lambda name, flags: os.open(name, flags | more))
        self._status = os.fstat(self._file.fileno())
        self._position = threading.Lock()
        self.info = _info(self._status)

    def read_at(self, offset: int, into: memoryview) -> int:
        if hasattr(os, "preadv"):  # a file's position is shared with forked processes
            return os.preadv(self._file.fileno(), [into[:_MOST_AT_ONCE]], offset)
        with self._position:
            self._file.seek(offset)
            return self._file.readinto(into)

    def read_all(self) -> bytes:
        return self._file.readall()

    def was_replaced(self) -> bool:
        try:
            return not os.path.samestat(self._status, os.stat(self._path))
        except OSError:
            return False

    def close(self) -> None:
        self._file.close()


class _Transaction:
    def __init__(self, target: Path) -> None:
        self._target = target
        self.temporary = storage.temporary_in(target.parent, TRANSACTION_KIND)
        self.name = self.temporary.name

    def commit(self, seal: str, contents: bytes) -> None:
        check_guard()
        storage.write_file(self.temporary / seal, [contents])
        storage.sync_folder(self.temporary)
        storage.rename(self.temporary, self._target)
        storage.sync_folder(self._target.parent)


class _Lock:
    """A lock is on a file, not on its name, so `check` makes sure that the two still agree."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._folder_status = folder, os.stat(folder)
        self._file: io.FileIO | None = None
        self._take()
        self.warning: str | None = None
        if self._file is None:
            self.warning = f"{folder} cannot be locked, so nothing keeps a second run out of it."

    def check(self) -> None:
        if _is_at(self._folder / LOCK, self._status):
            return
        if _is_at(self._folder, self._folder_status) and not (self._folder / LOCK).exists():
            with contextlib.suppress(BlockingIOError):  # only the lock's file was tidied away
                self.release()
                self._take()
                return
        raise ClaimLostError.replaced(self._folder)

    def release(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            storage.unlock(file)

    def _take(self) -> None:
        self._file = storage.lock(self._folder / LOCK)
        self._status = os.stat(self._file.fileno() if self._file else self._folder / LOCK)


def _is_at(path: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), status)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            return False
        raise


def _path(path: AnyPath) -> Path:
    return Path(str(path)).absolute()


def _info(status: os.stat_result) -> Info:
    kind: Literal["file", "folder", "other"] = "other"
    if stat.S_ISREG(status.st_mode):
        kind = "file"
    elif stat.S_ISDIR(status.st_mode):
        kind = "folder"
    version = status.st_dev, status.st_ino, status.st_ctime_ns
    return Info(kind, status.st_size, status.st_mtime, version)
