"""Names a folder's event files, and takes the steps that a restart undid out of them.

A file that a rewind began has a start mark as its second event. If that rewind ran to its end,
the mark vouches for it: no earlier file has anything from its step on, and it lists their tags of
the step before. So the next rewind need read no further back.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import time
import uuid
from collections.abc import Collection, Iterator
from typing import Any

from google.protobuf.message import DecodeError

from stepwell import _filesystem as fs
from stepwell import storage
from stepwell._filesystem import Location
from stepwell.formats.protos.event import Event, SessionLog
from stepwell.formats.record_runs import read_file
from stepwell.formats.records import RecordError, frame

_PREFIX, _SUFFIX = "events.out.tfevents.", ".stepwell"
_STAMP = re.compile(rf"{re.escape(_PREFIX)}(\d{{10}})")
_PIECE = re.compile(rf"\.piece-[0-9]{{6}}(?={re.escape(_SUFFIX)}$)")
_DRAFT = "events"


def new_names(directory: Location, suffix: str = "") -> Iterator[str]:
    """Names to try for a file that sorts last, whatever the clock says, as TensorBoard needs."""
    stamps = filter(None, map(_STAMP.match, fs.names_in(directory)))
    first = max([int(time.time()), *(int(found[1]) + 1 for found in stamps)])
    return (f"{_PREFIX}{stamp:010d}{_SUFFIX}{suffix}" for stamp in itertools.count(first))


class PieceWriter:
    """An event file in an object store, as pieces that TensorBoard reads one after another."""

    def __init__(self, directory: fs.Url, name: str) -> None:
        # No name can be reserved there, so it must be one that no other writer would choose.
        start, _, end = name.partition(_SUFFIX)
        start += f".{uuid.uuid4().hex[:8]}"
        self._file = fs.GrowingFile(
            directory,
            lambda number: f"{start}.piece-{number:06d}{_SUFFIX}{end}",
            frame(head(None, None)[0]),
        )
        self.sync, self.close = self._file.sync, self._file.close

    def write(self, *payloads: bytes) -> None:
        self._file.append(b"".join(map(frame, payloads)))


def head(start: int | None, tags: Collection[str] | None) -> list[bytes]:
    """A file's first events. `tags` are those of the step before `start`, if they are known."""
    now = time.time()
    events = [
        Event(wall_time=now, file_version="brain.Event:2", source_metadata=dict(writer="stepwell"))
    ]
    if start is not None:
        message = "" if tags is None else json.dumps(sorted(tags))
        mark = dict(status=SessionLog.START, msg=message)
        # Twice, since one of TensorBoard's readers passes over the first that it meets.
        events += 2 * [Event(wall_time=now, step=start, session_log=mark)]
    return [event.SerializeToString() for event in events]


def remove_undone(directory: Location, step: int) -> set[str]:
    """Move the events from `step` on to where TensorBoard does not look.

    Its default loader ignores the mark of a restart, and would keep an undone value unless the
    same tag were written again at that step or before. Only files that a rewind began are
    touched, since any other may have a writer at work. Return the tags of the step before `step`.
    """
    tags: set[str] = set()
    first_undone = step
    names = fs.names_in(directory)
    for name in names:
        if name.startswith(f"{storage.TEMPORARY}{_DRAFT}-"):  # of a rewind that was killed
            fs.of(directory).remove(directory / name)
    own = [name for name in names if name.startswith(_PREFIX) and name.endswith(_SUFFIX)]
    for _, group in itertools.groupby(reversed(own), key=lambda name: _PIECE.sub("", name)):
        pieces = [directory / name for name in group]  # last first; on a disk there is one
        events = {piece: _events(piece) for piece in pieces}
        _, mark = next(itertools.islice(events[pieces[-1]], 1, 2), (None, None))
        if mark is None or mark.session_log.status != SessionLog.START:
            continue
        for piece in pieces:
            undone = False
            for _, event in events[piece]:
                if _is_undone(event, first_undone):
                    undone = True
                elif event.step == step - 1:
                    tags.update(value.tag for value in event.summary.value)
            if undone:
                _split(piece, first_undone)
        if mark.step <= first_undone and (earlier := _vouched_tags(mark)) is not None:
            return tags.union(earlier) if mark.step == first_undone == step else tags
        first_undone = min(first_undone, mark.step)  # in case that rewind could not finish
    return tags


def _vouched_tags(mark: Any) -> list[str] | None:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return list(map(str, json.loads(mark.session_log.msg)))
    return None


def _split(path: Location, step: int) -> None:
    """Keep the whole file under a second name, and only then replace it: no failure loses any."""
    whole = path.with_name(path.name.replace("tfevents", "undone"))
    if not fs.exists(whole):
        with contextlib.closing(fs.of(path).open(path)) as file, fs.drafted(whole, _DRAFT) as draft:
            storage.write_file(draft, fs.pieces_of(file))
    kept = (frame(payload) for payload, event in _events(path) if not _is_undone(event, step))
    with fs.drafted(path, _DRAFT) as draft:
        storage.write_file(draft, iter(lambda: b"".join(itertools.islice(kept, 1000)), b""))


def _is_undone(event: Any, step: int) -> bool:
    return bool(event.step >= step and event.HasField("summary"))


def _events(path: Location) -> Iterator[tuple[bytes, Any]]:
    """The events up to a cut or a fault, which is as far as TensorBoard reads."""
    with contextlib.suppress(RecordError, DecodeError):
        for payload in read_file(path):
            yield payload, Event.FromString(payload)
