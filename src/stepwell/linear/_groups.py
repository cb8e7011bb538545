"""Checks TensorFlow's groups of features, and joins them into one matrix and one weight vector."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._jit import compiled, inlined
from stepwell.linear import _inputs, _losses
from stepwell.linear._minibatch import Minibatch
from stepwell.linear._rows import Integers, Vector, compress, frozen, make_rows, squared_norms


class Groups:
    """The dense groups' columns come first, then the sparse groups'. Names are TensorFlow's."""

    def __init__(self, dense_weights: Sequence[Any], sparse_weights: Sequence[Any]) -> None:
        kinds = dict(dense_weights=dense_weights, sparse_weights=sparse_weights)
        parts = [
            _inputs.vector(f"{name}[{group}]", weights)
            for name, given in kinds.items()
            for group, weights in enumerate(_listed(name, given))
        ]
        if not parts:
            raise ValueError("dense_weights or sparse_weights must hold a group, got neither")
        self.sums = np.concatenate(parts)
        self._dense = len(dense_weights)
        self._sizes = [len(part) for part in parts]
        self._offsets = np.cumsum([0, *self._sizes])

    def split(self, joined: Vector) -> tuple[list[Vector], list[Vector]]:
        """The dense and the sparse groups of a vector that is laid out as `sums`."""
        parts = np.split(joined, self._offsets[1:-1])
        return parts[: self._dense], parts[self._dense :]

    def minibatch(
        self,
        loss: int,
        example_labels: Any,
        example_weights: Any,
        dense_features: Sequence[Any],
        sparse_example_indices: Sequence[Any],
        sparse_feature_indices: Sequence[Any],
        sparse_feature_values: Sequence[Any],
        sparse_indices: Sequence[Any],
    ) -> Minibatch:
        weights = _inputs.vector("example_weights", example_weights)
        _inputs.require("example_weights", weights, weights >= 0, ">= 0")
        count = len(weights)
        labels = _labels(loss, _inputs.vector("example_labels", example_labels, count))

        groups = len(self._sizes) - self._dense
        for name, given in dict(
            sparse_example_indices=sparse_example_indices,
            sparse_feature_indices=sparse_feature_indices,
            sparse_indices=sparse_indices,
        ).items():
            if len(_listed(name, given)) != groups:
                raise ValueError(
                    f"{name} must have {groups} groups, as sparse_weights has, got {len(given)}"
                )
        if len(_listed("sparse_feature_values", sparse_feature_values)) > groups:
            raise ValueError(
                f"sparse_feature_values must have at most {groups} groups, as sparse_weights has, "
                f"got {len(sparse_feature_values)}"
            )
        triples = []
        for group in range(groups):
            examples = _examples(group, sparse_example_indices[group], count)
            columns = self._columns(group, sparse_feature_indices[group], sparse_indices[group])
            values = np.ones(len(examples), np.float32)
            if group < len(sparse_feature_values):
                name = f"sparse_feature_values[{group}]"
                values = _inputs.array(name, sparse_feature_values[group], 1)
            if not len(examples) == len(columns) == len(values):
                raise ValueError(
                    f"Sparse group {group} must have as many example indices, feature indices and "
                    f"values, got {len(examples)}, {len(columns)} and {len(values)}"
                )
            triples.append((examples, columns, values))

        dense = self._dense_block(dense_features, count)
        rows = make_rows(dense, *compress(count, triples, np.float32))
        norms, repeat = squared_norms(rows, len(self.sums))
        _inputs.require_finite("dense_features and sparse_feature_values", norms)
        if repeat >= 0:
            group = int(self._offsets.searchsorted(rows.columns[repeat], "right")) - 1 - self._dense
            raise ValueError(
                f"sparse_feature_indices[{group}] must name a feature once for an example, "
                f"but repeats one for example {rows.starts.searchsorted(repeat, 'right') - 1}"
            )
        return Minibatch(rows, norms, labels, weights)

    def _dense_block(self, dense_features: Sequence[Any], count: int) -> NDArray[np.float32]:
        if len(_listed("dense_features", dense_features)) != self._dense:
            raise ValueError(
                f"dense_features must have {self._dense} groups, as dense_weights has, "
                f"got {len(dense_features)}"
            )
        blocks = []
        for group, given in enumerate(dense_features):
            block = _inputs.array(f"dense_features[{group}]", given, 2)
            if block.shape != (count, self._sizes[group]):
                raise ValueError(
                    f"dense_features[{group}] must have shape {(count, self._sizes[group])}, a row "
                    f"per example and a column per weight, got {block.shape}"
                )
            blocks.append(block.astype(np.float32, copy=False))
        return blocks[0] if len(blocks) == 1 else np.hstack([np.empty((count, 0), "f"), *blocks])

    def _columns(self, group: int, features: Any, known: Any) -> NDArray[Any]:
        """Where each feature's weight is. Of a repeated index the last counts, as in TensorFlow."""
        name = f"sparse_feature_indices[{group}]"
        features = frozen(_inputs.integers(name, features), np.int64)
        known = frozen(_inputs.integers(f"sparse_indices[{group}]", known), np.int64)
        size, offset = self._sizes[self._dense + group], self._offsets[self._dense + group]
        if len(known) > size:
            raise ValueError(
                f"sparse_indices[{group}] must have at most {size} values, one per weight in "
                f"sparse_weights[{group}], got {len(known)}"
            )
        places = np.empty(len(features), np.uint32)
        bits = (2 * len(known) + 1).bit_length()  # the hash table is at most half full
        missing = _find(known, features, np.full(1 << bits, -1, np.int64), bits, offset, places)
        if missing >= 0:
            raise ValueError(
                f"{name} must be among sparse_indices[{group}], "
                f"got {features[missing]} at position {missing}"
            )
        return places


def _listed(name: str, groups: Any) -> Sequence[Any]:
    if not isinstance(groups, list | tuple):
        raise TypeError(
            f"{name} must be a list with an entry per group, got {type(groups).__name__}"
        )
    return groups


def _examples(group: int, given: Any, count: int) -> NDArray[np.int64]:
    name = f"sparse_example_indices[{group}]"
    examples = _inputs.indices(name, given, count).astype(np.int64, copy=False)
    _inputs.require(name, examples, np.append(True, examples[1:] >= examples[:-1]), "sorted")
    return examples


def _labels(loss: int, labels: Vector) -> Vector:
    if loss == _losses.POISSON:
        _inputs.require("example_labels", labels, labels >= 0, ">= 0 for poisson_loss")
    if loss not in _losses.CLASSIFIERS:
        return labels
    allowed = f"0 or 1 for {_losses.NAMES[loss]}_loss"
    _inputs.require("example_labels", labels, (labels == 0) | (labels == 1), allowed)
    return 2 * labels - 1


@compiled
def _find(
    known: Integers, wanted: Integers, table: Integers, bits: int, offset: int, places: Any
) -> int:
    """Fill in the places. Returns the position of the first index that is not known, or -1."""
    for place in range(len(known)):
        table[_slot(known, table, bits, known[place])] = place
    for position in range(len(wanted)):
        place = table[_slot(known, table, bits, wanted[position])]
        if place < 0:
            return position
        places[position] = offset + place
    return -1


@inlined
def _slot(known: Integers, table: Integers, bits: int, index: Any) -> Any:
    """An index's place in the table, by Fibonacci hashing and then linear probing."""
    slot = np.int64(np.uint64(index) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits))
    while table[slot] >= 0 and known[table[slot]] != index:
        slot = (slot + 1) & (len(table) - 1)
    return slot
