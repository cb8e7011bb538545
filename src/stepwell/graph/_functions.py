"""Copies the functions of a graph's library into it, and lowers If, Case and While to Switch."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from stepwell.errors import GraphError
from stepwell.formats.protos.graph import GraphDef, MetaGraphDef, NodeDef
from stepwell.formats.protos.tensor import DataType
from stepwell.graph._nodes import Ref
from stepwell.graph._ops.variables import WRITES
from stepwell.graph._ports import first_port
from stepwell.graph._saved_objects import SavedObjects, TrainingFunction

# A node's custom gradient: its name, and if the file holds it, a MetaGraphDef that computes
# `GRADIENTS` from its placeholders, and the inputs that those gradients are for.
GRADIENT_TYPE, GRADIENT_GRAPH, DIFFERENTIATED = "_gradient_op_type", "_gradient", "_differentiated"
GRADIENTS = "gradients"

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_IFS = ("If", "StatelessIf")
_CASES = ("Case", "StatelessCase")
_WHILES = ("While", "StatelessWhile")
_GRADIENT = re.compile(r"(?:.*/)?gradients(?:_\d+)?/(.*?)_grad/")
# Functions that call each other twice over would otherwise fill any memory.
_MOST_NODES, _DEEPEST = 300_000, 40
_NO_OBJECTS = SavedObjects(MetaGraphDef())


class _Opaque(Exception):
    """The call stays as it is, and so counts as an unsupported op."""


class _Copy(NamedTuple):
    """A function that is being copied in."""

    function: str
    scope: str
    given: dict[str, str]  # its arguments
    loops: int  # round it


def inlined(
    meta: Any, objects: SavedObjects, *, training: bool = False
) -> tuple[Any, dict[Ref, Ref]]:
    """The GraphDef, and where the outputs of its calls now are.

    With `training`, each function gives way to its twin for training, if it has one.
    """
    if not meta.graph_def.library.function:
        return meta.graph_def, {}
    inliner = _Inliner(meta, objects, training=training)
    for node in meta.graph_def.node:
        inliner.add(node, 0)
    if not inliner.moved:
        return meta.graph_def, {}
    return inliner.graph(), inliner.moved


def inlined_call(
    meta: Any, scope: str, function: Any, inputs: Sequence[str]
) -> tuple[list[Any], list[str]]:
    """The nodes that call a NameAttrList's function on these tensors, and its results."""
    inliner = _Inliner(meta, _NO_OBJECTS)
    try:
        results = inliner.call(scope, function.name, function.attr, inputs)
    except _Opaque:
        raise GraphError(f"The function {function.name!r:.200} cannot be read") from None
    return list(inliner.graph().node), results


def is_inlined(name: str) -> bool:
    return "/_call_" in name


