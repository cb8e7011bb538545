"""Turns a tree of state into JSON and back, without pickle. Tensors are kept elsewhere.

None, bools, strings, lists and ordinary numbers stand for themselves. Anything else is an object
with one key, which names its type.
"""

from __future__ import annotations

import base64
import json
import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor

from stepwell._compat.modules import layer_versions, set_layer_versions
from stepwell.checkpoint import _tensors
from stepwell.checkpoint._omitted import Omitted
from stepwell.checkpoint._tensors import Fetch, Keep, Reference, Where
from stepwell.schedules._schedule import Schedule, as_call, from_call

_DEEPEST = 100
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_FACTORIES: dict[str | None, Any] = {None: None} | {
    kind.__name__: kind
    for kind in (bool, int, float, str, list, tuple, set, dict, OrderedDict, Counter, deque)
}


def check_savable(tree: object) -> None:
    """Raise a TypeError that names the first thing in `tree` that a checkpoint cannot hold."""
    encode(tree, _tensors.WithShards(_tensors.discard, _tensors.discard))


def encode(value: Any, keep: Keep, where: Where = ()) -> Any:
    """`value` as JSON that shares nothing with it. Each dense tensor or array goes to `keep`."""
    kind = type(value)
    if value is None or kind is str or kind is bool:
        return value
    if kind is int:
        return value if value.bit_length() <= 64 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
    if isinstance(value, Tensor):
        if problem := _tensors.why_unencodable(value, keep):
            raise refusal(where, problem)
        return _tensors.encode(value, keep, where)
    if kind is Omitted:
        return {"omitted": value.to_json()}
    if len(where) > _DEEPEST:
        raise refusal(where[:6], "it contains itself, or is nested too deeply")
    if kind in (dict, OrderedDict, Counter, defaultdict):
        return _encode_dict(value, keep, where)
    if kind is torch.Size:
        return {"size": list(value)}
    if kind in (list, set, frozenset, deque) or isinstance(value, tuple):
        items = [encode(item, keep, (*where, index)) for index, item in enumerate(value)]
        if kind is deque:
            return {"deque": {"items": items, "maxlen": value.maxlen}}
        if isinstance(value, tuple):
            return {"tuple": items}
        return items if kind is list else {kind.__name__: items}
    if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return _encode_numpy(value, keep, where)
    return _encode_leaf(value, keep, where)


def parse(text: bytes | str) -> Any:
    """A stored tree, as JSON. Like `encode`, it allows no bare NaN or infinity."""

    def refuse(constant: str) -> None:
        raise ValueError(f"a bare {constant}")

    return json.loads(text, parse_constant=refuse)


def children(node: Any) -> dict[Any, Any]:
    """The entries of an encoded dict, with their values still encoded. Nothing else has any."""
    match node:
        case {"dict": items} | {"OrderedDict": {"items": items}}:
            return {key: value for key, value in items if isinstance(key, str | int)}
    return {}


