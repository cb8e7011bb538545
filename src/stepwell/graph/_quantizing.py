"""Quantised training, for imported runs and for torch models."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import nn

from stepwell._arguments import integer
from stepwell.formats.protos.graph import MetaGraphDef
from stepwell.graph._module import GraphModule
from stepwell.graph._quantized_graphs import quantized_graph
from stepwell.graph._quantized_layers import quantize_layers
from stepwell.graph._run import Run, imported_graph

_T = TypeVar("_T")


def quantize(model: _T, *, bits: int = 8) -> _T:
    """Round the inputs and weights of dense and convolution layers, to train for few bits.

    Values stay floating-point, their ranges follow the data, and gradients pass straight through
    the rounding.

    Args:
        model: A torch module, which is changed in place; or a `Run` or a GraphDef, which is left as
            it is.
        bits: The number of bits to round to.

    Returns:
        The same torch module, or a new `Run` or GraphDef.

    Example:
        >>> model = sw.graph.quantize(model, bits=8)
    """
    if integer("bits", bits, at_least=1) > 61:
        raise ValueError(f"bits must be at most 61, got {bits}")
    result: Any = model
    if isinstance(model, Run):
        result = _quantized_run(model, bits)
    elif isinstance(model, nn.Module):
        if any(isinstance(each, GraphModule) for each in model.modules()):
            raise TypeError("Quantise the imported run, and then make modules from the result")
        quantize_layers(model, bits)
    elif getattr(getattr(model, "DESCRIPTOR", None), "full_name", None) == "tensorflow.GraphDef":
        result = result.FromString(quantized_graph(model, bits).SerializeToString())
    else:
        raise TypeError(f"Expected a torch module, a Run or a GraphDef, got {type(model).__name__}")
    return result  # type: ignore[no-any-return]


@torch.no_grad()
def _quantized_run(run: Run, bits: int) -> Run:
    meta = MetaGraphDef()
    meta.CopyFrom(imported_graph(run).meta)
    meta.graph_def.CopyFrom(quantized_graph(meta.graph_def, bits))
    quantized = Run(meta, imported_graph(run).reader)
    imported_graph(quantized).tables.assets = imported_graph(run).tables.assets
    for name, tensor in run.variables.items():
        quantized.variables[name].copy_(tensor)
    return quantized
