"""What `stepwell inspect` shows of a TensorFlow graph. None of it is run as a program."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from stepwell.errors import GraphError
from stepwell.graph import _files, _from_torch
from stepwell.graph._imported import ImportedGraph
from stepwell.graph._inputs import Input, describe
from stepwell.graph._nodes import Graph, Ref
from stepwell.graph._run import imported_graph, run_from
from stepwell.graph._training import recover

Facts = dict[str, Any]


def graph_beside(prefix: str) -> Facts | None:
    """Facts about the graph beside a checkpoint, or None if it has none."""
    try:
        file = _files._graph_of(prefix)
    except GraphError:
        return None
    facts: Facts = {"path": file}
    with _noting(facts, "graph"):
        facts |= _facts(_files.read_meta_graph(file), prefix)
    return facts


def graph_alone(file: str) -> Facts:
    return {"path": file} | _facts(_files.read_meta_graph(file), None)


def _facts(meta: Any, prefix: str | None) -> Facts:
    facts: Facts = {"nodes": len(meta.graph_def.node), "source": "tensorflow"}
    if _from_torch.is_torch_diagram(meta):
        with _noting(facts, "inputs"):
            graph = Graph(meta.graph_def)
            fed = (describe(graph, Ref(node.name)) for node in graph if node.op == "Placeholder")
            facts["inputs"] = _inputs(fed)
        return facts | {"source": "torch"}
    with _noting(facts, "graph"), warnings.catch_warnings(action="ignore"):
        imported = imported_graph(run := run_from(meta, prefix))
        with _noting(facts, "inputs"):
            facts["inputs"] = _inputs(run.inputs.values())
        with _noting(facts, "losses"):
            facts["losses"] = list(run.losses)
        with _noting(facts, "optimizers"):
            facts["optimizers"] = recover.describe(imported)
        with _noting(facts, "unsupported ops"):
            facts["unsupported_ops"] = imported.unsupported(
                _results(imported, facts.get("losses", ()))
            )
    return facts


def _inputs(inputs: Iterable[Input]) -> Facts:
    return {
        each.name: {
            "dtype": str(each.dtype).removeprefix("torch."),
            "shape": None if each.shape is None else list(each.shape),
            "optional": each.optional,
        }
        for each in inputs
    }


def _results(imported: ImportedGraph, losses: list[str]) -> list[Ref]:
    """The losses. Without any, the ends of the graph that do not save, summarise or initialise."""
    if losses:
        return [Ref.parse(name) for name in losses]
    graph, roles = imported.graph, imported.roles
    upkeep = ("NoOp", "Save", "Restore", "Sharded", "MergeV2", "VarIsInit", "IsVariableInit")
    own = {
        node.name
        for node in graph
        if not (node.op.startswith(upkeep) or node.op.endswith("Summary"))
        and node.name not in roles.targets
        and not node.name.startswith("save")
    }
    last = (name for name in own if all(each.name not in own for each in graph.readers(name)))
    return [Ref(name) for name in last if not _initialises(imported, name)]


def _initialises(imported: ImportedGraph, name: str) -> bool:
    readers = imported.graph.readers(name)
    return bool(readers) and all(each.name in imported.roles.targets for each in readers)


@contextlib.contextmanager
def _noting(facts: Facts, what: str) -> Iterator[None]:
    """However odd the graph is, the checkpoint and the other facts are still worth showing."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, GraphError) else f"{type(error).__name__}: {error}"
        facts.setdefault("problems", []).append(f"The {what} could not be read. {cause}")
