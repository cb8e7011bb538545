"""Looks words up in a fixed list."""

from __future__ import annotations

import codecs
import itertools
import os
import re
import warnings
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from torch import Tensor

from stepwell import _filesystem as fs
from stepwell._arguments import as_text, flag, integer
from stepwell.data._features.column import Values, as_column
from stepwell.data._features.hashing import buckets
from stepwell.data._records._ragged import Ragged
from stepwell.errors import DataError

_INTEGER = re.compile(rb"\s*[-+]?[0-9]{1,100}\s*")


class Vocabulary:
    """Turns strings or integers into their positions in a list, as TensorFlow's tables do.

    Call it with a feature for the ids. Its `len()` counts the buckets too, so that is the size of
    an embedding table for it.

    Args:
        words: The known strings or integers, in the order of their ids.
        oov_buckets: How many ids after the words' own the unknown values are hashed into.
        default: The id of an unknown value, if there are no such buckets.

    Raises:
        ValueError: If a word is repeated, or both `oov_buckets` and `default` are given.

    Example:
        >>> sw.data.Vocabulary(["Lima", "Oslo"])(["Oslo", "Pune"])
        tensor([ 1, -1])
    """

    def __init__(
        self, words: Iterable[bytes | str | int], *, oov_buckets: int = 0, default: int = -1
    ) -> None:
        self._oov_buckets = integer("oov_buckets", oov_buckets)
        self._default = integer("default", default, at_least=-(2**63))
        if self._oov_buckets and self._default != -1:
            raise ValueError(f"Give oov_buckets or default, not both; got {oov_buckets}, {default}")
        if isinstance(words, str | bytes | os.PathLike | set | frozenset):
            raise TypeError(
                f"words must be a list, whose order gives the ids; got a {type(words).__name__}. "
                "For a file, use Vocabulary.from_file."
            )
        column = as_column("words", words if hasattr(words, "__array__") else list(words))
        if len(column.shape) != 1 or column.shape == (0,):
            raise ValueError(f"words must be flat and not empty, got the shape {column.shape}")
        self._strings = isinstance(column.values, list)
        keys = _keys(column.values)
        self._ids = dict(zip(keys, itertools.count()))
        if len(self._ids) < len(keys):
            first, second = _repeat(keys)
            raise ValueError(f"words has {keys[first]!r} twice, at {first} and {second}")

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        size: int | None = None,
        integers: bool = False,
        oov_buckets: int = 0,
        default: int = -1,
    ) -> Self:
        """Read a vocabulary with a word on each line, as TensorFlow does.

        Args:
            path: The file.
            size: How many of its first lines to use. By default it is all.
            integers: Whether the lines are integers, instead of strings.
            oov_buckets: How many ids after the words' own the unknown values are hashed into.
            default: The id of an unknown value, if there are no such buckets.

        Raises:
            DataError: If a line is repeated, empty or no integer, or there are fewer than `size`.
        """
        words: list[Any] = read_lines(
            path, None if size is None else integer("size", size, at_least=1)
        )
        if flag("integers", integers):
            for number, line in enumerate(words, 1):
                if not (_INTEGER.fullmatch(line) and -(2**63) <= int(line) < 2**63):
                    raise DataError(f"Line {number} of {path} is not an int64: {line[:80]!r}")
            words = list(map(int, words))
        else:
            warn_of_byte_order_mark(path, words[0])
        if len(set(words)) < len(words):
            first, second = _repeat(words)
            raise DataError(
                f"Lines {first + 1} and {second + 1} of {path} are both {words[first]!r}, so that "
                "word would have two ids. Change one; removing it would shift the later ids."
            )
        return cls(words, oov_buckets=oov_buckets, default=default)

    def __len__(self) -> int:
        """The number of ids, with the buckets: the rows that an embedding needs."""
        return len(self._ids) + self._oov_buckets

    def __call__(self, feature: Any, *, drop_missing: bool = False) -> Tensor | Ragged:
        """The ids of a feature's values, laid out as the feature is.

        Args:
            feature: Strings or integers, as a tensor, an array, nested lists or a `Ragged`.
            drop_missing: Whether to leave out "" and -1, as for `hash_buckets`.
        """
        column = as_column("feature", feature)
        if len(column.values) and isinstance(column.values, list) != self._strings:
            held, given = ("strings", "integers") if self._strings else ("integers", "strings")
            raise TypeError(f"This vocabulary holds {held}, so it cannot look up {given}")
        if flag("drop_missing", drop_missing):
            column = column.without_missing()
        values = column.values
        found = map(self._ids.get, _keys(values), itertools.repeat(self._default))
        ids = np.fromiter(found, np.int64, len(values))
        if self._oov_buckets and len(absent := np.flatnonzero(ids < 0)):
            is_list = isinstance(values, list)
            unknown: Any = [values[i] for i in absent.tolist()] if is_list else values[absent]
            ids[absent] = len(self._ids) + buckets(unknown, self._oov_buckets)
        return column.like(ids)

    def __repr__(self) -> str:
        rest = f"oov_buckets={self._oov_buckets}, default={self._default}"
        return f"Vocabulary(<{len(self._ids)} words>, {rest})"


def read_lines(path: str | os.PathLike[str], size: int | None) -> list[bytes]:
    content = fs.read_bytes(path := as_text("path", path))
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DataError(f"{path} is in UTF-16, so no word would match. Save it as UTF-8.")
    lines = [line.removesuffix(b"\r") for line in content.split(b"\n")]
    if not lines[-1]:
        lines.pop()
    if len(lines) < (size or 1):
        raise DataError(f"{path} has {len(lines)} lines, and {size or 1} or more are needed")
    lines = lines[:size]
    if b"" in lines:
        raise DataError(
            f"Line {lines.index(b'') + 1} of {path} is empty. Each line must hold a word; "
            "size= leaves out the last ones."
        )
    return lines


def warn_of_byte_order_mark(path: object, first_word: bytes) -> None:
    if first_word.startswith(codecs.BOM_UTF8):
        warnings.warn(
            f"{path} starts with a byte-order mark. As in TensorFlow, it is part of the first "
            f"word, which {first_word[3:]!r} therefore does not match.",
            stacklevel=3,
        )


def _keys(values: Values) -> list[Any]:
    return values if isinstance(values, list) else list(values.tolist())


def _repeat(words: list[Any]) -> tuple[int, int]:
    """The two positions of the first word that comes again."""
    seen: dict[Any, int] = {}
    return next((seen[word], i) for i, word in enumerate(words) if seen.setdefault(word, i) != i)
