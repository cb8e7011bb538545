"""Fake quantisation of a torch model's dense and convolution layers."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from stepwell._compat.modules import own_parameters
from stepwell.graph._ops.quantization import quantize_and_dequantize

DECAY = 0.999
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def quantize_layers(model: nn.Module, bits: int) -> None:
    """Each layer gets the buffers `input_range` and `weight_range`, and keeps its parameters."""
    layers = {name: each for name, each in model.named_modules() if isinstance(each, _LAYERS)}
    if not layers:
        raise ValueError(f"{type(model).__name__} has no Linear or convolution layer to quantise")
    for name, layer in layers.items():
        if hasattr(layer, "weight_range"):
            raise ValueError(f"The layer {name!r} is quantised already")
        if "weight" not in own_parameters(layer) or parametrize.is_parametrized(layer, "weight"):
            raise ValueError(f"The weight of {name!r} is computed, and so cannot be quantised")
    for layer in layers.values():
        for name in "input_range", "weight_range":
            unseen = torch.full([2], math.nan, dtype=torch.float32, device=layer.weight.device)
            layer.register_buffer(name, unseen)
        layer.register_forward_pre_hook(_Rounding(bits), with_kwargs=True)
        layer.register_forward_hook(_put_weight_back, always_call=True)


class _Rounding:
    def __init__(self, bits: int) -> None:
        self._bits = bits

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = self._rounded(args[0] if args else kwargs["input"], layer, "input_range")
        # An attribute hides the parameter, which optimizers and state dicts go on seeing.
        vars(layer)["weight"] = self._rounded(
            own_parameters(layer)["weight"], layer, "weight_range"
        )
        return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, "input": x})

    def _rounded(self, x: Tensor, layer: nn.Module, buffer: str) -> Tensor:
        if not x.numel():
            return x
        kept = getattr(layer, buffer)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        now = torch.stack(wide.detach().aminmax()).to(kept)
        moved = kept - (kept - now) * (1 - kept.new_tensor(DECAY)) if layer.training else kept
        low, high = span = torch.where(kept.isnan(), now, moved)
        if layer.training:
            kept.copy_(torch.where(span.isfinite(), span, kept))
        signed = buffer == "weight_range" or low < 0
        return quantize_and_dequantize(
            wide, low, high, signed_input=signed, num_bits=self._bits, range_given=True
        ).to(x.dtype)


def _put_weight_back(layer: nn.Module, *_: object) -> None:
    vars(layer).pop("weight", None)
