"""Finds each variable's first value: in the checkpoint, or else from its initializer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.errors import GraphError
from stepwell.graph._inputs import fits
from stepwell.graph._memory import Budget
from stepwell.graph._nodes import Graph, Node, Ref
from stepwell.graph._program import Program
from stepwell.graph._roles import IDENTITIES, Roles
from stepwell.graph._subgraph import Subgraph

_RESTORES = ("Restore", "RestoreSlice", "RestoreV2")
_LONGEST_CHAIN = 100  # of variables that are initialised from one another


class CheckpointSlice(NamedTuple):
    """Where a checkpoint holds a variable: under which key, and in which part of that tensor."""

    key: str
    part: tuple[slice, ...] = ()


_Entry = CheckpointSlice  # its name in pickles of the first release


class Restorer:
    """Gives each variable its first value, from the checkpoint or else from its initializer."""

    def __init__(self, roles: Roles, meta: Any, reader: TensorFlowReader | None) -> None:
        self._roles, self._reader = roles, reader
        self._writes: dict[str, list[Node]] = defaultdict(list)
        for write, target in roles.targets.items():
            if roles.graph[write].op in ("Assign", "AssignVariableOp"):
                self._writes[target].append(roles.graph[write])
        restore_all = {Ref.parse(meta.saver_def.restore_op_name).node} & roles.graph.nodes.keys()
        self._own_saver = roles.graph.ancestors(restore_all)
        self.entries = {name: entry for name in roles.variables if (entry := self._entry(name))}
        self._values: dict[str, Any] = {}
        self._budget = Budget()
        self._begun: list[str] = []
        self._whole: tuple[str, Any] | None = None  # what the last part was cut from

    def saved(self, name: str) -> Any:
        if self._reader is None or name not in self.entries:
            return None
        key, part = self.entries[name]
        if not part:
            value = self._reader.read(key)
        elif (value := self._reader.read_slice(key, part)) is None:
            if self._whole is None or self._whole[0] != key:
                self._whole = key, self._reader.read(key)
            value = self._whole[1]
            if len(part) != np.ndim(value):
                raise GraphError(f"{name!r} is no part of {key!r} in {self._reader.path}")
            value = value[part].clone() if isinstance(value, torch.Tensor) else value[part]
        return self._checked(name, value, self._reader.path)

    def value(self, name: str) -> Any:
        if name not in self._values:
            saved = self.saved(name)
            self._values[name] = self._initial(name) if saved is None else saved
        return self._values[name]

    def forget(self) -> None:
        self._values, self._whole = {}, None

    def _initial(self, name: str) -> Any:
        lacks = f"The variable {name!r} is in no checkpoint"
        if name in self._begun or len(self._begun) > _LONGEST_CHAIN:
            raise GraphError(f"{lacks}, and its initializer needs its own value.")
        if (ref := self.initializer(name)) is None:
            raise GraphError(f"{lacks}, and has no initializer.")
        node = self._roles.variables[name]
        self._budget.check(_declared_bytes(node), node)
        self._begun.append(name)
        try:
            program = Program(Subgraph(self._roles, [ref], ()), [ref])
            (value,), _ = program([], [self.value(each) for each in program.variables])
        except GraphError as error:
            raise GraphError(f"{lacks}, and its initializer cannot run. {error}") from error
        finally:
            self._begun.pop()
        value = self._checked(name, value, "its initializer")
        self._budget.spend(value, node)
        if isinstance(value, torch.Tensor):
            return value.detach().clone(memory_format=torch.contiguous_format)
        return value

    def initializer(self, name: str) -> Ref | None:
        definition = self._roles.definitions.get(name)
        wanted = Ref.parse(definition.initializer_name).node if definition else f"{name}/Assign"
        return next((node.inputs[-1] for node in self._writes[name] if node.name == wanted), None)

    def _checked(self, name: str, value: Any, origin: str) -> Any:
        node = self._roles.variables[name]
        value = np.array(value, object) if isinstance(value, bytes) else value
        dtype, shape = node.get("dtype"), node.get("shape")
        if node.op == "Variable" and not shape:  # the first op for variables knew no unknown shape
            shape = None
        if not hasattr(value, "shape") or not isinstance(shape, tuple | None):
            raise GraphError(f"{node!r} is malformed")
        if not fits(tuple(value.shape), shape):
            raise GraphError(
                f"The variable {name!r} has shape {list(shape or ())} in the graph, but "
                f"{list(value.shape)} in {origin}."
            )
        if isinstance(dtype, torch.dtype) and value.dtype != dtype:
            raise GraphError(
                f"The variable {name!r} is {dtype} in the graph, but {value.dtype} in {origin}."
            )
        return value

    def _entry(self, name: str) -> CheckpointSlice | None:
        """Where the graph's own saver looks; or else under the variable's name."""
        if self._reader is None:
            return None
        writes = self._writes[name]
        entries = [self._restored(node) for node in writes if node.name in self._own_saver]
        definition = self._roles.definitions.get(name)
        if definition and (info := definition.save_slice_info_def).full_name:
            spans = zip(info.var_offset, info.var_shape, strict=False)
            entries.append(CheckpointSlice(info.full_name, _part(spans)))
        entries += [CheckpointSlice(name), *map(self._restored, writes)]
        return next((each for each in entries if each and each.key in self._reader.shapes), None)

    def _restored(self, write: Node) -> CheckpointSlice | None:
        return restored_from(self._roles.graph, write.inputs[-1])


def restored_from(graph: Graph, ref: Ref) -> CheckpointSlice | None:
    """The part of a checkpoint that this tensor of a saver is."""
    for _ in range(4):  # resource variables, functions and reshaping savers put copies between
        if graph[ref].op in IDENTITIES and graph[ref].inputs:
            ref = graph[ref].inputs[0]
    if graph[ref].op not in _RESTORES:
        return None
    try:
        key, *rest = (
            graph[each].get("value").reshape(-1)[ref.port].decode()
            for each in graph[ref].inputs[1:3]
        )
        # As in "10 4 0,5:-": the whole shape, then a start and a length or "-" for each axis.
        axes = rest[0].split()[-1].split(":") if any(rest) else []
        spans = [(0, math.inf) if a == "-" else tuple(map(int, a.split(","))) for a in axes]
        return CheckpointSlice(key, _part(spans))
    except (AttributeError, IndexError, ValueError):  # the names are not plain constants
        return None


def _part(spans: Iterable[tuple[float, ...]]) -> tuple[slice, ...]:
    return tuple(slice(at, None if size == math.inf else at + size) for at, size in spans)


def _declared_bytes(variable: Node) -> int:
    shape, dtype = variable.get("shape"), variable.get("dtype")
    sizes = shape[:64] if isinstance(shape, tuple) else ()
    return math.prod(size for size in sizes if type(size) is int) * getattr(dtype, "itemsize", 8)
