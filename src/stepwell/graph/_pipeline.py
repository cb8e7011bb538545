"""Follows a graph's input pipeline back to where it parses Examples.

The functions that the pipeline maps over its elements are copied into the graph, and take the
iterator's place. The parser's outputs are then the graph's inputs, and each is a named feature.
How the pipeline opens, shuffles and repeats its files is left to the caller's dataset.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from stepwell.errors import GraphError
from stepwell.formats.protos.graph import MetaGraphDef, NodeDef
from stepwell.graph._functions import inlined_call
from stepwell.graph._nodes import Node, Ref
from stepwell.graph._ops._arrays import items_of
from stepwell.graph._ops.parsing import Feature, features_of, ports_of
from stepwell.graph._roles import Roles


def _datasets(kinds: str) -> frozenset[str]:
    """The ops of these kinds of dataset, in every release."""
    parts = itertools.product(("", "Experimental", "Legacy"), kinds.split(), ("", "V2", "V3", "V4"))
    return frozenset(f"{era}{kind}Dataset{version}" for era, kind, version in parts)


_UNCHANGED = _datasets(
    "AssertCardinality AutoShard Cache Finalize IgnoreErrors MaxIntraOpParallelism Model Optimize "
    "Options Prefetch PrivateThreadPool Repeat Shard Shuffle ShuffleAndRepeat Skip Snapshot Take"
)
_MAPS, _BATCHES = _datasets("Map ParallelMap"), _datasets("Batch ParallelBatch")
_PADDED_BATCHES, _MAPS_AND_BATCHES = _datasets("PaddedBatch"), _datasets("MapAndBatch")
_NESTING = _datasets("FlatMap Interleave ParallelInterleave")
_PARSING = _datasets("ParseExample")
_PARSERS = {"ParseExample", "ParseExampleV2", "ParseSingleExample", *_PARSING}
_LONGEST = 200  # stages; a damaged graph may have a cycle
# What reading a node raises if it lacks an input or has an attribute of the wrong type.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError)


class Parsed(NamedTuple):
    """A feature, and the parser's outputs for it."""

    feature: Feature
    ports: list[Ref]
    of_one: bool  # whether the parser takes a single record, and not a vector of them


class Stacked(NamedTuple):
    """A dense tensor, or the three of a sparse one, that is computed for each example in turn."""

    example: list[Ref]
    batch: list[Ref]  # placeholders
    padding: tuple[Any, Any] | None  # the least shape, and the value


class Pipeline(NamedTuple):
    roles: Roles  # of the graph with the pipeline in it
    moved: dict[Ref, Ref]  # where the iterator's outputs now are
    parsed: list[Parsed]
    stacked: list[Stacked]
    batch_size: int | None  # if all its batches have the same, as under `drop_remainder`


def pipeline_of(roles: Roles, evaluate: Callable[[Roles, Ref], Any]) -> Pipeline:
    """`evaluate` computes a tensor that needs no input. A GraphError says why there is none."""
    try:
        return _Follower(roles).pipeline(evaluate)
    except _MALFORMED as error:
        raise GraphError(f"Its input pipeline cannot be read: {error!r:.200}.") from error


