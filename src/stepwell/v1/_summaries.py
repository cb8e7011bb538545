"""Summary ops, whose values are serialized `Summary` protos, and their registry."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from google.protobuf.message import DecodeError

from stepwell.formats.protos.summary import Summary
from stepwell.summary._event_writer import scalar_of
from stepwell.summary._histogram import histogram_of
from stepwell.v1._default_graph import Graph, default_graph
from stepwell.v1._queues.ops import Op, value_of

SUMMARIES = "summaries"
Collections = Iterable[str] | None


def scalar(
    name: str, tensor: Any, collections: Collections = None, family: str | None = None
) -> Op:
    """A summary of one number. `tensor` is an op, a callable or a tensor, read at each fetch."""
    scope, tag = _scope_and_tag(name, family)
    if not callable(tensor):
        scalar_of(tag, tensor)
    return registered(lambda: scalars({tag: value_of(tensor)}), scope, collections, [SUMMARIES])


def histogram(
    name: str, values: Any, collections: Collections = None, family: str | None = None
) -> Op:
    """A summary of how the finite `values` are spread. Nothing is counted until it is fetched."""
    scope, tag = _scope_and_tag(name, family)
    return registered(lambda: spread(tag, value_of(values)), scope, collections, [SUMMARIES])


def merge(inputs: Iterable[Any], collections: Collections = None, name: str | None = None) -> Op:
    """One summary with the values of all `inputs`, whose tags must differ."""
    if isinstance(inputs, Op | bytes | str) or not isinstance(inputs, Iterable):
        raise TypeError(f"inputs must be a list of summaries, got {inputs!r}")
    parts = list(inputs)
    for part in parts:
        if not callable(part):
            parsed("Each of inputs", part)

    def merged() -> bytes:
        summary = Summary()
        for part in value_of(parts):
            summary.MergeFrom(parsed("Each of inputs", part))
        tags = Counter(value.tag for value in summary.value if value.tag)
        if repeated := [tag for tag, count in tags.items() if count > 1]:
            raise ValueError(f"Duplicate tag {repeated[0]!r} found in the summaries to merge")
        return bytes(summary.SerializeToString())

    return registered(merged, name or "Merge", collections, [])


def merge_all(key: str = SUMMARIES, scope: str | None = None, name: str | None = None) -> Op | None:
    """`merge` of the collection's summaries so far, or None if it has none.

    `scope` is a regular expression that the start of their names must match.
    """
    ops = default_graph().summaries.get(key, [])
    chosen = [op for op in ops if scope is None or re.match(scope, op.name)]
    return merge(chosen, name=name) if chosen else None


def scalars(values: dict[str, Any]) -> bytes:
    entries = [dict(tag=tag, simple_value=scalar_of(tag, value)) for tag, value in values.items()]
    return bytes(Summary(value=entries).SerializeToString())


def spread(tag: str, values: Any) -> bytes:
    entry = dict(tag=tag, histo=histogram_of(tag, values))
    return bytes(Summary(value=[entry]).SerializeToString())


def parsed(argument: str, summary: Any) -> Any:
    """A `Summary` of ours, from bytes or from TensorFlow's or TensorBoard's class."""
    if type(summary).__name__ == "Summary":
        summary = summary.SerializeToString()
    if not isinstance(summary, bytes):
        advice = ". Fetch it first, with run()" * isinstance(summary, Op)
        raise TypeError(f"{argument} must be a serialized Summary, got {summary!r:.80}{advice}")
    try:
        return Summary.FromString(summary)
    except DecodeError:
        raise ValueError(f"{argument} must be a serialized Summary, got {summary!r:.80}") from None


def registered(
    function: Callable[[], bytes], name: str, collections: Collections, default: list[str]
) -> Op:
    if isinstance(collections, str):
        raise TypeError(f"collections must be a list of names, got {collections!r}")
    op, graph = Op(function, name), default_graph()
    with graph.lock:
        for key in dict.fromkeys(default if collections is None else collections):
            graph.summaries.setdefault(key, []).append(op)
    return op


def unique_name(graph: Graph, name: str) -> str:
    """A summary's name, as TensorFlow makes it: odd characters become _, and a repeat gets _1."""
    unique = name = _cleaned("name", name)
    with graph.lock:
        count = 0
        while unique.lower() in graph.summary_names:
            count += 1
            unique = f"{name}_{count}"
        graph.summary_names.add(unique.lower())
    return unique


def _scope_and_tag(name: str, family: str | None) -> tuple[str, str]:
    prefix = "" if family is None else f"{_cleaned('family', family)}/"
    scope = unique_name(default_graph(), prefix + _cleaned("name", name))
    return scope, prefix + scope


def _cleaned(argument: str, name: str) -> str:
    if not isinstance(name, str) or not name.strip("/"):
        raise TypeError(f"{argument} must be a string that is not empty, got {name!r}")
    return re.sub(r"[^-/\w.]", "_", name).strip("/")
