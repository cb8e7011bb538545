"""Hash buckets and feature crosses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stepwell._arguments import flag, integer
from stepwell.data._features.column import Column, Ints, Values, as_column
from stepwell.data._records._ragged import Ragged

_DEFAULT_HASH_KEY = 0xDECAFCAFFE
_LONGEST_DECIMAL = len(str(-(2**63)))
_MOST_CROSSES = 2**31


def hash_buckets(
    feature: Any,
    num_buckets: int,
    *,
    salt: int | Sequence[int] | None = None,
    mask_value: bytes | str | int | None = None,
    drop_missing: bool = False,
) -> Tensor | Ragged:
    """Hash strings or integers into ids, as TensorFlow's `string_to_hash_bucket_fast` does.

    Args:
        feature: Strings or integers, as a tensor, an array, nested lists or a `Ragged`. Integers
            are hashed as their decimal text.
        num_buckets: The number of ids.
        salt: One integer or two, to hash with SipHash as Keras's `Hashing` then does.
        mask_value: A value that gets id 0, while all others share the rest.
        drop_missing: Whether to leave "" and -1 out of a fixed-length feature, as feature columns
            do. The result is then a `Ragged`.

    Returns:
        The ids in int64, laid out as `feature` is.

    Raises:
        TypeError: If the feature holds floats.

    Example:
        >>> sw.data.hash_buckets(["Hello", "TensorFlow", "2.x"], 3)
        tensor([0, 2, 2])
    """
    count = _below("num_buckets", num_buckets, 2**63, at_least=1)
    column = as_column("feature", feature)
    if flag("drop_missing", drop_missing):
        column = column.without_missing()
    key = None if salt is None else _key(salt)
    if mask_value is None or count == 1:
        return column.like(buckets(column.values, count, key))
    mask = as_column("mask_value", mask_value)
    if mask.shape or (len(column.values) and type(mask.values) is not type(column.values)):
        raise TypeError(f"mask_value must be one value of the feature's type, got {mask_value!r}")
    ids = buckets(column.values, count - 1, key) + 1
    ids[column.equals(mask.values[0])] = 0
    return column.like(ids)


def hash_cross(
    features: Sequence[Any], num_buckets: int, *, hash_key: int | None = None
) -> Tensor | Ragged:
    """Hash each combination of one value from every feature, as `crossed_column` does.

    Args:
        features: A list of features with equally many rows. Their order changes the ids.
        num_buckets: The number of ids. With 0 the hashes are only made to fit in int64.
        hash_key: The key of the hash. None and 0 give TensorFlow's default.

    Returns:
        The ids of each row: a `Ragged` if any feature is one, and otherwise a tensor.

    Raises:
        ValueError: If the features differ in their numbers of rows, or the cross is too large.

    Example:
        >>> ids = sw.data.hash_cross([["Oslo", "Pune"], [7, 9]], 10_000)
    """
    count = _below("num_buckets", num_buckets, 2**63)
    key = 0 if hash_key is None else _below("hash_key", hash_key, 2**64, at_least=-(2**63))
    if not isinstance(features, list | tuple) or isinstance(features, Ragged) or not features:
        raise TypeError(f"features must be a list of at least one feature, got {features!r}")
    columns = [as_column(f"features[{i}]", each) for i, each in enumerate(features)]
    sizes = [len(column.row_counts()) for column in columns]
    if len(set(sizes)) > 1:
        raise ValueError(f"The features must have equally many rows, got {sizes}")
    # TensorFlow takes its sparse inputs first.
    ordered = sorted(columns, key=lambda column: column.counts is None)
    parts = [(column.values, column.row_counts()) for column in ordered]
    ids, counts = crossed_buckets(parts, count, key or _DEFAULT_HASH_KEY)
    fixed = all(column.counts is None for column in columns)
    widths = [size for column in columns for size in column.shape[1:]]
    shape = (sizes[0], int(np.prod(widths))) if widths else (sizes[0],)
    device = next((column.device for column in columns if str(column.device) != "cpu"), "cpu")
    return Column(ids, shape if fixed else ids.shape, None if fixed else counts, device).like(ids)


def crossed_buckets(
    features: Sequence[tuple[Values, Ints]], count: int, key: int
) -> tuple[Ints, Ints]:
    """The crosses' buckets and their number in each row, from the same two for each feature."""
    from stepwell.data._features import loops

    counts = (count_crosses([lengths for _, lengths in features]) > 0).astype(np.int64)
    # Rows that some feature leaves empty start with nothing, so no step outgrows the result.
    crosses = np.full(np.count_nonzero(counts), key % 2**64, np.uint64)
    for values, lengths in features:  # integers are taken as they are
        words = hashes(values) if isinstance(values, list) else values.view(np.uint64)
        crosses, counts = loops.extend_cross(crosses, counts, words, lengths)
    return (crosses % np.uint64(count or 2**63 - 1)).view(np.int64), counts


def count_crosses(lengths: Sequence[Ints]) -> Ints:
    """The number of crosses in each row. Too many in all are refused."""
    counts: NDArray[np.float64] = np.multiply.reduce(lengths, 0, np.float64)
    if not (total := counts.sum()) <= _MOST_CROSSES:
        raise ValueError(f"This cross has {total:.3g} values, and the limit is {_MOST_CROSSES}")
    return counts.astype(np.int64)


def buckets(values: Values, count: int, key: NDArray[np.uint64] | None = None) -> Ints:
    return (hashes(values, key) % np.uint64(count)).view(np.int64)


def hashes(values: Values, key: NDArray[np.uint64] | None = None) -> NDArray[np.uint64]:
    from stepwell.data._features import loops

    if isinstance(values, list):
        ends = np.fromiter(map(len, values), np.int64, len(values)).cumsum()
        data = np.frombuffer(b"".join(values), np.uint8)
    else:
        ends = np.empty(len(values), np.int64)
        data = np.empty(len(values) * _LONGEST_DECIMAL, np.uint8)
        loops.write_decimals(values, data, ends)
        data.flags.writeable = False  # like the strings, so that one compilation serves both
    found = np.empty(len(values), np.uint64)
    if key is None:
        loops.farm_hashes(data, ends, found)
    else:
        loops.sip_hashes(data, ends, key, found)
    return found


def _key(salt: int | Sequence[int]) -> NDArray[np.uint64]:
    pair = salt if isinstance(salt, list | tuple) else [salt, salt]
    if len(pair) != 2:
        raise ValueError(f"salt must be one integer or two, got {salt!r}")
    return np.array([_below("salt", n, 2**64, at_least=-(2**63)) % 2**64 for n in pair], np.uint64)


def _below(name: str, value: object, limit: int, *, at_least: int = 0) -> int:
    whole = integer(name, value, at_least=at_least)
    if whole >= limit:
        raise ValueError(f"{name} must be less than {limit}, got {value!r}")
    return whole