class _Follower:
    def __init__(self, roles: Roles) -> None:
        self._meta, self._graph = roles.meta, roles.graph
        self._nodes = dict(roles.graph.nodes)
        self._numbers = itertools.count()
        self._records: list[Ref] = []
        self._source_op = ""
        self._is_batched = False
        self._after_batches: set[str] = set(self._nodes)  # the nodes that see whole batches
        self._stacked: list[tuple[list[Ref], list[Ref], Sequence[Ref]]] = []

    def pipeline(self, evaluate: Callable[[Roles, Ref], Any]) -> Pipeline:
        moved = self._replace_iterator()
        parsers = [
            node
            for node in self._nodes.values()
            if node.op in _PARSERS and node.inputs and self._takes_records(node, moved)
        ]
        if not parsers and self._source_op:
            raise GraphError(f"Its pipeline parses no Examples after {self._source_op}.")
        if not parsers:
            raise GraphError("It parses no Examples that come from an iterator or a placeholder.")
        roles = self._rewritten(moved)
        parsed: list[Parsed] = []
        for node in parsers:
            features = _features(node, lambda ref: evaluate(roles, ref))
            ports = ([Ref(node.name, port) for port in each] for each in ports_of(features))
            parsed += map(Parsed, features, ports, itertools.repeat(self._takes_one(node)))
        stacked = [
            Stacked(example, batch, tuple(evaluate(roles, ref) for ref in padding) or None)
            for example, batch, padding in self._stacked
        ]
        return Pipeline(roles, moved, parsed, stacked, self._batch_size(moved))

    def _batch_size(self, moved: dict[Ref, Ref]) -> int | None:
        ends = {self._graph[ref] for ref in moved if self._graph[ref].op == "IteratorGetNext"}
        sizes = {shape[0] for node in ends for shape in node.get("output_shapes", ()) if shape}
        return sizes.pop() if len(sizes) == 1 else None

    def _replace_iterator(self) -> dict[Ref, Ref]:
        graph = self._graph
        ends = [n for n in graph if n.op == "IteratorGetNext" and graph.readers(n.name)]
        if not ends:
            return {}
        iterator = graph[self._source(ends[0].inputs[0])]
        datasets = [n.inputs[0] for n in graph.readers(iterator.name) if n.op == "MakeIterator"]
        if iterator.op == "OneShotIterator":
            datasets = self._call(iterator, "dataset_factory", [])
        if len(ends) > 1 or len(datasets) != 1:
            raise GraphError("It does not read from exactly one dataset.")
        element = self._element(datasets[0], 0)
        if self._source_op.startswith("Filter"):
            raise GraphError("Its pipeline filters the records.")
        if not self._is_batched and self._source_op.startswith("TFRecord"):
            raise GraphError("Its pipeline makes no batches.")
        moved = {Ref(ends[0].name, port): self._source(ref) for port, ref in enumerate(element)}
        for node in graph.readers(ends[0].name):
            if node.op == "DeserializeSparse" and (parts := self._parts(moved[node.inputs[0]]))[1:]:
                moved.update((Ref(node.name, port), ref) for port, ref in enumerate(parts))
        return moved

    def _element(self, dataset: Ref, depth: int) -> list[Ref]:
        """The tensors of one element of a dataset."""
        if depth > _LONGEST:
            raise GraphError("Its pipeline has no beginning.")
        node = self._nodes[self._source(dataset).node]
        captured = node.inputs[1 : 1 + len(node.get("Targuments", ()))]
        if node.op in _NESTING:  # whose function turns a file's name into a dataset
            count = self._arguments(node) - len(captured)
            names = [self._new("Placeholder") for _ in range(count)]
            return self._element(self._call(node, "f", [*names, *captured])[0], depth + 1)
        changes = _MAPS | _BATCHES | _PADDED_BATCHES | _MAPS_AND_BATCHES | _PARSING
        if node.op not in changes | _UNCHANGED:
            self._records, self._source_op = [self._new("Placeholder")], node.op
            return self._records
        element = self._element(node.inputs[0], depth + 1)
        if len(element) != 1 and node.op in _PARSING:
            raise GraphError(f"{node!r} is not given records.")
        if node.op in _PARSING:
            return self._parse(node, element[0])
        if node.op in _MAPS | _MAPS_AND_BATCHES:
            if len(element) + len(captured) != self._arguments(node):
                raise GraphError(f"Its pipeline parses no Examples after {self._source_op}.")
            element = self._call(node, "f", [*element, *captured])
        return element if node.op in _MAPS | _UNCHANGED else self._batch(node, element)

    def _parse(self, dataset: Node, records: Ref) -> list[Ref]:
        """Such a dataset gives its features in the order of their keys."""
        parser = self._new(dataset.op, records, *dataset.inputs[1:], like=dataset).node
        sparse, dense = dataset.get("sparse_keys", ()), dataset.get("dense_keys", ())
        if dataset.get("ragged_keys"):
            raise GraphError("Its pipeline has ragged features.")
        tensors = {key: Ref(parser, 3 * len(sparse) + at) for at, key in enumerate(dense)}
        for at, key in enumerate(sparse):
            parts = (Ref(parser, at + part * len(sparse)) for part in range(3))
            tensors[key] = self._new("SerializeSparse", *parts)
        return [tensors[key] for key in sorted(tensors)]

    def _batch(self, dataset: Node, element: list[Ref]) -> list[Ref]:
        if self._is_batched:
            raise GraphError("Its pipeline makes batches of batches.")
        self._is_batched, batch, count = True, [], len(element)
        for at, parts in enumerate(map(self._parts, element)):
            is_padded = dataset.op in _PADDED_BATCHES
            if parts != self._records and (is_padded or not self._is_as_parsed(parts)):
                padding = dataset.inputs[2 + at : 2 + 2 * count : count] if is_padded else []
                self._stacked.append((parts, [self._new("Placeholder") for _ in parts], padding))
                parts = self._stacked[-1][1]
            batch.append(self._new("SerializeSparse", *parts) if parts[1:] else parts[0])
        return batch

    def _is_as_parsed(self, parts: list[Ref]) -> bool:
        """Whether parsing a whole batch gives what stacking these tensors of each example would."""
        parser = self._nodes[parts[0].node]
        if {ref.node for ref in parts} != {parser.name} or not self._takes_one(parser):
            return False
        sparse, shapes = len(parser.get("sparse_types")), parser.get("dense_shapes")
        if parts[1:]:
            return [ref.port for ref in parts] == list(range(parts[0].port, 3 * sparse, sparse))
        at = parts[0].port - 3 * sparse
        return 0 <= at < len(shapes) and None not in shapes[at]

    def _takes_one(self, parser: Node) -> bool:
        if parser.op != "ParseExampleV2":
            return parser.op == "ParseSingleExample"
        is_early = parser.name not in self._after_batches
        return is_early and self._source(parser.inputs[0]) in self._records

    def _takes_records(self, parser: Node, moved: dict[Ref, Ref]) -> bool:
        ref = moved.get(ref := self._source(parser.inputs[0]), ref)
        if (node := self._nodes[ref.node]).op in ("ExpandDims", "Reshape"):  # of a single record
            ref = self._source(node.inputs[0])
        is_fed = (
            self._nodes[ref.node].op.startswith("Placeholder") and ref.node in self._graph.nodes
        )
        return is_fed or ref in self._records

    def _rewritten(self, moved: dict[Ref, Ref]) -> Roles:
        meta = MetaGraphDef()
        meta.graph_def.versions.CopyFrom(self._graph.proto.versions)
        for key, collection in self._meta.collection_def.items():
            meta.collection_def[key].CopyFrom(collection)
        replaced = {ref.node for ref in moved}
        for node in self._nodes.values():
            (copy := meta.graph_def.node.add()).CopyFrom(node.proto)
            inputs = [moved.get(ref, ref) for ref in node.inputs]
            if node.name not in self._graph.nodes:  # a function's outputs wait for all its work
                inputs = list(map(self._source, node.inputs))
            waits = (f"^{name}" for name in node.controls if name not in replaced)
            copy.input[:] = [*map(str, inputs), *waits]
        return Roles(meta)

    def _parts(self, ref: Ref) -> list[Ref]:
        """The three tensors of a sparse component of an element, or else the only one."""
        node = self._nodes[(ref := self._source(ref)).node]
        return list(map(self._source, node.inputs)) if node.op == "SerializeSparse" else [ref]

    def _source(self, ref: Ref) -> Ref:
        """The tensor whose value `ref` only passes on."""
        for _ in self._nodes:
            node = self._nodes[ref.node]
            before = self._nodes[node.inputs[0].node] if node.inputs else node
            if node.op == "Identity" and before.op != "Switch":
                ref = node.inputs[0]
            elif node.op == "Pack" and before.op == "Unpack" and _undoes(node, before):
                ref = before.inputs[0]
            elif node.op == "DeserializeSparse" and (parts := self._serialized(node.inputs[0])):
                ref = parts[ref.port]
            else:
                break
        return ref

    def _serialized(self, ref: Ref) -> list[Ref]:
        for _ in self._nodes:
            if (node := self._nodes[ref.node]).op != "Identity":
                return node.inputs if node.op == "SerializeSparse" else []
            ref = node.inputs[0]
        return []

    def _arguments(self, node: Node) -> int:
        functions = self._meta.graph_def.library.function
        signatures = {each.signature.name: each.signature for each in functions}
        return len(signatures[node.get("f")].input_arg)

    def _call(self, node: Node, attribute: str, inputs: Iterable[Ref]) -> list[Ref]:
        function, given = node.proto.attr[attribute].func, list(map(str, inputs))
        nodes, results = inlined_call(self._meta, self._name(), function, given)
        self._nodes.update((each.name, Node(each)) for each in nodes)
        self._after_batches.update(each.name for each in nodes if self._is_batched)
        return list(map(Ref.parse, results))

    def _new(self, op: str, *inputs: Ref, like: Node | None = None) -> Ref:
        attributes = like.proto.attr if like else None
        proto = NodeDef(name=self._name(), op=op, input=map(str, inputs), attr=attributes)
        self._nodes[proto.name] = Node(proto)
        return Ref(proto.name)

    def _name(self) -> str:
        return f"_pipeline_{next(self._numbers)}"


