"""How a feature is to be read."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from stepwell import _arguments
from stepwell.data._records._encoding import as_bytes, flattened

DTYPES: dict[str, Any] = {"bytes": bytes, "float": torch.float32, "int64": torch.int64}  # by kind

_KINDS = {dtype: kind for kind, dtype in DTYPES.items()}
_ALIASES = {str: bytes, "bytes": bytes, "string": bytes, float: torch.float32, int: torch.int64}


@dataclasses.dataclass(frozen=True, repr=False)
class Spec:
    dtype: Any
    _: dataclasses.KW_ONLY
    hash_buckets: int | None = None
    sequence: bool = False
    key: str | None = None

    def __post_init__(self) -> None:
        self._set(dtype=_dtype(self.dtype), sequence=_arguments.flag("sequence", self.sequence))
        if self.key is not None and not isinstance(self.key, str):
            raise TypeError(f"key must be a str, got {self.key!r}")
        if self.hash_buckets is not None:
            self._set(
                hash_buckets=_arguments.integer("hash_buckets", self.hash_buckets, at_least=1)
            )
            if self.hash_buckets >= 2**63:
                raise ValueError(f"hash_buckets must fit in int64, got {self.hash_buckets}")
            if self.dtype is not bytes:
                raise ValueError(f"hash_buckets needs dtype=bytes, got {self.dtype}")
        if not is_raw(self) and self.dtype not in _KINDS:
            raise ValueError(
                f"dtype must be torch.float32, torch.int64 or bytes, got {self.dtype}. Records "
                "hold no other numbers, except as bytes: read those with FixedLen(..., raw=True)"
            )

    def __repr__(self) -> str:
        words = ["bytes" if self.dtype is bytes else str(self.dtype)]
        for field in dataclasses.fields(self)[1:]:
            if (shown := repr(getattr(self, field.name))) != repr(field.default):
                words.append(f"{field.name}={shown}")
        return f"{type(self).__name__}({', '.join(words)})"

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True, repr=False)
class VarLen(Spec):
    """A feature with any number of values, none if it is missing. A batch has it as a `Ragged`.

    Args:
        dtype: `torch.float32`, `torch.int64` or `bytes`.
        hash_buckets: The number of buckets, to get the ids of TensorFlow's
            `string_to_hash_bucket_fast` in place of the bytes.
        sequence: Whether it is one of a SequenceExample's feature lists. The other arguments then
            describe each step.
        key: Its name in the file, to rename a feature or read it twice.

    Example:
        >>> features = {"words": sw.data.VarLen(bytes, hash_buckets=100_000)}
    """


@dataclasses.dataclass(frozen=True, repr=False)
class FixedLen(Spec):
    """A feature that fills `shape` in each record. A batch has it as `[batch, *shape]`.

    Args:
        dtype: `torch.float32`, `torch.int64` or `bytes`; with `raw`, any of torch's dtypes.
        shape: The shape in one record. By default it is a scalar.
        default: For records in which it is missing or empty: one value, or a whole `shape` of them.
            Without it, such a record is an error.
        raw: Whether the record has one string, which holds the little-endian elements.
        hash_buckets: The number of buckets, to get the ids of TensorFlow's
            `string_to_hash_bucket_fast` in place of the bytes.
        sequence: Whether it is one of a SequenceExample's feature lists. The other arguments then
            describe each step.
        key: Its name in the file, to rename a feature or read it twice.

    Example:
        >>> features = {"image": sw.data.FixedLen(torch.uint8, [28, 28], raw=True)}
    """

    shape: Sequence[int] = ()
    _: dataclasses.KW_ONLY
    default: Any = None
    raw: bool = False

    def __post_init__(self) -> None:
        self._set(raw=_arguments.flag("raw", self.raw))
        super().__post_init__()
        sizes = self.shape if isinstance(self.shape, Iterable) else [self.shape]
        self._set(
            shape=tuple(_arguments.integer("each size in shape", n, at_least=1) for n in sizes)
        )
        if math.prod(self.shape) >= 2**31:
            raise ValueError(f"shape {self.shape} has more elements than a record can hold")
        if self.raw and self.dtype is bytes:
            raise ValueError("raw=True needs the dtype of the elements, such as torch.uint8")
        default_of(self)


def is_raw(spec: Spec) -> bool:
    return isinstance(spec, FixedLen) and spec.raw


def kind_of(spec: Spec) -> str:
    """The kind of list that the file holds."""
    return "bytes" if is_raw(spec) else _KINDS[spec.dtype]


def default_of(spec: Spec) -> list[Any] | None:
    """The default, as the list that a record would hold."""
    if not isinstance(spec, FixedLen) or spec.default is None:
        return None
    items, size = flattened("default", spec.default), math.prod(spec.shape)
    if len(items) not in (1, size):
        raise ValueError(f"default must have 1 value or {size}, for {spec.shape}, got {len(items)}")
    allowed: Any = str | bytes
    if spec.dtype is not bytes:
        allowed = numbers.Real if spec.dtype.is_floating_point else numbers.Integral
    if not all(isinstance(item, allowed) for item in items):
        raise TypeError(f"default must suit the dtype of {spec}")
    if spec.dtype is bytes:
        return list(map(as_bytes, items)) * (size // len(items))
    try:
        tensor = torch.tensor(items, dtype=spec.dtype, device="cpu").repeat(size // len(items))
    except (RuntimeError, OverflowError, ValueError):
        raise ValueError(f"default does not fit the dtype of {spec}") from None
    return [tensor.view(torch.uint8).numpy().tobytes()] if spec.raw else tensor.tolist()


def _dtype(given: Any) -> Any:
    if isinstance(given, torch.dtype) or given is bytes:
        return given
    if isinstance(given, type | str) and given in _ALIASES:
        return _ALIASES[given]
    if isinstance(given, np.dtype) or (isinstance(given, type) and issubclass(given, np.generic)):
        given = np.dtype(given).name
    if isinstance(given, str) and isinstance(found := getattr(torch, given, None), torch.dtype):
        return found
    hint = ". The dtype comes first, then the shape" if isinstance(given, list | tuple) else ""
    raise TypeError(f"dtype must be a torch dtype or bytes, got {given!r}{hint}")
