"""Turns the nodes that a call needs into the statements of one Python function.

Identity, Switch and their like cost nothing: they only rename a value, or add to the conditions
under which it exists. A variable is a local that writes rebind, so no tensor changes in place.
"""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell.errors import GraphError
from stepwell.graph._attributes import bytes_of
from stepwell.graph._custom_gradients import COPIES, copying, has_own_gradient
from stepwell.graph._memory import Budget, TooLargeError
from stepwell.graph._nodes import Node, Ref
from stepwell.graph._ops.table import Op, bind
from stepwell.graph._order import ExecutionOrder, WhileLoop
from stepwell.graph._ports import ONLY_PORT
from stepwell.graph._roles import ENTERS, READS, SWITCHES, TABLES, VARIABLES
from stepwell.graph._shortcuts import shortened
from stepwell.graph._source import Guard, Statement, listed, test
from stepwell.graph._subgraph import ALIASES, EXITS, MERGES, NEXTS, Subgraph

_NEVER = "False"  # in a guard: a constant has ruled this branch out
_ARITY = {
    **dict.fromkeys(READS | ENTERS | EXITS | (ALIASES - {"IdentityN", "NoOp"}), 1),
    **dict.fromkeys(SWITCHES, 2),
}


class _Value(NamedTuple):
    name: str
    guard: Guard = Guard()


