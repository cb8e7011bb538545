"""The parts of a graph that tf.gradients made, and the losses that they started from.

A scalar loss is no input of its gradients. Their seed is a constant, and only the names of the
nodes that read it tell which op it belongs to: "gradients/Mean_grad/Reshape" is part of "Mean".
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from stepwell.graph._nodes import Graph, Node, Ref
from stepwell.graph._patterns import COPIES, SUMS, literal
from stepwell.graph._training._findings import some

_SCOPE = re.compile(r"(.*/)?gradients(_\d+)?(?=/)|.*(?=/(grad_ys_\d+|Fill)$)")
_OF_AN_OP = re.compile(r"_grad(_\d+)?/")
_SEED = re.compile(r"(Fill(_\d+)?|grad_ys_\d+)")
_SEVERAL_OUTPUTS = ("Unpack", "Split", "SplitV")


class Origin(NamedTuple):
    losses: list[Ref]
    scalar: bool  # as far as is known
    problem: str | None


class Backward:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        candidates = {found[0] for name in graph.nodes if (found := _SCOPE.match(name))}
        self._members: dict[str, list[Node]] = {scope: [] for scope in sorted(candidates)}
        for node in graph:
            for scope in filter(candidates.__contains__, _scopes_around(node.name)):
                self._members[scope].append(node)
        self.scopes = [
            scope
            for scope, nodes in self._members.items()
            if any(self._forward_op(scope, node.name) for node in nodes)
        ]
        self.origin = functools.cache(self._origin)

    def scope_of(self, name: str) -> str | None:
        return next((scope for scope in _scopes_around(name) if scope in self.scopes), None)

    def scopes_behind(self, refs: list[Ref]) -> list[str]:
        """The calls of tf.gradients that these tensors are computed from."""
        waiting, seen, found = [ref.node for ref in refs], set(), set()
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                if scope := self.scope_of(name):
                    found.add(scope)
                else:
                    waiting += [ref.node for ref in self._graph[name].inputs]
        return [scope for scope in self.scopes if scope in found]

    def could_belong_to(self, gradient: Ref, variable: str) -> bool:
        """Whether the op that this gradient came through reads the variable."""
        scope, node = self.scope_of(gradient.node) or "", self._graph[gradient]
        if node.op == "AddN" and node.inputs and not self._forward_op(scope, node.name):
            node = self._graph[node.inputs[0]]
        # Of a call, an If or a While whose function was copied in, only a NoOp has the name.
        if (op := self._forward_op(scope, node.name)) and self._graph[op].op != "NoOp":
            return reads(self._graph, op, variable)
        losses = self.origin(scope).losses
        return not losses or any(reads(self._graph, loss.node, variable) for loss in losses)

    def by_forward_op(self, scope: str) -> dict[str, list[Node]]:
        """The nodes that were made for each op's gradient."""
        found: dict[str, list[Node]] = {}
        for node in self._members[scope]:
            if op := self._forward_op(scope, node.name):
                found.setdefault(op, []).append(node)
        return found

    def _forward_op(self, scope: str, name: str) -> str | None:
        if not name.startswith(scope + "/"):
            return None
        rest = name[len(scope) + 1 :]
        ends = [found.start() for found in _OF_AN_OP.finditer(rest)]
        # A graph that was imported under a scope has that scope before both names.
        starts = ["", *(outer + "/" for outer in _scopes_around(scope))]
        names = (start + rest[:end] for start in starts for end in reversed(ends))
        return next(filter(self._graph.nodes.__contains__, names), None)

    def _origin(self, scope: str) -> Origin:
        graph, losses, scalar = self._graph, [], True
        own = [n for n in self._members[scope] if _SEED.fullmatch(n.name[len(scope) + 1 :])]
        seeds = [node for node in own if node.op != "Const" and graph.readers(node.name)]
        problem = None if seeds else f"the gradients in {scope!r} were given a seed (grad_ys)"
        for seed in seeds:
            if seed.op != "Fill" or len(seed.inputs) != 2 or literal(graph, seed.inputs[1]) != 1:
                problem = f"the gradients start from {seed.name!r} (grad_ys), not from ones"
            elif (shape := graph[seed.inputs[0]]).op == "Shape":
                losses.append(shape.inputs[0])
                scalar &= _is_scalar(graph, shape.inputs[0])
                continue
            else:
                scalar &= shape.op == "Const" and not len(shape.get("value"))
            seeded = list(dict.fromkeys(self._seeded(scope, seed)))
            twice = any(node.inputs.count(Ref(seed.name)) > 1 for node in graph.readers(seed.name))
            if twice or not seeded or any(graph[op].op in _SEVERAL_OUTPUTS for op in seeded):
                problem = f"the loss of {seed.name!r} cannot be told from {some(seeded) or 'names'}"
            else:
                losses += self._total_of(seeded)
        if not seeds:  # in older releases such a seed has no node, but the loss's op comes first
            ops = (self._forward_op(scope, node.name) for node in self._members[scope])
            losses = [Ref(op) for op in itertools.islice(filter(None, ops), 1)]
        return Origin(losses, scalar, problem)

    def _seeded(self, scope: str, seed: Node) -> Iterator[str]:
        """The ops whose gradients read the seed."""
        waiting, seen = [seed], set()
        while waiting:
            for reader in self._graph.readers(waiting.pop().name):
                if op := self._forward_op(scope, reader.name):
                    yield op
                elif reader.name.startswith(scope + "/") and reader.name not in seen:
                    seen.add(reader.name)
                    waiting.append(reader)

    def _total_of(self, ops: list[str]) -> list[Ref]:
        """A sum passes its seed on, perhaps without a node. So find the sum of these ops."""
        terms = {op: self._terms(op) for op in ops}
        tops = [op for op in ops if not any(op in terms[other][1:] for other in ops)]
        waiting, seen = deque(tops[:1]), set()
        while waiting:
            name = waiting.popleft()
            if set(tops) <= set(self._terms(name)):
                return [Ref(name)]
            sums = [node.name for node in self._graph.readers(name) if _summands(node)]
            waiting += [each for each in sums if each not in seen]
            seen.update(sums)
        return [Ref(op) for op in tops]

    def _terms(self, name: str) -> list[str]:
        """A node, and all that reach it with a gradient of one."""
        found = [name]
        for each in found:
            found += [ref.node for ref in _summands(self._graph[each]) if ref.node not in found]
        return found


def reads(graph: Graph, name: str, variable: str) -> bool:
    """Whether a node's value depends on the variable. It is mostly near, so go by breadth."""
    waiting, seen = deque([name]), {name}
    while waiting and variable not in seen:
        new = {ref.node for ref in graph[waiting.popleft()].inputs} - seen
        seen |= new
        waiting += new
    return variable in seen


def _summands(node: Node) -> list[Ref]:
    if node.op in SUMS or node.op == "AddN":
        return node.inputs
    return node.inputs[:1] if node.op == "Sub" or node.op in COPIES else []


def _scopes_around(name: str) -> Iterator[str]:
    """The innermost first."""
    while name := name.rpartition("/")[0]:
        yield name


def _is_scalar(graph: Graph, ref: Ref) -> bool:
    """Whether a loss is a scalar. Early releases took the seed's shape from it even then."""
    node = graph[ref]
    if ref.port < len(shapes := node.get("_output_shapes", ())):
        return bool(shapes[ref.port] == ())
    if node.op in ("Mean", "Sum") and len(node.inputs) == 2:
        return graph[node.inputs[1]].op == "Range" and not node.get("keep_dims")
    return False
