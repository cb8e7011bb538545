"""Checks what the user gives, and turns it into arrays that the kernels can trust."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell.linear._rows import MAX_COLUMNS, Integers, Rows, Vector, compress, make_rows


def is_tensor(value: object) -> bool:
    # Whoever holds a tensor has imported torch. SciPy's users need not wait for it.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def array(name: str, value: Any, dimensions: int) -> NDArray[Any]:
    """`value` as an array of real numbers, without a copy where that is possible."""
    if is_tensor(value):
        value = value.detach().to_dense()
        narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if narrow else value).numpy(force=True)
    try:
        result = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if result.dtype.kind not in "buif":
        raise TypeError(f"{name} must hold real numbers, got {result.dtype} values")
    if result.ndim != dimensions:
        kind = "a vector" if dimensions == 1 else "a matrix"
        raise ValueError(f"{name} must be {kind}, got shape {result.shape}")
    return result


def vector(name: str, value: Any, length: int | None = None, each: str = "example") -> Vector:
    """A float64 copy of `value`, which must be finite."""
    result = array(name, value, 1).astype(np.float64)
    if length is not None and len(result) != length:
        raise ValueError(f"{name} must have {length} values, one per {each}, got {len(result)}")
    require(name, result, np.isfinite(result), "finite")
    return result


def integers(name: str, value: Any) -> NDArray[Any]:
    result = array(name, value, 1)
    if not len(result):
        return result.astype(np.int64)
    if result.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {result.dtype} values")
    return result


def indices(name: str, value: Any, size: int) -> NDArray[Any]:
    result = integers(name, value)
    if len(result) and (result.min() < 0 or result.max() >= size):
        require(name, result, (result >= 0) & (result < size), f"at least 0 and below {size}")
    return result


def require(name: str, values: NDArray[Any], good: NDArray[np.bool_], allowed: str) -> None:
    if not good.all():
        at = int(good.argmin())
        raise ValueError(f"{name} must be {allowed}, got {values[at]} at position {at}")


def require_finite(name: str, norms: Vector) -> None:
    """A row's norm shows any NaN or infinity in it, which saves a pass over the matrix."""
    if not (finite := np.isfinite(norms)).all():
        raise ValueError(
            f"{name} must be finite, but example {finite.argmin()} holds a NaN, an infinity "
            "or a value too large to square"
        )


def matrix(features: Any) -> tuple[Rows, int]:
    """The rows and the width of a SciPy, NumPy or torch matrix."""
    layout = str(features.layout) if is_tensor(features) else getattr(features, "format", None)
    if layout == "torch.strided" or not (is_tensor(features) or hasattr(features, "tocoo")):
        dense = array("features", features, 2)
        starts = np.zeros(len(dense) + 1, np.int64)
        return make_rows(dense, starts, starts[:0], np.empty(0, np.float32)), dense.shape[1]
    if len(features.shape) != 2:
        raise ValueError(f"features must be a matrix, got shape {tuple(features.shape)}")
    count, width = features.shape
    if width > MAX_COLUMNS:
        raise ValueError(f"features must have at most {MAX_COLUMNS} columns, got {width}")

    if layout == "csr":
        parts = _compressed(features.indptr, features.indices, features.data, count, width)
    elif layout == "torch.sparse_csr":
        stored = features.crow_indices(), features.col_indices(), features.detach().values()
        parts = _compressed(*stored, count, width)
    elif layout == "csc":  # SciPy's own conversion trusts the indices
        starts, rows, values = _compressed(
            features.indptr, features.indices, features.data, width, count
        )
        columns = np.repeat(np.arange(width), np.diff(starts))
        parts = _from_triples(rows, columns, values, count, width)
    elif is_tensor(features):
        # Not at the top, since that would import torch.
        from stepwell._compat.sparse import uncoalesced_indices, uncoalesced_values

        coo = features.detach().to_sparse_coo()
        if coo.dense_dim():
            return matrix(coo.to_dense())
        rows, columns = uncoalesced_indices(coo)
        parts = _from_triples(rows, columns, uncoalesced_values(coo), count, width)
    else:
        coo = features.tocoo()
        parts = _from_triples(coo.row, coo.col, coo.data, count, width)
    return make_rows(np.empty((count, 0), np.float32), *parts), width


_Parts = tuple[Integers, NDArray[Any], NDArray[Any]]


def _compressed(starts: Any, columns: Any, values: Any, count: int, width: int) -> _Parts:
    values = array("the values of features", values, 1)
    stored = min(len(values), len(columns))
    starts = indices("the offsets of features", starts, stored + 1).astype(np.int64)
    if len(starts) != count + 1 or starts[0] != 0 or (np.diff(starts) < 0).any():
        raise ValueError(f"features must have {count + 1} offsets that rise from 0, got {starts}")
    end = starts[-1]
    return starts, indices("the indices of features", columns[:end], width), values[:end]


def _from_triples(rows: Any, columns: Any, values: Any, count: int, width: int) -> _Parts:
    rows = indices("the row indices of features", rows, count).astype(np.int64, copy=False)
    columns = indices("the column indices of features", columns, width)
    values = array("the values of features", values, 1)
    if not len(rows) == len(columns) == len(values):
        raise ValueError(
            "features must have as many row indices, column indices and values, "
            f"got {len(rows)}, {len(columns)} and {len(values)}"
        )
    dtype = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
    return compress(count, [(rows, columns, values)], dtype)
