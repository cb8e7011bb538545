"""Runs the ops round a feature column's lookup as two, where the graph has 23.

They reshape, prune and mask, and for most batches change nothing. On a batch of the usual size an
op's cost is that of calling it, so they would take half of an Estimator's forward pass.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stepwell.graph._nodes import Ref
from stepwell.graph._ops import sparse
from stepwell.graph._ops._checks import is_readable
from stepwell.graph._ops.table import table
from stepwell.graph._subgraph import Subgraph


def _pruned_and_filled(indices: Tensor, ids: Tensor, shape: Tensor, default: Tensor) -> Any:
    if shape.shape != (2,):
        indices, shape = sparse.reshape(indices, shape, shape[:2])
    if not is_readable(ids) or ids.numpy().min(initial=0) < 0:
        indices, ids = indices[ids >= 0], ids[ids >= 0]
    return sparse.fill_empty_rows(indices, ids, shape, default)


def _without_empty_rows(rows: Tensor, empty: Tensor, shape: Tensor) -> Tensor:
    if rows.ndim != 2 or empty.shape != rows.shape[:1] or shape.tolist()[0] != len(rows):
        raise ValueError(f"{list(rows.shape)} is not a row for each of {shape.tolist()}")
    if is_readable(empty) and not empty.numpy().any():
        return rows
    return rows.masked_fill(empty.to(rows.device)[:, None], 0)


# A tuple is an op, with its output's number, and its inputs. A string names any tensor, and
# anything else is a constant's value. `safe_embedding_lookup_sparse` writes these.
_SIZES = ("Pack", ("Prod", ("Slice", "shape", [0], [1]), [0]), ("GatherV2", "shape", 1, 0))
_MATRIX = ("indices", "shape", _SIZES)
_VALID = ("Reshape", ("Where", ("GreaterEqual", "ids", 0)), [-1])
_BEFORE = (
    "SparseFillEmptyRows",
    ("GatherV2", ("SparseReshape", *_MATRIX), _VALID, 0),
    ("GatherV2", "ids", _VALID, 0),
    ("Identity", ("SparseReshape:1", *_MATRIX)),
    "default",
)
_WIDTH = ("StridedSlice", ("Shape", "rows"), [1], [2], [1])
_MASK = ("Tile", ("Reshape", "empty", [-1, 1]), ("Pack", 1, _WIDTH))
_MASKED = ("Select", _MASK, ("ZerosLike", "rows"), "rows")
_PARTS = ("Slice", ("Cast", "shape"), [0], [1]), ("Slice", ("Shape", _MASKED), [1], [-1])
_AFTER = ("Reshape", _MASKED, ("ConcatV2", *_PARTS, 0))
_SHORTCUTS: list[tuple[Any, Callable[..., Any], str]] = [
    (_BEFORE, _pruned_and_filled, "indices ids shape default"),
    (_AFTER, _without_empty_rows, "rows empty shape"),
]


def shortened(
    subgraph: Subgraph, outputs: Sequence[Ref]
) -> tuple[Subgraph, dict[str, Callable[..., Any]]]:
    """The subgraph without what the shortcuts pass over, and their functions by node."""
    nodes = dict(subgraph.nodes)
    functions: dict[str, Callable[..., Any]] = {}
    for name in subgraph.nodes:
        for pattern, function, arguments in _SHORTCUTS:
            found: dict[str, Ref] = {}
            if nodes[name].op == pattern[0] and _fits(subgraph, pattern, Ref(name), found):
                nodes[name], functions[name] = copy.copy(nodes[name]), function
                nodes[name].inputs = [found[each] for each in arguments.split()]
    if not functions:
        return subgraph, {}
    read = {source for node in subgraph.nodes.values() for source in subgraph.sources(node)}
    waiting = [
        *(ref.node for ref in outputs if ref not in subgraph.fed),
        *sorted(nodes.keys() - read),
    ]
    short = copy.copy(subgraph)
    short.nodes = {}
    while waiting:
        if (name := waiting.pop()) not in short.nodes:
            short.nodes[name] = nodes[name]
            waiting += short.sources(nodes[name])
    return short, functions


def _fits(subgraph: Subgraph, pattern: Any, ref: Ref, found: dict[str, Ref]) -> bool:
    if isinstance(pattern, str):
        return found.setdefault(pattern, ref) == ref
    if ref in subgraph.fed or (node := subgraph.nodes[ref.node]).controls:
        return False
    if not isinstance(pattern, tuple):
        value = node.get("value") if node.op == "Const" else None
        return isinstance(value, Tensor) and value.numel() <= 2 and value.tolist() == pattern
    kind, *parts = pattern
    is_users = node.op in table() and table()[node.op].is_users
    return (
        Ref.parse(kind) == (node.op, ref.port)
        and len(parts) == len(node.inputs)
        and not is_users
        and all(_fits(subgraph, *each, found) for each in zip(parts, node.inputs, strict=True))
    )
