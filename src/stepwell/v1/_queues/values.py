"""What a queue holds: tensors, and strings as NumPy arrays of `bytes` objects."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell._compat.sparse import coo_tensor

Value = Tensor | NDArray[np.object_]
DType = torch.dtype | type[bytes]
_TEXT = (bytes, str, os.PathLike)


def as_dtype(dtype: Any) -> DType:
    if isinstance(dtype, torch.dtype):
        return dtype
    if dtype in (bytes, str, "string"):
        return bytes
    try:
        if dtype is not None:  # which NumPy would take for float64
            return torch.from_numpy(np.empty(0, np.float32 if dtype is float else dtype)).dtype
    except TypeError:
        pass
    raise TypeError(f"A queue's dtypes must be torch or NumPy dtypes, or bytes; got {dtype!r}")


def dtype_of(value: Value) -> DType:
    return value.dtype if isinstance(value, Tensor) else bytes


def as_value(given: Any, dtype: DType | None = None) -> Value:
    """`given` as an array, which may share its memory. Plain numbers take `dtype` if they fit."""
    if isinstance(given, Tensor):
        sparse = given.layout != torch.strided
        return given.detach().to_sparse_coo().coalesce() if sparse else given.detach()
    if hasattr(given, "_fields"):
        raise TypeError(f"A {type(given).__name__} is several tensors; enqueue each of them")
    first = given
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, Tensor):
        return torch.stack([torch.as_tensor(as_value(part)) for part in given])
    if isinstance(first, _TEXT):  # NumPy's own strings would lose their trailing zero bytes
        return _strings(np.array(given, object))
    array = np.array(given)
    if array.dtype.kind in "OSU":
        return _strings(array.astype(object))
    if array.size == 0 and not isinstance(given, np.ndarray) and dtype in (None, bytes):
        return array.astype(object)
    tensor = torch.from_numpy(array)
    if isinstance(dtype, torch.dtype):
        if array.size and not torch.can_cast(tensor.dtype, dtype):
            return tensor
        cast = tensor.to(dtype)
        rounds = dtype.is_floating_point or dtype.is_complex
        if cast is not tensor and not rounds and not np.array_equal(cast.numpy(), array):
            raise ValueError(f"{given!r} does not fit in {dtype}")
        return cast
    plain = not isinstance(first, np.ndarray | np.generic)
    return tensor.float() if plain and tensor.dtype == torch.float64 else tensor


def as_result(value: Value | bytes) -> Any:
    """A value as a queue gives it out. Strings leave as `bytes`, or as lists of them."""
    return value.tolist() if isinstance(value, np.ndarray) else value


def select(value: Value, rows: Sequence[int]) -> Value:
    index = np.array(rows, np.int64)
    if isinstance(value, Tensor):
        return value.index_select(0, torch.from_numpy(index).to(value.device))
    return value[index]


def sparse_rows(value: Tensor) -> list[Tensor]:
    """The rows of a sparse tensor, in one pass."""
    value = value.coalesce()
    indices = value.indices()
    counts = indices[0].bincount(minlength=len(value)).tolist()
    parts = zip(indices[1:].split(counts, 1), value.values().split(counts), strict=True)
    return [_sparse(*part, value.shape[1:]) for part in parts] if counts else []


def stack(rows: list[Any], dtype: DType) -> Value:
    """Stack rows of one rank, padding each axis at its end with zeros or empty strings."""
    shapes = {getattr(row, "shape", ()) for row in rows}
    shape = tuple(map(max, zip(*shapes, strict=True)))
    tensors = [row for row in rows if isinstance(row, Tensor)]
    batch: Any
    if not isinstance(dtype, torch.dtype):
        if not shape:
            return np.array(rows, object)
        batch = np.full((len(rows), *shape), b"", object)
    elif tensors and tensors[0].is_sparse:
        return torch.stack([_grown(row.coalesce(), shape) for row in rows]).coalesce()
    elif len(shapes) == 1 and len(tensors) == len(rows):
        return torch.stack(rows)
    else:
        device = tensors[0].device if tensors else "cpu"
        batch = torch.zeros((len(rows), *shape), dtype=dtype, device=device)
    for i, row in enumerate(rows):
        if 0 not in row.shape:
            batch[(i, *map(slice, row.shape))] = row
    return batch  # type: ignore[no-any-return]


def _grown(row: Tensor, shape: Sequence[int]) -> Tensor:
    return _sparse(row.indices(), row.values(), shape)


def _sparse(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    return coo_tensor(indices, values, tuple(shape))


def _strings(array: NDArray[np.object_]) -> NDArray[np.object_]:
    flat = array.ravel()
    for i, item in enumerate(flat):
        if not isinstance(item, _TEXT):
            raise TypeError(
                "A queue takes tensors, numbers, strings, and lists of numbers or of strings "
                f"whose rows are equally long; got {item!r}"
            )
        if not isinstance(item, bytes):
            flat[i] = item.encode() if isinstance(item, str) else os.fsencode(item)
    return flat.reshape(array.shape)
