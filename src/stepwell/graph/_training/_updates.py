"""Finds the nodes that tf.train's optimizers made, and says what each input is."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from stepwell.graph._nodes import Graph, Node, Ref
from stepwell.graph._patterns import Match, match, matches, source
from stepwell.graph._roles import ENTERS, VARIABLES
from stepwell.graph._training._backward import Backward
from stepwell.graph._training._findings import Update

_APPLY = re.compile(r"(?:Resource)?(Sparse)?Apply(\w+)")
_ASSIGN = re.compile(r"Assign(Add|Sub)?(VariableOp)?|(Resource)?(Scatter\w+|StridedSliceAssign)")

# The inputs of each Apply op after the variable. A slot is marked with @. The sparse form has the
# gradient's rows after the gradient.
_INPUTS = {
    "GradientDescent": "lr gradient",
    "Momentum": "@momentum_buffer lr gradient momentum",
    "Adam": "@exp_avg @exp_avg_sq beta1_power beta2_power lr beta1 beta2 eps gradient",
    "Adagrad": "@sum lr gradient",
    "AdagradV2": "@sum lr eps gradient",
    "Adadelta": "@square_avg @acc_delta lr rho eps gradient",
    "RMSProp": "@square_avg @momentum_buffer lr alpha momentum eps gradient",
    "CenteredRMSProp": "@grad_avg @square_avg @momentum_buffer lr alpha momentum eps gradient",
    "Ftrl": "@sum_of_squares @linear gradient lr l1 l2 lr_power",
    "FtrlV2": "@sum_of_squares @linear gradient lr l1 l2 l2_shrinkage lr_power",
    "AdagradDA": "@sum @sum_of_squares gradient lr l1 l2 count",
    "ProximalGradientDescent": "lr l1 l2 gradient",
    "ProximalAdagrad": "@sum_of_squares lr l1 l2 gradient",
}
_ADAM_RATE = (
    "(lr * Sqrt(1 - beta2_power) / (1 - beta1_power))"
    " | (lr * (Sqrt(1 - beta2_power) / (1 - beta1_power)))"
)


def writers(graph: Graph) -> dict[str, list[Node]]:
    """For each variable, the nodes that change it."""
    found = defaultdict(list)
    for node in graph:
        writes = node.inputs and (_APPLY.fullmatch(node.op) or _ASSIGN.fullmatch(node.op))
        if writes and (name := variable_behind(graph, node.inputs[0])):
            found[name].append(node)
    return dict(found)


def variable_behind(graph: Graph, ref: Ref) -> str | None:
    """The variable that a tensor is, also as an assignment returns it or a loop takes it."""
    for _ in range(len(graph.nodes)):
        node = graph[source(graph, ref)]
        if node.op in VARIABLES:
            return node.name
        if not (node.inputs and (_ASSIGN.fullmatch(node.op) or node.op in ENTERS)):
            break
        ref = node.inputs[0]
    return None


def updates(
    graph: Graph, backward: Backward, written: dict[str, list[Node]]
) -> dict[str, list[Update]]:
    """The updates of each train op, by its name and in the graph's order."""
    by_node = {
        node.name: update
        for variable, nodes in written.items()
        for node in nodes
        if (update := _applied(graph, variable, node) or _scattered(graph, variable, node, written))
        # A model may scatter into a variable too, but no gradient.
        and (_APPLY.fullmatch(node.op) or backward.scopes_behind([update.gradient]))
    }
    found = defaultdict(list)
    for name in filter(by_node.__contains__, graph.nodes):
        found[_owner(name, by_node[name].variable)].append(by_node[name])
    return dict(found)


def is_known(kind: str) -> bool:
    return kind in ("LazyAdam", "Nadam", *_INPUTS)


def _owner(name: str, variable: str) -> str:
    for mark in (f"/update_{variable}", "/update_", "/update/"):
        if mark in name:
            return name.partition(mark)[0]
    return name.rpartition("/")[0] or name


