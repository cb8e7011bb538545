"""Where runs and data are kept: a disk, or whatever fsspec reaches by a URL.

Siblings use only what is exported here, as `from stepwell import _filesystem as fs`. `location`
checks a user's argument, and `of` gives the `FileSystem` that a path is on. The other functions
are for code that works on strings, since a prefix of TensorFlow's may end in "/".
"""

from stepwell._filesystem.claims import Claim, ClaimLostError, guarded
from stepwell._filesystem.interface import (
    FileSystem,
    Info,
    NotAFileError,
    RandomAccessFile,
    pieces_of,
)
from stepwell._filesystem.local import LOCK, TRANSACTION
from stepwell._filesystem.paths import (
    Location,
    at,
    drafted,
    exists,
    glob,
    info_of,
    is_dir,
    is_file,
    location,
    names_in,
    of,
    open_stream,
    read_bytes,
    replace_file,
    size_of,
)

__all__ = [
    "LOCK",
    "TRANSACTION",
    "Claim",
    "ClaimLostError",
    "FileSystem",
    "Info",
    "Location",
    "NotAFileError",
    "RandomAccessFile",
    "at",
    "drafted",
    "exists",
    "glob",
    "guarded",
    "info_of",
    "is_dir",
    "is_file",
    "location",
    "names_in",
    "of",
    "open_stream",
    "pieces_of",
    "read_bytes",
    "replace_file",
    "size_of",
]
