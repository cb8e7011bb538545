"""What the ops that slide a window over images share: layouts and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

Layout = Literal["NHWC", "NCHW", "NDHWC", "NCDHW"]
Padding = Literal["SAME", "VALID"]
Sizes = tuple[int, ...]
Margins = list[tuple[int, int]]  # before and after, for each spatial axis


def to_torch(x: Tensor, layout: str = "NHWC") -> Tensor:
    """A view with the channels second. NHWC is then torch's `channels_last`, and needs no copy."""
    return x.movedim(-1, 1) if layout[-1] == "C" else x


def from_torch(x: Tensor, layout: str = "NHWC") -> Tensor:
    return x.movedim(1, -1) if layout[-1] == "C" else x


def spatial(values: Sequence[int], layout: str = "NHWC") -> Sizes:
    """The spatial entries of a list that has one for every axis."""
    return tuple(values[1:-1] if layout[-1] == "C" else values[2:])


def margins(
    padding: str,
    sizes: Sequence[int],
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int] = (1, 1, 1),
) -> Margins:
    """SAME gives an odd cell to the end, where torch can only pad both ends alike."""
    if padding == "VALID":
        return [(0, 0)] * len(sizes)
    totals = (
        max((width - 1) * dilation - (size - 1) % stride, 0)
        for size, width, stride, dilation in zip(sizes, window, strides, dilations, strict=False)
    )
    return [(total // 2, total - total // 2) for total in totals]


def pad(x: Tensor, widths: Margins, value: float = 0.0) -> Tensor:
    """Pad the last axes, or crop them by a negative width."""
    flat = [width for pair in reversed(widths) for width in pair]
    return F.pad(x, flat, value=value) if any(flat) else x


def only_spatial(name: str, values: Sequence[int], layout: str = "NHWC") -> str | None:
    """For an op's `check`: the complaint if `values` reach over the batch or the channels."""
    if len(values) != len(layout) or min(values) < 1 or values[0] * values[layout.index("C")] != 1:
        return f"{name}={values!r}"
    return None
