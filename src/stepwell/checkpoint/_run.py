"""The names in a run's folder."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from stepwell import _filesystem as fs
from stepwell._filesystem import Location
from stepwell.checkpoint import _manifest
from stepwell.errors import CheckpointError

DAMAGED = "damaged-"
_NAME = re.compile(r"step-([0-9]{8,})(?:\.([0-9]+))?")
_TENSORFLOWS = re.compile(r"model\.ckpt-.*\..*", re.DOTALL)


class Entry(NamedTuple):
    step: int
    revision: int  # a step that is saved again gets a new folder, and the old one is pruned
    path: Location


def entries(directory: Location) -> list[Entry]:
    """The folders of the run's checkpoints, oldest first. Some may be `is_unfinished`."""
    matches = (_NAME.fullmatch(name) for name in names_in(directory))
    return sorted(Entry(int(m[1]), int(m[2] or 0), directory / m[0]) for m in matches if m)


def is_unfinished(folder: Location) -> bool:
    """Whether `folder` is an upload that is under way or was cut off, and so no checkpoint."""
    return fs.of(folder).is_unfinished(folder, _manifest.NAME)


def is_checkpoint(folder: Location) -> bool:
    """Whether this is one checkpoint, be it damaged or renamed, and not a run's folder."""
    names = set(names_in(folder))
    own = {_manifest.NAME, _manifest.TREE}
    if {fs.LOCK, fs.GENERATIONS} & names or any(_NAME.fullmatch(name) for name in names):
        return False
    return own <= names or bool(own & names and _NAME.search(folder.name))


def holds_tensorflows(directory: Location) -> bool:
    """Whether the run in `directory` is in TensorFlow's format."""
    found = any(map(_TENSORFLOWS.fullmatch, names_in(directory)))
    return (found or fs.is_file(directory / "checkpoint")) and not entries(directory)


def new_path(directory: Location, step: int) -> Location:
    revisions = [entry.revision for entry in entries(directory) if entry.step == step]
    return directory / (f"step-{step:08d}" + (f".{max(revisions) + 1}" if revisions else ""))


def quarantine_path(path: Location) -> Location:
    """An unused name for a damaged checkpoint."""
    taken = set(names_in(path.parent))
    names = (f"{DAMAGED}{path.name}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return path.with_name(next(name for name in names if name not in taken))


def refuse_if_damaged(directory: Location, found: Iterable[str] = ()) -> None:
    """For a run without a sound checkpoint: raise, unless it never had any."""
    aside = [n for n in names_in(directory) if n.startswith(DAMAGED) and _NAME.search(n)]
    if names := [*found, *aside]:
        raise CheckpointError(
            f"Every checkpoint in {directory} is damaged: {', '.join(names)}. Put a sound copy "
            "back; or, to start afresh, move these away or use another folder."
        )


def names_in(directory: Location) -> list[str]:
    try:
        return fs.names_in(directory)
    except OSError as error:
        if fs.is_url(directory):
            raise unreachable(directory, error) from None
        raise CheckpointError(f"The folder {directory} could not be read: {error}") from error


def check_bucket(directory: Location) -> None:
    try:
        fs.check_bucket(directory)
    except OSError as error:
        raise unreachable(directory, error) from None


def unreachable(directory: Location, error: OSError) -> CheckpointError:
    advice = "Check the address, the endpoint and the credentials."
    if isinstance(error, FileNotFoundError):
        advice = "Make the bucket first, or correct its name."
    elif isinstance(error, PermissionError):
        advice = f"A run needs the permissions to list, read, write and delete {directory}*."
    return CheckpointError(f"{directory} cannot be used. {error} {advice}")
