"""A folder of TensorFlow's checkpoints, as the session that writes or restores them uses it."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

from stepwell import _filesystem as fs
from stepwell.checkpoint import _run, _tensorflow
from stepwell.checkpoint._tensorflow import first_sound, remove_unfinished
from stepwell.errors import CheckpointError


@contextlib.contextmanager
def locked(folder: str) -> Iterator[fs.Claim]:
    """Keep a second writer out. Readers take no lock, so that evaluation can run alongside."""
    directory = fs.location("checkpoint_dir", folder)
    try:
        fs.check_bucket(directory)
        if fs.exists(directory) and not fs.is_dir(directory):
            raise CheckpointError(f"{folder} is a file, but a run needs a folder.")
        claim = fs.of(directory).claim(directory)
    except BlockingIOError:
        raise CheckpointError(
            f"{folder} is in use by another run. Stop that one, close its session, or use another "
            "folder."
        ) from None
    except OSError as error:
        if not fs.is_url(directory):
            raise
        raise _run.unreachable(directory, error) from None
    try:
        if claim.warning:
            warnings.warn(claim.warning, stacklevel=2)
        else:
            remove_unfinished(str(directory))
        yield claim
    finally:
        claim.release()


@contextlib.contextmanager
def saving_under(claim: fs.Claim | None) -> Iterator[None]:
    """In this block a save stops if the folder has gone to another run, and waits out an outage."""
    with fs.guarded(claim), fs.waiting_out():
        if claim is not None:
            claim.check()  # before even a temporary file is made, or one of the other run's removed
        yield


def restore_newest(session: object, saver: Any, folder: str) -> bool:
    """Restore the newest checkpoint that verifies. False only if the folder holds no run."""
    directory = fs.location("checkpoint_dir", folder)
    if not fs.is_dir(directory):
        return False
    inside = os.path.join(folder, "")  # since a checkpoint beside the folder may have its name
    found = _tensorflow.candidates(inside)
    state_file = directory / _tensorflow.STATE_FILE
    if not fs.is_file(state_file) and all(_tensorflow.step_in_name(each) is None for each in found):
        if _run.entries(directory):
            raise CheckpointError(
                f"{folder} holds a run of stepwell.Session, which a Saver cannot go on with. Use "
                "that, or another folder."
            )
        return False  # at most weights that were put there for a warm start
    if (reader := first_sound(inside, trust_only_one=True)) is None:
        raise CheckpointError(
            f"{state_file} shows that a run was saved, but its checkpoints are gone. "
            "Put them back; or, to start afresh, remove that file or use another folder."
        )
    saver.restore(session, reader.path)
    # The damaged ones must not count towards max_to_keep, and push the sound ones out.
    damaged = found[: found.index(reader.path)] if reader.path in found else []
    saver.recover_last_checkpoints([each for each in _listed(inside) if each not in damaged])
    return True


def _listed(folder: str) -> list[str]:
    with contextlib.suppress(CheckpointError):
        if (found := _tensorflow.read_state(folder)) is not None:
            return list(found.all_model_checkpoint_paths)
    return []
