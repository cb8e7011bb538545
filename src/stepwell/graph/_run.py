"""A TensorFlow 1 run: its graph, and the values of its variables."""

from __future__ import annotations

import types
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from stepwell._arguments import PathLike
from stepwell._messages import listed
from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.errors import GraphError
from stepwell.graph import _files
from stepwell.graph._from_torch import is_torch_diagram
from stepwell.graph._imported import ImportedGraph
from stepwell.graph._inputs import Input, describe, resolve
from stepwell.graph._module import GraphModule
from stepwell.graph._nodes import Ref
from stepwell.graph._subgraph import PLACEHOLDERS
from stepwell.graph._training import recover


def import_run(path: PathLike) -> Run:
    """Open a TensorFlow 1 graph with its checkpoint.

    `path` is a training folder (its newest checkpoint), a checkpoint's prefix or one of its files,
    a SavedModel, or the file of a GraphDef.
    """
    graph, prefix = _files.locate(path)
    if is_torch_diagram(meta := _files.read_meta_graph(graph)):
        raise GraphError(
            f"{graph} shows a torch model, not a TensorFlow graph. If you trust its author, "
            "v1.import_meta_graph(path, trusted=True) loads the model."
        )
    run = run_from(meta, prefix)
    if lacking := [name for name in run.missing if name in run._imported.roles.trainable]:
        where = f"{prefix} lacks" if prefix else f"There is no checkpoint beside {graph} to give"
        warnings.warn(
            f"{where} these weights, so they come from their initializers: {listed(lacking, 10)}",
            stacklevel=2,
        )
    return run


def run_from(meta: Any, prefix: str | None) -> Run:
    return Run(meta, None if prefix is None else TensorFlowReader(prefix))


class Run:
    """What `import_run` returns. All modules and optimizers made from it share its variables."""

    resumes = True  # a Session whose `init` returns this goes on from `step`

    def __init__(self, meta: Any, reader: TensorFlowReader | None) -> None:
        self._imported = ImportedGraph(meta, reader)

    @property
    def step(self) -> int | None:
        """The number of steps that the checkpoint had finished, if that is known."""
        return self._imported.step

    @property
    def inputs(self) -> dict[str, Input]:
        """The placeholders by name, each with its `dtype`, `shape` and whether it is `optional`."""
        kinds = PLACEHOLDERS | {"PlaceholderWithDefault"}
        graph = self._imported.graph
        found = (describe(graph, Ref(node.name)) for node in graph if node.op in kinds)
        # A saver's file name is a placeholder too.
        return {e.name: e for e in found if not (e.optional and e.dtype == "string")}

    @property
    def variables(self) -> Mapping[str, Tensor]:
        """The parameters and buffers, by their names in the graph."""
        return types.MappingProxyType(self._imported.variables.tensors)

    @property
    def missing(self) -> list[str]:
        """The variables that the checkpoint lacks, which come from their initializers."""
        known = self._imported.restorer.entries.keys() | self._imported.roles.slots
        return [name for name in self._imported.roles.variables if name not in known]

    @property
    def losses(self) -> list[str]:
        """The tensors that the graph's optimizers minimise."""
        return recover.losses(self._imported)

    def module(self, inputs: str | Iterable[str], outputs: str | Iterable[str]) -> nn.Module:
        """The part of the graph between these tensors, which are named as "node" or "node:1".

        One output comes back as a tensor, several as a tuple. In `train()` mode a call also runs
        the graph's state updates, such as batch norm's averages.
        """
        names = _names("inputs", inputs)
        fed = {name: resolve(self._imported.graph, name) for name in names}
        if len(set(fed.values())) < len(names):
            raise ValueError(f"inputs must name each tensor once, got {names}")
        if not (
            fetched := [(n, resolve(self._imported.graph, n)) for n in _names("outputs", outputs)]
        ):
            raise ValueError("outputs must name at least one tensor")
        return GraphModule(
            self._imported.roles, self._imported.variables, fed, fetched, self._imported.value
        )

    def optimizer(self, *, name: str | None = None, strict: bool = True, **options: Any) -> Any:
        """The graph's own optimizer, with its settings, slots and step.

        Args:
            name: The name of a train op, to choose among several.
            strict: Whether what cannot be recovered is an error. Otherwise it is left out, with a
                warning.
            **options: Arguments for the optimizer's constructor, in place of what was found.

        Raises:
            GraphError: If training would differ from the graph's. It names the cause.
        """
        return recover.optimizer(self._imported, name=name, strict=strict, **options)

    def optimizers(self, *, strict: bool = True, **options: Any) -> dict[str, Any]:
        """Each of the graph's optimizers, by name. Its `losses` are the tensors it minimises.

        Args:
            strict: As for `optimizer`.
            **options: As for `optimizer`. They apply to all.
        """
        return recover.optimizers(self._imported, strict=strict, **options)

    def __repr__(self) -> str:
        weights = [each for each in self.variables.values() if isinstance(each, nn.Parameter)]
        lines = [
            f"checkpoint: {self._imported.reader.path if self._imported.reader else None}",
            f"step: {self.step}",
            f"inputs: {'; '.join(map(str, self.inputs.values())) or 'no placeholders'}",
            f"parameters: {len(weights)}, with {sum(each.numel() for each in weights):,} values",
            f"buffers: {len(self.variables) - len(weights)}",
        ]
        if self.missing:
            lines.append(f"missing: {listed(self.missing, 10)}")
        return "\n  ".join(["Run(", *lines]) + "\n)"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_imported" not in state:  # the first release kept these on the run itself
            imported = state["_imported"] = ImportedGraph.__new__(ImportedGraph)
            for name in ("meta", "reader", "roles", "restorer", "variables", "step"):
                setattr(imported, name, state.pop(f"_{name}"))
            imported.graph = imported.roles.graph
        vars(self).update(state)


def imported_graph(run: Run) -> ImportedGraph:
    """What a run wraps, for the other packages."""
    return run._imported


def _names(what: str, names: str | Iterable[str]) -> list[str]:
    if not isinstance(names, Iterable) or isinstance(names, set | frozenset):
        raise TypeError(f"{what} must be a list of tensors' names, got {names!r}")
    return [names] if isinstance(names, str) else list(names)
