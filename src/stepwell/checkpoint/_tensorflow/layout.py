"""Rearranges a tensor between torch's layout and TensorFlow's."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor

Runs: TypeAlias = tuple[tuple[int, int], ...]  # maps end to end: the channels and places of each


@dataclasses.dataclass(frozen=True)
class Layout:
    """Rearranges a variable, or a slot or average of it. The results may be views."""

    torch_shape: tuple[int, ...] | None = None  # None for the identity, which takes anything
    axes: tuple[int, ...] = ()  # torch's axes, in TensorFlow's order
    depthwise: int = 0  # the input channels, which TensorFlow splits off the outputs
    # The flattened feature maps along each of torch's axes.
    runs: tuple[Runs, ...] = ()

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape in TensorFlow."""
        if self.torch_shape is None:
            return None
        shape = self._permuted()
        if self.depthwise:
            return (*shape[:-2], self.depthwise, shape[-1] // self.depthwise)
        return shape

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether `from_tensorflow` takes this shape."""
        return self.shape is None or any(
            same_shape(shape, own) for own in (self.shape, self._permuted())
        )

    def to_tensorflow(self, tensor: Tensor) -> Tensor:
        if self.shape is None:
            return tensor
        if tuple(tensor.shape) != self.torch_shape:
            raise ValueError(
                f"Expected the shape {list(self.torch_shape or ())}, got {list(tensor.shape)}"
            )
        for axis, runs in enumerate(self.runs):
            tensor = transpose_runs(tensor, axis, runs)
        return tensor.permute(self.axes).reshape(self.shape)

    def from_tensorflow(self, tensor: Tensor) -> Tensor:
        if self.shape is None:
            return tensor
        if not self.fits(tensor.shape):
            raise ValueError(
                f"Expected TensorFlow's shape {list(self.shape)}, got {list(tensor.shape)}"
            )
        back = sorted(range(len(self.axes)), key=self.axes.__getitem__)
        tensor = tensor.reshape(self._permuted()).permute(back)
        for axis, runs in enumerate(self.runs):
            tensor = transpose_runs(tensor, axis, [run[::-1] for run in runs])
        return tensor

    def _permuted(self) -> tuple[int, ...]:
        assert self.torch_shape is not None
        return tuple(self.torch_shape[axis] for axis in self.axes)


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """Leading ones do not count: people give a bias [1, n], and PReLU's slopes [1, 1, n]."""
    one, other = (list(itertools.dropwhile(lambda n: n == 1, each)) for each in (first, second))
    return one == other


def transpose_runs(tensor: Tensor, axis: int, runs: Sequence[Sequence[int]]) -> Tensor:
    """Along `axis` lie matrices of these sizes, end to end. Transpose each."""
    if not runs:
        return tensor
    result = tensor.new_empty(tensor.shape)
    start = 0
    for rows, columns in runs:
        source = tensor.narrow(axis, start, rows * columns).unflatten(axis, (rows, columns))
        target = result.narrow(axis, start, rows * columns).unflatten(axis, (columns, rows))
        target.copy_(source.detach().transpose(axis, axis + 1))
        start += rows * columns
    return result
