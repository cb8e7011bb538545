"""A part of a graph as a module that takes a batch's features by name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell.data._records._ragged import Ragged
from stepwell.data._records._specs import FixedLen, Spec, VarLen
from stepwell.errors import GraphError
from stepwell.graph._devices import CPU
from stepwell.graph._inputs import Input, prepared
from stepwell.graph._module import GraphModule
from stepwell.graph._nodes import Node, Ref
from stepwell.graph._ops._arrays import Value, as_array, as_value, items_of
from stepwell.graph._ops.parsing import Feature, Rows
from stepwell.graph._pipeline import Parsed, Pipeline, Stacked
from stepwell.graph._program import Program
from stepwell.graph._subgraph import Subgraph
from stepwell.graph._variables import Variables

_MOST_AXES = 8


def specs_of(pipeline: Pipeline) -> dict[str, Spec]:
    """How a dataset should read each feature. A default is the module's to fill in."""
    specs: dict[str, Spec] = {}
    for feature, _, _ in sorted(pipeline.parsed, key=lambda each: each.feature.key):
        try:
            specs[feature.key] = VarLen(feature.dtype) if feature.key in specs else _spec(feature)
        except (TypeError, ValueError) as error:
            raise GraphError(f"The graph's feature {feature.key!r} is damaged: {error}") from error
    return specs


def _spec(feature: Feature) -> Spec:
    shape: Any = feature.shape
    if feature.layout != "dense" or not all(shape):
        return VarLen(feature.dtype)
    default = [] if feature.default is None else items_of(feature.default)
    return FixedLen(feature.dtype, shape, default=default or None)


class FeatureModule(GraphModule):
    """Takes `names`, of which `tensors` are the graph's own and the rest are features."""

    def __init__(
        self,
        pipeline: Pipeline,
        variables: Variables,
        names: Sequence[str],
        tensors: dict[str, Ref],
        outputs: Sequence[tuple[str, Ref]],
        fixed: Callable[[str], Any],
    ) -> None:
        roles, moved = pipeline.roles, pipeline.moved
        tensors = {name: moved.get(ref, ref) for name, ref in tensors.items()}
        outputs = [(name, moved.get(ref, ref)) for name, ref in outputs]
        ports = [ref for each in pipeline.parsed for ref in each.ports]
        cuts = [*tensors.values(), *ports, *(r for each in pipeline.stacked for r in each.batch)]
        whole = _read(pipeline, [ref for _, ref in outputs], cuts)
        stacked = [each for each in pipeline.stacked if whole.intersection(each.batch)]
        single = _read(pipeline, _each_example(stacked), ports)
        parsed = [each for each in pipeline.parsed if whole.intersection(each.ports)]
        by_example = [each for each in pipeline.parsed if single.intersection(each.ports)]
        if lacking := {each.feature.key for each in parsed + by_example} - set(names):
            raise GraphError(
                f"The outputs need the features {', '.join(map(repr, sorted(lacking)))}: add to "
                "the inputs. `run.features` has them all."
            )
        fed = [*tensors.values(), *(ref for each in parsed for ref in each.ports)]
        fed += [ref for each in stacked for ref in each.batch]
        super().__init__(roles, variables, {str(ref): ref for ref in fed}, outputs, fixed)
        self._tensors, self._parsed = tensors, parsed
        self._stacker = _Stacker(pipeline, by_example, stacked, fixed) if stacked else None
        nodes = self._part(True, fed)[0].nodes.values()
        size = pipeline.batch_size
        self._batch_size = size if size and any(_may_hold(node, size) for node in nodes) else None
        self._features = {each.feature.key: each.feature for each in parsed + by_example}
        self._take(names, [n for n in names if n not in self._features and self._may_lack(n)])

    def _may_lack(self, name: str) -> bool:
        return name not in self._tensors or self._fed[self._tensors[name]].optional

    def _feed(self, values: Sequence[Any]) -> dict[Ref, Any]:
        named = dict(zip(self.inputs, values, strict=True))
        rows = {key: _rows(named[key], feature) for key, feature in self._features.items()}
        if len(found := {len(each.counts) for each in rows.values()}) > 1:
            sizes = {key: len(each.counts) for key, each in rows.items()}
            raise ValueError(f"The features must have equally many examples, got {sizes}")
        if self._batch_size and found - {self._batch_size}:
            raise ValueError(
                f"This batch has {found.pop()} examples, but the graph was built for exactly "
                f"{self._batch_size}, as its pipeline dropped the remainder. Read the records "
                f"with batch_size={self._batch_size} and drop_last=True."
            )
        given = {ref: named[name] for name, ref in self._tensors.items() if named[name] is not None}
        fed = self._prepared(given)
        made = {
            ref: value
            for feature, ports, _ in self._parsed
            for ref, value in zip(ports, feature.laid_out(rows[feature.key]), strict=True)
        }
        made |= self._stacker(rows) if self._stacker else {}
        device, floats = self._variables.placement()
        if (device, floats) != (CPU, torch.float32):
            made = {ref: _placed(value, device, floats) for ref, value in made.items()}
        return fed | made

    def _takes_tensors(self) -> bool:
        return False


