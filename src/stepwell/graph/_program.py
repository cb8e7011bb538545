"""A part of a graph, planned once and then called."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell._compat.compiler import outside_the_trace
from stepwell.errors import GraphError, NonFiniteError
from stepwell.formats.protos.graph import MetaGraphDef
from stepwell.graph._compiler import HELPERS, Compiler
from stepwell.graph._custom_gradients import COPIES
from stepwell.graph._devices import CPU, moved, on_device, placed
from stepwell.graph._dropout import fixed_dropouts
from stepwell.graph._functions import GRADIENTS
from stepwell.graph._nodes import Node, Ref
from stepwell.graph._roles import Roles
from stepwell.graph._source import render
from stepwell.graph._subgraph import PLACEHOLDERS, Subgraph, unsupported

_Results = tuple[tuple[Any, ...], tuple[Tensor, ...]]
_Run = Callable[[Sequence[Any], Sequence[Any]], _Results]


class Program:
    def __init__(self, subgraph: Subgraph, outputs: Sequence[Ref]) -> None:
        require_runnable(subgraph, outputs)
        # Folded constants outlive whatever mode the first caller is in.
        with outside_the_trace(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            compiler = Compiler(subgraph, outputs, _gradient_function)
            self.fixed_dropouts = list(fixed_dropouts(subgraph, compiler))
        self.variables = list(compiler.variables.values())
        self.written = [compiler.variables[local] for local in compiler.written]
        self._functions, self._constants = compiler.functions, compiler.constants
        self.replaces_gradients = any(op in COPIES for op, _ in self._functions.values())
        lines, self._nodes = zip(*render([compiler.function]), strict=True)
        self.source = "\n".join(lines)
        self._code = compile(self.source, "<graph>", "exec")
        self._placed: dict[tuple[torch.device, torch.dtype], _Run] = {}

    def __call__(
        self,
        fed: Sequence[Any],
        variables: Sequence[Any],
        device: torch.device = CPU,
        floats: torch.dtype = torch.float32,
    ) -> _Results:
        """The outputs, and the new values of `written`. `floats` stands in for float32."""
        run = self._placed.get((device, floats)) or self._place(device, floats)
        outputs, news = run(fed, variables)
        return outputs if device == CPU else tuple(moved(each, device) for each in outputs), news

    def bound(
        self,
        wrap_op: Callable[[str, Callable[..., Any]], Callable[..., Any]],
        wrap_constant: Callable[[Any], Any],
        floats: torch.dtype,
    ) -> _Run:
        """The program as a function, with these in the place of its ops and its constants."""
        names: dict[str, Any] = dict(HELPERS)
        for name, (op, function) in self._functions.items():
            names[name] = wrap_op(op, _making(floats, function))
        with torch.inference_mode(False):
            names |= {name: wrap_constant(each) for name, each in self._constants.items()}
        exec(self._code, names)
        return functools.partial(_naming_the_node, names.pop("run"), self._nodes)

    def _place(self, device: torch.device, floats: torch.dtype) -> _Run:
        run = self._placed[device, floats] = self.bound(
            lambda op, function: function if device == CPU else on_device(op, function, device),
            lambda constant: placed(constant, device, floats),
            floats,
        )
        return run


def _naming_the_node(
    run: _Run, nodes: Sequence[Node | None], fed: Sequence[Any], variables: Sequence[Any]
) -> _Results:
    """Call a program. `nodes` has the node that each of its lines runs."""
    try:
        return run(fed, variables)
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        line = next((line for frame, line in frames if frame.f_code is run.__code__), 1)
        where = f"In {nodes[line - 1] or 'the graph'}"
        if isinstance(error, torch.OutOfMemoryError | Warning):  # callers catch these by type
            error.add_note(where)
            raise
        kind = NonFiniteError if isinstance(error, NonFiniteError) else GraphError
        raise kind(f"{where}: {error}") from error


@functools.lru_cache(256)
def _gradient_function(graph: bytes) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A saved gradient, which takes its graph's placeholders in their order."""
    roles = Roles(MetaGraphDef.FromString(graph))
    wanted = roles.graph[GRADIENTS].inputs
    fed = [Ref(node.name) for node in roles.graph if node.op in PLACEHOLDERS]
    program = Program(Subgraph(roles, wanted, fed), wanted)

    def run(given: Sequence[Any]) -> Sequence[Any]:
        first = next((each for each in given if each.is_floating_point()), given[0])
        return program(given, [], first.device, first.dtype)[0]

    return run


def _making(floats: torch.dtype, function: Callable[..., Any]) -> Callable[..., Any]:
    """An op that is told to make float32, as a cast is, follows the module's dtype instead."""
    if floats == torch.float32 or not isinstance(function, functools.partial):
        return function
    names = [name for name, value in function.keywords.items() if value is torch.float32]
    return functools.partial(function, **dict.fromkeys(names, floats))


def require_runnable(subgraph: Subgraph, outputs: Sequence[Ref]) -> None:
    problems = []
    if missing := subgraph.missing():
        problems.append(f"The outputs need {', '.join(map(repr, missing))}: add to the inputs.")
    if ops := subgraph.unsupported():
        problems.append(f"The outputs need ops that are not supported: {', '.join(ops)}.")
        if cuts := _cuts(subgraph, outputs):
            problems.append(f"To do without them, add to the inputs: {', '.join(cuts)}.")
        problems.append("stepwell.graph.register_op adds an op.")
    if problems:
        raise GraphError(" ".join(problems))


def _cuts(subgraph: Subgraph, outputs: Sequence[Ref]) -> list[str]:
    """The last tensors that come from an unsupported op, such as those of a queue."""
    bad = {name for name, node in subgraph.nodes.items() if unsupported([node])}
    seen, waiting, cuts = set(), list(outputs), set()
    while waiting:
        if (ref := waiting.pop()) in subgraph.fed:
            continue
        if ref.node in bad:
            cuts.add(ref)
        elif ref.node not in seen:
            seen.add(ref.node)
            node = subgraph.nodes[ref.node]
            waiting += [*node.inputs, *(Ref(n) for n in subgraph.controls(node) if n not in bad)]
    return [repr(str(ref)) for ref in sorted(cuts - set(outputs))]
