"""A folder's `checkpoint` state file, and the checkpoint that a path stands for.

A state file names where its folder once was. Since that may now be the original of a copy, a path
in it is never followed out of the folder.
"""

from __future__ import annotations

import functools
import logging
import ntpath
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stepwell import _filesystem as fs
from stepwell._arguments import PathLike, as_text
from stepwell.checkpoint._tensorflow import prefixes
from stepwell.errors import CheckpointError
from stepwell.formats.checkpoints import state as state_file
from stepwell.formats.checkpoints.files import DamagedFileError
from stepwell.formats.protos.saver import CheckpointState

STATE_FILE = "checkpoint"


def find_prefix(path: PathLike) -> str | None:
    """The prefix that `path` stands for, or None. The checkpoint is not verified.

    `path` is a prefix, a file of a checkpoint, a state file, a SavedModel, or a folder, which
    stands for the checkpoint that its state file names, and else for its newest by step.
    """
    return next(iter(candidates(as_text("path", path))), None)


def candidates(path: str) -> list[str]:
    """The prefix that `path` stands for, and then those that could take its place."""
    if prefix := prefixes.named_by(path):
        return [prefix]
    folder, name = os.path.split(path)
    if name == STATE_FILE and fs.is_file(path):
        path = folder
    elif not fs.is_dir(path):
        return []
    return newest_first(path) or list(filter(None, [prefixes.of_saved_model(path)]))


def newest_first(folder: str, name: str = STATE_FILE, *, unlisted: bool = True) -> list[str]:
    """A folder's checkpoints: the one that the state file names, then all others by step.

    Without `unlisted`, the others are those in the state file's list, from its end.
    """
    try:
        state = read_state(folder, name)
    except DamagedFileError as error:
        _tell_once(f"{error} It is ignored.")
        state = None
    # People who edit the file often give the name of an index or a data file.
    path = state.model_checkpoint_path if state else None
    latest = [prefixes.named_by(path) or path] if path else []
    listed = state.all_model_checkpoint_paths[::-1] if state else []
    by_step = [prefix for _, prefix in reversed(prefixes.prefixes_in(folder))] if unlisted else []
    present = {*by_step, *filter(fs.is_file, latest)}  # a V1 file counts even if it is cut
    named = dict.fromkeys([*latest, *by_step, *listed])
    found = [prefix for prefix in named if prefix in present or prefixes.index_files(prefix)]
    if latest and found and found[0] != latest[0]:
        _tell_once(f"{latest[0]} is named as the latest, but is missing. {found[0]} is used.")
    return found


def read_state(folder: PathLike, name: str = STATE_FILE) -> Any:
    """The folder's CheckpointState, or None if it has no state file.

    Each path in it is `folder` joined with a name, and may name a checkpoint that is gone.
    A state file that cannot be understood raises CheckpointError.
    """
    folder = as_text("folder", folder)
    path = os.path.join(folder, name)
    if not fs.is_file(path):
        return None
    state = state_file.read(path)
    if not state.model_checkpoint_path:
        raise NoPathError(f"{path} is damaged at offset 0: it has no model_checkpoint_path.")
    written = [state.model_checkpoint_path, *state.all_model_checkpoint_paths]
    if invalid := [each for each in written if "\0" in each or ntpath.basename(each) == ".."]:
        raise DamagedFileError(f"{path} is damaged at offset 0: {invalid[0]!r} is no prefix.")
    resolved = [_inside(folder, each) for each in written]
    state.model_checkpoint_path, state.all_model_checkpoint_paths[:] = resolved[0], resolved[1:]
    return state


def write_state(
    folder: PathLike,
    latest: PathLike,
    all_paths: Sequence[PathLike] = (),
    *,
    name: str = STATE_FILE,
    timestamps: Sequence[float] | None = None,
    last_preserved: float | None = None,
    relative: bool = True,
) -> None:
    """Replace the state file atomically. The paths are prefixes as they would be opened.

    With `relative` they are written relative to `folder`, so that TensorFlow can open it after a
    move. Otherwise, as in TensorFlow, those that are absolute stay so.
    """
    folder = as_text("folder", folder)
    state = new_state(folder, latest, all_paths, timestamps, last_preserved)
    if relative:
        paths = state.all_model_checkpoint_paths
        paths[:] = [_relative(each, folder) if _is_absolute(each) else each for each in paths]
        state.model_checkpoint_path = paths[-1]
    target = os.path.join(folder, name)
    named = state.model_checkpoint_path
    if Path(target).absolute() == Path("" if fs.is_url(named) else folder, named).absolute():
        raise CheckpointError(
            f"The save path {latest} conflicts with the path used for the checkpoint state. "
            "Use another save path."
        )
    fs.of(target).replace_file(target, [state_file.encode(state)])


def new_state(
    folder: str,
    latest: PathLike,
    all_paths: Sequence[PathLike],
    timestamps: Sequence[float] | None,
    last_preserved: float | None,
) -> Any:
    """The CheckpointState that TensorFlow makes, whose list always ends with `latest`."""
    if isinstance(all_paths, str | bytes | os.PathLike):
        raise TypeError(f"The paths of all checkpoints must be a list, got {all_paths!r}")
    newest = as_text("The latest checkpoint's path", latest)
    paths = [as_text("A checkpoint's path", each) for each in all_paths]
    if paths[-1:] != [newest]:
        paths.append(newest)
    if timestamps and len(timestamps) != len(paths):
        raise ValueError(f"The timestamps {timestamps} must match the checkpoints' paths {paths}")
    if not _is_absolute(folder):
        paths = [each if _is_absolute(each) else _relative(each, folder) for each in paths]
    return CheckpointState(
        model_checkpoint_path=paths[-1],
        all_model_checkpoint_paths=paths,
        all_model_checkpoint_timestamps=timestamps,
        last_preserved_timestamp=last_preserved,
    )


class NoPathError(DamagedFileError):
    """The state file can be read, but names no checkpoint."""


def _inside(folder: str, written: str) -> str:
    name = written.replace("\\", "/").rpartition("/")[2]
    name = "" if name == "." else os.path.splitdrive(name)[1]
    # A subfolder is honoured if it is really there, and is no link that leads elsewhere.
    within = _relative(written, folder) if _is_absolute(written) else written
    is_below = not _is_absolute(within) and ".." not in Path(within).parts
    if is_below and os.path.dirname(within) not in ("", "."):
        path = os.path.join(folder, within)
        parent = Path(os.path.realpath(os.path.dirname(path)))
        if parent.is_relative_to(os.path.realpath(folder)) and prefixes.index_files(path):
            return path
    return os.path.join(folder, name)


def _is_absolute(path: str) -> bool:
    return os.path.isabs(path) or fs.is_url(path)


def _relative(prefix: str, folder: str) -> str:
    if fs.is_url(prefix) != fs.is_url(folder):
        return prefix
    parent, name = os.path.split(prefix)
    try:
        parent = os.path.relpath(parent or ".", folder or ".")
    except ValueError:  # on another drive
        return prefix
    return name if parent == "." and name else os.path.join(parent, name)


@functools.lru_cache(maxsize=64)
def _tell_once(message: str) -> None:
    logging.getLogger("stepwell").warning(message)
