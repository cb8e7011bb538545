"""One event file for all who write to a folder, since TensorBoard follows only the newest."""

from __future__ import annotations

import os
import threading
import weakref

from stepwell import _filesystem as fs
from stepwell._arguments import as_text
from stepwell.formats.records import RecordWriter
from stepwell.v1._file_writer import FileWriter

_writers: weakref.WeakValueDictionary[tuple[int, str], FileWriter] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def shared_writer(folder: str | os.PathLike[str]) -> FileWriter:
    """The folder's writer. Do not close it: it closes when its last user lets go of it."""
    key = os.getpid(), fs.canonical(as_text("The folder", folder))
    with _lock:
        writer = _writers.get(key)
        if writer is None or not _has_its_file(writer):
            writer = _writers[key] = FileWriter(folder)
            weakref.finalize(writer, writer._events.close)
        return writer


def _has_its_file(writer: FileWriter) -> bool:
    """A writer may outlive a run that crashed, and whose folder was then cleared."""
    file = writer._events._file
    return os.path.exists(file._file.name) if isinstance(file, RecordWriter) else file is not None
