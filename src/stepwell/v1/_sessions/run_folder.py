"""A folder of TensorFlow's checkpoints, as the session that writes or restores them uses it."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

from stepwell import storage
from stepwell.checkpoint import _run
from stepwell.checkpoint._tensorflow import prefixes, state
from stepwell.checkpoint._tensorflow.choosing import first_sound
from stepwell.checkpoint._tensorflow.writer import remove_unfinished
from stepwell.errors import CheckpointError


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Keep a second writer out. Readers take no lock, so that evaluation can run alongside."""
    directory = storage.local_path("checkpoint_dir", folder)
    if directory.exists() and not directory.is_dir():
        raise CheckpointError(f"{folder} is a file, but a run needs a folder.")
    storage.ensure_folder(directory)
    try:
        lock = storage.lock(directory / _run.LOCK)
    except BlockingIOError:
        raise CheckpointError(
            f"{folder} is in use by another run. Stop that one, close its session, or use another "
            "folder."
        ) from None
    if lock is None:
        warnings.warn(
            f"{folder} cannot be locked, so nothing keeps a second run out.", stacklevel=2
        )
        yield
        return
    try:
        remove_unfinished(directory)
        yield
    finally:
        storage.unlock(lock)


def restore_newest(session: object, saver: Any, folder: str) -> bool:
    """Restore the newest checkpoint that verifies. False only if the folder holds no run."""
    directory = storage.local_path("checkpoint_dir", folder)
    if not directory.is_dir():
        return False
    inside = os.path.join(folder, "")  # since a checkpoint beside the folder may have its name
    found = state.candidates(inside)
    has_state = (directory / state.NAME).is_file()
    if not has_state and all(prefixes.step_in_name(each) is None for each in found):
        if _run.entries(directory):
            raise CheckpointError(
                f"{folder} holds a run of stepwell.Session, which a Saver cannot go on with. Use "
                "that, or another folder."
            )
        return False  # at most weights that were put there for a warm start
    if (reader := first_sound(inside, trust_only_one=True)) is None:
        raise CheckpointError(
            f"{directory / state.NAME} shows that a run was saved, but its checkpoints are gone. "
            "Put them back; or, to start afresh, remove that file or use another folder."
        )
    saver.restore(session, reader.path)
    # The damaged ones must not count towards max_to_keep, and push the sound ones out.
    damaged = found[: found.index(reader.path)] if reader.path in found else []
    saver.recover_last_checkpoints([each for each in _listed(inside) if each not in damaged])
    return True


def _listed(folder: str) -> list[str]:
    with contextlib.suppress(CheckpointError):
        if (found := state.read_state(folder)) is not None:
            return list(found.all_model_checkpoint_paths)
    return []
