"""What the rest of stepwell needs of a place that holds files."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Literal, NamedTuple, Protocol, TypeAlias

from stepwell import storage
from stepwell._filesystem.claims import Claim

Bytes: TypeAlias = bytes | memoryview
AnyPath: TypeAlias = object  # a string, or a location: anything whose `str` is the path or URL

LOCK = ".stepwell-lock"  # a run's claim on its folder, on a disk
GENERATIONS = ".stepwell-generations"  # and in an object store
TRANSACTION_KIND = "checkpoint"  # tells its temporaries from those of files being replaced
TRANSACTION = f"{storage.TEMPORARY}{TRANSACTION_KIND}"  # how their names begin
# The first file of a folder that is being uploaded. On a disk it marks a copy of such a folder.
UPLOAD_MARK = ".stepwell-upload"


class NotAFileError(OSError):
    """A name stands for a folder, a device, a pipe, or a link that is not to be followed."""


class Info(NamedTuple):
    kind: Literal["file", "folder", "other"]
    size: int
    modified: float
    version: Hashable  # differs whenever the contents do


class RandomAccessFile(Protocol):
    """An open file. Threads and forked processes may share it."""

    info: Info  # as it was when the file was opened

    def read_at(self, offset: int, into: memoryview) -> int:
        """Fill the start of `into`, and return how much: 0 only at the file's end."""

    def read_all(self) -> bytes:
        """The whole of a file that was just opened."""

    def was_replaced(self) -> bool:
        """Whether the file's name now stands for other contents."""

    def close(self) -> None: ...


def pieces_of(file: RandomAccessFile, offset: int = 0, size: int = 1 << 20) -> Iterator[bytes]:
    """The file from `offset` to its end, in pieces of at most `size` bytes."""
    buffer = memoryview(bytearray(min(size, max(file.info.size, 1 << 12))))
    while count := file.read_at(offset, buffer):
        yield bytes(buffer[:count])
        offset += count


class Transaction(Protocol):
    """A new folder, which readers take for whole only once it is committed."""

    name: str  # of the folder beside the target in which to write the files

    def commit(self, seal: str, contents: bytes) -> None:
        """Add the last file, `seal`. After this the folder is there, whole and durable."""


class FileSystem(Protocol):
    """Failures are `OSError`s. Under `guarded`, what commits or removes first checks the claim."""

    def info(self, path: AnyPath) -> Info | None:
        """What is known of a file or folder, or None if nothing has that name."""

    def names_in(self, folder: AnyPath) -> list[str]:
        """The names directly in a folder, sorted. One that does not exist has none."""

    def files_in(self, folder: AnyPath, *, recursive: bool = False) -> dict[str, Info]:
        """A folder's files, by their paths from it."""

    def glob(self, pattern: str) -> list[str]:
        """The files that match, sorted. `**` stands for any number of folders."""

    def open(self, path: AnyPath, *, follow_links: bool = True) -> RandomAccessFile:
        """An ordinary file. Anything else raises `NotAFileError`."""

    def open_stream(self, path: AnyPath) -> IO[bytes]:
        """A file for reading from start to end."""

    def ensure_folder(self, path: AnyPath) -> None: ...

    def write_file(self, path: AnyPath, pieces: Sequence[Bytes]) -> None:
        """Write a new file, as of a transaction. A failure may leave a part of it."""

    def sync_folder(self, path: AnyPath) -> None:
        """Make the names in a folder durable, and what was appended to a `GrowingFile` there."""

    def replace_file(self, path: AnyPath, pieces: Iterable[Bytes]) -> None:
        """Whatever happens meanwhile, `path` ends with its old contents or with all the pieces."""

    def draft_in(self, folder: AnyPath, kind: str) -> Path:
        """An unused local path, at which to write a file that `publish` will put in `folder`."""

    def publish(self, draft: Path, target: AnyPath) -> None:
        """Give a finished draft its name, at once and durably."""

    def move(self, source: AnyPath, target: AnyPath, *, seal: str | None = None) -> None:
        """Rename a file, or a committed folder with that `seal`, durably."""

    def remove(self, path: AnyPath) -> None:
        """Remove a file, if it is there."""

    def transaction(self, target: AnyPath) -> AbstractContextManager[Transaction]:
        """Make the folder `target`, whole or not at all."""

    def is_unfinished(self, folder: AnyPath, seal: str) -> bool:
        """Whether `folder` is that of a transaction which was never committed."""

    def discard(self, folder: AnyPath, seal: str, *, keep_name: bool = False) -> None:
        """Undo a transaction, so that no crash leaves a part that passes for the whole.

        `keep_name` is for one that an earlier writer may still be at work on.
        """

    def clear_temporaries(self, folder: AnyPath) -> None:
        """Remove what transactions and `discard` have left in `folder`."""

    def claim(self, folder: AnyPath) -> Claim:
        """Become the one writer of `folder`. BlockingIOError if another keeps it."""
