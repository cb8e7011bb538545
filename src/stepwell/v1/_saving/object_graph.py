"""Which objects an object-based checkpoint reaches, under which names, and how it is written.

A layer's tensors have two edges each, one with torch's name and one with Keras's, so that either
kind of model finds them. What TensorFlow has no object for is stored beside the graph.
"""

from __future__ import annotations

import json
from collections import UserList
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from stepwell._compat.modules import (
    non_persistent_buffers,
    own_buffers,
    own_children,
    own_parameters,
    unwrapped,
)
from stepwell._variables import name_of
from stepwell.checkpoint import _tree
from stepwell.checkpoint._tensorflow import RESERVED
from stepwell.formats.protos.trackable import OBJECT_GRAPH_KEY, VALUE_SUFFIX, TrackableObjectGraph
from stepwell.optim._named_slots import same_name_owners
from stepwell.porting._flow import CONVOLUTIONS
from stepwell.porting._variables import _KINDS
from stepwell.v1._optimizers.adam_opt import AdamOpt
from stepwell.v1._optimizers.adam_powers import EXACT_COUNT, POWERS, AdamLike
from stepwell.v1._optimizers.base import Optimizer
from stepwell.v1._saving.saveables import BATCH_COUNT, Saveable, check_ready, saveables_in

VALUE = "VARIABLE_VALUE"
WEIGHTED_LAYER = "layer_with_weights-"
STATE = "state"


class Trackable:
    """A container of ours, which a restore can ask to be told of what is added later."""

    _pending: tuple[Any, int] | None = None  # the restoration, and this object's node in it

    def _items(self) -> Mapping[Any, Any]:
        raise NotImplementedError

    def _expect(self, names: Mapping[str, int]) -> None:
        """A restore is about to look for these."""


class Edge(NamedTuple):
    name: str
    target: Any
    aliases: tuple[str, ...] = ()  # Keras's names


def beside(node: int, name: str) -> str:
    """The key of something that belongs to a node, and that TensorFlow is to ignore."""
    return f"{RESERVED}objects/{node}/{name.lstrip('/')}"


def has_state_dict(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, nn.Module | type) and all(map(callable, methods))


def is_trackable(value: object) -> bool:
    kinds = (Trackable, Tensor, nn.Module, Optimizer, AdamOpt, list, tuple, UserList, Mapping)
    return isinstance(value, kinds) or has_state_dict(value)


def edges_of(parent: Any) -> list[Edge]:
    if isinstance(parent, nn.Module):
        return _module_edges(parent)
    if isinstance(parent, Trackable):
        return edges_to(parent._items())
    if has_state_dict(parent):
        return []
    if isinstance(parent, Mapping):
        return edges_to(parent)
    if isinstance(parent, list | tuple | UserList):
        names = getattr(parent, "_fields", None) or map(str, range(len(parent)))
        return edges_to(dict(zip(names, parent, strict=True)))
    return []


def edges_to(items: Mapping[Any, Any]) -> list[Edge]:
    edges = []
    for name, value in items.items():
        target = value._adam if isinstance(value, AdamOpt) else value
        if isinstance(name, str) and is_trackable(value):
            edges.append(Edge(name, target))
        elif is_trackable(value) and any(is_leaf(each) for _, each in walk(target)):
            raise ValueError(f"A dict in a Checkpoint must have strings as keys, got {name!r}")
    return edges


def is_leaf(value: object) -> bool:
    return isinstance(value, Tensor | Optimizer) or has_state_dict(value)


def walk(root: Any) -> Iterator[tuple[str, Any]]:
    """Each object once, with the first of its shortest paths, as TensorFlow names it."""
    found, seen = [("", root)], {id(root)}
    for path, parent in found:
        yield path, parent
        for name, target, aliases in edges_of(parent):
            if id(target) not in seen:
                seen.add(id(target))
                found.append((f"{path}/{_escaped((*aliases, name)[0])}".removeprefix("/"), target))


def saveables_among(objects: list[Any]) -> dict[Tensor, Saveable]:
    """A tensor is laid out as the outermost module that holds it says."""
    found: dict[Tensor, Saveable] = {}
    inner: set[nn.Module] = set()
    for module in objects:
        if isinstance(module, nn.Module) and module not in inner:
            inner.update(module.modules())
            for each in saveables_in(module).values():
                found.setdefault(each.tensor, each)
    return {each: found.get(each, Saveable(each)) for each in objects if isinstance(each, Tensor)}


def batch_count_of(value: object) -> Tensor | None:
    return own_buffers(value).get(BATCH_COUNT) if isinstance(value, nn.Module) else None