class _Stacker:
    """Runs what a pipeline does to each example before it makes a batch of them."""

    def __init__(
        self,
        pipeline: Pipeline,
        parsed: list[Parsed],
        stacked: list[Stacked],
        fixed: Callable[[str], Any],
    ) -> None:
        self._roles, self._parsed, self._stacked = pipeline.roles, parsed, stacked
        self._program = self._plan()
        self._variables = list(map(fixed, self._program.variables))

    def __call__(self, rows: dict[str, Rows]) -> dict[Ref, Value]:
        results = []
        for example in zip(*(rows[each.feature.key].split() for each in self._parsed), strict=True):
            fed = [
                value
                for (feature, _, of_one), own in zip(self._parsed, example, strict=True)
                for value in feature.laid_out(own, batched=not of_one)
            ]
            results.append(map(as_array, self._program(fed, self._variables)[0]))
        if not results:
            raise ValueError("This graph's pipeline cannot make a batch of no examples")
        columns = zip(*results, strict=True)
        made: dict[Ref, Value] = {}
        for example, batch, padding in self._stacked:
            parts = [next(columns) for _ in example]
            arrays = _stack_sparse(*parts) if parts[1:] else [_stack(parts[0], padding)]
            made.update(zip(batch, map(as_value, arrays), strict=True))
        return made

    def _plan(self) -> Program:
        wanted, fed = _each_example(self._stacked), [r for p in self._parsed for r in p.ports]
        return Program(Subgraph(self._roles, wanted, fed), wanted)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_program": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._program = self._plan()


def _each_example(stacked: Iterable[Stacked]) -> list[Ref]:
    return [ref for each in stacked for ref in each.example]


def _read(pipeline: Pipeline, wanted: list[Ref], cuts: Collection[Ref]) -> set[Ref]:
    """The tensors that computing these reads, short of the cuts."""
    nodes = Subgraph(pipeline.roles, wanted, cuts).nodes.values()
    return {*wanted, *(ref for node in nodes for ref in node.inputs)}


def _may_hold(node: Node, batch_size: int) -> bool:
    """TensorFlow makes constants of the sizes that it knows, such as a mean loss's divisor."""
    if node.op != "Const" or not isinstance(value := node.get("value"), Tensor):
        return False
    numbers = items_of(value) if value.numel() <= _MOST_AXES and not value.is_complex() else []
    return any(each > 0 and each % batch_size == 0 for each in [*value.shape[:1], *numbers])


def _rows(value: Any, feature: Feature) -> Rows:
    """A feature as `TFRecordDataset` gives it, or as a list with the values of each example."""
    if isinstance(value, Ragged):
        values, starts = _array(value.values, feature).reshape(-1), as_array(value.offsets)
        bounds = np.concatenate([starts, [len(values)]])
        counts = bounds[1:] - starts
        if bounds[0] or counts.min(initial=0) < 0:
            raise ValueError(f"The offsets of {feature.key!r} do not rise from 0 to its length")
        return Rows(values, counts)
    if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple):
        counts = np.fromiter(map(len, value), np.int64, len(value))
        items = _array([x for row in value for x in row], feature)
        return Rows(items.reshape(-1), counts * (items.size // max(len(items), 1)))
    array = _array(value, feature)
    if not array.ndim:
        raise ValueError(f"The feature {feature.key!r} needs values for each example of a batch")
    return Rows(array.reshape(-1), np.full(len(array), array.size // max(len(array), 1)))


def _array(value: Any, feature: Feature) -> NDArray[Any]:
    if not isinstance(value, Tensor) or value.dtype != feature.dtype:
        wanted = Input(feature.key, feature.dtype, None, optional=False)
        value = prepared(value, wanted, CPU, torch.float32)
    return as_array(value)


def _placed(value: Value, device: torch.device, floats: torch.dtype) -> Value:
    if not isinstance(value, Tensor):
        return value
    return value.to(device, floats if value.dtype == torch.float32 else None)


def _stack(examples: Sequence[NDArray[Any]], padding: tuple[Any, Any] | None) -> NDArray[Any]:
    shapes = np.array([each.shape for each in examples], np.int64)
    least, value = map(as_array, padding) if padding else (shapes[0], 0)
    if (shapes > np.where(least < 0, shapes, least)).any() or not (
        padding or (shapes == least).all()
    ):
        found = sorted(set(map(tuple, shapes.tolist())))
        raise ValueError(f"The graph's pipeline cannot make one batch of the shapes {found[:5]}")
    batch = np.empty((len(examples), *np.maximum(shapes.max(0), least)), examples[0].dtype)
    batch[...] = value
    for at, each in enumerate(examples):
        batch[at : at + 1, *(slice(size) for size in each.shape)] = each
    return batch


def _stack_sparse(*parts: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    indices, values, shapes = parts
    examples = np.arange(len(values)).repeat(list(map(len, values)))
    return [
        np.column_stack([examples, np.concatenate(indices)]),
        np.concatenate(values),
        np.append(len(shapes), np.max(shapes, 0)),
    ]
