"""A TensorFlow 1 run: its graph, and the values of its variables."""

from __future__ import annotations

import types
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stepwell._arguments import PathLike
from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.errors import GraphError
from stepwell.graph import _files
from stepwell.graph._from_torch import is_drawing
from stepwell.graph._inputs import Input, describe, prepared, resolve
from stepwell.graph._module import GraphModule
from stepwell.graph._nodes import Ref
from stepwell.graph._program import Program
from stepwell.graph._restoring import Restorer
from stepwell.graph._roles import Roles
from stepwell.graph._selection import PLACEHOLDERS, Selection
from stepwell.graph._variables import Variables


def import_run(path: PathLike) -> Run:
    """Open a TensorFlow 1 graph with its checkpoint.

    `path` is a training folder (its newest checkpoint), a checkpoint's prefix or one of its files,
    a SavedModel, or the file of a GraphDef.
    """
    graph, prefix = _files.locate(path)
    if is_drawing(meta := _files.read_meta_graph(graph)):
        raise GraphError(
            f"{graph} shows a torch model, not a TensorFlow graph. If you trust its author, "
            "v1.import_meta_graph(path, trusted=True) loads the model."
        )
    run = run_from(meta, prefix)
    if lacking := [name for name in run.missing if name in run._roles.trainable]:
        where = f"{prefix} lacks" if prefix else f"There is no checkpoint beside {graph} to give"
        warnings.warn(
            f"{where} these weights, so they come from their initializers: {_some(lacking)}",
            stacklevel=2,
        )
    return run


def run_from(meta: Any, prefix: str | None) -> Run:
    return Run(meta, None if prefix is None else TensorFlowReader(prefix))


class Run:
    """What `import_run` returns. All modules and optimizers made from it share its variables."""

    resumes = True  # a Session whose `init` returns this goes on from `step`

    def __init__(self, meta: Any, reader: TensorFlowReader | None) -> None:
        self._meta, self._reader = meta, reader
        self._roles = Roles(meta)
        self._graph = self._roles.graph
        self._restorer = Restorer(self._roles, meta, reader)
        with torch.inference_mode(False):
            self._variables = Variables(self._roles, self._restorer)
        self._restorer.forget()
        self._programs: dict[tuple[tuple[Ref, ...], tuple[Ref, ...]], Program] = {}
        self._step = self._saved_step()

    @property
    def step(self) -> int | None:
        """The number of steps that the checkpoint had finished, if that is known."""
        return self._step

    @property
    def inputs(self) -> dict[str, Input]:
        """The placeholders by name, each with its `dtype`, `shape` and whether it is `optional`."""
        kinds = PLACEHOLDERS | {"PlaceholderWithDefault"}
        found = (describe(self._graph, Ref(node.name)) for node in self._graph if node.op in kinds)
        # A saver's file name is a placeholder too.
        return {e.name: e for e in found if not (e.optional and e.dtype == "string")}

    @property
    def variables(self) -> Mapping[str, Tensor]:
        """The parameters and buffers, by their names in the graph."""
        return types.MappingProxyType(self._variables.tensors)

    @property
    def missing(self) -> list[str]:
        """The variables that the checkpoint lacks, which come from their initializers."""
        known = self._restorer.entries.keys() | self._roles.slots
        return [name for name in self._roles.variables if name not in known]

    @property
    def losses(self) -> list[str]:
        """The tensors that the graph's optimizers minimise."""
        from stepwell.graph._training import recover

        return recover.losses(self)

    def module(self, inputs: str | Iterable[str], outputs: str | Iterable[str]) -> nn.Module:
        """The part of the graph between these tensors, which are named as "node" or "node:1".

        One output comes back as a tensor, several as a tuple. In `train()` mode a call also runs
        the graph's state updates, such as batch norm's averages.
        """
        names = _names("inputs", inputs)
        fed = {name: resolve(self._graph, name) for name in names}
        if len(set(fed.values())) < len(names):
            raise ValueError(f"inputs must name each tensor once, got {names}")
        if not (fetched := [(n, resolve(self._graph, n)) for n in _names("outputs", outputs)]):
            raise ValueError("outputs must name at least one tensor")
        return GraphModule(self._roles, self._variables, fed, fetched, self._value)

    def optimizer(self, *, name: str | None = None, strict: bool = True, **options: Any) -> Any:
        """The graph's own optimizer, with its settings, slots and step.

        `name` chooses among several, and `options` replace what was found. What cannot be
        recovered is a GraphError, or with `strict=False` a warning.
        """
        from stepwell.graph._training import recover

        return recover.optimizer(self, name=name, strict=strict, **options)

    def optimizers(self, *, strict: bool = True, **options: Any) -> dict[str, Any]:
        """Each of the graph's optimizers, by name. Its `losses` are the tensors it minimises."""
        from stepwell.graph._training import recover

        return recover.optimizers(self, strict=strict, **options)

    def __repr__(self) -> str:
        weights = [each for each in self.variables.values() if isinstance(each, nn.Parameter)]
        lines = [
            f"checkpoint: {self._reader.path if self._reader else None}",
            f"step: {self.step}",
            f"inputs: {'; '.join(map(str, self.inputs.values())) or 'no placeholders'}",
            f"parameters: {len(weights)}, with {sum(each.numel() for each in weights):,} values",
            f"buffers: {len(self.variables) - len(weights)}",
        ]
        if self.missing:
            lines.append(f"missing: {_some(self.missing)}")
        return "\n  ".join(["Run(", *lines]) + "\n)"

    def _tensor(self, name: str) -> Tensor:
        if name not in self._variables.tensors:
            raise GraphError(
                self._variables.faults.get(name, f"{name!r} is no parameter or buffer")
            )
        return self._variables.tensors[name]

    def _saved(self, name: str) -> Any:
        return self._restorer.saved(name)

    def _value(self, name: str) -> Any:
        """Of any variable, be it a slot."""
        if name in self._variables.tensors:
            return self._variables.tensors[name]
        return self._restorer.value(name)

    def _evaluate(self, refs: Iterable[Ref], feeds: Mapping[Ref, Any] | None = None) -> list[Any]:
        """The tensors' present values. No variable changes."""
        refs, feeds = tuple(refs), feeds or {}
        if (key := (refs, tuple(feeds))) not in self._programs:
            self._programs[key] = Program(Selection(self._roles, refs, feeds), refs)
        program, place = self._programs[key], self._variables.placement()
        fed = [prepared(value, describe(self._graph, ref), *place) for ref, value in feeds.items()]
        return list(program(fed, [self._value(name) for name in program.variables], *place)[0])

    def _unsupported(self, refs: Iterable[Ref]) -> list[str]:
        return Selection(self._roles, refs, ()).unsupported()

    def _saved_step(self) -> int | None:
        if self._reader is None:
            return None
        counters = [self._tensor(n) for n in self._roles.steps if n in self._restorer.entries]
        steps = {each.item() for each in counters if each.numel() == 1 and not each.is_complex()}
        if len(steps) == 1 and (step := steps.pop()) >= 0 and step % 1 == 0:
            return int(step)
        return self._reader.step


def _names(what: str, names: str | Iterable[str]) -> list[str]:
    if not isinstance(names, Iterable) or isinstance(names, set | frozenset):
        raise TypeError(f"{what} must be a list of tensors' names, got {names!r}")
    return [names] if isinstance(names, str) else list(names)


def _some(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
