"""Which nodes a call has to run."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable

from stepwell.graph._nodes import Node, Ref
from stepwell.graph._ops.table import Unsupported, bind
from stepwell.graph._roles import ENTERS, IDENTITIES, READS, SWITCHES, TABLES, VARIABLES, Roles

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
MERGES = frozenset({"Merge", "RefMerge"})
EXITS = frozenset({"Exit", "RefExit"})
NEXTS = frozenset({"NextIteration", "RefNextIteration"})
ALIASES = IDENTITIES | NEXTS | {"IdentityN", "PlaceholderWithDefault", "LoopCond", "NoOp"}
# The ops that the compiler runs itself, and so are not in the table.
BUILT_IN = frozenset({"Const"}).union(
    PLACEHOLDERS, VARIABLES, TABLES, READS, ALIASES, SWITCHES, MERGES, ENTERS, EXITS
)


class Subgraph:
    """The nodes that some tensors need, short of those that are fed."""

    def __init__(self, roles: Roles, wanted: Iterable[Ref], fed: Collection[Ref]) -> None:
        self.roles, self.fed = roles, dict.fromkeys(fed)
        self._fed_nodes = {ref.node for ref in fed}
        self.nodes = self._reach([ref.node for ref in wanted if ref not in self.fed], ())
        self.skipped: dict[str, list[str]] = {}  # the updates that lack something, and what

    def sources(self, node: Node) -> list[str]:
        return [ref.node for ref in node.inputs if ref not in self.fed] + self.controls(node)

    def controls(self, node: Node) -> list[str]:
        """A loss may wait for the train op, whose work is now that of torch's optimizer."""
        return [
            name
            for name in node.controls
            if name not in self._fed_nodes
            and (name not in self.roles.training or self._is_pivot(name))
        ]

    def missing(self) -> list[str]:
        return sorted(name for name, node in self.nodes.items() if node.op in PLACEHOLDERS)

    def unsupported(self) -> list[str]:
        return unsupported(self.nodes.values())

    def add_updates(self) -> None:
        """Take in the state updates of this part of the graph, and of no other network or tower."""
        own, trainable = dict(self.nodes), self.roles.trainable
        for update in self.roles.updates:
            extra = self._reach([update], self.nodes)
            weights = trainable.intersection(extra) - {self.roles.targets[update]}
            if weights or self.roles.targets[update] in self._fed_nodes:
                continue
            lacking = [name for name, node in extra.items() if node.op in PLACEHOLDERS]
            if not (lacking := lacking + unsupported(extra.values())):
                self.nodes.update(extra)
            elif self._only_observes(extra.values(), own, self.roles.targets[update]):
                self.skipped[update] = lacking

    def _only_observes(self, extra: Iterable[Node], own: Container[str], target: str) -> bool:
        """Whether these nodes look at what the outputs compute, and apply no weight themselves."""
        read = {ref: self.roles.variable_of(ref) for node in extra for ref in node.inputs}
        if self.roles.trainable.intersection(read.values()) - {target}:
            return False
        passive = BUILT_IN - MERGES - EXITS
        return any(
            ref.node in own and self.roles.graph[ref].op not in passive and not variable
            for ref, variable in read.items()
        )

    def _reach(self, names: list[str], known: Container[str]) -> dict[str, Node]:
        found: dict[str, Node] = {}
        while names:
            if (name := names.pop()) not in found and name not in known:
                node = found[name] = self.roles.graph[name]
                names += self.sources(node)
        return found

    def _is_pivot(self, name: str) -> bool:
        """Whether waiting for this node is what puts another into a branch or a loop."""
        graph = self.roles.graph
        node = graph[name]
        return node.op in IDENTITIES and any(graph[ref].op in SWITCHES for ref in node.inputs)


def unsupported(nodes: Iterable[Node]) -> list[str]:
    found = set()
    for node in nodes:
        if node.op not in BUILT_IN:
            try:
                bind(node)
            except Unsupported as error:
                found.add(str(error))
    return sorted(found)
