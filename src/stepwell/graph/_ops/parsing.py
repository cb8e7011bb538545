"""Parses Examples with the parser of `stepwell.data`, and lays their features out for a graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stepwell.data._records._specs import VarLen
from stepwell.graph._attributes import Shape
from stepwell.graph._ops._arrays import (
    Ints,
    Strings,
    Value,
    as_array,
    as_value,
    items_of,
    row_splits,
    sparse_layout,
    strings,
)
from stepwell.graph._ops.table import op

DType = torch.dtype | str
_Types = tuple[DType, ...]


class Rows(NamedTuple):
    """One feature of some examples: all values end to end, and how many each example has."""

    values: NDArray[Any]
    counts: Ints

    def split(self) -> list[Rows]:
        """Those of each example."""
        ends = self.counts.cumsum().tolist()
        spans = enumerate(zip([0, *ends], ends, strict=False))
        return [
            Rows(self.values[start:end], self.counts[at : at + 1]) for at, (start, end) in spans
        ]


class Feature(NamedTuple):
    """How a graph wants a feature. A dense one whose first size is None is padded."""

    key: str
    dtype: DType
    layout: Literal["sparse", "dense", "ragged"]
    shape: Shape = None
    default: Value | None = None
    splits: DType = torch.int64

    def laid_out(self, rows: Rows, *, batched: bool = True) -> list[Value]:
        """The feature's one, two or three tensors. If not `batched`, those of the only example."""
        if self.layout == "ragged":
            assert isinstance(self.splits, torch.dtype)
            return [as_value(rows.values), row_splits(rows.counts, self.splits)]
        if self.layout == "dense":
            dense = self._dense(rows)
            return [as_value(dense if batched else dense[0, ...])]
        indices, shape = sparse_layout(rows.counts)
        if not batched:
            indices, shape = indices[:, 1:], shape[1:]
        return [indices, as_value(rows.values), shape]

    def _dense(self, rows: Rows) -> NDArray[Any]:
        values, counts = rows
        first, *rest = self.shape or (1,)
        default = np.empty(0) if self.default is None else as_array(self.default).reshape(-1)
        size = math.prod(map(int, rest))  # type: ignore[arg-type]
        if first is None:
            width, fits = counts.max(initial=0), counts % max(size, 1) == 0
            shape: tuple[Any, ...] = width // max(size, 1), *rest
        else:
            width, shape = first * size, self.shape or ()
            if not np.count_nonzero(counts - width):
                return values.reshape(len(counts), *shape)
            fits = (counts == width) | ((counts == 0) & bool(default.size))
        if not fits.all():
            row = int(fits.argmin())
            raise ValueError(
                f"the feature {self.key!r} has {counts[row]} values in example {row}, and the "
                f"graph wants the shape {list(self.shape or ())}"
            )
        if len(values) < len(counts) * width:
            padded = np.empty((len(counts), width), values.dtype)
            padded[...] = default
            padded[np.arange(width) < counts[:, None]] = values
            values = padded
        return values.reshape(len(counts), *shape)


def features_of(
    keys: Sequence[Sequence[Any]],
    defaults: Sequence[Value],
    sparse_types: _Types,
    Tdense: _Types,
    dense_shapes: tuple[Shape, ...],
    ragged_value_types: _Types = (),
    ragged_split_types: _Types = (),
) -> list[Feature]:
    """A parsing op's features, from its attributes and its sparse, dense and ragged keys."""
    sparse, dense, ragged = (
        [k.decode(errors="surrogateescape") if isinstance(k, bytes) else k for k in each]
        for each in keys
    )
    return [
        *(Feature(key, dtype, "sparse") for key, dtype in zip(sparse, sparse_types, strict=True)),
        *(
            Feature(key, dtype, "dense", shape, default)
            for key, dtype, shape, default in zip(
                dense, Tdense, dense_shapes, defaults, strict=True
            )
        ),
        *(
            Feature(key, dtype, "ragged", splits=splits)
            for key, dtype, splits in zip(
                ragged, ragged_value_types, ragged_split_types, strict=True
            )
        ),
    ]


def ports_of(features: Sequence[Feature]) -> list[list[int]]:
    """The outputs of a parsing op that hold each feature's tensors."""
    ports: list[list[int]] = [[] for _ in features]
    order = [
        own
        for layout in ("sparse", "sparse", "sparse", "dense", "ragged", "ragged")
        for own, feature in zip(ports, features, strict=True)
        if feature.layout == layout
    ]
    for port, own in enumerate(order):
        own.append(port)
    return ports


def _parse(serialized: Strings, features: list[Feature]) -> list[Value]:
    if serialized.ndim > 1:
        raise ValueError(f"the records must be a vector, not of shape {list(serialized.shape)}")
    parser = _parser(tuple((each.key, each.dtype) for each in features))
    batch = parser.parse(items_of(serialized) or [b""])  # the parser makes no empty batch
    outputs: dict[int, Value] = {}
    for (values, starts), feature, ports in zip(
        batch.values(), features, ports_of(features), strict=True
    ):
        values = strings(values, [len(values)]) if isinstance(values, list) else values.numpy()
        rows = Rows(values, np.diff(starts.numpy(), append=len(values))[: serialized.size])
        outputs.update(
            zip(ports, feature.laid_out(rows, batched=serialized.ndim == 1), strict=True)
        )
    return [outputs[port] for port in range(len(outputs))]


@functools.lru_cache(64)
def _parser(wanted: tuple[tuple[str, DType], ...]) -> Any:
    from stepwell.data._records._parser import Parser, Schema  # which imports Numba

    specs: dict[str, Any] = {}
    for key, dtype in wanted:  # two features may read one key
        specs[key + " " * sum(each.key == key for each in specs.values())] = VarLen(dtype, key=key)
    return Parser(Schema(specs, inferred=set(), complete=False, max_nesting=100), ())


@op("ParseExample")
def parse(
    serialized: Strings,
    names: Strings,
    *inputs: Value,
    sparse_types: _Types,
    Tdense: _Types,
    dense_shapes: tuple[Shape, ...],
) -> list[Value]:
    sparse, both = len(sparse_types), len(sparse_types) + len(Tdense)
    keys = [each.item() for each in inputs[:both]]
    given = (keys[:sparse], keys[sparse:], ()), inputs[both:]
    return _parse(serialized, features_of(*given, sparse_types, Tdense, dense_shapes))


@op("ParseExampleV2")
def parse_v2(
    serialized: Strings,
    names: Strings,
    *inputs: Value,
    sparse_types: _Types,
    Tdense: _Types,
    dense_shapes: tuple[Shape, ...],
    ragged_value_types: _Types,
    ragged_split_types: _Types,
) -> list[Value]:
    types = sparse_types, Tdense, dense_shapes, ragged_value_types, ragged_split_types
    return _parse(serialized, features_of([*map(items_of, inputs[:3])], inputs[3:], *types))


@op("ParseSingleExample")
def parse_one(
    serialized: Strings,
    *defaults: Value,
    sparse_keys: tuple[str, ...],
    dense_keys: tuple[str, ...],
    sparse_types: _Types,
    Tdense: _Types,
    dense_shapes: tuple[Shape, ...],
) -> list[Value]:
    given = (sparse_keys, dense_keys, ()), defaults
    return _parse(serialized, features_of(*given, sparse_types, Tdense, dense_shapes))
