"""What `export_meta_graph`'s options take out of a MetaGraphDef. Each changes it in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from stepwell.formats.protos.graph import VariableDef
from stepwell.formats.protos.saver import SaverDef

_UNBOUND = "$unbound_inputs_"
_SAVING = ("Save", "SaveV2", "SaveSlices", "Restore", "RestoreV2", "RestoreSlice")
_VARIABLES = ("variables", "global_step", "local_variables", "metric_variables")
_NAMES = ("variable_name", "initializer_name", "snapshot_name", "initial_value_name")
_SAVER_NAMES = ("filename_tensor_name", "save_tensor_name", "restore_op_name")


def clear_devices(meta: Any) -> None:
    for node in meta.graph_def.node:
        node.device = ""


def strip_default_attrs(meta: Any) -> None:
    """The defaults are those in the graph's own list of ops."""
    ops = {op.name: op for op in meta.meta_info_def.stripped_op_list.op}
    for node in _all_nodes(meta.graph_def):
        for each in ops[node.op].attr if node.op in ops else ():
            if each.HasField("default_value") and node.attr.get(each.name) == each.default_value:
                del node.attr[each.name]
    meta.meta_info_def.stripped_default_attrs = True


def clear_extraneous_savers(meta: Any) -> None:
    """Remove every saver but that of `meta.saver_def`."""
    own = _scope_of(meta.saver_def.save_tensor_name)
    scopes = {_scope_of(node.name) for node in meta.graph_def.node if node.op in _SAVING}
    others = tuple(each for each in scopes if each and not (own and each.startswith(own)))
    _keep(meta, lambda name: not name.startswith(others))
    if "savers" in meta.collection_def:
        meta.collection_def["savers"].bytes_list.value[:] = [meta.saver_def.SerializeToString()]


def narrow(meta: Any, scope: str) -> None:
    """Keep the nodes in `scope`, renamed without it. What they read elsewhere is unbound."""
    start = scope.rstrip("/") + "/"
    _keep(meta, lambda name: name.startswith(start))
    if not meta.graph_def.node:
        raise ValueError(f"The graph has nothing in export_scope {scope!r}")
    unbound = meta.collection_def["unbound_inputs"].bytes_list.value
    del unbound[:]
    for node in meta.graph_def.node:
        node.name = node.name.removeprefix(start)
        for at, given in enumerate(node.input):
            mark, name = "^" * given.startswith("^"), given.removeprefix("^")
            if name.startswith(start):
                node.input[at] = mark + name.removeprefix(start)
            else:
                node.input[at] = mark + _UNBOUND + name
                unbound.append(node.input[at].encode())
        if "_class" in node.attr:
            places, own = node.attr["_class"].list.s, f"loc:@{start}".encode()
            places[:] = [b"loc:@" + each[len(own) :] for each in places if each.startswith(own)]
        if "frame_name" in node.attr:
            node.attr["frame_name"].s = node.attr["frame_name"].s.removeprefix(start.encode())
    if not unbound:
        del meta.collection_def["unbound_inputs"]
    for key, collection in list(meta.collection_def.items()):
        if collection.HasField("node_list"):
            names = collection.node_list.value
            names[:] = [name.removeprefix(start) for name in names]
        elif kind := _kind_of(key):
            values = collection.bytes_list.value
            values[:] = [_without(start, *kind, each) for each in values]
        elif key in ("while_context", "cond_context"):  # only for building gradients in Python
            del meta.collection_def[key]
    for field in _SAVER_NAMES if meta.HasField("saver_def") else ():
        setattr(meta.saver_def, field, getattr(meta.saver_def, field).removeprefix(start))


def _all_nodes(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def _scope_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def _kind_of(key: str) -> tuple[Any, tuple[str, ...]] | None:
    """The message that a collection holds, and those of its fields that name nodes."""
    if key in _VARIABLES or key.endswith("_variables"):
        return VariableDef, _NAMES
    return (SaverDef, _SAVER_NAMES) if key == "savers" else None


def _without(start: str, kind: Any, fields: tuple[str, ...], data: bytes) -> bytes:
    message = kind.FromString(data)
    for field in fields:
        setattr(message, field, getattr(message, field).removeprefix(start))
    return bytes(message.SerializeToString())


def _keep(meta: Any, wanted: Callable[[str], bool]) -> None:
    nodes = [node for node in meta.graph_def.node if wanted(node.name)]
    del meta.graph_def.node[:]
    meta.graph_def.node.extend(nodes)
    for key, collection in list(meta.collection_def.items()):
        if collection.HasField("node_list"):
            values = collection.node_list.value
            values[:] = list(filter(wanted, values))
        elif collection.HasField("bytes_list") and (kind := _kind_of(key)):
            values = collection.bytes_list.value
            values[:] = [v for v in values if wanted(getattr(kind[0].FromString(v), kind[1][0]))]
        else:
            continue
        if not values:
            del meta.collection_def[key]