def values_of(root: Any) -> dict[str, Any]:
    """All that a checkpoint of `root` holds, by key."""
    paths, objects = map(list, zip(*walk(root), strict=True))
    numbers = {id(each): number for number, each in enumerate(objects)}
    saveables = saveables_among(objects)
    graph, values = TrackableObjectGraph(), dict[str, Any]()
    nodes = [graph.nodes.add() for _ in objects]

    def store(node: Any, path: str, name: str, value: Tensor) -> None:
        node.attributes.add(name=VALUE, full_name=name, checkpoint_key=path + VALUE_SUFFIX)
        values[path + VALUE_SUFFIX] = value

    def new_node(path: str, name: str, value: Tensor) -> int:
        store(graph.nodes.add(), path, name, value)
        return len(graph.nodes) - 1

    optimizers = [
        each
        for each in objects
        if isinstance(each, Optimizer) and (each._slot_names() or each._own)
    ]
    for number, (path, each, node) in enumerate(zip(paths, objects, nodes, strict=True)):
        for name, target, aliases in edges_of(each):
            for local_name in dict.fromkeys([*aliases[:1], name, *aliases]):
                node.children.add(node_id=numbers[id(target)], local_name=local_name)
        if isinstance(each, Tensor):
            check_ready(path, each, saving=True)
            store(node, path, name_of(each) or path, saveables[each].to_file())
        elif (count := batch_count_of(each)) is not None:
            values[beside(number, BATCH_COUNT)] = count
        elif has_state_dict(each):
            values |= _encoded(number, path, each.state_dict())

    for optimizer in optimizers:
        node, own = nodes[number := numbers[id(optimizer)]], paths[number]
        if (
            optimizer._fused
            and len(same_name_owners(optimizer, [o for o in optimizers if o._fused])) == 1
        ):
            optimizer._attach(saveables)  # what a Saver restored, and no step has used yet
        if isinstance(optimizer, AdamLike) and optimizer._has_slots():
            powers, notes = optimizer._counters()
            for name, power in zip(POWERS, powers, strict=True):
                node.children.add(node_id=new_node(f"{own}/{name}", name, power), local_name=name)
            if notes:
                values[beside(number, EXACT_COUNT)] = notes[EXACT_COUNT]
        for name, value in optimizer._own.saved_alone().items() if optimizer._own else ():
            node.children.add(
                node_id=new_node(f"{own}/{_escaped(name)}", name, value), local_name=name
            )
        for variable, saveable in saveables.items():
            for name, slot in _slots_of(optimizer, variable).items():
                original = numbers[id(variable)]
                path = f"{paths[original]}/.OPTIMIZER_SLOT/{own}/{_escaped(name)}"
                node.slot_variables.add(
                    original_variable_node_id=original,
                    slot_name=name,
                    slot_variable_node_id=new_node(path, path, saveable.to_file(slot)),
                )
    return values | {OBJECT_GRAPH_KEY: graph.SerializeToString()}


def _module_edges(module: nn.Module) -> list[Edge]:
    with unwrapped(module) as bare:
        left_out = {BATCH_COUNT, *non_persistent_buffers(bare)}
        tensors = {**own_parameters(bare), **own_buffers(bare)}
        layers = {name: each for name, each in own_children(bare).items() if each is not None}
        layers = {name: each for name, each in layers.items() if each.state_dict(keep_vars=True)}
    roles = next((roles for kinds, _, roles in _KINDS if isinstance(bare, kinds)), {})
    edges = []
    for name, tensor in tensors.items():
        if tensor is not None and name not in left_out:
            aliases = [roles[name]] if name in roles else []
            if name == "weight" and aliases in (["kernel"], ["embeddings"]):
                aliases.append(f"_{aliases[0]}")  # since Keras 3
                if isinstance(bare, CONVOLUTIONS) and bare.groups == bare.in_channels > 1:
                    aliases.append("depthwise_kernel")
            edges.append(Edge(name, tensor, tuple(aliases)))
    for number, (name, layer) in enumerate(layers.items()):
        in_order = isinstance(bare, nn.Sequential)
        edges.append(Edge(name, layer, (f"{WEIGHTED_LAYER}{number}",) if in_order else ()))
    return edges


def _encoded(node: int, path: str, state: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}

    def keep(value: Any, where: object) -> dict[str, Any]:
        key = beside(node, f"{STATE}/{len(values)}")
        is_tensor = isinstance(value, Tensor)
        values[key] = value if is_tensor else np.frombuffer(value.tobytes(), np.uint8)
        return {"key": key}

    tree = _tree.encode(state, keep, (path,))
    return values | {beside(node, STATE): json.dumps(tree).encode()}


def _escaped(name: str) -> str:
    return name.replace(".", "..").replace("/", ".S")


def _slots_of(optimizer: Optimizer, variable: Tensor) -> dict[str, Tensor]:
    if optimizer._own is not None:
        return optimizer._own.saved_beside(variable)
    return dict(zip(optimizer._slots_in_use(), optimizer._kept(variable) or (), strict=False))
