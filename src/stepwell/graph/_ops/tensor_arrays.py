"""What loops keep a tensor for each turn in: TensorArrays, and the lists that replaced them.

An array changes in place, and its `flow`, a scalar that means nothing, only orders the changes.
A list never changes. Neither op that makes one may be run ahead of the call, hence `random`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell.graph._attributes import Shape
from stepwell.graph._ops.table import op


@dataclasses.dataclass
class _Array:
    size: int
    dtype: Any  # torch's, or "string"
    shape: Shape  # of an element
    grows: bool = False
    items: dict[int, Tensor] = dataclasses.field(default_factory=dict)

    def put(self, index: int, value: Tensor) -> None:
        if index < 0 or (index >= self.size and not self.grows):
            raise IndexError(f"the index {index} is not in [0, {self.size})")
        self.items[index], self.size = value, max(self.size, index + 1)

    def get(self, index: int, shape: Shape = None) -> Any:
        if not 0 <= index < self.size:
            raise IndexError(f"the index {index} is not in [0, {self.size})")
        return self.items[index] if index in self.items else self.zeros((), shape)

    def stacked(self, indices: Sequence[int], shape: Shape) -> Any:
        if not indices:
            return self.zeros((0,), shape)
        if len(indices) > len(self.items):
            self.zeros((len(indices),), shape)  # fails at once where the size is absurd
        items = [self.get(index, shape) for index in indices]
        return np.stack(items) if self.dtype == "string" else torch.stack(items)

    def zeros(self, leading: tuple[int, ...], shape: Shape) -> Any:
        """What an element that was never written reads as."""
        for value in self.items.values():
            sizes = *leading, *value.shape
            return (
                value.new_zeros(sizes) if isinstance(value, Tensor) else np.full(sizes, b"", object)
            )
        for known in (self.shape, shape):
            if known is not None and None not in known:
                sizes = *leading, *map(int, known)  # type: ignore[arg-type]
                if self.dtype == "string":
                    return np.full(sizes, b"", object)
                return torch.zeros(sizes, dtype=self.dtype)
        raise ValueError("nothing was written, and the shape of an element is not known")


@op("TensorArrayV2", "TensorArrayV3", random=True)
def new(
    size: Tensor, *, dtype: torch.dtype, element_shape: Shape = None, dynamic_size: bool = False
) -> tuple[_Array, Tensor]:
    if int(size) < 0:
        raise ValueError(f"the size cannot be {int(size)}")
    return _Array(int(size), dtype, element_shape, dynamic_size), torch.zeros(())


@op("TensorArrayWriteV2", "TensorArrayWriteV3")
def write(array: _Array, index: Tensor, value: Tensor, flow: Tensor) -> Tensor:
    _put_once(array, int(index), value)
    return flow


@op("TensorArrayReadV2", "TensorArrayReadV3")
def read(array: _Array, index: Tensor, flow: Tensor) -> Any:
    return array.get(int(index))


@op("TensorArrayScatterV2", "TensorArrayScatterV3")
def scatter(array: _Array, indices: Tensor, values: Tensor, flow: Tensor) -> Tensor:
    array.shape = tuple(values.shape[1:])
    for index, value in zip(indices.tolist(), _unstacked(values), strict=True):
        _put_once(array, index, value)
    return flow


@op("TensorArrayGatherV2", "TensorArrayGatherV3")
def gather(array: _Array, indices: Tensor, flow: Tensor, *, element_shape: Shape = None) -> Any:
    return array.stacked(indices.tolist(), element_shape)


@op("TensorArraySplitV2", "TensorArraySplitV3")
def split(array: _Array, values: Tensor, lengths: Tensor, flow: Tensor) -> Tensor:
    for index, value in enumerate(values.split(lengths.tolist())):
        _put_once(array, index, value)
    return flow


@op("TensorArrayConcatV2", "TensorArrayConcatV3")
def concat(
    array: _Array, flow: Tensor, *, element_shape_except0: Shape = None
) -> tuple[Any, Tensor]:
    if len(array.items) < array.size:
        raise ValueError(f"only {len(array.items)} of {array.size} elements were written")
    values = [array.get(index) for index in range(array.size)]
    lengths = torch.tensor([len(value) for value in values], dtype=torch.int64)
    if not values:
        return _Array(0, array.dtype, element_shape_except0).zeros((0,), None), lengths
    return (np.concatenate if array.dtype == "string" else torch.cat)(values), lengths


@op("TensorArraySizeV2", "TensorArraySizeV3", "TensorListLength")
def size_of(array: _Array, flow: Tensor | None = None) -> Tensor:
    return torch.tensor(array.size, dtype=torch.int32)


@op("TensorArrayCloseV2", "TensorArrayCloseV3")
def close(array: _Array) -> tuple[()]:
    return ()


@op("TensorListReserve", random=True)
def reserve(shape: Tensor, size: Tensor, *, element_dtype: torch.dtype) -> _Array:
    return new(size, dtype=element_dtype, element_shape=_shape(shape))[0]


@op("TensorListFromTensor", random=True)
def unstack(values: Tensor, shape: Tensor) -> _Array:
    items = dict(enumerate(_unstacked(values)))
    dtype = values.dtype if isinstance(values, Tensor) else "string"
    return _Array(len(values), dtype, tuple(values.shape[1:]), items=items)


@op("TensorListSetItem")
def set_item(
    array: _Array, index: Tensor, value: Tensor, *, resize_if_index_out_of_bounds: bool = False
) -> _Array:
    grows = resize_if_index_out_of_bounds
    changed = dataclasses.replace(array, grows=grows, items=dict(array.items))
    changed.put(int(index), value)
    return changed


@op("EmptyTensorList", random=True)
def empty(shape: Tensor, most: Tensor, *, element_dtype: torch.dtype) -> _Array:
    return _Array(0, element_dtype, _shape(shape), grows=True)


@op("TensorListPushBack")
def append(array: _Array, value: Tensor) -> _Array:
    return dataclasses.replace(array, size=array.size + 1, items={**array.items, array.size: value})


@op("TensorListConcatV2")
def concat_items(array: _Array, shape: Tensor, lengths: Tensor) -> tuple[Any, Tensor]:
    known = _shape(shape)
    return concat(array, lengths, element_shape_except0=known and known[1:])


@op("TensorListGetItem")
def get_item(array: _Array, index: Tensor, shape: Tensor) -> Any:
    return array.get(int(index), _shape(shape))


@op("TensorListStack")
def stack(array: _Array, shape: Tensor) -> Any:
    return array.stacked(range(array.size), _shape(shape))


@op("TensorListGather")
def gather_items(array: _Array, indices: Tensor, shape: Tensor) -> Any:
    return array.stacked(indices.tolist(), _shape(shape))


def _unstacked(values: Any) -> Sequence[Any]:
    if isinstance(values, Tensor):
        return values.unbind()
    return [values[index, ...] for index in range(len(values))]


def _put_once(array: _Array, index: int, value: Tensor) -> None:
    if index in array.items:
        raise ValueError(f"the element {index} was already written")
    array.put(index, value)


def _shape(sizes: Tensor) -> Shape:
    return tuple(None if size < 0 else size for size in sizes.tolist()) if sizes.ndim else None
