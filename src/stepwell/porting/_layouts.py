"""How TensorFlow lays out each kind of layer's tensors. The layer decides, never the shape."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stepwell._compat.modules import unwrapped
from stepwell.checkpoint._tensorflow.layout import Layout as Layout
from stepwell.porting._flatten import Flattening, find_flattening
from stepwell.porting._flow import CONVOLUTIONS

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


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
