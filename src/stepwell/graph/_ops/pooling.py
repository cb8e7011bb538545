"""Maximum and average pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwell.graph._nodes import Node
from stepwell.graph._ops import windows
from stepwell.graph._ops.table import op
from stepwell.graph._ops.windows import Layout, Padding, Sizes, from_torch, spatial, to_torch

_TIE = 1e-5  # MaxPool3D's gradient takes all that is this near to the maximum


class _Pool(NamedTuple):
    """Has torch pool as TensorFlow does, without a padded copy of the input.

    Where SAME pads the end by one more, `ceil_mode` supplies the last window. With a stride of 1
    it cannot, so both ends get the larger padding and the first window is dropped.
    """

    window: Sizes
    strides: Sizes
    padding: list[int]
    ceil_mode: bool
    dropped: list[int]

    @classmethod
    def of(cls, x: Tensor, window: Sizes, strides: Sizes, padding: str) -> _Pool:
        margins = windows.margins(padding, x.shape[2:], window, strides)
        used = [pair[stride == 1] for pair, stride in zip(margins, strides, strict=True)]
        dropped = [width - before for width, (before, _) in zip(used, margins, strict=True)]
        return cls(window, strides, used, padding == "SAME", dropped)

    def trim(self, y: Tensor) -> Tensor:
        top, left = self.dropped
        return y[:, :, top:, left:] if top or left else y


def _check(node: Node) -> str | None:
    layout = node.get("data_format", "NDHWC" if "3D" in node.op else "NHWC")
    window, strides = node.get("ksize", ()), node.get("strides", ())
    if node.op == "MaxPool" and _across_channels(window, strides, layout):
        return None
    return windows.only_spatial("ksize", window, layout) or windows.only_spatial(
        "strides", strides, layout
    )


def _across_channels(window: Sequence[int], strides: Sequence[int], layout: str) -> bool:
    return layout == "NHWC" and window == strides and list(window[:-1]) == [1, 1, 1]


@op("MaxPool", check=_check)
def max_pool(
    x: Tensor,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    data_format: Layout = "NHWC",
) -> Tensor:
    if _across_channels(ksize, strides, data_format):
        return torch.unflatten(x, -1, (-1, ksize[-1])).max(-1).values
    x = to_torch(x, data_format)
    pool = _Pool.of(x, spatial(ksize, data_format), spatial(strides, data_format), padding)
    y = torch.max_pool2d(x, pool.window, pool.strides, pool.padding, 1, pool.ceil_mode)
    return from_torch(pool.trim(y), data_format)


@op("MaxPoolV2")
def max_pool_v2(
    x: Tensor, ksize: Tensor, strides: Tensor, *, padding: Padding, data_format: Layout = "NHWC"
) -> Tensor:
    window, steps = ksize.tolist(), strides.tolist()
    if not _across_channels(window, steps, data_format):
        for name, values in (("ksize", window), ("strides", steps)):
            if complaint := windows.only_spatial(name, values, data_format):
                raise ValueError(f"cannot pool with {complaint}")
    return max_pool(x, ksize=window, strides=steps, padding=padding, data_format=data_format)


@op("MaxPoolWithArgmax", check=_check)
def max_pool_with_argmax(
    x: Tensor,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    Targmax: torch.dtype = torch.int64,
    include_batch_in_index: bool = False,
) -> tuple[Tensor, Tensor]:
    x = to_torch(x)
    pool = _Pool.of(x, spatial(ksize), spatial(strides), padding)
    found = F.max_pool2d_with_indices(
        x, pool.window, pool.strides, pool.padding, ceil_mode=pool.ceil_mode
    )
    y, pixel = (from_torch(pool.trim(each)) for each in found)
    index = pixel * x.shape[1] + torch.arange(x.shape[1], device=x.device)
    if include_batch_in_index:
        index += torch.arange(x.shape[0], device=x.device).view(-1, 1, 1, 1) * math.prod(
            x.shape[1:]
        )
    return y, index.to(Targmax)


class _MaxPool3D(torch.autograd.Function):
    """3-D max pooling, in which each of several equal maxima gets the whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, window: Sizes, strides: Sizes) -> Tensor:
        y = torch.max_pool3d(x, window, strides)
        ctx.save_for_backward(x, y)
        ctx.window, ctx.strides = window, strides
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, y = ctx.saved_tensors
        total = torch.zeros_like(x)
        for corner in itertools.product(*map(range, ctx.window)):
            axes = zip(corner, y.shape[2:], ctx.strides, strict=True)
            depth, rows, columns = (slice(at, at + count * step, step) for at, count, step in axes)
            cells = ..., depth, rows, columns
            total[cells] += gradient * (y - x[cells] < _TIE)
        return total, None, None


@op("MaxPool3D", check=_check)
def max_pool_3d(
    x: Tensor,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    data_format: Layout = "NDHWC",
) -> Tensor:
    x = to_torch(x, data_format)
    window, strides = spatial(ksize, data_format), spatial(strides, data_format)
    x = windows.pad(x, windows.margins(padding, x.shape[2:], window, strides), -math.inf)
    y = _MaxPool3D.apply(x, window, strides)  # type: ignore[no-untyped-call]
    return from_torch(y, data_format)


@op("AvgPool", "AvgPool3D", check=_check)
def average_pool(
    x: Tensor,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    data_format: Layout = "NHWC",
) -> Tensor:
    """Average pooling, in which padding does not count."""
    x = to_torch(x, data_format)
    window, strides = spatial(ksize, data_format), spatial(strides, data_format)
    if x.ndim == 4:
        pool = _Pool.of(x, window, strides, padding)
        y = F.avg_pool2d(x, window, strides, pool.padding, pool.ceil_mode, count_include_pad=False)
        return from_torch(pool.trim(y), data_format)
    # In three dimensions torch refuses a window that is larger than the input before its padding.
    margins = windows.margins(padding, x.shape[2:], window, strides)
    y, share = (
        F.avg_pool3d(windows.pad(each, margins), window, strides)
        for each in (x, x.new_ones(1, 1, *x.shape[2:]))
    )
    return from_torch(y / share, data_format)


def _pulled_back(pool: Callable[..., Tensor], x: Tensor, gradient: Tensor, **how: Any) -> Tensor:
    """A pooling's gradient as an op, for a loss that holds one, such as a gradient penalty."""
    pull = torch.func.vjp(lambda x: pool(x, **how), x.detach())[1]
    return pull(gradient)[0]  # type: ignore[no-any-return]


@op("MaxPoolGrad", check=_check)
def max_pool_grad(
    x: Tensor,
    y: Tensor,
    gradient: Tensor,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    data_format: Layout = "NHWC",
) -> Tensor:
    how = {"ksize": ksize, "strides": strides, "padding": padding, "data_format": data_format}
    return _pulled_back(max_pool, x, gradient, **how)


@op("AvgPoolGrad", "AvgPool3DGrad", check=_check)
def average_pool_grad(
    shape: Tensor,
    gradient: Tensor,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    data_format: Layout = "NHWC",
) -> Tensor:
    how = {"ksize": ksize, "strides": strides, "padding": padding, "data_format": data_format}
    return _pulled_back(average_pool, gradient.new_zeros(shape.tolist()), gradient, **how)
