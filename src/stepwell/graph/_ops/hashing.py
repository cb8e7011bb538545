"""Hash buckets and crosses, on the compiled loops of `stepwell.data`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell.data._features.hashing import buckets, count_crosses, crossed_buckets, hashes
from stepwell.graph._ops._arrays import (
    Ints,
    Strings,
    Value,
    as_array,
    items_of,
    sparse_layout,
    strings,
)
from stepwell.graph._ops.table import op

_Feature = tuple[Any, Ints]  # the values, and how many of them each row has
_MURMUR, _MURMUR_SEED, _WORD = 0xC6A4A7935BD1E995, 0xDECAFCAFFE, 2**64
_GOLDEN_RATIO = 0x9E3779B97F4A7800 - _WORD


def _count(num_buckets: int) -> int:
    if num_buckets < 1:
        raise ValueError(f"there cannot be {num_buckets} buckets")
    return num_buckets


@op("StringToHashBucketFast")
def farm_bucket(x: Strings, *, num_buckets: int) -> Tensor:
    return torch.from_numpy(buckets(items_of(x), _count(num_buckets)).reshape(x.shape))


@op("StringToHashBucketStrong")
def keyed_bucket(x: Strings, *, num_buckets: int, key: tuple[int, ...]) -> Tensor:
    if len(key) != 2:
        raise ValueError(f"the key must be two numbers, not {len(key)}")
    words = np.array(key, np.int64).view(np.uint64)
    return torch.from_numpy(buckets(items_of(x), _count(num_buckets), words).reshape(x.shape))


@op("StringToHashBucket")
def murmur_bucket(x: Strings, *, num_buckets: int) -> Tensor:
    ids = [_murmur(each) % _count(num_buckets) for each in items_of(x)]
    return torch.from_numpy(np.array(ids, np.int64).reshape(x.shape))


def _murmur(text: bytes) -> int:
    """MurmurHash64A, with which the first releases hashed."""
    state = _MURMUR_SEED ^ len(text) * _MURMUR % _WORD
    for at in range(0, len(text), 8):
        word = int.from_bytes(text[at : at + 8], "little")
        if at + 8 <= len(text):
            word = word * _MURMUR % _WORD
            word = (word ^ word >> 47) * _MURMUR % _WORD
        state = (state ^ word) * _MURMUR % _WORD
    state = (state ^ state >> 47) * _MURMUR % _WORD
    return state ^ state >> 47


@op("SparseCross", "SparseFeatureCross", "SparseFeatureCrossV2")
def cross(
    *inputs: Value, N: int, hashed_output: bool, num_buckets: int, hash_key: int | None = None
) -> tuple[Tensor, Value, Tensor]:
    """Each combination of one value from every feature of a row, hashed or as text."""
    features = _features(inputs, N)
    if not hashed_output:
        return _joined(features, b"_X_")
    if hash_key is None:
        ids, counts = _first_crosses(features, max(num_buckets, 0))
    else:
        ids, counts = crossed_buckets(features, max(num_buckets, 0), hash_key)
    indices, shape = sparse_layout(counts)
    return indices, torch.from_numpy(ids), shape


@op("SparseCrossV2")
def cross_as_text(*inputs: Value, N: int) -> tuple[Tensor, Value, Tensor]:
    return _joined(_features(inputs[:-1], N), *items_of(inputs[-1]))


def _features(inputs: Sequence[Value], sparse: int) -> list[_Feature]:
    """The features, from the indices, values and shapes of the sparse ones, then the dense."""
    arrays = list(map(as_array, inputs))
    found = []
    for indices, values, shape in (arrays[at : 3 * sparse : sparse] for at in range(sparse)):
        if shape.shape != (2,) or indices.shape != (values.size, 2):
            raise ValueError("a sparse feature must be a matrix, with an index for each value")
        found.append((values, np.bincount(indices[:, 0], minlength=shape[0])))
    for values in arrays[3 * sparse :]:
        rows, width = values.shape
        found.append((values, np.full(rows, width, np.int64)))
    if len(heights := {len(counts) for _, counts in found}) != 1:
        raise ValueError(f"the features must have equally many rows, not {sorted(heights)}")
    return [
        (items_of(values) if values.dtype.hasobject else values.astype(np.int64).ravel(), counts)
        for values, counts in found
    ]


def _first_crosses(features: list[_Feature], count: int) -> tuple[Ints, Ints]:
    """As `crossed_buckets`, with the weaker mixing that is the default of tf.contrib's columns."""
    counts = count_crosses([lengths for _, lengths in features])
    rows = np.arange(len(counts)).repeat(counts)
    place, rest = sparse_layout(counts)[0].numpy()[:, 1], counts[rows]  # of a cross in its row
    crosses = np.full(len(rows), _MURMUR_SEED, np.int64)
    for values, lengths in features:
        words = hashes(values).view(np.int64) if isinstance(values, list) else values
        rest = rest // lengths[rows]
        words = words[(lengths.cumsum() - lengths)[rows] + place // rest % lengths[rows]]
        crosses ^= words + _GOLDEN_RATIO + (crosses << 10) + (crosses >> 4)
    return (crosses.view(np.uint64) % np.uint64(count or 2**63 - 1)).view(np.int64), counts


def _joined(features: list[_Feature], separator: bytes) -> tuple[Tensor, Value, Tensor]:
    indices, shape = sparse_layout(count_crosses([counts for _, counts in features]))
    columns = []
    for values, counts in features:
        words = iter(values if isinstance(values, list) else [b"%d" % each for each in values])
        columns.append([list(itertools.islice(words, count)) for count in counts.tolist()])
    crosses = (each for row in zip(*columns, strict=True) for each in itertools.product(*row))
    return indices, strings(map(separator.join, crosses), [len(indices)]), shape
