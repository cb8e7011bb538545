"""Puts nodes in an order in which they can run, with each while loop as one item."""

from __future__ import annotations

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping

from stepwell.errors import GraphError
from stepwell.graph._nodes import Node
from stepwell.graph._roles import ENTERS, SWITCHES
from stepwell.graph._subgraph import EXITS, MERGES, NEXTS, Subgraph

_Frame = tuple[str, ...]  # the names of the loops round a node, outermost first
_DEEPEST = 16  # Python compiles no more than 20 nested blocks


@dataclasses.dataclass
class WhileLoop:
    condition: Node
    enters: list[Node] = dataclasses.field(default_factory=list)
    merges: list[Node] = dataclasses.field(default_factory=list)
    head: list[Node | WhileLoop] = dataclasses.field(default_factory=list)  # runs before the test
    switches: list[Node] = dataclasses.field(default_factory=list)
    body: list[Node | WhileLoop] = dataclasses.field(default_factory=list)
    exits: list[Node] = dataclasses.field(default_factory=list)


class ExecutionOrder:
    def __init__(self, subgraph: Subgraph) -> None:
        self._graph = graph = subgraph.roles.graph
        self._nodes, self._writes = subgraph.nodes, subgraph.roles.targets
        self._places = {name: place for place, name in enumerate(graph.nodes)}
        self._sources = {
            name: {
                source
                for source in subgraph.sources(node)
                if not (node.op in MERGES and graph[source].op in NEXTS)
            }
            for name, node in subgraph.nodes.items()
        }
        self._frames: dict[str, _Frame] = {}
        for name in _sorted(self._sources, self._rank):
            self._frames[name] = self._frame_of(graph[name])
        self.items = [item for item, _ in self._items(list(self._frames), 0)]

    def is_in_loop(self, name: str) -> bool:
        return name in self._frames and bool(self._seen_from(name))

    def _rank(self, name: str) -> tuple[bool, int]:
        """A node's sort key. Writes go last, so that an unordered read sees the old value."""
        return name in self._writes, self._places[name]

    def _seen_from(self, name: str) -> _Frame:
        return self._frames[name][:-1] if self._graph[name].op in EXITS else self._frames[name]

    def _frame_of(self, node: Node) -> _Frame:
        frames = {self._seen_from(source) for source in self._sources[node.name]}
        if len(frames) > 1:
            raise GraphError(f"{node!r} reads both from inside a while loop and from outside it")
        frame = frames.pop() if frames else ()
        if node.op in ENTERS:
            frame += (str(node.get("frame_name")),)
        if len(frame) > _DEEPEST:
            raise GraphError(f"{node!r} is inside more than {_DEEPEST} while loops")
        if not frame and node.op in EXITS | NEXTS:
            raise GraphError(f"{node!r} is in no while loop")
        return frame

    def _items(self, names: list[str], depth: int) -> list[tuple[Node | WhileLoop, list[str]]]:
        """Each item of one frame, and the nodes that it is made of."""
        leaders: dict[_Frame, str] = {}  # one node stands for each inner loop
        leader_of, members = {}, defaultdict(list)
        for name in names:
            inner = self._frames[name][depth : depth + 1]
            leader_of[name] = leaders.setdefault(inner, name) if inner else name
            members[leader_of[name]].append(name)
        sources = {
            leader: {leader_of[s] for n in group for s in self._sources[n] if s in leader_of}
            - {leader}
            for leader, group in members.items()
        }
        loops = set(leaders.values())
        return [
            (self._loop(members[n], depth + 1) if n in loops else self._nodes[n], members[n])
            for n in _sorted(sources, self._rank)
        ]

    def _loop(self, names: list[str], depth: int) -> WhileLoop:
        items = self._items(names, depth)
        tests = [item for item, _ in items if isinstance(item, Node) and item.op == "LoopCond"]
        if len(tests) != 1:
            name = self._frames[names[0]][depth - 1]
            raise GraphError(f"The while loop {name!r} has {len(tests)} conditions, and not one")
        loop, in_body = WhileLoop(tests[0]), set[str]()
        for item, members in items:
            is_late = any(self._sources[name] & in_body for name in members)
            if isinstance(item, Node) and (part := self._part(loop, item)) is not None:
                part.append(item)
                is_late = part is loop.switches
            else:
                (loop.body if is_late else loop.head).append(item)
            in_body.update(members if is_late else ())
        return loop

    def _part(self, loop: WhileLoop, node: Node) -> list[Node] | None:
        if node.op in ENTERS:
            return loop.enters
        if node.op in EXITS:
            return loop.exits
        if node.op in MERGES and any(self._graph[ref].op in NEXTS for ref in node.inputs):
            return loop.merges
        if node.op in SWITCHES and [ref.node for ref in node.inputs[1:]] == [loop.condition.name]:
            return loop.switches
        return None


def _sorted(sources: Mapping[str, set[str]], rank: Callable[[str], tuple[bool, int]]) -> list[str]:
    waiting = {name: len(each) for name, each in sources.items()}
    readers = defaultdict(list)
    for name, each in sources.items():
        for source in each:
            readers[source].append(name)
    ready = sorted((rank(name), name) for name, count in waiting.items() if not count)
    order = []
    while ready:
        order.append(name := heapq.heappop(ready)[1])
        for reader in readers[name]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, (rank(reader), reader))
    if len(order) < len(sources):
        name, seen = next(name for name, count in waiting.items() if count), set()
        while name not in seen:
            seen.add(name)
            name = min(source for source in sources[name] if waiting[source])
        raise GraphError(f"The graph has a cycle through {name!r} that is not a while loop")
    return order
