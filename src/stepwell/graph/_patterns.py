"""Matches a part of a graph against a formula, such as "lr * Pow(rate, step / steps)".

A name stands for any tensor, the same one wherever it occurs, and `_` for anything. A call stands
for an op and its first inputs, and `a | b` for either.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Iterator, Sequence

import torch

from stepwell.graph._nodes import Graph, Node, Ref
from stepwell.graph._roles import IDENTITIES, READS, SWITCHES

Match = dict[str, Ref]

COPIES = IDENTITIES | READS | {"CheckNumerics", "Print"}
SUMS = {"Add", "AddV2"}

_OPERATORS = {ast.Add: SUMS, ast.Sub: {"Sub"}, ast.Mult: {"Mul"}, ast.Div: {"RealDiv", "Div"}}
_COMMUTING = {*SUMS, "Mul", "Minimum", "Maximum"}
_SYNONYMS = {"Select": {"Select", "SelectV2"}, "Gather": {"Gather", "GatherV2", "ResourceGather"}}


def source(graph: Graph, ref: Ref) -> Ref:
    """The tensor whose value `ref` only passes on."""
    for _ in range(len(graph.nodes)):  # a damaged graph may have a cycle
        node = graph[ref]
        if not (node.inputs and _passes_on(node)):
            break
        ref = node.inputs[0]
    return ref


def literal(graph: Graph, ref: Ref) -> float | None:
    node = graph[source(graph, ref)]
    return as_written(node.get("value")) if node.op == "Const" else None


def as_written(value: object) -> float | None:
    """A single number as its script had it: float32's 0.1 is 0.1."""
    if not isinstance(value, torch.Tensor) or value.numel() != 1 or value.is_complex():
        return None
    value = value.detach().cpu().reshape(())
    if value.dtype in (torch.float32, torch.float16):
        return float(str(value.numpy()))
    return value.item()


def match(graph: Graph, formula: str, ref: Ref) -> Match | None:
    return next(matches(graph, formula, ref), None)


def matches(graph: Graph, formula: str, ref: Ref) -> Iterator[Match]:
    """Each way to read the tensor as the formula."""
    return _match(graph, _parse(formula), ref, {})


def _passes_on(node: Node) -> bool:
    if node.op == "Cast":  # unless it rounds to a whole number
        return is_real(node.get("DstT")) or not is_real(node.get("SrcT"))
    return node.op in COPIES or node.op in SWITCHES or node.op == "StopGradient"


def is_real(dtype: object) -> bool:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point


@functools.cache
def _parse(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def _match(graph: Graph, part: ast.expr, ref: Ref, found: Match) -> Iterator[Match]:
    ref = source(graph, ref)
    match part:
        case ast.Name("_"):
            yield found
        case ast.Name(name) if name not in found:
            yield {**found, name: ref}
        case ast.Name(name):
            value = literal(graph, ref)
            if ref == found[name] or (value is not None and value == literal(graph, found[name])):
                yield found
        case ast.Constant(int(wanted) | float(wanted)):
            value = literal(graph, ref)
            if value is not None and math.isclose(value, wanted, rel_tol=1e-6):
                yield found
        case ast.BinOp(left, ast.BitOr(), right):
            yield from _match(graph, left, ref, found)
            yield from _match(graph, right, ref, found)
        case ast.BinOp(left, operator, right) if graph[ref].op in _OPERATORS[type(operator)]:
            yield from _match_inputs(graph, [left, right], graph[ref], found)
        case ast.Call(ast.Name(op), parts) if graph[ref].op in _SYNONYMS.get(op, {op}):
            yield from _match_inputs(graph, parts, graph[ref], found)


def _match_inputs(
    graph: Graph, parts: Sequence[ast.expr], node: Node, found: Match
) -> Iterator[Match]:
    if len(node.inputs) >= len(parts):
        yield from _match_each(graph, parts, node.inputs, found)
        if node.op in _COMMUTING:
            yield from _match_each(graph, parts, node.inputs[::-1], found)


def _match_each(
    graph: Graph, parts: Sequence[ast.expr], refs: Sequence[Ref], found: Match
) -> Iterator[Match]:
    if not parts:
        yield found
        return
    for first in _match(graph, parts[0], refs[0], found):
        yield from _match_each(graph, parts[1:], refs[1:], first)