class Compiler:
    """The function takes the fed values and `variables`, and returns the outputs and `written`.

    Tables count as variables. `plan` makes the graph of a custom gradient callable.
    """

    def __init__(
        self, subgraph: Subgraph, outputs: Sequence[Ref], plan: Callable[[bytes], Any]
    ) -> None:
        subgraph, self._shortcuts = shortened(subgraph, outputs)
        self._subgraph, self._roles, self._plan = subgraph, subgraph.roles, plan
        self._numbers = itertools.count()
        self._budget = Budget()
        self.functions: dict[str, tuple[str, Callable[..., Any]]] = {}  # each with its op's name
        self.constants: dict[str, Any] = {}
        self.variables: dict[str, str] = {}  # by the name of its local, each variable's own
        self.written: dict[str, None] = {}  # the locals whose new value is to be stored
        self._values = {ref: _Value(self._name("x")) for ref in subgraph.fed}
        fed = listed([value.name for value in self._values.values()])
        self._guards: dict[str, Guard] = {}
        self._branches: dict[_Value, tuple[str, str]] = {}
        self._opposites: set[Guard] = set()
        self._ports: dict[str, set[int]] = defaultdict(set)
        for ref in itertools.chain(outputs, *(node.inputs for node in subgraph.nodes.values())):
            if ref not in subgraph.fed:
                self._ports[ref.node].add(ref.port)
        self._changing = {self._roles.targets.get(name) for name in subgraph.nodes}

        self._refuse_large_constants()
        order = ExecutionOrder(subgraph)
        self._refuse_loops_tensors(order, outputs)
        self._block: list[Statement] = []
        self._emit(order.items)
        results = [self._result(ref) for ref in outputs]
        start = Statement([f"{fed} = fed", f"{listed(self.variables)} = variables"])
        end = Statement([f"return {listed(results)}, {listed(self.written)}"], reads=results)
        self.function = Statement(["def run(fed, variables):"], block=[start, *self._block, end])
        used = self.function.all_reads()
        self._folded = self.constants
        self.constants = {name: value for name, value in self.constants.items() if name in used}

    def always_runs(self, name: str) -> bool:
        """Whether a node is in no branch but those that constants have chosen."""
        return self._guards.get(name) == Guard()

    def value_of(self, ref: Ref) -> Any:
        """A tensor's value if it is a constant, and otherwise None."""
        return self._folded.get(self._values[ref].name) if ref in self._values else None

    def _refuse_large_constants(self) -> None:
        sizes = {
            node: bytes_of(node.proto.attr["value"].tensor)
            for node in self._subgraph.nodes.values()
            if node.op == "Const" and node.has("value")
        }
        if sizes:
            largest = max(sizes, key=sizes.__getitem__)
            self._budget.check(sum(sizes.values()), f"Constants such as {largest!r}")

    def _refuse_loops_tensors(self, order: ExecutionOrder, outputs: Sequence[Ref]) -> None:
        inside = [ref for ref in outputs if order.is_in_loop(ref.node)]
        for node in self._subgraph.nodes.values():
            if node.op not in ENTERS and order.is_in_loop(node.name):
                inside += [ref for ref in node.inputs if ref in self._subgraph.fed]
        if inside:
            raise GraphError(
                f"'{inside[0]}' is inside a while loop, where it has a value for each turn. "
                "Name a tensor before or after the loop."
            )

    def _emit(self, items: Iterable[Node | WhileLoop]) -> None:
        for item in items:
            if isinstance(item, WhileLoop):
                self._loop(item)
            else:
                self._node(item)

    def _node(self, node: Node) -> None:
        inputs, guard = self._inputs(node)
        names = [value.name for value in inputs]
        if node.op in MERGES:
            self._merge(node, inputs)
        elif _NEVER in guard:
            self._give(node, dict.fromkeys(self._ports[node.name], "None"), guard)
        elif node.op in SWITCHES:
            self._switch(node, inputs, guard)
        elif self._replaces_gradient(node):
            self._call(node, Op(copying(node, self._plan), random=True), names, guard)
        elif node.name in self._shortcuts:
            self._call(node, Op(self._shortcuts[node.name], random=False), names, guard)
        elif node.op in ALIASES:
            self._give(node, dict(enumerate(names)), guard)
        elif node.op in READS:
            self._give(node, {0: self._snapshot(names[0])}, guard)
        elif node.op == "Const":
            if not hasattr(value := node.get("value"), "shape"):
                raise GraphError(f"{node!r} has no value")
            self._give(node, {0: self._constant(node, value)}, guard)
        elif node.op in VARIABLES or node.op in TABLES:
            self.variables[local := self._name("s")] = node.name
            self._give(node, {0: local}, guard)
        elif node.name in self._roles.targets and names[0] in self.variables:
            self._write(node, names, guard)
        else:
            self._call(node, bind(node), names, guard)

    def _replaces_gradient(self, node: Node) -> bool:
        """In a graph with an optimizer, it is for `Run.optimizer` to refuse a custom gradient."""
        is_ours = node.op in COPIES and not self._roles.has_optimizer
        return is_ours and has_own_gradient(self._roles.graph, node)

    def _call(self, node: Node, op: Op, names: list[str], guard: Guard) -> None:
        ports = sorted(self._ports[node.name])
        if not op.random and all(name in self.constants for name in names):
            inputs = [self.constants[name] for name in names]
            with self._budget.watching(node.op, inputs, node):
                values = _folded(op.function, inputs, ports)
            if values is not None:
                made = [self._constant(node, value) for value in values]
                self._give(node, dict(zip(ports, made, strict=True)), guard)
                return
        call = f"{self._function(node, op.function)}{listed(names)}"
        made = [self._name("v") for _ in ports]
        if ports == [0]:
            (v,) = made
            lines = [f"{v} = {call}", f"if isinstance({v}, (tuple, list)): {v} = {v}[0]"]
        else:
            lines = [f"{listed(made)} = ports({call}, {tuple(ports)})"]
        self._block.append(Statement(lines, node, guard, names, made))
        self._give(node, dict(zip(ports, made, strict=True)), guard)

    def _write(self, node: Node, names: list[str], guard: Guard) -> None:
        local, function = names[0], self._function(node, bind(node).function)
        line = f"{local} = kept({local}, {function}{listed(names)})"
        self._block.append(Statement([line], node, guard, names))
        if self._roles.is_models(node.name):
            self.written[local] = None
        self._give(node, {0: local}, guard)

    def _switch(self, node: Node, inputs: list[_Value], guard: Guard) -> None:
        data, predicate = inputs[0], inputs[1]._replace(name=self._snapshot(inputs[1].name))
        known = self.constants.get(predicate.name)
        if isinstance(known, Tensor) and known.numel() == 1:
            sides = [Guard({_NEVER}), Guard()] if known else [Guard(), Guard({_NEVER})]
        else:
            if predicate not in self._branches:
                no, yes = self._branches[predicate] = self._name("c"), self._name("c")
                live = test(predicate.guard)
                lines = [f"{yes} = {live} and bool({predicate.name})"]
                lines += [f"{no} = {live} and not {yes}"]
                self._block.append(Statement(lines, node, reads=[predicate.name]))
                self._opposites.add(Guard({no, yes}))
            sides = [Guard({name}) for name in self._branches[predicate]]
        self._guards[node.name] = guard
        for port, side in enumerate(sides):
            self._values.setdefault(Ref(node.name, port), _Value(data.name, guard | side))

    def _merge(self, node: Node, inputs: list[_Value]) -> None:
        live = [(i, value) for i, value in enumerate(inputs) if _NEVER not in value.guard]
        live.sort(key=lambda each: not each[1].guard)  # a branch that is fed always has a value
        if not live:
            self._give(node, {0: "None", 1: "None"}, Guard({_NEVER}))
            return
        guards = [value.guard for _, value in live]
        if len(live) == 1 or not guards[-1]:
            guard = guards[-1]
        elif len(live) == 2 and guards[0] ^ guards[1] in self._opposites:
            guard = guards[0] & guards[1]
        else:
            guard = Guard({either := self._name("c")})
            self._block.append(Statement([f"{either} = {' or '.join(map(test, guards))}"]))
        choices = {0: [value.name for _, value in live]}
        if 1 in self._ports[node.name]:
            choices[1] = [self._constant(node, torch.tensor(i, dtype=torch.int32)) for i, _ in live]
        made = {port: self._name("v") for port in choices}
        for port, names in choices.items():
            lines = [  # backwards, so that the first to have a value wins
                f"if {test(each)}: {made[port]} = {name}"
                for name, each in reversed(list(zip(names, guards, strict=True)))
            ]
            self._block.append(Statement(lines, node, reads=names, makes=[made[port]]))
        self._give(node, made, guard)

    def _loop(self, loop: WhileLoop) -> None:
        guard = Guard()
        for node in loop.enters:
            (value,), own = self._inputs(node)
            self._give(node, {0: value.name}, Guard())
            guard |= own
        results = {node: self._name("v") for node in loop.exits}
        if _NEVER not in guard:
            self._turns(loop, results, guard)
        for node, name in results.items():
            self._give(node, {0: name}, guard)

    def _turns(self, loop: WhileLoop, results: dict[Node, str], guard: Guard) -> None:
        graph, outer, branches = self._roles.graph, self._block, dict(self._branches)
        carried, firsts, nexts = [self._name("m") for _ in loop.merges], [], []
        for node, name in zip(loop.merges, carried, strict=True):
            first, *rest = sorted(node.inputs, key=lambda ref: graph[ref].op in NEXTS)
            if len(rest) != 1:
                raise GraphError(f"{node!r} must have one first value and one next value")
            firsts.append(self._value(first).name)
            nexts += rest
            self._give(node, {0: name}, Guard())
        self._block = []
        self._emit(loop.head)
        for node in loop.switches:
            data = self._inputs(node)[0][0].name
            self._give(node, {0: data, 1: data}, Guard())
        lasts = [self._inputs(node)[0][0].name for node in results]
        go_on = self._value(Ref(loop.condition.name)).name
        leave = f"if not {go_on}: {listed(results.values())} = {listed(lasts)}; break"
        self._block.append(Statement([leave], loop.condition, reads=[go_on, *lasts]))
        self._emit(loop.body)
        again = [self._value(ref).name for ref in nexts]
        self._block.append(Statement([f"{listed(carried)} = {listed(again)}"], reads=again))
        lines = [f"{listed(carried)} = {listed(firsts)}", "while True:"]
        made = [*carried, *results.values()]
        outer.append(Statement(lines, loop.condition, guard, firsts, made, self._block))
        self._block, self._branches = outer, branches

    def _result(self, ref: Ref) -> str:
        name, guard = self._value(ref)
        node, result = self._roles.graph[ref], self._name("v")
        if guard:
            self._block.append(Statement([f"if not ({test(guard)}): absent()"], node))
        held = self.constants.get(name)
        # The caller may change an output in place.
        value = f"copied({name})" if name in self.variables or held is not None else name
        self._block.append(Statement([f"{result} = {value}"], node, reads=[name]))
        return result

    def _inputs(self, node: Node) -> tuple[list[_Value], Guard]:
        if len(node.inputs) != _ARITY.get(node.op, len(node.inputs)):
            raise GraphError(f"{node!r} cannot have {len(node.inputs)} inputs")
        inputs = [self._value(ref) for ref in node.inputs]
        waits = (self._guards.get(name, Guard()) for name in self._subgraph.controls(node))
        return inputs, Guard().union(*(value.guard for value in inputs), *waits)

    def _value(self, ref: Ref) -> _Value:
        if ref not in self._values:
            raise GraphError(f"{self._roles.graph[ref]!r} has no output {ref.port} to give")
        return self._values[ref]

    def _give(self, node: Node, names: dict[int, str], guard: Guard) -> None:
        self._guards[node.name] = guard
        for port, name in names.items():
            self._values.setdefault(Ref(node.name, port), _Value(name, guard))

    def _snapshot(self, name: str) -> str:
        """A name for the present value, which later writes leave alone."""
        if name not in self.variables or self.variables[name] not in self._changing:
            return name
        snapshot = self._name("v")
        self._block.append(Statement([f"{snapshot} = {name}"], makes=[snapshot]))
        return snapshot

    def _constant(self, node: Node, value: Any) -> str:
        self._budget.spend(value, node)
        self.constants[name := self._name("k")] = value
        return name

    def _function(self, node: Node, function: Callable[..., Any]) -> str:
        self.functions[name := self._name("f")] = node.op, function
        return name

    def _name(self, letter: str) -> str:
        return f"{letter}{next(self._numbers)}"


def _folded(function: Callable[..., Any], inputs: list[Any], ports: list[int]) -> list[Any] | None:
    try:
        return _ports(function(*inputs), ports)
    except TooLargeError:
        raise
    except Exception:  # it is raised again if the node is ever reached
        return None


def _ports(result: Any, ports: Sequence[int]) -> list[Any]:
    results = result if isinstance(result, tuple | list) else (result,)
    if ONLY_PORT in ports:
        if len(results) != 1:
            raise ValueError("it has several outputs, and the file does not say which is which")
        return [results[0]] * len(ports)
    if ports and ports[-1] >= len(results):
        raise ValueError(f"it has no output {ports[-1]}")
    return [results[port] for port in ports]


def _kept(old: Tensor, new: Tensor) -> Tensor:
    """No gradient goes through a write, but later reads still give the variable theirs."""
    new = new.detach().to(old)
    return new + (old - old.detach()) if old.requires_grad else new


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def _absent() -> None:
    raise ValueError("it is in a branch of a cond that was not taken")


# What the statements call.
HELPERS = {"ports": _ports, "kept": _kept, "copied": _copied, "absent": _absent}
