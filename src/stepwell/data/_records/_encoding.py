"""Makes Example and SequenceExample protos of plain Python values."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stepwell.formats.protos.example import Example, SequenceExample

_TEXT = (str, bytes, bytearray, memoryview)


def encode(features: Mapping[str, Any], feature_lists: Mapping[str, Any] | None) -> bytes:
    record = Example() if feature_lists is None else SequenceExample()
    context = record.features if feature_lists is None else record.context
    context.SetInParent()
    for name, value in features.items():
        _fill(context.feature[_key(name)], name, value)
    for name, steps in (feature_lists or {}).items():
        target = record.feature_lists.feature_list[_key(name)]
        if _is_message(steps, "FeatureList"):
            target.MergeFromString(steps.SerializeToString())
        elif _is_list(steps):
            for step in steps:
                _fill(target.feature.add(), name, step)
        else:
            raise TypeError(
                f"feature list {name!r} must be a list with an item for each step, "
                f"got {reprlib.repr(steps)}"
            )
    payload: bytes = record.SerializeToString(deterministic=True)
    return payload


def flattened(name: str, value: Any) -> list[Any]:
    """The numbers or strings in `value`, in row-major order."""
    return _flattened(name, value)[0]


def _flattened(name: str, value: Any) -> tuple[list[Any], tuple[int, ...]]:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        items, shape = value.reshape(-1).tolist(), tuple(value.shape)
        holds_objects = isinstance(value, np.ndarray) and value.dtype == object
        return (_flattened(name, items)[0] if holds_objects else items), shape
    if not _is_list(value):
        return [value], ()
    if set(map(type, value)) <= {int, float, bytes, str}:
        return list(value), (len(value),)
    rows = [_flattened(name, each) for each in value]
    if len({shape for _, shape in rows}) > 1:
        raise ValueError(
            f"feature {name!r} has rows of different lengths, which one flat list would lose. "
            "Pass it in feature_lists= instead"
        )
    return [item for items, _ in rows for item in items], (len(rows), *rows[0][1])


def _fill(feature: Any, name: str, value: Any) -> None:
    if value is None:
        return
    if _is_message(value, "Feature"):
        feature.MergeFromString(value.SerializeToString())
        return
    items = flattened(name, value)
    types = set(map(type, items)) or _types_of_empty(value)
    if not types:
        return
    if all(issubclass(each, _TEXT) for each in types):
        feature.bytes_list.value.extend(map(as_bytes, items))
    elif all(issubclass(each, numbers.Integral) for each in types):
        if items and not -(2**63) <= min(items) <= max(items) < 2**63:
            raise ValueError(f"feature {name!r} does not fit in int64: {reprlib.repr(items)}")
        feature.int64_list.value.extend(map(int, items))
    elif all(issubclass(each, numbers.Real) for each in types):
        feature.float_list.value.extend(map(float, items))
    else:
        raise TypeError(
            f"feature {name!r} must hold only real numbers or only strings, "
            f"got {reprlib.repr(value)}"
        )


def as_bytes(text: Any) -> bytes:
    return text.encode() if isinstance(text, str) else bytes(text)


def _types_of_empty(value: Any) -> set[type]:
    if isinstance(value, torch.Tensor):
        return {float if value.is_floating_point() else int}
    if isinstance(value, np.ndarray):
        return {{"f": float, "b": int, "i": int, "u": int}.get(value.dtype.kind, bytes)}
    return set()


def _key(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a feature's name must be a str, got {name!r}")
    return name


def _is_list(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, _TEXT)


def _is_message(value: Any, name: str) -> bool:
    """Whether the value is a protobuf message of this name, from our classes or TensorFlow's."""
    return getattr(getattr(value, "DESCRIPTOR", None), "full_name", "") == f"tensorflow.{name}"
