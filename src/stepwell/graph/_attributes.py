"""A node's attributes as Python and torch values."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stepwell.errors import GraphError
from stepwell.formats.checkpoints.dtypes import BY_NUMBER
from stepwell.formats.protos.tensor import DataType

_REFERENCE = 100  # is added to a dtype's number
# A few bytes of a file can ask for any size, since the last value stands for all the rest.
_MOST_BYTES = 2**31

Shape = tuple[int | None, ...] | None


class Budget:
    """Counts the memory of the values that a graph makes up, rather than has in its files."""

    def __init__(self) -> None:
        known = "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ())
        self._left = (
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if known else 2**36
        )

    def spend(self, value: Any) -> None:
        if not getattr(value, "is_sparse", False):
            self._left -= getattr(value, "nbytes", 0)
        if self._left < 0:
            raise GraphError("The graph's constants would take over half of this machine's memory")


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


def tensor_of(proto: Any) -> torch.Tensor | NDArray[np.object_]:
    """A TensorProto's value. Strings come as an array of `bytes`."""
    dtype = BY_NUMBER.get(proto.dtype % _REFERENCE)
    if dtype is None or dtype.field is None:
        raise ValueError(f"a constant of {dtype_of(proto.dtype)} cannot be read")
    shape = [dim.size for dim in proto.tensor_shape.dim]
    count, held_as = math.prod(shape), dtype.held_as
    if min(shape, default=0) < 0 or count * held_as.itemsize > _MOST_BYTES:
        raise ValueError(f"a constant cannot have the shape {shape}")
    if proto.tensor_content and not held_as.hasobject:
        values = np.frombuffer(proto.tensor_content, held_as.newbyteorder("<")).astype(held_as)
    else:
        values = _listed(list(getattr(proto, dtype.field)), held_as, dtype.field)
        if len(values) < count:
            last = values[-1] if len(values) else b"" if held_as.hasobject else 0
            values = np.append(values, np.full(count - len(values), last, held_as))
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
