"""Reads the event files of a folder as TensorBoard shows them."""

from __future__ import annotations

import math
import os
import posixpath
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stepwell import _filesystem as fs
from stepwell._arguments import as_text
from stepwell._filesystem import Location
from stepwell.errors import DataError
from stepwell.formats import events
from stepwell.formats.protos.event import SessionLog
from stepwell.formats.records import MAX_RECORD_BYTES, CutRecordError, RecordError


class Scalar(NamedTuple):
    """A row of the table that `read_scalars` returns.

    Attributes:
        run: The event file's folder, relative to the path that was read.
        tag: The curve's name.
        step: The value's step.
        value: The number.
        wall_time: When it was written, as a Unix time.
    """

    run: str  # the file's folder, below the one given; "." for that one
    tag: str
    step: int
    value: float
    wall_time: float


def summary_iterator(
    path: str | os.PathLike[str], *, max_record_bytes: int = MAX_RECORD_BYTES
) -> Iterator[Any]:
    """Yield each Event proto of one event file, be it stepwell's or TensorFlow's.

    Args:
        path: The file.
        max_record_bytes: The limit on the size of an event.

    Raises:
        DataError: When a cut or a fault is reached. It names the offset.

    Example:
        >>> file = next(pathlib.Path("runs/first").glob("events.out.tfevents.*"))
        >>> steps = [event.step for event in sw.summary.summary_iterator(file)]
    """
    file = _given(path)
    if fs.is_dir(file):
        found = [str(each) for each in event_files(file)[:3]]
        raise DataError(
            f"{file} is a folder. Give one of its event files: {found or 'it has none'}"
        )
    return events.read_events(file, max_record_bytes=max_record_bytes)


def read_scalars(path: str | os.PathLike[str]) -> list[Scalar]:
    """Read the curves of event files, be they stepwell's or TensorFlow's.

    Values that a restart undid are left out. A file that is cut or damaged part of the way gives a
    warning, and its values up to there.

    Args:
        path: An event file, or a folder, in and below which all are read.

    Returns:
        A row for each value, in the order written. `pandas.DataFrame` takes the list as it is.

    Raises:
        DataError: If the folder holds no event file.

    Example:
        >>> losses = [row.value for row in sw.summary.read_scalars("runs") if row.tag == "loss"]
    """
    root = _given(path)
    runs: dict[str, list[Scalar | int]] = {}  # a number is the step at which training restarted
    kinds: dict[str, dict[str, str]] = {}
    if not (files := event_files(root)):
        raise DataError(f"{root} holds no event file: no name in it contains 'tfevents'")
    for file in files:
        run = "." if file == root else posixpath.dirname(_below(root, file)) or "."
        rows, known = runs.setdefault(run, []), kinds.setdefault(run, {})
        for event in readable_events(file, alone=file == root):
            if event.session_log.status == SessionLog.START:
                rows.append(event.step)
            for value in event.summary.value:
                is_scalar = events.kind_of(value, known) == "scalars"
                if is_scalar and (number := events.number_of(value)) is not None:
                    rows.append(Scalar(run, value.tag, event.step, number, event.wall_time))
    return [row for rows in runs.values() for row in _not_undone(rows)]


def event_files(path: Location) -> list[Location]:
    """The event files at or below `path`, by name, which begins with the time of their making."""
    if not fs.exists(path):
        raise FileNotFoundError(f"There are no event files at {path}: it does not exist")
    if not fs.is_dir(path):
        return [path]
    found = (name.split("/") for name in fs.of(path).files_in(path, recursive=True))
    # A name that begins with a dot is a copy's leftover, such as macOS's "._" files.
    own = [(folders, name) for *folders, name in found if "tfevents" in name and name[0] != "."]
    return [path / "/".join([*folders, name]) for folders, name in sorted(own)]


def readable_events(file: Location, *, alone: bool) -> Iterator[Any]:
    """The events up to a fault. A file that was named `alone` must at least begin well."""
    try:
        yield from events.read_events(file)
    except RecordError as error:
        if alone and not error.offset and not isinstance(error, CutRecordError):
            raise
        warnings.warn(f"{error}. The events before it were read.", stacklevel=3)


def _given(path: object) -> Location:
    """The argument `path`. A relative one stays so, for messages."""
    text = as_text("path", path) or "."
    found = fs.location("path", text)
    return found if os.path.isabs(text) or fs.is_url(text) else Path(text)


def _below(root: Location, file: Location) -> str:
    return Path(file).relative_to(root).as_posix()


def _not_undone(rows: list[Scalar | int]) -> list[Scalar]:
    kept, restart = [], math.inf
    for row in reversed(rows):
        if isinstance(row, int):
            restart = min(restart, row)
        elif row.step < restart:
            kept.append(row)
    return kept[::-1]