def _undoes(pack: Node, unpack: Node) -> bool:
    """As when a function only tells TensorFlow the rank of a sparse tensor's shape."""
    every = [Ref(unpack.name, port) for port in range(len(pack.inputs))]
    is_whole = pack.inputs == every and unpack.get("num") == len(every)
    return is_whole and pack.get("axis", 0) == unpack.get("axis", 0)


def _features(parser: Node, evaluate: Callable[[Ref], Any]) -> list[Feature]:
    sparse, dense = parser.get("sparse_types"), parser.get("Tdense")
    defaults = [evaluate(ref) for ref in parser.inputs[len(parser.inputs) - len(dense) :]]
    keys: list[Any] = [parser.get("sparse_keys"), parser.get("dense_keys"), ()]
    if parser.op == "ParseExample":
        both = [evaluate(ref).item() for ref in parser.inputs[2 : 2 + len(sparse) + len(dense)]]
        keys = [both[: len(sparse)], both[len(sparse) :], ()]
    elif parser.op == "ParseExampleV2":
        keys = [items_of(evaluate(ref)) for ref in parser.inputs[2:5]]
    ragged = (parser.get(name, ()) for name in ("ragged_value_types", "ragged_split_types"))
    return features_of(keys, defaults, sparse, dense, parser.get("dense_shapes"), *ragged)