def starts_training(name: str) -> bool:
    """Whether the node is the one that all nodes of a function for training wait for."""
    return "/_training_" in name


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
    def __init__(self, meta: Any, objects: SavedObjects, *, training: bool = False) -> None:
        self._meta, self._objects = meta, objects
        self._twins = objects.training_functions if training else {}
        self._copies: list[_Copy] = []  # the outermost first
        self._loops = 0
        self._library = {each.signature.name: each for each in meta.graph_def.library.function}
        self._ops = {each.name: each for each in meta.meta_info_def.stripped_op_list.op}
        self._ops.update({name: each.signature for name, each in self._library.items()})
        self._own_gradients = _with_own_gradients(meta.graph_def)
        self._numbers = itertools.count()
        self._changes: list[str] = []  # the nodes that write a variable, or call what does
        self.nodes: list[Any] = []
        self.moved: dict[Ref, Ref] = {}

    def graph(self) -> Any:
        graph = GraphDef(node=self.nodes, versions=self._meta.graph_def.versions)
        for node in graph.node:
            node.input[:] = map(self._present, node.input)
        return graph

    def call(self, scope: str, name: str, attributes: Any, inputs: Sequence[str]) -> list[str]:
        """Copy in a function that is in no branch or loop, and return its results."""
        results, _ = self._copy(scope, name, attributes, inputs, self._new(scope, "NoOp"), 1)
        return list(map(self._present, results))

    def add(self, node: Any, depth: int) -> None:
        if depth > _DEEPEST or (depth and next(self._numbers) > _MOST_NODES):
            raise GraphError(f"The functions that {node.name!r} is in call each other without end")
        if node.op not in (*_CALLS, *_IFS, *_CASES, *_WHILES) and node.op not in self._library:
            self.nodes.append(node)
            self._changes += [node.name] * (node.op in WRITES)
            if node.op == "IdentityN" and depth and GRADIENT_TYPE in node.attr:
                self._attach_gradient(node)
            return
        start, known, moved = len(self.nodes), len(self._changes), len(self.moved)
        copies, loops = len(self._copies), self._loops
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
        finally:
            self._copies[copies:], self._loops = [], loops
        # One node for each, so that the outputs which only TensorFlow's gradients use are not run.
        for port, result in enumerate(results):
            self.moved[Ref(node.name, port)] = Ref(self._new(node.name, "Identity", result, *done))
            if node.op in self._own_gradients or node.name in self._own_gradients:
                self.nodes[-1].attr[GRADIENT_TYPE].s = f"of {node.op}".encode()
        self.nodes.append(NodeDef(name=node.name, op="NoOp", input=[*done, *waits]))
        self._changes[known:] = [node.name] * (len(self._changes) > known)

    def _call(
        self, node: Any, inputs: list[str], waits: list[str], depth: int
    ) -> tuple[list[str], list[str]]:
        name, attributes = self._named(node, "f") if node.op in _CALLS else (node.op, node.attr)
        pivot = self._new(node.name, "NoOp", *(f"^{each}" for each in inputs[:1]), *waits)
        if (twin := self._twins.get(name)) and (found := self._for_training(name, twin, inputs)):
            (inputs, order), start = found, self._name(node.name, "training")
            self.nodes.append(NodeDef(name=start, op="NoOp", input=[f"^{pivot}"]))
            results, done = self._copy(node.name, twin.name, {}, inputs, start, depth)
            return [results[place] for place in order], done
        return self._copy(node.name, name, attributes, inputs, pivot, depth)

    def _for_training(
        self, name: str, twin: TrainingFunction, inputs: list[str]
    ) -> tuple[list[str], Sequence[int]] | None:
        """The twin's inputs, and which of its results stands for each of the function's."""
        count = len(inputs) - len(twin.replaced_objects)
        given = dict(zip(twin.replaced_objects, inputs[count:], strict=False))
        objects = [
            given.get(each) or self._captured(each) for each in self._objects.bound(twin.name)
        ]
        sizes = {
            len(self._library[n].signature.output_arg) for n in (name, twin.name, twin.guide) if n
        }
        if None in objects or len(sizes) > 1:
            return None
        order: Sequence[int] = range(sizes.pop())
        if twin.guide and len(order) > 1:
            own, theirs = (self._fingerprints(each, count) for each in (name, twin.guide))
            if len({*own}) < len(own) or {*own} != {*theirs}:
                return None
            order = list(map(theirs.index, own))
        return [*inputs[:count], *filter(None, objects)], order

    def _fingerprints(self, name: str, count: int) -> list[int]:
        """For each result, a hash of how it is computed from the arguments and the objects."""
        given = [*map(str, range(count)), *(f"object {n}" for n in self._objects.bound(name))]
        inner, hashes = self._nested(), {each: hash(each) for each in given}
        results = inner.call("trace", name, {}, given)

        def of(tensor: str) -> int:
            node, port = Ref.parse(tensor)
            return hash((hashes.get(node), port)) if port else hashes.get(node, 0)

        for node in inner.graph().node:
            parts = [of(each) for each in node.input if not each.startswith("^")]
            value = node.attr["value"].SerializeToString() if "value" in node.attr else b""
            is_copy = node.op == "Identity" and parts
            hashes[node.name] = parts[0] if is_copy else hash((node.op, value, *parts))
        return list(map(of, results))

    def _nested(self) -> _Inliner:
        """An inliner for another graph, whose work counts towards this one's limit."""
        inner = _Inliner(self._meta, _NO_OBJECTS)
        inner._numbers = self._numbers
        return inner

    def _attach_gradient(self, node: Any) -> None:
        """Give an IdentityN its saved gradient, and what that reads as further inputs."""
        kind = node.attr[GRADIENT_TYPE].s.decode(errors="replace")
        if not (saved := self._objects.gradient(kind)):
            return
        if None in (captured := list(map(self._captured, saved.objects))):
            return
        count, inner = len(node.attr["T"].list.type), self._nested()
        given = [inner._new("given", "Placeholder") for _ in range(count + len(captured))]
        try:
            results = inner.call("saved", saved.name, {}, given)
        except _Opaque:
            return
        inner.nodes.append(NodeDef(name=GRADIENTS, op="IdentityN", input=results))
        node.attr[GRADIENT_GRAPH].s = MetaGraphDef(graph_def=inner.graph()).SerializeToString()
        node.attr[DIFFERENTIATED].list.i[:] = saved.differentiated
        node.input[:] = [*node.input[:count], *captured, *node.input[count:]]

    def _captured(self, number: int) -> str | None:
        """The tensor for an object of a SavedModel, unless a loop lies between it and here."""
        if (found := self._objects.objects.get(number)) is None:
            return None
        if not found.HasField("captured_tensor"):
            return None if self._loops else self._objects.nodes.get(number)
        ref = Ref.parse(found.captured_tensor.name)
        for function, scope, given, loops in reversed(self._copies):
            if function == found.captured_tensor.concrete_function and loops == self._loops:
                if any(node.name == ref.node for node in self._library[function].node_def):
                    return f"{scope}/{ref}"
                return given.get(ref.node)
        return None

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
        self._loops += 1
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

        self._copies.append(_Copy(name, scope, given, self._loops))
        for each in function.node_def:
            names = [*map(renamed, each.input), f"^{pivot}"]
            copy = NodeDef(name=f"{scope}/{each.name}", op=each.op, input=names)
            for key, value in each.attr.items():
                is_given = value.placeholder and value.placeholder in attributes
                copy.attr[key].CopyFrom(attributes[value.placeholder] if is_given else value)
            self.add(copy, depth)
        self._copies.pop()
        results = [renamed(function.ret.get(a.name, "")) for a in function.signature.output_arg]
        done = [renamed(f"^{each}") for each in function.control_ret.values()]
        return results, [*done, *(f"^{each}" for each in self._changes[known:])]

    def _port(self, node: Any, output: str, index: str) -> int:
        if not index.isdecimal() or (first := first_port(node, output, self._ops)) is None:
            raise _Opaque
        return first + int(index[:9])

    def _present(self, name: str) -> str:
        return str(self.moved.get(Ref.parse(name), name))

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
