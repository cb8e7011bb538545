"""`export_meta_graph` and `write_graph`."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from stepwell import _filesystem as fs
from stepwell._arguments import PathLike, flag
from stepwell._arguments import as_text as path_text
from stepwell.formats.protos.graph import GraphDef, MetaGraphDef
from stepwell.formats.protos.saver import SaverDef
from stepwell.graph import _trimming
from stepwell.graph._module import GraphModule
from stepwell.graph._writing import (
    as_graph_def,
    as_meta_graph,
    is_proto,
    own_copy,
    write_proto,
)
from stepwell.v1._default_graph import Graph, default_graph
from stepwell.v1._saving.saveables import Parts, saveables_in

# A program has no layers, so this collection says how checkpoints name and lay out its tensors.
LAYOUTS = "stepwell_layouts"

imported = WeakIdKeyDictionary()  # by default graph: what import_meta_graph last read into it


def export_meta_graph(
    filename: PathLike | None = None,
    meta_info_def: Any = None,
    graph_def: Any = None,
    saver_def: Any = None,
    collection_list: Iterable[str] | None = None,
    as_text: bool = False,
    graph: Any = None,
    export_scope: str | None = None,
    clear_devices: bool = False,
    clear_extraneous_savers: bool = False,
    strip_default_attrs: bool = False,
    save_debug_info: bool = False,
    *,
    example_inputs: Any = None,
    **kwargs: Any,
) -> Any:
    """Return a graph's MetaGraphDef, and write it to `filename` if there is one.

    `graph` is an imported run or module, an ExportedProgram, or a torch module, which is traced
    with `example_inputs`. By default it is the one last imported. `save_debug_info` has no effect.
    """
    if kwargs:
        raise TypeError(f"export_meta_graph has no argument {next(iter(kwargs))!r}")
    path = None if filename is None else checked_path("filename", filename)
    if graph_def is not None and graph is None:
        meta = MetaGraphDef()
    else:
        meta = with_layouts(graph, example_inputs, {"": graph})
    if graph_def is not None:
        meta.graph_def.CopyFrom(own_copy("graph_def", graph_def, GraphDef))
    if meta_info_def is not None:
        info = own_copy("meta_info_def", meta_info_def, MetaGraphDef.MetaInfoDef)
        for field, _ in info.ListFields():
            meta.meta_info_def.ClearField(field.name)
        meta.meta_info_def.MergeFrom(info)
    if saver_def is not None:
        meta.saver_def.CopyFrom(own_copy("saver_def", saver_def, SaverDef))
    if collection_list is not None:
        if isinstance(collection_list, str):
            raise TypeError(f"collection_list must be a list of names, got {collection_list!r}")
        for key in set(meta.collection_def) - set(collection_list):
            del meta.collection_def[key]
    if flag("clear_extraneous_savers", clear_extraneous_savers):
        _trimming.clear_extraneous_savers(meta)
    if export_scope:
        _trimming.narrow(meta, export_scope)
    if flag("clear_devices", clear_devices):
        _trimming.clear_devices(meta)
    if flag("strip_default_attrs", strip_default_attrs):
        _trimming.strip_default_attrs(meta)
    if path is not None:
        write_proto(meta, path, as_text=flag("as_text", as_text))
    return meta


def write_graph(
    graph_or_graph_def: Any,
    logdir: PathLike,
    name: PathLike,
    as_text: bool = True,
    *,
    example_inputs: Any = None,
) -> str:
    """Write a graph's GraphDef, or a MetaGraphDef as it is, and return the file's path."""
    path = os.path.join(logdir and path_text("logdir", logdir), path_text("name", name))
    target, proto = checked_path("logdir", path), graph_or_graph_def
    if not is_proto(proto, "MetaGraphDef"):
        proto = as_graph_def(_required(proto), example_inputs)
    write_proto(proto, target, as_text=flag("as_text", as_text))
    return path


def resolved(graph: Any) -> Any:
    """The default graph stands for what was imported into it, or for None."""
    return imported.get(graph) if isinstance(graph, Graph) else graph


def with_layouts(graph: Any, example_inputs: Any, parts: Parts) -> Any:
    """The MetaGraphDef. That of a torch model learns how a saver of `parts` writes its tensors."""
    meta = as_meta_graph(graph := _required(graph), example_inputs)
    if isinstance(graph, GraphModule) or not isinstance(graph, Module | ExportedProgram):
        return meta
    if isinstance(graph, Module):
        state = {key: each.tensor for key, each in saveables_in(graph).items()}
    else:
        state = graph.state_dict
    keys = {_place(tensor): key for key, tensor in reversed(state.items())}
    layouts: dict[str, Any] = {}
    for prefix, part in parts.items():
        if isinstance(part, Module):
            for name, each in saveables_in(part).items():
                name = f"{prefix}.{name}" if prefix else name
                layouts[name] = keys.get(_place(each.tensor)), dataclasses.asdict(each.layout)
        elif isinstance(part, Tensor):
            layouts[prefix] = keys.get(_place(part)), {}
    if layouts := {name: each for name, each in layouts.items() if each[0] is not None}:
        meta.collection_def[LAYOUTS].bytes_list.value.append(json.dumps(layouts).encode())
    return meta


def only_module(parts: Parts) -> Module | None:
    modules = [part for part in parts.values() if isinstance(part, Module)]
    if len(modules) > 1:
        raise ValueError(f"The saver has {len(modules)} modules. Say which to export, with graph=.")
    return modules[0] if modules else None


def _place(tensor: Tensor) -> tuple[Any, ...]:
    """A program shares its model's memory, but not always its tensor objects."""
    return tensor.device, tensor.data_ptr(), tensor.shape


def _required(graph: Any) -> Any:
    if (found := resolved(default_graph() if graph is None else graph)) is None:
        raise ValueError(
            "The default graph is empty, as torch builds none. Give the model as the graph, with "
            "example_inputs=(x,), or call import_meta_graph first."
        )
    return found


def checked_path(argument: str, value: PathLike) -> fs.Location:
    return fs.location(argument, path_text(argument, value))
