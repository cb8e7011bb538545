"""What `stepwell inspect` shows of a TensorFlow graph. None of it is run as a program."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from stepwell.data._records._specs import FixedLen, Spec
from stepwell.errors import GraphError
from stepwell.graph import _files, _from_torch
from stepwell.graph._inputs import Input, describe
from stepwell.graph._nodes import Graph, Ref
from stepwell.graph._outputs import likely_outputs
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
        with _noting(facts, "signatures"):
            facts["signatures"] = {
                name: {"inputs": _tensors(each.inputs), "outputs": _tensors(each.outputs)}
                for name, each in run.signatures.items()
            }
        with _noting(facts, "features"):
            has_features = not isinstance(imported.pipeline, str)
            facts["features"] = _features(run.features) if has_features else {}
        with _noting(facts, "losses"):
            facts["losses"] = list(run.losses)
        with _noting(facts, "optimizers"):
            facts["optimizers"] = recover.describe(imported)
        with _noting(facts, "outputs"):
            facts["outputs"] = likely_outputs(imported.roles, facts.get("losses", ()))
        with _noting(facts, "unsupported ops"):
            served = [e.name for s in run.signatures.values() for e in s.outputs.values()]
            wanted = facts.get("losses") or served or facts["outputs"]
            facts["unsupported_ops"] = imported.unsupported(wanted)
    return facts


def _inputs(inputs: Iterable[Input]) -> Facts:
    return {each.name: _type(each) | {"optional": each.optional} for each in inputs}


def _tensors(tensors: Mapping[str, Input]) -> Facts:
    return {key: {"tensor": each.name} | _type(each) for key, each in tensors.items()}


def _type(tensor: Input) -> Facts:
    shape = None if tensor.shape is None else list(tensor.shape)
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape}


def _features(specs: Mapping[str, Spec]) -> Facts:
    return {
        name: {
            "dtype": "string" if spec.dtype is bytes else str(spec.dtype).removeprefix("torch."),
            "shape": list(spec.shape) if isinstance(spec, FixedLen) else [None],
            "optional": not isinstance(spec, FixedLen) or spec.default is not None,
        }
        for name, spec in specs.items()
    }


@contextlib.contextmanager
def _noting(facts: Facts, what: str) -> Iterator[None]:
    """However odd the graph is, the checkpoint and the other facts are still worth showing."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, GraphError) else f"{type(error).__name__}: {error}"
        facts.setdefault("problems", []).append(f"The {what} could not be read. {cause}")
