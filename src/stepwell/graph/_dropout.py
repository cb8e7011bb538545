"""Finds the dropout that a graph applies whatever it is fed."""

from __future__ import annotations

from collections.abc import Iterator

from stepwell.graph._compiler import Compiler
from stepwell.graph._nodes import Ref
from stepwell.graph._patterns import as_written, match
from stepwell.graph._subgraph import Subgraph

_DRAW = "(RandomUniform() | StatelessRandomUniform() | StatelessRandomUniformV2())"
_NOISE = f"({_DRAW} | ({_DRAW} * _) | ({_DRAW} * _ + _))"
_MASK = f"GreaterEqual({_NOISE}, dropped) | Floor(kept + {_NOISE})"


def fixed_dropouts(subgraph: Subgraph, compiler: Compiler) -> Iterator[str]:
    """The masks that are in no branch, and whose rate is a constant above zero."""
    for name, node in subgraph.nodes.items():
        if node.op in ("GreaterEqual", "Floor") and compiler.always_runs(name):
            for role, ref in (match(subgraph.roles.graph, _MASK, Ref(name)) or {}).items():
                if as_written(compiler.value_of(ref)) not in (None, int(role == "kept")):
                    yield name
