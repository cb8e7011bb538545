"""Reads the event files of TensorFlow 1, TensorFlow 2 and TensorBoard's other writers."""

from __future__ import annotations

import math
from collections.abc import Generator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from stepwell import _filesystem as fs
from stepwell.formats.checkpoints.dtypes import BY_NUMBER
from stepwell.formats.protos.event import Event
from stepwell.formats.record_runs import read_stream
from stepwell.formats.records import MAX_RECORD_BYTES, RecordError

# Where a value has no metadata, as in TensorFlow 1, its field says what it is.
_KINDS = {"simple_value": "scalars", "histo": "histograms", "image": "images", "audio": "audio"}


def read_events(
    path: str | fs.Location, *, max_record_bytes: int = MAX_RECORD_BYTES
) -> Generator[Any, None, None]:
    """Yield a file's Event protos. A cut or a fault raises, after the events before it."""
    name = str(path)
    with fs.open_stream(name) as stream:
        for offset, payload in read_stream(stream, name, max_record_bytes=max_record_bytes):
            try:
                event = Event.FromString(payload)
            except DecodeError:
                message = f"{name}: the record at offset {offset} is not an Event"
                raise RecordError(message, name, offset) from None
            yield event


def kind_of(value: Any, kinds: dict[str, str]) -> str:
    """The TensorBoard plugin that shows a summary value, such as "scalars".

    Only a tag's first value need say so: `kinds` remembers, and is updated.
    """
    if (field := value.WhichOneof("value")) in _KINDS:
        return _KINDS[field]
    if plugin := value.metadata.plugin_data.plugin_name:
        kinds[value.tag] = plugin
    return kinds.get(value.tag, "tensors")


def number_of(value: Any) -> float | None:
    """A scalar summary's number, or None if it does not hold exactly one."""
    if value.WhichOneof("value") == "simple_value":
        return float(value.simple_value)
    tensor = value.tensor
    dtype = BY_NUMBER.get(tensor.dtype)
    if dtype is None or dtype.field is None or dtype.held_as.kind not in "fiub":
        return None
    if math.prod(dim.size for dim in tensor.tensor_shape.dim[:32]) != 1:
        return None
    if not (content := tensor.tensor_content):
        listed = getattr(tensor, dtype.field)
        if dtype.field != "half_val":
            return float(listed[0]) if listed else 0.0  # TensorFlow may leave zeros out
        content = (listed[0] & 0xFFFF if listed else 0).to_bytes(2, "little")
    if len(content) != dtype.held_as.itemsize:
        return None
    if dtype.name == "bfloat16":
        return float(np.frombuffer(bytes(2) + content, "<f4").item())
    return float(np.frombuffer(content, dtype.held_as).item())