def decode(node: Any, fetch: Fetch, dense: Callable[[Reference], Any] | None = None) -> Any:
    """The inverse of `encode`. `dense` takes the place of `fetch` for a whole dense tensor."""

    def walk(node: Any) -> Any:
        if isinstance(node, list):
            return [walk(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag in _tensors.DENSE:
            return (dense or fetch)(body)
        if tag in _tensors.TAGS:
            return _tensors.decode(tag, body, fetch)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](walk(body))
        match tag:
            case "dict":
                return dict(walk(body))
            case "Counter":
                return Counter(dict(walk(body)))
            case "defaultdict":
                return defaultdict(_FACTORIES[body["factory"]], walk(body["items"]))
            case "OrderedDict":
                ordered = OrderedDict(walk(body["items"]))
                if "metadata" in body:
                    set_layer_versions(ordered, walk(body["metadata"]))
                return ordered
            case "deque":
                return deque(walk(body["items"]), body["maxlen"])
            case "complex":
                return complex(*walk(body))
            case "schedule":
                return from_call(*walk(body))
            case "array":
                return _array(fetch(body["data"]), walk(body["dtype"]), body)
            case "scalar":
                dtype = descr_to_dtype(walk(body["dtype"]))
                return np.frombuffer(bytearray.fromhex(body["data"]), dtype)[0]
        return _LEAVES[tag](body)

    return walk(node)


def _device(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise ValueError(f"no device is called {name!r}") from None


_LEAVES: dict[str, Callable[[Any], object]] = {
    "int": lambda body: int(body, 16),
    "float": lambda body: struct.unpack(">d", bytes.fromhex(body))[0],
    "bytes": base64.b64decode,
    "bytearray": lambda body: bytearray(base64.b64decode(body)),
    "range": lambda body: range(*body),
    "omitted": Omitted.from_json,
    "path": Path,
    "size": torch.Size,
    "device": _device,
    "dtype": _tensors.dtype_named,
}


def _encode_dict(value: Any, keep: Keep, where: Where) -> Any:
    items = [
        [encode(key, keep, (*where, key)), encode(item, keep, (*where, key))]
        for key, item in value.items()
    ]
    if isinstance(value, OrderedDict):
        body = {"items": items}
        if (versions := layer_versions(value)) is not None:
            body["metadata"] = encode(versions, keep, (*where, "_metadata"))
        return {"OrderedDict": body}
    if isinstance(value, defaultdict):
        for name, factory in _FACTORIES.items():
            if factory is value.default_factory:
                return {"defaultdict": {"items": items, "factory": name}}
        raise refusal(where, f"its default comes from {value.default_factory!r}; use dict(...)")
    return {type(value).__name__: items}


def _encode_numpy(value: Any, keep: Keep, where: Where) -> Any:
    array = np.asarray(value)
    if array.dtype.hasobject or not array.dtype.itemsize or array.dtype.isbuiltin == 2:
        raise refusal(where, f"it is a NumPy value of dtype {array.dtype}; use a list")
    dtype = encode(dtype_to_descr(array.dtype), keep, where)
    if isinstance(value, np.generic):
        return {"scalar": {"dtype": dtype, "data": array.tobytes().hex()}}
    return {"array": {"dtype": dtype, "shape": list(array.shape), "data": keep(array, where)}}


def _array(data: Tensor, dtype: Any, body: dict[str, Any]) -> Any:
    # Not np.ndarray(buffer=...), which would take a file's bytes for pointers to objects.
    return np.frombuffer(data.numpy().data, descr_to_dtype(dtype)).reshape(body["shape"])


def _encode_leaf(value: Any, keep: Keep, where: Where) -> Any:
    match value:
        case str():  # subclasses, such as torch.__version__, come back as the plain type
            return str.__str__(value)
        case int():
            return encode(int(value), keep, where)
        case float():
            return encode(float(value), keep, where)
        case complex():
            return {"complex": encode([value.real, value.imag], keep, where)}
        case bytes() | bytearray():
            tag = "bytes" if isinstance(value, bytes) else "bytearray"
            return {tag: base64.b64encode(value).decode()}
        case range():
            return {"range": [value.start, value.stop, value.step]}
        case PurePath():
            return {"path": value.as_posix()}
        case Schedule():
            return {"schedule": encode(list(as_call(value)), keep, where)}
        case torch.device():
            return {"device": str(value)}
        case torch.dtype():
            return {"dtype": _tensors.name_of(value)}
    raise refusal(
        where,
        f"it is a {type(value).__module__}.{type(value).__qualname__}, and checkpoints use no "
        "pickle. Have state_dict() give tensors, arrays, numbers, strings, lists and dicts",
    )


def refusal(where: Where, problem: str) -> TypeError:
    path = "".join(f"[{key!r}]" for key in where[1:])
    return TypeError(f"{f'{where[0]}{path}' if where else 'The state'} cannot be saved: {problem}.")
