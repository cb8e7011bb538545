"""A graph together with its checkpoint: all that a `Run` holds."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.errors import GraphError
from stepwell.graph._inputs import resolve
from stepwell.graph._nodes import Ref
from stepwell.graph._outputs import fed_by_pipelines
from stepwell.graph._pipeline import Pipeline, pipeline_of
from stepwell.graph._program import Program
from stepwell.graph._restoring import Restorer
from stepwell.graph._roles import Roles
from stepwell.graph._subgraph import Subgraph
from stepwell.graph._tables import Tables
from stepwell.graph._variables import Variables


class ImportedGraph:
    """The nodes, the role of each variable, the saved values, and the live tensors."""

    def __init__(self, meta: Any, reader: TensorFlowReader | None) -> None:
        self.meta, self.reader = meta, reader
        self.roles = Roles(meta)
        self.graph = self.roles.graph
        self.tables = Tables(self.roles)
        self.restorer = Restorer(self.roles, meta, reader)
        with torch.inference_mode(False):
            self.variables = Variables(self.roles, self.restorer)
        self.restorer.forget()
        self.step = self.saved_step()

    def tensor(self, name: str) -> Tensor:
        """The live parameter or buffer of a variable."""
        if name not in self.variables.tensors:
            raise GraphError(self.variables.faults.get(name, f"{name!r} is no parameter or buffer"))
        return self.variables.tensors[name]

    def value(self, name: str) -> Any:
        """The present value of any variable or table. A slot gives the saved one."""
        if name in self.roles.tables:
            return self.tables.filled(
                name, self.reader, functools.partial(self._evaluate, self.roles)
            )
        if name in self.variables.tensors:
            return self.variables.tensors[name]
        return self.restorer.value(name)

    @functools.cached_property
    def pipeline(self) -> Pipeline | str:
        """The way from named features into the graph, or a sentence on why there is none."""
        try:
            return pipeline_of(self.roles, self._evaluate)
        except GraphError as error:
            return str(error)

    def _evaluate(self, roles: Roles, ref: Ref) -> Any:
        program = Program(Subgraph(roles, [ref], ()), [ref])
        return program([], list(map(self.value, program.variables)))[0][0]

    def unsupported(self, names: Iterable[str]) -> list[str]:
        """The ops that these tensors need and that cannot be run, but for an input pipeline's."""
        refs = [resolve(self.graph, name) for name in names]
        if isinstance(pipeline := self.pipeline, str):
            return Subgraph(self.roles, refs, fed_by_pipelines(self.graph)).unsupported()
        refs = [pipeline.moved.get(ref, ref) for ref in refs]
        refs += [ref for each in pipeline.stacked for ref in each.example]
        ports = [ref for each in pipeline.parsed for ref in each.ports]
        return Subgraph(pipeline.roles, refs, ports).unsupported()

    def saved_step(self) -> int | None:
        """The checkpoint's step: its counters' if they agree, and otherwise that of its name."""
        if self.reader is None:
            return None
        counters = [self.tensor(n) for n in self.roles.steps if n in self.restorer.entries]
        steps = {each.item() for each in counters if each.numel() == 1 and not each.is_complex()}
        if len(steps) == 1 and (step := steps.pop()) >= 0 and step % 1 == 0:
            return int(step)
        return self.reader.step
