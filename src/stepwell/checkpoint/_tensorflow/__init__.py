"""TensorFlow's checkpoints: finding, reading, writing and removing them.

A checkpoint is known by its prefix, which is a string and not a Path, since it may end in "/".
Others use only what is exported here.
"""

from stepwell.checkpoint._tensorflow.choosing import first_sound, version_of
from stepwell.checkpoint._tensorflow.prefixes import (
    exists,
    index_files,
    named_by,
    of_saved_model,
    prefixes_in,
    stem,
    step_in_name,
)
from stepwell.checkpoint._tensorflow.reader import HELD_AS_BITS, RESERVED, TensorFlowReader, is_held
from stepwell.checkpoint._tensorflow.state import (
    STATE_FILE,
    NoPathError,
    candidates,
    find_prefix,
    new_state,
    newest_first,
    read_state,
    write_state,
)
from stepwell.checkpoint._tensorflow.writer import (
    remove_checkpoint,
    remove_unfinished,
    write_checkpoint,
)

__all__ = [
    "HELD_AS_BITS",
    "RESERVED",
    "STATE_FILE",
    "NoPathError",
    "TensorFlowReader",
    "candidates",
    "exists",
    "find_prefix",
    "first_sound",
    "index_files",
    "is_held",
    "named_by",
    "new_state",
    "newest_first",
    "of_saved_model",
    "prefixes_in",
    "read_state",
    "remove_checkpoint",
    "remove_unfinished",
    "stem",
    "step_in_name",
    "version_of",
    "write_checkpoint",
    "write_state",
]
