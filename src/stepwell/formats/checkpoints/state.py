"""The `checkpoint` state file: a CheckpointState as text, which people also edit by hand."""

from __future__ import annotations

import itertools
import json
import re
from typing import Any

from google.protobuf import text_format

from stepwell.formats.checkpoints.files import InputFile, limit
from stepwell.formats.protos.saver import CheckpointState

_LIMIT = "STEPWELL_MAX_STATE_BYTES"
_UNESCAPED_WINDOWS_PATH = re.compile(r'"[A-Za-z]:\\(?!\\)[^"\n]*')


def read(path: str) -> Any:
    """The CheckpointState, with the paths as they are written."""
    file = InputFile(path)
    if file.size > limit(_LIMIT):
        raise file.over_limit(limit(_LIMIT), _LIMIT)
    data = file.read(0, file.size, "the state").tobytes()
    # Folders' names may be in any encoding, and only the files' names will be used.
    text = data.decode(json.detect_encoding(data), errors="replace")
    text = _UNESCAPED_WINDOWS_PATH.sub(lambda match: match[0].replace("\\", "/"), text)
    # protobuf reads escapes with a codec that warns of unknown ones.
    text = re.sub(r"\\([0-3][0-7]{2}|[\\'\"nrt]|x[0-9a-fA-F]{2})?", _known_escape, text)
    state = CheckpointState()
    try:
        text_format.Merge(text, state)
    except (text_format.ParseError, ValueError) as error:
        line = (error.GetLine() if isinstance(error, text_format.ParseError) else None) or 1
        offset = sum(map(len, itertools.islice(data.splitlines(keepends=True), line - 1)))
        raise file.damaged(offset, f"line {line} is not part of a checkpoint state") from None
    return state


def encode(state: Any) -> bytes:
    return text_format.MessageToString(state, as_utf8=False).encode()


def _known_escape(match: re.Match[str]) -> str:
    """Any other backslash was meant as a separator."""
    return match[0] if match[1] else "/"
