"""Finds the ops that TensorFlow writes for a feature column, to run them as one of `_columns`.

A lookup is some thirty ops that reshape, prune and mask, and a linear model has one for each
column. On a batch of the usual size an op's cost is that of calling it.
"""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stepwell.graph import _columns
from stepwell.graph._functions import GRADIENT_TYPE
from stepwell.graph._nodes import Node, Ref
from stepwell.graph._ops.table import table
from stepwell.graph._subgraph import Subgraph

_Functions = dict[str, Callable[..., Any]]


class _Either:
    def __init__(self, *patterns: Any) -> None:
        self.patterns = patterns


# A tuple is an op, with its output's number, then its inputs, and then perhaps its attributes. A
# string names any tensor, `...` is any constant of two numbers, and all else is a constant's value.
def _height(shape: Any) -> Any:
    return "StridedSlice", shape, [0], [1], [1]


def _filled(port: int, default: Any) -> Any:
    sizes = ("Pack", ("Prod", ("Slice", "shape", [0], [1]), [0]), ("GatherV2", "shape", 1, 0))
    valid = ("Reshape", ("Where", ("GreaterEqual", "ids", 0)), [-1])
    indices, shape = ((f"SparseReshape:{at}", "indices", "shape", sizes) for at in (0, 1))
    entries = ("GatherV2", indices, valid, 0), ("GatherV2", "ids", valid, 0)
    return f"SparseFillEmptyRows:{port}", *entries, shape, default


def _masked(rows: Any, empty: Any) -> Any:
    width = ("StridedSlice", ("Shape", rows), [1], [2], [1])
    mask = ("Tile", ("Reshape", empty, [-1, 1]), ("Pack", 1, width))
    masked = _Either(*((op, mask, ("ZerosLike", rows), rows) for op in ("Select", "SelectV2")))
    rest = ("Slice", _Either(("Shape", masked), ...), [1], [-1])
    return "Reshape", masked, ("ConcatV2", ("Slice", ("Cast", "shape"), [0], [1]), rest, 0)


def _lookup(how: str) -> Any:
    """`safe_embedding_lookup_sparse`, for ids without weights in a table of one part."""
    distinct, places = ((op, _filled(1, 0)) for op in ("Unique", "Unique:1"))
    rows = _Either(("ResourceGather", "table", distinct), ("GatherV2", "table", distinct, 0))
    bags = ("StridedSlice", _filled(0, 0), [0, 0], [0, 1], [1, 1])
    reduced = (f"SparseSegment{how}", rows, places, _Either(("Cast", bags), bags))
    return _masked(reduced, _filled(2, 0))


_BAGS = {how: functools.partial(_columns.bags, how=how.lower()) for how in ("Sum", "Mean", "SqrtN")}
_DENSE = ("SparseToDense", "indices", "shape", "ids", -1, {"validate_indices": True})
_HOT = ("OneHot", _DENSE, "depth", "on", "off", {"axis": -1})
_MATRIX = ("Cast", ("Pack", _height(("Cast", "shape")), -1))
_SHORTCUTS: list[tuple[Any, Callable[..., Any], str]] = [  # the first that fits is taken
    *((_lookup(how), each, "table indices ids shape") for how, each in _BAGS.items()),
    (_filled(0, "default"), _columns.pruned_and_filled, "indices ids shape default"),
    (_masked("rows", "empty"), _columns.without_empty_rows, "rows empty shape"),
    (
        ("Sum", _HOT, [-2], {"keep_dims": False}),
        _columns.indicator,
        "indices shape ids depth on off",
    ),
    (("SparseReshape", "indices", "shape", _MATRIX), _columns.as_matrix, "indices shape"),
    (("Reshape", "x", ("Pack", _height(("Shape", "x")), "width")), _columns.flattened, "x width"),
]


def shortened(subgraph: Subgraph, outputs: Sequence[Ref]) -> tuple[Subgraph, _Functions]:
    """The subgraph without what the shortcuts pass over, and their functions by node."""
    nodes, roles = dict(subgraph.nodes), subgraph.roles
    # A shortcut reads a table later than the graph does, and so perhaps after a write.
    written = {roles.targets[name] for name in nodes if name in roles.targets}
    functions: _Functions = {}
    for name, node in subgraph.nodes.items():
        for pattern, function, arguments in _SHORTCUTS:
            found: dict[str, Ref] = {}
            if pattern[0].startswith(node.op) and _fits(subgraph, pattern, Ref(name), found):
                if not (written and written.intersection(map(roles.variable_of, found.values()))):
                    nodes[name] = _taking(node, [found[each] for each in arguments.split()])
                    functions[name] = function
                break
    if not functions:
        return subgraph, {}
    read = {source for node in subgraph.nodes.values() for source in subgraph.sources(node)}
    ends = [*(ref.node for ref in outputs if ref not in subgraph.fed), *sorted(nodes.keys() - read)]
    nodes = _needed(subgraph, nodes, ends)
    uses = Counter([*ends, *(name for node in nodes.values() for name in subgraph.sources(node))])
    sums = {Ref(name) for name in nodes if functions.get(name) is _BAGS["Sum"] and uses[name] == 1}
    sums -= subgraph.fed.keys()
    for name, node in list(nodes.items()):  # a linear model adds up its columns' lookups
        if node.op == "AddN" and _is_plain(node) and node.inputs and sums.issuperset(node.inputs):
            inputs = [ref for term in node.inputs for ref in nodes[term.node].inputs]
            nodes[name], functions[name] = _taking(node, inputs), _BAGS["Sum"]
    short = copy.copy(subgraph)
    short.nodes = _needed(subgraph, nodes, ends)
    return short, functions


def _taking(node: Node, inputs: list[Ref]) -> Node:
    node = copy.copy(node)
    node.inputs = inputs
    return node


def _needed(subgraph: Subgraph, nodes: dict[str, Node], ends: list[str]) -> dict[str, Node]:
    found: dict[str, Node] = {}
    waiting = list(ends)
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name] = nodes[name]
            waiting += subgraph.sources(nodes[name])
    return found


def _is_plain(node: Node) -> bool:
    is_users = node.op in table() and table()[node.op].is_users
    return not (node.controls or is_users or node.has(GRADIENT_TYPE))


def _fits(subgraph: Subgraph, pattern: Any, ref: Ref, found: dict[str, Ref]) -> bool:
    if isinstance(pattern, str):
        return found.setdefault(pattern, ref) == ref
    if isinstance(pattern, _Either):  # a name that a failed one has bound only makes others fail
        return any(_fits(subgraph, each, ref, found) for each in pattern.patterns)
    for _ in subgraph.nodes:  # bounds a cycle
        if ref in subgraph.fed or not _is_plain(node := subgraph.nodes[ref.node]):
            return False
        if node.op != "Identity" or len(node.inputs) != 1 or ref.port:
            break
        ref = node.inputs[0]
    if not isinstance(pattern, tuple):
        value = node.get("value") if node.op == "Const" else None
        if not isinstance(value, Tensor) or value.numel() > 2:
            return False
        return value.shape == (2,) if pattern is ... else bool(value.tolist() == pattern)
    kind, *parts = pattern
    attributes = parts.pop() if isinstance(parts[-1], dict) else {}
    return (
        Ref.parse(kind) == (node.op, ref.port)
        and len(parts) == len(node.inputs)
        and all(node.get(name, value) == value for name, value in attributes.items())
        and all(_fits(subgraph, *each, found) for each in zip(parts, node.inputs, strict=True))
    )
