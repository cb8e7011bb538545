"""Computes an optimizer's settings, which a graph holds as tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell.errors import GraphError
from stepwell.formats.protos.graph import MetaGraphDef
from stepwell.graph._nodes import Graph, Node, Ref
from stepwell.graph._ops.table import table
from stepwell.graph._patterns import as_written, literal, source
from stepwell.graph._program import Program
from stepwell.graph._roles import IDENTITIES, SWITCHES, TABLES, VARIABLES, Roles
from stepwell.graph._subgraph import BUILT_IN, PLACEHOLDERS, Subgraph
from stepwell.graph._training._findings import Training


class Formula:
    """A tensor as a function of the step, with the few nodes that compute it."""

    def __init__(
        self, nodes: bytes, name: str, variables: Mapping[str, Tensor], counter: str | None
    ) -> None:
        self._arguments = nodes, name, variables, counter
        self._name, self._variables, self._counter = name, variables, counter
        wanted = [Ref.parse(name)]
        self._program = Program(Subgraph(Roles(MetaGraphDef.FromString(nodes)), wanted, ()), wanted)

    def __call__(self, step: int) -> float:
        values = dict(self._variables)
        if self._counter is not None:
            values[self._counter] = torch.full_like(values[self._counter], step)
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            (value,), _ = self._program([], [values[name] for name in self._program.variables])
        if (number := as_written(value)) is None:
            raise GraphError(f"{self._name!r} is not a single number")
        return number

    def __repr__(self) -> str:
        return f"<the graph's {self._name!r}, a function of {self._counter!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, self._arguments


class Needs(NamedTuple):
    nodes: dict[str, Node]
    counters: list[str]
    obstacle: Node | None  # the first that makes it more than a function of the counters


class Values:
    def __init__(
        self,
        graph: Graph,
        value_of: Callable[[str], Any],
        *,
        counters: Container[str],
        moving: Container[str],
        set_by_script: Container[str],
    ) -> None:
        self._graph, self._value_of = graph, value_of
        self._counters, self._moving, self._set_by_script = counters, moving, set_by_script
        self.needs = functools.cache(self._needs)
        self._number = functools.cache(self._compute)

    def number(self, ref: Ref, training: Training) -> float | None:
        """The tensor's value, if it is one number that training does not change."""
        if (value := literal(self._graph, ref)) is not None:
            return value
        if (value := self._number(ref := source(self._graph, ref))) is not None:
            self.note_assumptions(ref, training)
        return value

    def count(self, variable: str) -> int:
        return int(self._value_of(variable))

    def why(self, ref: Ref) -> str:
        """Why `number` is None, to follow a subject."""
        _, counters, node = self.needs(source(self._graph, ref))
        if node is None:
            return f"changes with {counters[0]!r}" if counters else "is not a single number"
        if node.op in PLACEHOLDERS:
            return f"was fed at each step, through {node.name!r}"
        return f"depends on {node!r}, which changes from step to step"

    def note_assumptions(self, ref: Ref, training: Training) -> None:
        for name, node in self.needs(ref).nodes.items():
            if node.op == "PlaceholderWithDefault":
                training.note(f"{name!r} keeps its default, though the script may have fed it")
            elif name in self._set_by_script and name not in self._counters:
                training.note(f"{name!r} keeps its saved value, though the script could assign it")

    def formula(self, ref: Ref) -> Formula:
        needs, meta = self.needs(ref), MetaGraphDef()
        for node in needs.nodes.values():
            copy = meta.graph_def.node.add()
            copy.CopyFrom(node.proto)
            copy.input[:] = [*map(str, node.inputs), *(f"^{name}" for name in self._pivots(node))]
        variables = {
            name: torch.as_tensor(self._value_of(name))
            .detach()
            .to("cpu", node.get("dtype"))
            .clone()
            for name, node in needs.nodes.items()
            if node.op in VARIABLES
        }
        counter = next(iter(needs.counters), None)
        return Formula(meta.SerializeToString(), str(ref), variables, counter)

    def _compute(self, ref: Ref) -> float | None:
        if self.needs(ref).obstacle or self.needs(ref).counters:
            return None
        try:
            return self.formula(ref)(0)
        except GraphError:
            return None

    def _needs(self, ref: Ref) -> Needs:
        needs, waiting = Needs({}, [], None), [ref.node]
        while waiting:
            if (name := waiting.pop()) in needs.nodes:
                continue
            node = needs.nodes[name] = self._graph[name]
            if name in self._counters:
                needs.counters.append(name)
            elif name in self._moving or not _is_pure(node):
                return needs._replace(obstacle=node)
            waiting += [*(each.node for each in node.inputs), *self._pivots(node)]
        return needs

    def _pivots(self, node: Node) -> Iterable[str]:
        """The control inputs that put a node in a branch. No other bears on its value."""
        for name in node.controls:
            pivot = self._graph[name]
            if pivot.op in IDENTITIES and any(self._graph[r].op in SWITCHES for r in pivot.inputs):
                yield name


def _is_pure(node: Node) -> bool:
    if node.op in BUILT_IN:
        return node.op not in PLACEHOLDERS | TABLES
    return node.op in table() and not table()[node.op].random and "Assign" not in node.op
