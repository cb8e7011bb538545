"""What a TensorFlow 2 SavedModel says only in its graph of objects.

That is which variables train, which function stands in for another in training, and what each
custom gradient is. An object is known by its number, which the checkpoint's graph shares.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from stepwell.formats.protos.trackable import TrackableObjectGraph


class TrainingFunction(NamedTuple):
    """A function's twin for training. Each takes the same arguments, and then its own objects."""

    name: str
    replaced_objects: list[int]
    # Where the two arrange their results differently: the twin's own trace for inference.
    guide: str | None = None


class GradientFunction(NamedTuple):
    """It takes a gradient for each output of an IdentityN, and then `objects`."""

    name: str
    objects: list[int]
    differentiated: list[int]  # the inputs of the IdentityN that its results are for


class SavedObjects:
    """Empty for any other kind of graph."""

    def __init__(self, meta: Any) -> None:
        self._meta, self._concrete = meta, meta.object_graph_def.concrete_functions
        self.objects = dict(enumerate(meta.object_graph_def.nodes))
        self._library = {each.signature.name: each for each in meta.graph_def.library.function}
        self._calls = {
            node.name: node for node in meta.graph_def.node if self.objects and "f" in node.attr
        }
        self._keys = dict(self._checkpoint_keys())
        self._served = dict(self._bound_by_signatures())
        restored = dict(self._restored())
        self.nodes: dict[int, str] = {  # the graph's node for each object that has one
            **{n: restored[key] for n, key in self._keys.items() if key in restored},
            **{n: o.constant.operation for n, o in self.objects.items() if o.HasField("constant")},
            **self._served,
        }

    def trainable(self) -> set[str]:
        """Keras 2 leaves a frozen layer's variables trainable, and only drops them from lists."""
        found = {number for number, each in self.objects.items() if each.variable.trainable}
        for children in map(self._children, self.objects):
            if {"variables", "trainable_variables"} <= children.keys():
                frozen = set(self._children(children["variables"]).values())
                found -= frozen - set(self._children(children["trainable_variables"]).values())
        return {self.nodes[number] for number in found & self.nodes.keys()} - self.slots()

    def slots(self) -> set[str]:
        """The optimizer's variables."""
        return {
            self.nodes[number]
            for number, key in self._keys.items()
            if number in self.nodes and number not in self._served
            if key.startswith("optimizer/") or "/.OPTIMIZER_SLOT/" in key
        }

    def bound(self, function: str) -> list[int]:
        """The objects that a function takes after its arguments."""
        return list(self._concrete[function].bound_inputs)

    def gradient(self, kind: str) -> GradientFunction | None:
        """The saved gradient of nodes with this `_gradient_op_type`."""
        for each in self._meta.graph_def.library.registered_gradients:
            if each.registered_op_type == kind and each.gradient_func in self._concrete:
                function = self._concrete[each.gradient_func]
                results = _plain(function.output_signature)
                results = results if isinstance(results, list) else [results]
                places = [place for place, result in enumerate(results) if result is not None]
                return GradientFunction(each.gradient_func, list(function.bound_inputs), places)
        return None

    @functools.cached_property
    def training_functions(self) -> dict[str, TrainingFunction]:
        """By the name of a function that was traced for inference."""
        found = {}
        for number in self.objects:
            for inference, training in self._pairs(number):
                for name in self._copies(inference):
                    found[name] = TrainingFunction(training, self.bound(inference))
        # Keras traces its model once more for the signature.
        for children in map(self._children, self.objects):
            traces = self._traces(children.get("_default_save_signature"))
            pairs = list(self._pairs(children.get("__call__")))
            for served, (inference, training) in ((s, pair) for s in traces for pair in pairs):
                if self._arguments(served)[0][:1] == self._arguments(inference)[0][:1]:
                    results = (self._concrete[n].output_signature for n in (served, inference))
                    guide = None if operator.eq(*map(_plain, results)) else inference
                    found[served] = TrainingFunction(training, self.bound(served), guide)
        return found

    def _pairs(self, number: int | None) -> Iterator[tuple[str, str]]:
        """A function's traces whose arguments differ only in `training`."""
        if number not in self.objects or not (traces := self._traces(number)):
            return
        specification = self.objects[number].function.function_spec
        names = _plain(specification.fullargspec)
        names = names.get("args") if isinstance(names, dict) else None
        names = names[specification.is_method :] if isinstance(names, list) else []
        by_mode: dict[bool, dict[str, str]] = {False: {}, True: {}}
        for name in traces:
            positional, named = self._arguments(name)
            given = {**dict(zip(map(str, names), positional, strict=False)), **named}
            if isinstance(mode := given.pop("training", None), bool):
                by_mode[mode][name] = repr((sorted(given.items()), positional[len(names) :]))
        twins = {arguments: name for name, arguments in by_mode[True].items()}
        yield from ((name, twins[each]) for name, each in by_mode[False].items() if each in twins)

    def _copies(self, name: str) -> list[str]:
        """A function and its other traces with the same body, which the objects do not list."""
        kin = self._by_stem.get(_stem(name), ())
        same = (n for n in kin if n not in self._concrete and self._body(n) == self._body(name))
        return [name, *same]

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self._library:
            found.setdefault(_stem(name), []).append(name)
        return found

    def _body(self, name: str) -> list[tuple[Any, ...]]:
        return [
            (node.name, node.op, list(node.input), node.attr.get("value"))
            for node in self._library[name].node_def
        ]

    def _traces(self, number: int | None) -> list[str]:
        if number not in self.objects:
            return []
        found = self.objects[number]
        names = [
            *found.function.concrete_functions,
            found.bare_concrete_function.concrete_function_name,
        ]
        return [name for name in names if name in self._concrete and name in self._library]

    def _arguments(self, name: str) -> tuple[list[Any], dict[str, Any]]:
        match _plain(self._concrete[name].canonicalized_input_signature):
            case [list(positional), dict(named)]:
                return positional, named
        return [], {}

    def _children(self, number: int) -> dict[str, int]:
        children = self.objects[number].children if number in self.objects else ()
        return {child.local_name: child.node_id for child in children}

    def _bound_by_signatures(self) -> Iterator[tuple[int, str]]:
        for node in self._calls.values():
            if (name := node.attr["f"].func.name) in self._concrete:
                inputs = [each for each in node.input if not each.startswith("^")]
                yield from zip(reversed(self.bound(name)), reversed(inputs), strict=False)

    def _checkpoint_keys(self) -> Iterator[tuple[int, str]]:
        """Each variable's key. The graph hands the checkpoint's graph of objects to its saver."""
        saver = self._calls.get(self._meta.saver_def.save_tensor_name.partition(":")[0])
        given = set(saver.input if saver else ())
        for node in self._meta.graph_def.node:
            if node.name in given and node.op == "Const" and "value" in node.attr:
                for encoded in node.attr["value"].tensor.string_val[:1]:
                    with contextlib.suppress(DecodeError):
                        for number, each in enumerate(
                            TrackableObjectGraph.FromString(encoded).nodes
                        ):
                            yield from ((number, a.checkpoint_key) for a in each.attributes[:1])

    def _restored(self) -> Iterator[tuple[str, str]]:
        """The variable that the saver restores from each key."""
        call = self._calls.get(self._meta.saver_def.restore_op_name)
        if call is None or (function := self._library.get(call.attr["f"].func.name)) is None:
            return
        given = dict(zip((a.name for a in function.signature.input_arg), call.input, strict=False))
        nodes = {node.name: node for node in function.node_def}
        for node in function.node_def:
            with contextlib.suppress(LookupError, ValueError):  # it restores something else
                variable, value = given[node.input[0]], nodes[node.input[1].partition(":")[0]]
                reader, _, index = value.input[0].split(":")
                keys = nodes[nodes[reader].input[1].partition(":")[0]].attr.get("value")
                if keys is not None:
                    yield keys.tensor.string_val[int(index)].decode(), variable


def _stem(function: str) -> str:
    return function.rstrip("0123456789")


def _plain(value: Any) -> Any:
    """A StructuredValue in Python's types. A tensor is its dtype and shape, as bytes."""
    match kind := value.WhichOneof("kind"):
        case "list_value" | "tuple_value":
            return list(map(_plain, getattr(value, kind).values))
        case "dict_value":
            return {key: _plain(each) for key, each in sorted(value.dict_value.fields.items())}
        case "named_tuple_value":
            return {pair.key: _plain(pair.value) for pair in value.named_tuple_value.values}
        case "tensor_spec_value":
            spec = value.tensor_spec_value
            return b"%d %b" % (spec.dtype, spec.shape.SerializeToString())
        case "none_value":
            return None
    return getattr(value, kind) if kind else ...  # of a kind that is not declared
