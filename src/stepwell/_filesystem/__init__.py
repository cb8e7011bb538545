"""Where runs and data are kept: a disk, or whatever fsspec reaches by a URL.

Siblings use only what is exported here, as `from stepwell import _filesystem as fs`. `location`
checks a user's argument, and `of` gives the `FileSystem` that a path is on. The other functions
are for code that works on strings, since a prefix of TensorFlow's may end in "/".
"""

from stepwell._filesystem.claims import Claim, ClaimLostError, guarded
from stepwell._filesystem.growing import GrowingFile
from stepwell._filesystem.interface import (
    GENERATIONS,
    LOCK,
    TRANSACTION,
    FileSystem,
    Info,
    NotAFileError,
    RandomAccessFile,
    pieces_of,
)
from stepwell._filesystem.outages import (
    OutageError,
    Patience,
    not_waiting,
    outage_behind,
    patiently,
    waiting_out,
)
from stepwell._filesystem.paths import (
    Location,
    at,
    canonical,
    check_bucket,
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
    read_at,
    read_bytes,
    replace_file,
    size_of,
    was_claimed,
)
from stepwell._urls import Url, is_url, redacted

__all__ = [
    "GENERATIONS",
    "LOCK",
    "TRANSACTION",
    "Claim",
    "ClaimLostError",
    "FileSystem",
    "GrowingFile",
    "Info",
    "Location",
    "NotAFileError",
    "OutageError",
    "Patience",
    "RandomAccessFile",
    "Url",
    "at",
    "canonical",
    "check_bucket",
    "drafted",
    "exists",
    "glob",
    "guarded",
    "info_of",
    "is_dir",
    "is_file",
    "is_url",
    "location",
    "names_in",
    "not_waiting",
    "of",
    "open_stream",
    "outage_behind",
    "patiently",
    "pieces_of",
    "read_at",
    "read_bytes",
    "redacted",
    "replace_file",
    "size_of",
    "waiting_out",
    "was_claimed",
]
