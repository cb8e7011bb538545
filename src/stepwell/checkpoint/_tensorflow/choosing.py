"""Chooses the newest checkpoint that verifies."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Hashable

from stepwell import _filesystem as fs
from stepwell.checkpoint._tensorflow import prefixes, state
from stepwell.checkpoint._tensorflow.reader import TensorFlowReader
from stepwell.errors import CheckpointError
from stepwell.formats.checkpoints.files import DamagedFileError

# So that reading a folder's variables one by one does not check its whole checkpoint each time.
_LARGE = 16 << 20
_verified: deque[Hashable] = deque(maxlen=64)


def first_sound(
    path: str,
    *,
    above: int | None = None,
    tolerated: set[Hashable] | None = None,
    unless: Hashable = None,
    trust_only_one: bool = False,
) -> TensorFlowReader | None:
    """The checkpoint that `path` stands for; in a folder, one that is damaged is passed over.

    It is None unless it has a step `above` the given one, and another version than `unless`.
    With `tolerated`, which remembers the damaged ones until their files change, it is no error
    that all are. With `trust_only_one`, a checkpoint that no other could replace is left to be
    verified as it is read.
    """
    damaged = set() if tolerated is None else tolerated
    errors: dict[str, DamagedFileError] = {}
    while True:
        found = state.candidates(path)
        versions = ((prefix, version_of(prefix)) for prefix in found)
        prefix, files = next((each for each in versions if each[1] not in damaged), (None, ()))
        if prefix is None or files == unless:
            break
        try:
            reader = TensorFlowReader(prefix)
            if above is not None and (reader.step is None or reader.step <= above):
                return None
            if not (trust_only_one and len(found) == 1) and files not in _verified:
                reader.verify()
                if sum(size for _, size, *_ in files) >= _LARGE:
                    _verified.append(files)
            return reader
        except CheckpointError as error:
            if version_of(prefix) != files or prefix not in state.candidates(path):
                continue  # pruned or replaced just now
            is_alone = len(found) == 1 and tolerated is None and above is None
            if not isinstance(error, DamagedFileError) or is_alone:
                raise
            damaged.add(files)
            errors[os.path.basename(prefix)] = error
            warnings.warn(f"{error} It is passed over.", stacklevel=4)
    if errors and tolerated is None and above is None:
        raise CheckpointError(
            f"Every checkpoint in {path} is damaged: {', '.join(sorted(errors))}. Put a sound copy "
            "back; or, to start afresh, move these away or use another folder."
        ) from next(iter(errors.values()))
    return None


def version_of(prefix: str) -> tuple[tuple[str, int, Hashable], ...]:
    """Something that differs whenever one of the checkpoint's files has changed."""
    files = []
    for path in [*(prefixes.index_files(prefix) or [prefix]), *prefixes.data_files(prefix)]:
        try:
            info = fs.info_of(path)
        except OSError:
            continue  # its reader will say what is wrong
        files.append((path, info.size, info.version))
    return tuple(files)
