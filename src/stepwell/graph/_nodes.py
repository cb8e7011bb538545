"""A GraphDef in a form that is easy to walk."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from stepwell.errors import GraphError
from stepwell.graph._attributes import decode


class Ref(NamedTuple):
    """One output of a node."""

    node: str
    port: int = 0

    @classmethod
    def parse(cls, name: str) -> Ref:
        node, colon, port = name.rpartition(":")
        return cls(node, int(port)) if colon and port.isdecimal() and len(port) < 10 else cls(name)

    def __str__(self) -> str:
        return f"{self.node}:{self.port}" if self.port else self.node


class Node:
    def __init__(self, proto: Any) -> None:
        self.proto = proto
        self.name: str = proto.name
        self.op: str = proto.op
        self.inputs = [Ref.parse(name) for name in proto.input if not name.startswith("^")]
        self.controls: list[str] = [name[1:] for name in proto.input if name.startswith("^")]

    def has(self, attribute: str) -> bool:
        return attribute in self.proto.attr

    def get(self, attribute: str, default: Any = None) -> Any:
        """An attribute's value, decoded anew at each call."""
        if not self.has(attribute):
            return default
        try:
            return decode(self.proto.attr[attribute])
        except (ValueError, MemoryError) as error:
            raise GraphError(f"In {attribute!r} of {self!r}, {error}") from None

    def __repr__(self) -> str:
        return f"{self.name} ({self.op})"


class Graph:
    def __init__(self, proto: Any, moved: dict[Ref, Ref] | None = None) -> None:
        self.proto = proto
        self.moved = moved or {}  # the outputs of calls, whose functions were copied in
        self.nodes: dict[str, Node] = {}
        for node in map(Node, proto.node):
            if self.nodes.setdefault(node.name, node) is not node:
                raise GraphError(f"The graph has two nodes named {node.name!r}")
        for node in self:
            for name in [*(ref.node for ref in node.inputs), *node.controls]:
                if name not in self.nodes:
                    raise GraphError(f"{node!r} reads {name!r}, which is not in the graph")

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes.values())

    def __getitem__(self, key: str | Ref) -> Node:
        return self.nodes[key if isinstance(key, str) else key.node]

    def readers(self, name: str) -> list[Node]:
        """The nodes that take any output of this one, or wait for it."""
        return self._readers.get(name, [])

    def ancestors(
        self, names: Iterable[str], *, stop: Container[Ref] = (), controls: bool = True
    ) -> dict[str, Node]:
        """These nodes and all that they need, short of the tensors in `stop`."""
        found: dict[str, Node] = {}
        waiting = list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                node = found[name] = self.nodes[name]
                waiting += [ref.node for ref in node.inputs if ref not in stop]
                waiting += node.controls if controls else ()
        return found

    @functools.cached_property
    def _readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self:
            for name in dict.fromkeys([*(ref.node for ref in node.inputs), *node.controls]):
                readers[name].append(node)
        return dict(readers)
