"""Runs ops beside variables that are on an accelerator.

Shapes, and the int32 constants that they are computed with, stay on the CPU as in TensorFlow, so
that reading them does not wait for the device. They move only when they meet data.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepwell._devices import widest_float

CPU = torch.device("cpu")

# Which inputs an op reads as Python numbers. One that is not listed only costs a wait.
_READ_AS_NUMBERS = {
    **dict.fromkeys(
        {"All", "Any", "ArgMax", "ArgMin", "BatchToSpaceND", "BroadcastTo", "ExpandDims", "Max"}
        | {"Mean", "Min", "MirrorPad", "Pad", "Prod", "Reshape", "ResizeBilinear", "ReverseV2"}
        | {"ResizeNearestNeighbor", "Slice", "SpaceToBatchND", "SplitV", "StridedSlice", "Sum"}
        | {"Tile", "TopKV2", "Transpose"},
        slice(1, None),
    ),
    **dict.fromkeys(["Concat", "Conv2DBackpropInput", "Fill", "Split"], slice(1)),
    **dict.fromkeys(["ConcatV2", "GatherV2"], slice(-1, None)),
    **dict.fromkeys(["OneHot", "TensorArrayReadV3", "TensorArrayScatterV3"], slice(1, 2)),
    "TensorArrayWriteV3": slice(1, None, 2),
}


def placed(value: Any, device: torch.device, floats: torch.dtype) -> Any:
    """A constant where it is needed, with `floats` in place of float32."""
    if not isinstance(value, Tensor) or value.dtype == torch.int32:
        return value
    if value.dtype == torch.float64:
        return value.to(widest_float(device)).to(device)
    return value.to(device, floats if value.dtype == torch.float32 else None)


def moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value


def on_device(op: str, function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    numbers = _READ_AS_NUMBERS.get(op, slice(0))
    makes_data = op.startswith(
        ("Random", "StatelessRandom", "StatelessTruncated", "TruncatedNormal")
    )

    def run(*inputs: Any) -> Any:
        if makes_data or any(isinstance(each, Tensor) and not each.is_cpu for each in inputs):
            left = range(len(inputs))[numbers]
            return function(*(v if i in left else moved(v, device) for i, v in enumerate(inputs)))
        return function(*inputs)

    return run
