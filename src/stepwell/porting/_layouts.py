"""How TensorFlow lays out each kind of layer's tensors. The layer decides, never the shape."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stepwell._compat.modules import unwrapped
from stepwell.porting._flatten import Flattening, find_flattening
from stepwell.porting._flow import CONVOLUTIONS, Runs

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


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


def layouts_of(module: nn.Module, flattening: Flattening | None = None) -> dict[str, Layout]:
    """A layout for each key of the state that `module` has without its wrappers.

    Without `flattening`, it is found from the module's structure, with a warning where in doubt.
    """
    with unwrapped(module) as bare:
        if flattening is None:
            flattening = find_flattening(bare)
            for doubt in flattening.doubts.values():
                warnings.warn(f"{doubt} Its features keep torch's order.", stacklevel=2)
        found = list(entries(bare))
        layouts = {
            key: _layout(layer, key.rpartition(".")[2], value, flattening)
            for key, value, layer in found
        }
        deciding = owners(found)
        return {key: layouts[deciding[id(value)]] for key, value, _ in found}


def owners(found: list[tuple[str, Any, nn.Module | None]]) -> dict[int, str]:
    """By each value's id, the key that decides on it. Tied to an embedding, it is a table."""
    tables_first = sorted(found, key=lambda entry: not isinstance(entry[2], EMBEDDINGS))
    return {id(value): key for key, value, _ in reversed(tables_first)}


def entries(bare: nn.Module) -> Iterator[tuple[str, Any, nn.Module | None]]:
    """Each key of the state, with its live value and the layer that holds it."""
    layers = dict(bare.named_modules(remove_duplicate=False))
    for key, value in bare.state_dict(keep_vars=True).items():
        yield key, value, layers.get(key.rpartition(".")[0])


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """Leading ones do not count: people give a bias [1, n], and PReLU's slopes [1, 1, n]."""
    one, other = (list(itertools.dropwhile(lambda n: n == 1, each)) for each in (first, second))
    return one == other


def _layout(layer: nn.Module | None, name: str, value: Any, flattening: Flattening) -> Layout:
    if layer is None or not isinstance(value, Tensor) or is_lazy(value):
        return Layout()
    shape = tuple(value.shape)
    inputs, outputs = flattening.inputs.get(layer, ()), flattening.outputs.get(layer, ())
    if isinstance(layer, nn.Linear) and name == "weight" and len(shape) == 2:
        return Layout(shape, (1, 0), runs=(outputs, inputs))
    if isinstance(layer, CONVOLUTIONS) and name == "weight":
        # A transposed convolution has its two channel axes swapped in both libraries.
        depthwise = not layer.transposed and layer.groups == layer.in_channels > 1
        return Layout(shape, (*range(2, len(shape)), 1, 0), layer.in_channels * depthwise)
    if outputs and shape == (sum(channels * size for channels, size in outputs),):
        return Layout(shape, (0,), runs=(outputs,))
    if layer in flattening.whole_maps and len(shape) > 1:
        return Layout(shape, (*range(1, len(shape)), 0))
    return Layout()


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
