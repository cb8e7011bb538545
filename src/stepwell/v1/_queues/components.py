"""One component of a queue's elements: its dtype and shape, declared or learnt from the first."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell._arguments import integer
from stepwell.v1._queues import values
from stepwell.v1._queues.values import DType, Value

Shape = tuple[int | None, ...]


class Component:
    """A component's dtype and shape. With `pad`, None may vary; `learn` takes the first shape."""

    def __init__(
        self,
        label: str,
        dtype: DType | None = None,
        shape: Shape | None = None,
        *,
        pad: bool = False,
        learn: bool = False,
    ) -> None:
        if shape is not None and None in shape and not pad:
            raise ValueError(
                f"The shape of {label} must be fully defined, got {list(shape)}. For sizes that "
                "vary, use dynamic_pad=True or a PaddingFIFOQueue."
            )
        self.label, self.dtype, self.shape = label, dtype, shape
        self._pad, self._learn = pad, learn
        self._sparse: bool | None = None
        self._lock = threading.Lock()

    def rows(self, given: Any, *, many: bool) -> Any:
        """A checked, private copy of one value, or of `many`, to be indexed by row."""
        try:
            value = values.as_value(given, self.dtype)
        except (TypeError, ValueError) as error:
            error.add_note(f"This was given as {self.label}.")
            raise
        self.check(value, many=many)
        if isinstance(value, Tensor) and isinstance(given, Tensor):  # all else has been copied
            value = value.clone()
        if not many:
            return [value if value.ndim or isinstance(value, Tensor) else value.item()]
        return values.sparse_rows(value) if isinstance(value, Tensor) and value.is_sparse else value

    def check(self, value: Value, *, many: bool = False) -> None:
        sparse = isinstance(value, Tensor) and value.is_sparse
        if many and value.ndim < 1 + sparse:
            raise ValueError(
                f"To enqueue many, {self.label} needs an axis of elements, but its shape is "
                f"{list(value.shape)}"
            )
        # An empty list says nothing of its dtype, nor, as a list of elements, of their shape.
        untyped = isinstance(value, np.ndarray) and value.size == 0
        if not (many and untyped and len(value) == 0):
            with self._lock:
                self._check_shape(tuple(value.shape[many:]), sparse)
                if not untyped:
                    self._check_type(values.dtype_of(value), sparse)

    def stack(self, rows: list[Any]) -> Value:
        dtype = self.dtype or bytes
        if not rows:
            shape = (0, *(size or 0 for size in self.shape or ()))
            if isinstance(dtype, torch.dtype):
                return torch.empty(shape, dtype=dtype)
            return np.empty(shape, object)
        if self.shape is None:
            shapes = sorted({tuple(getattr(row, "shape", ())) for row in rows})
            if len(shapes) > 1:
                raise ValueError(f"Cannot batch {self.label}, whose shapes differ: {shapes}")
        return values.stack(rows, dtype)

    def _check_type(self, dtype: DType, sparse: bool) -> None:
        self.dtype = self.dtype or dtype
        if dtype != self.dtype:
            raise TypeError(f"The dtype of {self.label} must be {self.dtype}, got {dtype}")
        if self._sparse not in (None, sparse):
            raise TypeError(f"Some values of {self.label} are sparse, and some are dense")
        self._sparse = sparse

    def _check_shape(self, shape: tuple[int, ...], sparse: bool) -> None:
        if self.shape is None and self._learn:
            self.shape = (None,) * len(shape) if self._pad or sparse else shape
        if self.shape is None or shape == self.shape:
            return
        same_rank = len(shape) == len(self.shape)
        if same_rank and all(a in (None, b) for a, b in zip(self.shape, shape, strict=True)):
            return
        fix = " To batch sizes that vary, use dynamic_pad=True." if same_rank else ""
        raise ValueError(
            f"The shape of {self.label} must be {list(self.shape)}, got {list(shape)}."
            + (fix if self._learn and not self._pad else "")
        )


def as_shapes(shapes: Any, count: int) -> list[Shape | None]:
    """One shape for each of `count` components. A lone component's need not be in a list."""
    if shapes is None:
        return [None] * count
    if not isinstance(shapes, list | tuple):
        raise TypeError(f"shapes must be a list of shapes, got {shapes!r}")
    if not any(isinstance(shape, Iterable) for shape in shapes):
        shapes = [shapes]
    if len(shapes) != count or not all(isinstance(shape, Iterable) for shape in shapes):
        raise ValueError(f"shapes must hold a shape for each of {count} components, got {shapes!r}")
    return [
        tuple(None if size is None else integer("A size in shapes", size) for size in shape)
        for shape in shapes
    ]
