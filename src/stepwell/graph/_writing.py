"""Any kind of graph as TensorFlow's protos, and those as files."""

from __future__ import annotations

import warnings
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError, EncodeError
from torch.export import ExportedProgram
from torch.nn import Module

from stepwell import _filesystem as fs
from stepwell.errors import GraphError
from stepwell.formats.protos.graph import GraphDef, MetaGraphDef
from stepwell.graph import _from_torch
from stepwell.graph._module import GraphModule
from stepwell.graph._run import Run, imported_graph

_MOST_BYTES = 2**31 - 1  # that protobuf reads


def as_graph_def(graph: Any, example_inputs: Any = None) -> Any:
    """The GraphDef of whatever `as_meta_graph` takes. A GraphDef is returned as it is."""
    if is_proto(graph, "GraphDef") and example_inputs is None:
        return graph
    return as_meta_graph(graph, example_inputs, with_program=False).graph_def


def as_meta_graph(graph: Any, example_inputs: Any = None, *, with_program: bool = True) -> Any:
    """A new MetaGraphDef, of a proto, a run, an imported or a torch module, or a torch program."""
    if isinstance(graph, Run | GraphModule):
        graph = (imported_graph(graph).roles if isinstance(graph, Run) else graph._roles).meta
    elif isinstance(graph, Module):
        graph, example_inputs = _from_torch.program_of(graph, example_inputs), None
    if example_inputs is not None:
        raise ValueError("example_inputs is for a torch module, but this is a graph already")
    if is_proto(graph, "MetaGraphDef"):
        return own_copy("graph", graph, MetaGraphDef)
    if is_proto(graph, "GraphDef"):
        return MetaGraphDef(graph_def=own_copy("graph", graph, GraphDef))
    if isinstance(graph, ExportedProgram):
        return _from_torch.meta_graph_of(graph, with_program=with_program)
    raise TypeError(
        "graph must be a GraphDef proto, an imported run or module, a torch module or an "
        f"ExportedProgram; got {graph!r:.80}"
    )


def is_proto(value: object, kind: str) -> bool:
    """Whether a value is such a message. The name decides, as TensorFlow has its own classes."""
    return type(value).__name__ == kind


def own_copy(argument: str, proto: Any, kind: Any) -> Any:
    if not is_proto(proto, kind.__name__):
        raise TypeError(f"{argument} must be a {kind.__name__} proto, got {proto!r:.80}")
    return kind.FromString(serialized(proto))


def serialized(proto: Any) -> bytes:
    try:
        data = bytes(proto.SerializeToString())
    except (EncodeError, DecodeError, ValueError):
        data = None
    if data is None or len(data) > _MOST_BYTES:
        raise GraphError(
            "The graph takes more than the 2 GiB that a proto can hold. Save a torch program of "
            "this size with torch.export.save."
        )
    return data


def write_proto(proto: Any, path: fs.Location, *, as_text: bool) -> None:
    data = serialized(proto)
    if as_text:
        known = type(proto).FromString(data)
        known.DiscardUnknownFields()
        if known.ByteSize() != len(data):
            warnings.warn(
                f"The graph has fields whose names stepwell does not know, and {path} lacks them. "
                "With as_text=False they are kept.",
                stacklevel=3,
            )
        data = text_format.MessageToString(proto, as_utf8=False).encode()
    fs.replace_file(path, data)
