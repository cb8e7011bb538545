"""The operations that change a disk, kept apart so that tests can fail each one in turn.

Checkpoints, event files and records go through them. The kernel cache, which may be lost, and
what other libraries write, such as a profiler's trace, do not. `_filesystem` builds on them.

Call them as `storage.rename(...)`: a name imported from here would escape those tests.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import os
import shutil
import sys
import uuid
from collections.abc import Iterable
from pathlib import Path

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

TEMPORARY = ".stepwell-tmp-"  # how the name of anything unfinished begins
# A write this large bypasses the page cache, if it starts on a page both in memory and in the file.
DIRECT_BYTES = 1 << 24
PAGE = 4096
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}

_locks: set[io.FileIO] = set()


def create_folder(path: Path) -> None:
    os.mkdir(path)


def create(path: Path) -> io.FileIO:
    """A new, unbuffered file. One that exists is never overwritten."""
    return io.FileIO(path, "xb")


def write(file: io.FileIO, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    if len(rest) >= DIRECT_BYTES and not rest.readonly:
        rest = rest[_write_pages(file, rest) :]
    while rest:
        rest = rest[file.write(rest) :]


def append(file: io.FileIO, data: memoryview) -> int:
    """One write, which may take only the start of `data`. Returns how much it took."""
    return file.write(data)


def sync_file(file: io.FileIO) -> None:
    if sys.platform == "darwin":  # where fsync stops short of the drive's own cache
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            return
    os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make the folder's entries durable, where the system has a way to."""
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)


def remove(path: Path) -> None:
    """Remove a file or a whole folder. Of a link, only the link goes."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def lock(path: Path) -> io.FileIO | None:
    """Hold `path` until `unlock` or this process's end. None if the filesystem has no locks.

    Raises BlockingIOError if it is held already, be that by this process.
    """
    file = io.FileIO(path, "ab")
    _locks.add(file)
    try:
        if sys.platform == "win32":
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            # Not lockf, which is dropped when any code in the process closes the same file.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        _locks.discard(file)
        file.close()
        if error.errno in {*_UNSUPPORTED, errno.ENOLCK}:
            return None
        if error.errno == errno.EACCES:
            raise BlockingIOError(errno.EAGAIN, "The file is locked", str(path)) from error
        raise
    return file


def unlock(file: io.FileIO) -> None:
    _locks.discard(file)
    with contextlib.closing(file):
        if sys.platform != "win32" and not file.closed:
            fcntl.flock(file, fcntl.LOCK_UN)  # a child forked just now may still share it


def temporary_in(folder: Path, kind: str = "file") -> Path:
    return folder / f"{TEMPORARY}{kind}-{uuid.uuid4().hex}"


def ensure_folder(path: Path) -> None:
    """Make a folder and its missing parents, durably."""
    if path.is_dir():
        return
    ensure_folder(path.parent)
    try:
        create_folder(path)
    except FileExistsError:
        if not path.is_dir():
            what = "A file" if path.exists() else "A link that leads nowhere"
            raise NotADirectoryError(errno.ENOTDIR, f"{what} is in the way", str(path)) from None
    sync_folder(path.parent)


def write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Write and sync a new file. Its name is durable only once its folder is synced too."""
    with create(path) as file:
        for piece in pieces:
            write(file, piece)
        sync_file(file)


def replace_file(path: Path, *pieces: bytes | memoryview) -> None:
    """Whatever happens meanwhile, `path` ends with its old contents or with all the pieces."""
    temporary = temporary_in(path.parent)
    try:
        write_file(temporary, pieces)
        rename(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            remove(temporary)
        raise
    sync_folder(path.parent)


def _write_pages(file: io.FileIO, data: memoryview) -> int:
    """Write what can go straight to the disk, and return its size.

    Copying into the page cache would take a core from training, and memory for a second copy.
    """
    if sys.platform != "linux":
        return 0
    if ctypes.addressof(ctypes.c_char.from_buffer(data)) % PAGE or file.tell() % PAGE:
        return 0
    done, end = 0, len(data) - len(data) % PAGE
    flags = fcntl.fcntl(file, fcntl.F_GETFL)
    try:
        fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
        while done < end:
            done += file.write(data[done:end])
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        fcntl.fcntl(file, fcntl.F_SETFL, flags)
    return done


def _leave_locks_to_the_parent() -> None:
    """Or a DataLoader's workers would keep the lock of a parent that was killed."""
    while _locks:
        _locks.pop().close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_locks_to_the_parent)
