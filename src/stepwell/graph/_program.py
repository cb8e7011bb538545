"""A part of a graph, planned once and then called."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.errors import GraphError, NonFiniteError
from stepwell.graph._compiler import HELPERS, Compiler
from stepwell.graph._devices import CPU, moved, on_device, placed
from stepwell.graph._nodes import Ref
from stepwell.graph._source import render
from stepwell.graph._subgraph import Subgraph, unsupported


class Program:
    def __init__(self, subgraph: Subgraph, outputs: Sequence[Ref]) -> None:
        require_runnable(subgraph)
        # Folded constants outlive whatever mode the first caller is in.
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            compiler = Compiler(subgraph, outputs)
        self.variables = list(compiler.variables.values())
        self.written = [compiler.variables[local] for local in compiler.written]
        self._functions, self._constants = compiler.functions, compiler.constants
        lines, self._nodes = zip(*render([compiler.function]), strict=True)
        self.source = "\n".join(lines)
        self._code = compile(self.source, "<graph>", "exec")
        self._placed: dict[tuple[torch.device, torch.dtype], Callable[..., Any]] = {}

    def __call__(
        self,
        fed: Sequence[Any],
        variables: Sequence[Any],
        device: torch.device = CPU,
        floats: torch.dtype = torch.float32,
    ) -> tuple[tuple[Any, ...], tuple[Tensor, ...]]:
        """The outputs, and the new values of `written`. `floats` stands in for float32."""
        run = self._placed.get((device, floats)) or self._place(device, floats)
        try:
            outputs, news = run(fed, variables)
        except Exception as error:
            frames = traceback.walk_tb(error.__traceback__)
            line = next((line for frame, line in frames if frame.f_code is run.__code__), 1)
            where = f"In {self._nodes[line - 1] or 'the graph'}"
            if isinstance(error, torch.OutOfMemoryError | Warning):  # callers catch these by type
                error.add_note(where)
                raise
            kind = NonFiniteError if isinstance(error, NonFiniteError) else GraphError
            raise kind(f"{where}: {error}") from error
        return outputs if device == CPU else tuple(moved(each, device) for each in outputs), news

    def _place(self, device: torch.device, floats: torch.dtype) -> Callable[..., Any]:
        names: dict[str, Any] = dict(HELPERS)
        for name, (op, bound) in self._functions.items():
            function = _making(floats, bound)
            names[name] = function if device == CPU else on_device(op, function, device)
        with torch.inference_mode(False):
            names |= {name: placed(each, device, floats) for name, each in self._constants.items()}
        exec(self._code, names)
        run: Callable[..., Any] = names.pop("run")
        self._placed[device, floats] = run
        return run


def _making(floats: torch.dtype, function: Callable[..., Any]) -> Callable[..., Any]:
    """An op that is told to make float32, as a cast is, follows the module's dtype instead."""
    if floats == torch.float32 or not isinstance(function, functools.partial):
        return function
    names = [name for name, value in function.keywords.items() if value is torch.float32]
    return functools.partial(function, **dict.fromkeys(names, floats))


def require_runnable(subgraph: Subgraph) -> None:
    problems = []
    if missing := subgraph.missing():
        problems.append(f"The outputs need {', '.join(map(repr, missing))}: add to the inputs.")
    if ops := subgraph.unsupported():
        problems.append(f"The outputs need ops that are not supported: {', '.join(ops)}.")
        if cuts := _cuts(subgraph):
            problems.append(f"To do without them, add to the inputs: {', '.join(cuts)}.")
        problems.append("stepwell.graph.register_op adds an op.")
    if problems:
        raise GraphError(" ".join(problems))


def _cuts(subgraph: Subgraph) -> list[str]:
    """The last tensors that come from an unsupported op, such as those of a queue."""
    nodes, graph = subgraph.nodes, subgraph.roles.graph
    bad = [node for node in nodes.values() if unsupported([node])]
    behind = graph.ancestors((s for n in bad for s in subgraph.sources(n)), stop=subgraph.fed)
    last = {node.name for node in bad} - behind.keys()
    refs = {ref for node in nodes.values() for ref in node.inputs if ref.node in last}
    cuts = [repr(str(ref)) for ref in sorted(refs - subgraph.fed.keys())]
    return cuts if len(cuts) <= 8 else []
