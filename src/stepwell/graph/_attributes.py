"""A node's attributes as Python and torch values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stepwell.formats.checkpoints.dtypes import BY_NUMBER
from stepwell.formats.protos.tensor import DataType
from stepwell.graph._memory import Budget  # noqa: F401  (pickles of the first release name it here)

_REFERENCE = 100  # is added to a dtype's number
# A few bytes of a file can ask for any size, since the last value stands for all the rest.
_MOST_BYTES = 2**31
_MOST_AXES = 64  # in NumPy

Shape = tuple[int | None, ...] | None


def decode(attribute: Any) -> Any:
    """An attribute's value. Text is `str`, a list is a tuple, and a function is its name."""
    kind = attribute.WhichOneof("value")
    if kind == "list":
        fields = attribute.list.ListFields()
        return tuple(_one(field.name, item) for field, items in fields for item in items)
    return None if kind is None else _one(kind, getattr(attribute, kind))


def dtype_of(number: int) -> torch.dtype | str:
    """torch's dtype, or else TensorFlow's name for it, such as "string"."""
    number %= _REFERENCE
    if number not in BY_NUMBER:
        known = number in DataType.values()
        return str(DataType.Name(number)).removeprefix("DT_").lower() if known else str(number)
    name = BY_NUMBER[number].name
    found = getattr(torch, name, None)
    return found if isinstance(found, torch.dtype) and not name.startswith("q") else name


def shape_of(proto: Any) -> Shape:
    """A shape's sizes. None stands for an unknown rank, or an unknown size."""
    return None if proto.unknown_rank else tuple(d.size if d.size >= 0 else None for d in proto.dim)


def bytes_of(proto: Any) -> int:
    """The memory that a TensorProto's value would take."""
    dtype = BY_NUMBER.get(proto.dtype % _REFERENCE)
    count: int = math.prod(dim.size for dim in proto.tensor_shape.dim[:_MOST_AXES])
    return count * dtype.held_as.itemsize if dtype else 0


def tensor_of(proto: Any) -> torch.Tensor | NDArray[np.object_]:
    """A TensorProto's value. Strings come as an array of `bytes`."""
    dtype = BY_NUMBER.get(proto.dtype % _REFERENCE)
    if dtype is None or dtype.field is None:
        raise ValueError(f"a constant of {dtype_of(proto.dtype)} cannot be read")
    shape = [dim.size for dim in proto.tensor_shape.dim]
    if len(shape) > _MOST_AXES or min(shape, default=0) < 0 or bytes_of(proto) > _MOST_BYTES:
        raise ValueError(f"a constant cannot have the shape {shape!s:.80}: the limit is 2 GiB")
    count, held_as = math.prod(shape), dtype.held_as
    if proto.tensor_content and not held_as.hasobject:
        values = np.frombuffer(proto.tensor_content, held_as.newbyteorder("<")).astype(held_as)
    else:
        values = _listed(list(getattr(proto, dtype.field)), held_as, dtype.field)
        if len(values) < count:
            last = values[-1] if len(values) else b"" if held_as.hasobject else 0
            listed, values = values, np.empty(count, held_as)
            values[: len(listed)], values[len(listed) :] = listed, last
    if len(values) != count:
        raise ValueError(f"a constant of shape {shape} has {len(values)} values")
    if held_as.hasobject:
        return values.reshape(shape)
    with torch.inference_mode(False):
        tensor = torch.from_numpy(values.reshape(shape))
        return tensor.view(torch.bfloat16) if dtype.name == "bfloat16" else tensor


def _listed(items: list[Any], held_as: np.dtype[Any], field: str) -> NDArray[Any]:
    if field == "half_val":
        return np.array(items, np.int32).astype(np.uint16).view(held_as)
    if held_as.kind == "c":
        return np.array(items, np.finfo(held_as).dtype).view(held_as)
    return np.array(items, np.int32 if field == "int_val" else held_as).astype(held_as)


def _one(kind: str, value: Any) -> Any:
    match kind:
        case "s":
            return value.decode(errors="surrogateescape")
        case "type":
            return dtype_of(value)
        case "shape":
            return shape_of(value)
        case "tensor":
            return tensor_of(value)
        case "func":
            return value.name
    return value