def _applied(graph: Graph, variable: str, node: Node) -> Update | None:
    if not (parts := _APPLY.fullmatch(node.op)):
        return None
    sparse, kind = parts.groups()
    roles = _INPUTS.get(kind, "").replace("gradient", "gradient rows" if sparse else "gradient")
    if len(roles.split()) != len(node.inputs) - 1 or not roles:
        return Update(variable, node.op, [node], node.inputs[-1], None, {}, {}, {})
    inputs = dict(zip(roles.split(), node.inputs[1:], strict=True))
    slots = {
        role[1:]: source(graph, inputs.pop(role)).node for role in roles.split() if role[0] == "@"
    }
    flags = {"centered": True} if kind == "CenteredRMSProp" else {}
    if node.get("use_nesterov"):
        kind, flags = ("Nadam", {}) if kind == "Adam" else (kind, {"nesterov": True})
    if not node.get("update_slots", True) or node.get("multiply_linear_by_lr"):
        kind = f"{node.op} with altered slots"
    kind = kind.removesuffix("V2").removeprefix("Centered")
    gradient, rows = inputs.pop("gradient"), inputs.pop("rows", None)
    return Update(variable, kind, [node], gradient, rows, slots, inputs, flags)


def _scattered(
    graph: Graph, variable: str, node: Node, written: dict[str, list[Node]]
) -> Update | None:
    """The sparse forms of gradient descent and Adam, which have no op of their own."""
    if "/update" not in node.name or len(node.inputs) < 2:
        return None
    op, change = node.op.removeprefix("Resource").removesuffix("VariableOp"), node.inputs[-1]
    if op in ("AssignSub", "ScatterSub"):
        scope = node.name.rpartition("/")[0] + "/"
        beside = [each for all_ in written.values() for each in all_ if each.name.startswith(scope)]
        if adam := next(_adams(graph, variable, node, beside), None):
            return adam
    formula = {"ScatterSub": "gradient * lr", "ScatterAdd": "Neg(gradient) * lr"}.get(op)
    if formula and (found := match(graph, formula, change)):
        gradient, rows = found.pop("gradient"), node.inputs[1]
        return Update(variable, "GradientDescent", [node], gradient, rows, {}, found, {})
    return None


def _adams(graph: Graph, variable: str, node: Node, beside: list[Node]) -> Iterator[Update]:
    lazy = "Scatter" in node.op
    for outer in matches(graph, f"({_ADAM_RATE}) * m / (Sqrt(v) + eps)", node.inputs[-1]):
        first = _moment(graph, outer.pop("m"), "g", beside, lazy=lazy)
        second = _moment(graph, outer.pop("v"), "(g * g) | Square(g)", beside, lazy=lazy)
        if first and second and first["g"] == second["g"]:
            slots = {"exp_avg": first["slot"].node, "exp_avg_sq": second["slot"].node}
            inputs = {**outer, "beta1": first["beta"], "beta2": second["beta"]}
            own = [n for n in beside if variable_behind(graph, n.inputs[0]) in slots.values()]
            kind = "LazyAdam" if lazy else "Adam"
            yield Update(variable, kind, [*own, node], first["g"], first["rows"], slots, inputs, {})


def _moment(graph: Graph, ref: Ref, term: str, beside: list[Node], *, lazy: bool) -> Match | None:
    """The slot, beta, gradient and rows of the moving mean of `term` that `ref` reads."""
    share = f"({term}) * (1 - beta)"
    if lazy:
        mean = f"beta * Gather(slot, rows) + {share}"
        return match(graph, f"({mean}) | Gather(ScatterUpdate(_, _, {mean}))", ref)
    slot = variable_behind(graph, ref)
    steps = [node for node in beside if slot and variable_behind(graph, node.inputs[0]) == slot]
    if slot is None or len(steps) != 2 or not steps[1].op.endswith("ScatterAdd"):
        return None
    decayed = match(graph, "slot * beta", steps[0].inputs[-1])
    added = match(graph, share, steps[1].inputs[-1])
    if not (decayed and added and decayed["beta"] == added["beta"]):
        return None
    return {**added, "slot": Ref(slot), "rows": steps[1].inputs[1]}
