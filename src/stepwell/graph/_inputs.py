"""A graph's tensors by name, and the values that callers give for them."""

from __future__ import annotations

import dataclasses
import difflib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell.errors import GraphError
from stepwell.graph._attributes import Shape
from stepwell.graph._nodes import Graph, Ref
from stepwell.graph._ops._arrays import Strings, as_bytes, strings
from stepwell.graph._ops._checks import is_traced
from stepwell.graph._subgraph import ALIASES, PLACEHOLDERS

_GRAPHS_WITH_SCALAR_SHAPES = 22  # before this version, a placeholder's shape [] meant any shape
_DECLARED = PLACEHOLDERS | {"PlaceholderWithDefault"}
_KEEP_THEIR_TYPE = (
    ALIASES
    | {"Add", "AddV2", "AvgPool", "BiasAdd", "ConcatV2", "Conv2D", "ExpandDims", "MatMul"}
    | {"MaxPool", "Mul", "Pack", "RealDiv", "Relu", "Reshape", "Sigmoid", "Slice", "Softmax"}
    | {"Squeeze", "StridedSlice", "Sub", "Tanh", "Transpose"}
)


@dataclasses.dataclass(frozen=True)
class Input:
    """What a graph says of a tensor that is fed. None stands for whatever it leaves open."""

    name: str
    dtype: torch.dtype | str | None
    shape: Shape
    optional: bool

    def __str__(self) -> str:
        sizes = ("?" if size is None else str(size) for size in self.shape or ())
        shape = "" if self.shape is None else f"[{', '.join(sizes)}]"
        dtype = str(self.dtype or "").removeprefix("torch.")
        return f"{self.name}: {dtype}{shape}{', optional' * self.optional}"


def describe(graph: Graph, ref: Ref) -> Input:
    node = graph[ref]
    shape = node.get("shape") if node.op in _DECLARED else None
    is_old = graph.proto.versions.producer < _GRAPHS_WITH_SCALAR_SHAPES
    if not isinstance(shape, tuple) or (node.op == "Placeholder" and is_old and not shape):
        shape = None
        if node.op in _DECLARED and isinstance(inferred := node.get("_output_shapes"), tuple):
            shape = next((each for each in inferred if isinstance(each, tuple)), None)
    dtype = node.get("dtype", node.get("DstT"))
    if node.op in _KEEP_THEIR_TYPE:
        dtype = node.get("T", dtype)
    dtype = node.get("component_types", node.get("output_types", dtype))
    if isinstance(dtype, tuple):
        dtype = dtype[ref.port] if ref.port < len(dtype) else None
    if node.op == "DeserializeSparse" and ref.port != 1:  # its indices and its shape
        dtype = torch.int64
    if not isinstance(dtype, torch.dtype | str) or node.op.startswith("TensorArray"):
        dtype = None
    return Input(str(ref), dtype, shape, node.op == "PlaceholderWithDefault")


def prepared(value: Any, wanted: Input, device: torch.device, floats: torch.dtype) -> Any:
    """`value` as the graph takes it."""
    if wanted.dtype == "string" or (wanted.dtype is None and _holds_text(value)):
        value = _strings(value, wanted.name)
    else:
        dtype = wanted.dtype if isinstance(wanted.dtype, torch.dtype) else None
        if not isinstance(value, Tensor):
            value = _tensor(value, wanted.name, keeps_doubles=dtype is not None)
        if dtype == torch.float32:
            dtype = floats
        if dtype is not None and value.dtype != dtype:
            is_whole = not (dtype.is_floating_point or dtype.is_complex)
            if (
                is_whole
                and not is_traced(value)
                and not torch.equal(value.to(dtype).to(value.dtype), value)
            ):
                raise ValueError(f"The input {wanted.name!r} has values that are not {dtype}")
        value = value.to(device, dtype)
    if not fits(value.shape, wanted.shape):
        raise ValueError(f"An input has shape {list(value.shape)}, but the graph takes {wanted}")
    return value


def _holds_text(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "OSU"
    return is_array or isinstance(value, str | bytes)


def _strings(value: Any, name: str) -> Strings:
    array = np.asarray(value.cpu() if isinstance(value, Tensor) else value, object)
    items = array.reshape(-1).tolist()
    if set(map(type, items)) <= {bytes}:
        return array
    if wrong := [each for each in items if not isinstance(each, str | bytes)]:
        raise TypeError(
            f"The input {name!r} must be strings, in rows of one length, got {wrong[0]!r:.80}"
        )
    return strings((as_bytes(x) if isinstance(x, str) else bytes(x) for x in items), array.shape)


def _tensor(value: Any, name: str, *, keeps_doubles: bool) -> Tensor:
    try:
        tensor = torch.from_numpy(np.array(value))
    except (TypeError, ValueError):
        raise TypeError(
            f"The input {name!r} must be a tensor or numbers, got {value!r:.80}"
        ) from None
    return tensor.float() if tensor.dtype == torch.float64 and not keeps_doubles else tensor


def fits(sizes: tuple[int, ...], shape: Shape) -> bool:
    if shape is None:
        return True
    return len(sizes) == len(shape) and all(
        wanted is None or wanted == size for size, wanted in zip(sizes, shape, strict=True)
    )


def resolve(graph: Graph, name: object) -> Ref:
    if not isinstance(name, str):
        raise TypeError(f"A tensor's name must be a string such as 'logits:0', got {name!r}")
    if (ref := Ref.parse(name)).node in graph.nodes:
        return graph.moved.get(ref, ref)
    forward = [each for each in graph.nodes if "gradients" not in each]
    wanted = ref.node.lower()
    scoped = [each for each in forward if f"/{each.lower()}".endswith(f"/{wanted}")]
    inside = [each for each in reversed(forward) if each.startswith(f"{ref.node}/")]
    nearest = [*scoped[:3], *inside[:2], *difflib.get_close_matches(ref.node, forward, n=3)]
    hint = ", ".join(map(repr, list(dict.fromkeys(nearest))[:5]))
    raise GraphError(f"The graph has no node {ref.node!r}." + f" Nearest: {hint}." * bool(hint))
