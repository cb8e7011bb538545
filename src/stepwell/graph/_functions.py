"""Copies the functions of a graph's library into it, and lowers If, Case and While to Switch."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from stepwell.errors import GraphError
from stepwell.formats.protos.graph import GraphDef, NodeDef
from stepwell.formats.protos.tensor import DataType
from stepwell.graph._nodes import Ref
from stepwell.graph._ops.variables import WRITES

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_IFS = ("If", "StatelessIf")
_CASES = ("Case", "StatelessCase")
_WHILES = ("While", "StatelessWhile")
_GRADIENT = re.compile(r"(?:.*/)?gradients(?:_\d+)?/(.*?)_grad/")
# Functions that call each other twice over would otherwise fill any memory.
_MOST_NODES, _DEEPEST = 300_000, 40
# A function names an op's outputs, and files do not describe the ops of nested functions.
_PORTS = {
    **dict.fromkeys(
        {"activations", "backprops", "band", "dense", "diagonal", "handle", "is_initialized"}
        | {"item", "length", "logsoftmax", "loss", "merged", "offset", "optional", "out", "output"}
        | {"output_handle", "outputs", "patches", "precision", "product", "resized_images", "r0"}
        | {"size", "softmax", "sum", "tensor", "value", "values", "y", "z"},
        0,
    ),
    **dict.fromkeys(["argmax", "backprop", "batch_mean", "idx", "r1"], 1),
    "batch_variance": 2,
    "reserve_space_1": 3,
    "reserve_space_2": 4,
    "reserve_space_3": 5,
    "TopKV2:indices": 1,
    "Where:index": 0,
}


class _Opaque(Exception):
    """The call stays as it is, and so counts as an unsupported op."""


def inlined(meta: Any) -> tuple[Any, dict[Ref, Ref]]:
    """The GraphDef, and where the outputs of its calls now are."""
    if not meta.graph_def.library.function:
        return meta.graph_def, {}
    inliner = _Inliner(meta)
    for node in meta.graph_def.node:
        inliner.add(node, 0)
    if not inliner.moved:
        return meta.graph_def, {}
    graph = GraphDef(node=inliner.nodes, versions=meta.graph_def.versions)
    for node in graph.node:
        node.input[:] = [str(inliner.moved.get(Ref.parse(name), name)) for name in node.input]
    return graph, inliner.moved


def is_inlined(name: str) -> bool:
    return "/_call_" in name


def _with_own_gradients(graph: Any) -> set[str]:
    """The functions that have a `grad_func`, and the calls that had a `python_grad_func`."""
    functions = {each.signature.name for each in graph.library.function}
    found = {each.function_name for each in graph.library.gradient}
    calls = {node.name for node in graph.node if node.op in functions}
    made = defaultdict(set)  # the ops in each call's gradient
    for node in graph.node if calls else ():
        if (parts := _GRADIENT.match(node.name)) and parts[1] in calls:
            made[parts[1]].add(node.op)
    return found | {call for call, ops in made.items() if "SymbolicGradient" not in ops}


class _Inliner:
    def __init__(self, meta: Any) -> None:
        self._library = {each.signature.name: each for each in meta.graph_def.library.function}
        self._ops = {each.name: each for each in meta.meta_info_def.stripped_op_list.op}
        self._ops.update({name: each.signature for name, each in self._library.items()})
        self._own_gradients = _with_own_gradients(meta.graph_def)
        self._numbers = itertools.count()
        self._changes: list[str] = []  # the nodes that write a variable, or call what does
        self.nodes: list[Any] = []
        self.moved: dict[Ref, Ref] = {}

    def add(self, node: Any, depth: int) -> None:
        if depth > _DEEPEST or (depth and next(self._numbers) > _MOST_NODES):
            raise GraphError(f"The functions that {node.name!r} is in call each other without end")
        if node.op not in (*_CALLS, *_IFS, *_CASES, *_WHILES) and node.op not in self._library:
            self.nodes.append(node)
            self._changes += [node.name] * (node.op in WRITES)
            return
        start, known, moved = len(self.nodes), len(self._changes), len(self.moved)
        inputs = [name for name in node.input if not name.startswith("^")]
        waits = [name for name in node.input if name.startswith("^")]
        inputs = [self._new(node.name, "Identity", name, *waits) for name in inputs]
        lowerings = (_IFS, self._if), (_CASES, self._case), (_WHILES, self._while)
        lower = next((each for ops, each in lowerings if node.op in ops), self._call)
        try:
            results, done = lower(node, inputs, waits, depth + 1)
        except _Opaque:
            self.nodes[start:] = [node]
            self.moved = dict(itertools.islice(self.moved.items(), moved))
            del self._changes[known:]
            return
        # One node for each, so that the outputs which only TensorFlow's gradients use are not run.
        for port, result in enumerate(results):
            self.moved[Ref(node.name, port)] = Ref(self._new(node.name, "Identity", result, *done))
            if node.op in self._own_gradients or node.name in self._own_gradients:
                self.nodes[-1].attr["_gradient_op_type"].s = f"of {node.op}".encode()
        self.nodes.append(NodeDef(name=node.name, op="NoOp", input=[*done, *waits]))
        self._changes[known:] = [node.name] * (len(self._changes) > known)

    def _call(
        self, node: Any, inputs: list[str], waits: list[str], depth: int
    ) -> tuple[list[str], list[str]]:
        name, attributes = self._named(node, "f") if node.op in _CALLS else (node.op, node.attr)
        pivot = self._new(node.name, "NoOp", *(f"^{each}" for each in inputs[:1]), *waits)
        return self._copy(node.name, name, attributes, inputs, pivot, depth)

    def _if(
        self, node: Any, inputs: list[str], waits: list[str], depth: int
    ) -> tuple[list[str], list[str]]:
        if not inputs:
            raise _Opaque
        functions = self._named(node, "else_branch"), self._named(node, "then_branch")
        no, yes = self._sides(node.name, inputs, inputs[0])
        ends = [self._branch(node.name, *e, depth) for e in zip(functions, (no, yes), strict=True)]
        *results, ended = self._merged(node.name, *ends)
        return results, [f"^{ended}"]

    def _case(
        self, node: Any, inputs: list[str], waits: list[str], depth: int
    ) -> tuple[list[str], list[str]]:
        """A chain of Ifs. An index that is out of range takes the last branch."""
        if not (inputs and "branches" in node.attr and node.attr["branches"].list.func):
            raise _Opaque
        scope, ends = node.name, []
        *functions, last = ((each.name, each.attr) for each in node.attr["branches"].list.func)
        for index, function in enumerate(functions):
            number = self._new(scope, "Const", f"^{inputs[0]}")
            value = self.nodes[-1].attr["value"].tensor
            value.dtype, value.int_val[:] = DataType.Value("DT_INT32"), [index]
            inputs, taken = self._sides(scope, inputs, self._new(scope, "Equal", inputs[0], number))
            ends.append(self._branch(scope, function, taken, depth))
        results = self._branch(scope, last, inputs, depth)
        for end in reversed(ends):
            results = self._merged(scope, results, end)
        return results[:-1], [f"^{results[-1]}"]

    def _sides(self, scope: str, inputs: list[str], test: str) -> list[list[str]]:
        """The inputs where the test fails, and where it holds."""
        switches = [self._new(scope, "Switch", each, test) for each in inputs]
        return [[self._new(scope, "Identity", f"{s}:{port}") for s in switches] for port in (0, 1)]

    def _branch(
        self, scope: str, function: tuple[str, Any], inputs: list[str], depth: int
    ) -> list[str]:
        """A branch's results, and then a node that waits for its side effects."""
        pivot = inputs[0]
        results, done = self._copy(scope, *function, inputs[1:], pivot, depth)
        results = [self._new(scope, "Identity", each, f"^{pivot}") for each in results]
        return [*results, self._new(scope, "Identity", pivot, *done)]

    def _merged(self, scope: str, one: list[str], other: list[str]) -> list[str]:
        if len(one) != len(other):
            raise _Opaque
        return [self._new(scope, "Merge", *two) for two in zip(one, other, strict=True)]

    def _while(
        self, node: Any, inputs: list[str], waits: list[str], depth: int
    ) -> tuple[list[str], list[str]]:
        scope, (body, attributes) = node.name, self._named(node, "body")
        enters = [self._new(scope, "Enter", each) for each in inputs]
        for enter in self.nodes[len(self.nodes) - len(enters) :]:
            enter.attr["frame_name"].s = scope.encode()
        # What the body hands on untouched, such as a variable, is not carried round.
        unchanged = self._unchanged(body)
        carried = [place for place in range(len(inputs)) if place not in unchanged]
        if not carried:
            raise _Opaque
        nexts = {place: self._name(scope, "NextIteration") for place in carried}
        heads, turns, exits = list(enters), list(enters), list(inputs)
        for place in carried:
            heads[place] = self._new(scope, "Merge", enters[place], nexts[place])
        tests, done = self._copy(scope, *self._named(node, "cond"), heads, heads[carried[0]], depth)
        go_on = self._new(scope, "LoopCond", *tests, *done)
        for place in carried:
            switch = self._new(scope, "Switch", heads[place], go_on)
            turns[place] = self._new(scope, "Identity", f"{switch}:1")
            exits[place] = self._new(scope, "Exit", switch)
        results, done = self._copy(scope, body, attributes, turns, turns[carried[0]], depth)
        if len(results) != len(inputs):
            raise _Opaque
        for place, name in nexts.items():
            self.nodes.append(NodeDef(name=name, op="NextIteration", input=[results[place], *done]))
        return exits, [f"^{exits[carried[0]]}"]

    def _copy(
        self, scope: str, name: str, attributes: Any, inputs: Sequence[str], pivot: str, depth: int
    ) -> tuple[list[str], list[str]]:
        """The function's results, and the control inputs that stand for its side effects."""
        function = self._library.get(name)
        if function is None or len(function.signature.input_arg) != len(inputs):
            raise _Opaque
        scope, known = self._name(scope, "call"), len(self._changes)
        given = {a.name: each for a, each in zip(function.signature.input_arg, inputs, strict=True)}
        nodes = {each.name: each for each in function.node_def}

        def renamed(text: str) -> str:
            wait, (first, *rest) = "^" * text.startswith("^"), text.removeprefix("^").split(":")
            if first in given:
                return wait + given[first]
            if first not in nodes or not (wait or len(rest) == 2):
                raise _Opaque
            return (
                f"^{scope}/{first}"
                if wait
                else f"{scope}/{first}:{self._port(nodes[first], *rest)}"
            )

        for each in function.node_def:
            names = [*map(renamed, each.input), f"^{pivot}"]
            copy = NodeDef(name=f"{scope}/{each.name}", op=each.op, input=names)
            for key, value in each.attr.items():
                is_given = value.placeholder and value.placeholder in attributes
                copy.attr[key].CopyFrom(attributes[value.placeholder] if is_given else value)
            self.add(copy, depth)
        results = [renamed(function.ret.get(a.name, "")) for a in function.signature.output_arg]
        done = [renamed(f"^{each}") for each in function.control_ret.values()]
        return results, [*done, *(f"^{each}" for each in self._changes[known:])]

    def _port(self, node: Any, output: str, index: str) -> int:
        if not index.isdecimal():
            raise _Opaque
        port = int(index[:9])
        if node.op not in self._ops:
            if (first := _PORTS.get(output, _PORTS.get(f"{node.op}:{output}"))) is None:
                raise _Opaque
            return first + port
        for each in self._ops[node.op].output_arg:
            if each.name == output:
                return port
            if each.number_attr or each.type_list_attr:
                raise _Opaque  # no op that can be run has an output after a list of them
            port += 1
        raise _Opaque

    def _unchanged(self, name: str) -> set[int]:
        if (function := self._library.get(name)) is None:
            raise _Opaque
        same = {n.name: n.input[0] for n in function.node_def if n.op == "Identity" and n.input}
        signature, found = function.signature, set()
        for place, (a, b) in enumerate(
            zip(signature.input_arg, signature.output_arg, strict=False)
        ):
            source = function.ret.get(b.name, "")
            for _ in range(4):
                source = same.get(source.partition(":")[0], source)
            found |= {place} if source == a.name else set()
        return found

    def _named(self, node: Any, key: str) -> tuple[str, Any]:
        if key not in node.attr:
            raise _Opaque
        return node.attr[key].func.name, node.attr[key].func.attr

    def _new(self, scope: str, op: str, *inputs: str) -> str:
        self.nodes.append(NodeDef(name=(name := self._name(scope, op)), op=op, input=inputs))
        return name

    def _name(self, scope: str, kind: str) -> str:
        return f"{scope}/_{kind}_{next(self._numbers)}"
