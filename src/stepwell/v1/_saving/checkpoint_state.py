"""tf.train's functions for the `checkpoint` state file, and for the files of a prefix."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from stepwell import _filesystem as fs
from stepwell._arguments import PathLike, as_text, choice
from stepwell.checkpoint import _finding, _tensorflow
from stepwell.errors import CheckpointError
from stepwell.formats.protos.saver import SaverDef

__all__ = [
    "SaverDef",
    "checkpoint_exists",
    "checkpoints_iterator",
    "generate_checkpoint_state_proto",
    "get_checkpoint_mtimes",
    "get_checkpoint_state",
    "latest_checkpoint",
    "remove_checkpoint",
    "update_checkpoint_state",
]


def generate_checkpoint_state_proto(
    save_dir: PathLike,
    model_checkpoint_path: PathLike,
    all_model_checkpoint_paths: Sequence[PathLike] | None = None,
    all_model_checkpoint_timestamps: Sequence[float] | None = None,
    last_preserved_timestamp: float | None = None,
) -> Any:
    """A CheckpointState. If `save_dir` is relative, relative paths are made relative to it."""
    return _tensorflow.new_state(
        as_text("save_dir", save_dir),
        model_checkpoint_path,
        all_model_checkpoint_paths or [],
        all_model_checkpoint_timestamps,
        last_preserved_timestamp,
    )


def update_checkpoint_state(
    save_dir: PathLike,
    model_checkpoint_path: PathLike,
    all_model_checkpoint_paths: Sequence[PathLike] | None = None,
    latest_filename: str | None = None,
    all_model_checkpoint_timestamps: Sequence[float] | None = None,
    last_preserved_timestamp: float | None = None,
) -> None:
    """Replace the state file, atomically."""
    _tensorflow.write_state(
        as_text("save_dir", save_dir),
        model_checkpoint_path,
        all_model_checkpoint_paths or [],
        name=latest_filename or _tensorflow.STATE_FILE,
        timestamps=all_model_checkpoint_timestamps,
        last_preserved=last_preserved_timestamp,
        relative=False,
    )


def get_checkpoint_state(checkpoint_dir: PathLike, latest_filename: str | None = None) -> Any:
    """The CheckpointState, with each path inside `checkpoint_dir`; None if it cannot be read."""
    folder = as_text("checkpoint_dir", checkpoint_dir)
    try:
        return _tensorflow.read_state(folder, latest_filename or _tensorflow.STATE_FILE)
    except _tensorflow.NoPathError as error:
        raise ValueError(f"Invalid checkpoint state loaded from {folder}: {error}") from None
    except CheckpointError as error:
        logging.getLogger("stepwell").warning("%s It is ignored.", error)
        return None


def latest_checkpoint(checkpoint_dir: PathLike, latest_filename: str | None = None) -> str | None:
    """The prefix that the state file names, or None if there is no state file.

    If that checkpoint is gone, the newest one that is there takes its place. Under another
    `latest_filename` that must be one that the file lists, since the folder holds other series.
    """
    folder, name = (
        as_text("checkpoint_dir", checkpoint_dir),
        latest_filename or _tensorflow.STATE_FILE,
    )
    if not fs.is_file(os.path.join(folder, name)):
        return None
    return next(
        iter(_tensorflow.newest_first(folder, name, unlisted=name == _tensorflow.STATE_FILE)), None
    )


def checkpoints_iterator(
    checkpoint_dir: PathLike,
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], bool] | None = None,
) -> Iterator[str]:
    """Yield `latest_checkpoint(checkpoint_dir)` whenever it changes.

    It ends after waiting `timeout` seconds in vain, unless `timeout_fn` is given and returns False.
    """
    folder = as_text("checkpoint_dir", checkpoint_dir)

    def polls() -> Iterator[str | None]:
        previous = None
        while True:
            latest = latest_checkpoint(folder)
            yield None if latest == previous else latest
            previous = latest or previous

    return _finding.paced(polls(), min_interval_secs, timeout, timeout_fn)


def checkpoint_exists(checkpoint_prefix: PathLike) -> bool:
    """Whether a V1 or V2 checkpoint has this prefix."""
    return _tensorflow.exists(as_text("checkpoint_prefix", checkpoint_prefix))


def get_checkpoint_mtimes(checkpoint_prefixes: Iterable[PathLike]) -> list[float]:
    """When each checkpoint was written, in seconds of Unix time. Missing ones are left out."""
    if isinstance(checkpoint_prefixes, str | bytes | os.PathLike):
        raise TypeError(f"checkpoint_prefixes must be a list, got {checkpoint_prefixes!r}")
    found = (_tensorflow.index_files(as_text("A prefix", each)) for each in checkpoint_prefixes)
    return [fs.info_of(paths[0]).modified for paths in found if paths]


def remove_checkpoint(
    checkpoint_prefix: PathLike,
    checkpoint_format_version: int = SaverDef.V2,
    meta_graph_suffix: str = "meta",
) -> None:
    """Remove the checkpoint's files of that format, and its graph."""
    versions = (SaverDef.LEGACY, SaverDef.V1, SaverDef.V2)
    is_v2 = choice("checkpoint_format_version", checkpoint_format_version, versions) == SaverDef.V2
    _tensorflow.remove_checkpoint(
        as_text("checkpoint_prefix", checkpoint_prefix),
        version=2 if is_v2 else 1,
        meta_suffix=meta_graph_suffix,
    )
