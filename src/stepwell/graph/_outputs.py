"""Guesses where a graph's model begins and ends, for someone who does not have its script."""

from __future__ import annotations

import re
from collections.abc import Iterable

from stepwell.graph._functions import is_inlined
from stepwell.graph._nodes import Graph, Ref
from stepwell.graph._roles import IDENTITIES, READS, Roles
from stepwell.graph._subgraph import PLACEHOLDERS

_BATCHES = re.compile(r"IteratorGetNext.*|QueueDequeue.*|Deserialize(Many)?Sparse|TakeManySparse.*")
_UPKEEP = re.compile(
    r"NoOp|Assert|Print.*|Switch|.*Summary.*|(Save|Restore|Sharded|MergeV2|Queue|Iterator).*"
    r"|VarIsInit.*|IsVariableInit.*|Shape|Size|Rank|(Ones|Zeros)Like|LookupTableSize.*|Const|(Resource)?Apply.*"
)
_IN_A_LOSS = re.compile(r"(loss|entropy|confusion_matrix)[^/]*/", re.IGNORECASE)
_SCOPES = re.compile(r"(^|/)(gradients|save|report_uninitialized\w*|zero_fraction)(_\d+)?/")


def fed_by_pipelines(graph: Graph) -> set[Ref]:
    """The tensors that come from a queue or an iterator."""
    return {ref for node in graph for ref in node.inputs if _BATCHES.fullmatch(graph[ref].op)}


def likely_outputs(roles: Roles, losses: Iterable[str]) -> list[str]:
    """The last tensors that the weights compute from the inputs, before any label comes in."""
    graph = roles.graph
    upkeep = [name for name in graph.nodes if _SCOPES.search(name) or name in roles.targets]
    forward = graph.nodes.keys() - roles.downstream([*upkeep, *roles.training], controls=False)
    layers = {
        node.name
        for node in map(graph.__getitem__, forward)
        if any(roles.variable_of(ref, IDENTITIES | READS) in roles.trainable for ref in node.inputs)
    }
    # A label is an input that a loss reads, and no layer does.
    before_layers = _tensors_behind(graph, layers)
    before_losses = _tensors_behind(graph, [Ref.parse(name).node for name in losses])
    inputs = fed_by_pipelines(graph) | {Ref(n.name) for n in graph if n.op in PLACEHOLDERS}
    computed = _after(roles, inputs)
    labelled = _after(roles, (inputs & before_losses) - before_layers) & forward
    weighted = _by_value(graph, layers) if layers else computed
    model = (computed & weighted & forward) - labelled
    found = []
    for node in (node for node in graph if node.name in model and not _UPKEEP.fullmatch(node.op)):
        if not (readers := graph.readers(node.name)) or any(r.name in labelled for r in readers):
            while _IN_A_LOSS.search(node.name) and node.inputs and node.inputs[0].node in model:
                node, model = graph[node.inputs[0]], model - {node.name}
            found += [node.name] * (not readers or not _IN_A_LOSS.search(node.name))
    calls = {after.node: str(before) for before, after in graph.moved.items()}
    return [name for end in dict.fromkeys(found) if not is_inlined(name := calls.get(end, end))]


def _tensors_behind(graph: Graph, names: Iterable[str]) -> set[Ref]:
    return {ref for node in graph.ancestors(names, controls=False).values() for ref in node.inputs}


def _after(roles: Roles, tensors: set[Ref]) -> set[str]:
    readers = (node.name for node in roles.graph if not tensors.isdisjoint(node.inputs))
    return roles.downstream(readers, controls=False)


def _by_value(graph: Graph, starts: set[str]) -> set[str]:
    """The nodes that these lead to, other than through their shapes."""
    found, waiting = set(starts), list(starts)
    while waiting:
        for node in graph.readers(waiting.pop()):
            if node.name not in found and not node.op.startswith(("Shape", "Size", "Rank")):
                found.add(node.name)
                waiting.append(node.name)
    return found
