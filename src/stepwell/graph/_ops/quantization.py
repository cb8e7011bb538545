"""Fake quantisation. Each op rounds in its own way, and none as torch's do."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from stepwell.graph._ops._checks import is_readable
from stepwell.graph._ops.table import op

Rounding = Literal["HALF_TO_EVEN", "HALF_UP"]


class _StraightThrough(torch.autograd.Function):
    """Has the value of `rounded` and the gradient of `x`. Adding their difference would round."""

    @staticmethod
    def forward(context: Any, x: Tensor, rounded: Tensor) -> Tensor:
        return rounded.view_as(rounded)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    if not x.requires_grad:
        return rounded
    return _StraightThrough.apply(x, rounded)  # type: ignore[no-untyped-call, no-any-return]


@op("QuantizeAndDequantizeV2")
def quantize_and_dequantize(
    x: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    signed_input: bool | Tensor = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: Rounding = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: Literal[-1] = -1,
) -> Tensor:
    """Zero is a level, and the levels are as close as will still cover the range."""
    if not 0 < num_bits < 62:
        raise ValueError(f"num_bits must be from 1 to 61, got {num_bits}")
    if not x.numel():
        return x
    with torch.no_grad():
        low, high = (low.to(x), high.to(x)) if range_given else x.aminmax()
        if is_readable(low) and low > high:
            raise ValueError(f"the range from {low.item()} to {high.item()} is empty")
        half = 2 ** (num_bits - 1)
        signed, unsigned = x.new_tensor([[narrow_range - half, half - 1], [0, 2 * half - 1]])
        first, last = torch.where(torch.as_tensor(signed_input, device=x.device), signed, unsigned)
        most = torch.finfo(x.dtype).max
        from_low = torch.where(first * low > 0, first / low, most)
        from_high = torch.where(last * high > 0, last / high, most)
        low_decides = from_low < from_high
        spacing = torch.where(low_decides, low / first, high / last)
        values = x
        if range_given:
            low = torch.where(low_decides, low, first * spacing)
            high = torch.where(low_decides, last * spacing, high)
            values = torch.maximum(torch.minimum(x, high), low)
        levels = values * torch.minimum(from_low, from_high)
        levels = levels.round_() if round_mode == "HALF_TO_EVEN" else levels.add_(0.5).floor_()
        rounded = levels.mul_(spacing)
    return _straight_through(x, rounded)


@op("QuantizeAndDequantize")
def quantize_with_fixed_range(
    x: Tensor,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    input_min: float = 0.0,
    input_max: float = 0.0,
) -> Tensor:
    low, high = x.new_tensor([input_min, input_max])
    return quantize_and_dequantize(
        x, low, high, signed_input=signed_input, num_bits=num_bits, range_given=range_given
    )


@op("QuantizeAndDequantizeV3")
def quantize_with_given_bits(
    x: Tensor,
    low: Tensor,
    high: Tensor,
    bits: Tensor,
    *,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: Literal[-1] = -1,
) -> Tensor:
    options = dict(signed_input=signed_input, range_given=range_given, narrow_range=narrow_range)
    return quantize_and_dequantize(x, low, high, num_bits=int(bits), **options)  # type: ignore[arg-type]


@op("FakeQuantWithMinMaxArgs")
def fake_quant_with_fixed_range(
    x: Tensor, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    if min >= max:
        raise ValueError(f"min must be less than max, got {min} and {max}")
    low, high, spacing = _nudged(x.new_tensor(min), x.new_tensor(max), num_bits, narrow_range)
    # This op alone multiplies by the inverse, which moves some ties.
    levels = (x.detach().clamp(low, high) - low) * (1 / spacing)
    rounded = levels.add_(0.5).floor_() * spacing + low
    return _straight_through(torch.where((x >= low) & (x <= high), x, 0), rounded)


@op("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(
    x: Tensor, minimum: Tensor, maximum: Tensor, *, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    """The ends of the range get the gradients of the values beyond them."""
    minimum, maximum = minimum.to(x.device), maximum.to(x.device)
    low, high, spacing = _nudged(minimum.detach(), maximum.detach(), num_bits, narrow_range)
    unset = (minimum == 0) & (maximum == 0)
    levels = (x.detach().clamp(low, high) - low) / spacing
    rounded = torch.where(unset, 0, levels.add_(0.5).floor_() * spacing + low)
    followed = torch.where(x < low, minimum, torch.where(x > high, maximum, x))  # NaN if unset
    return _straight_through(followed, rounded)


def _nudged(low: Tensor, high: Tensor, bits: int, narrow: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The range, shifted so that zero is a level, and the distance between levels."""
    if not 2 <= bits <= 16:
        raise ValueError(f"num_bits must be from 2 to 16, got {bits}")
    first, last = int(narrow), 2**bits - 1
    spacing = (high - low) / (last - first)
    zero = (first - low / spacing).clamp(first, last)
    zero = zero.floor() + (zero.frac() >= 0.5)
    return (first - zero) * spacing, (last - zero) * spacing, spacing


@op("Dequantize")
def dequantize(
    x: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    mode: Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"] = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Quantised integers as the numbers that they stand for, in one range or one for each slice."""
    first, last = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    shape = () if axis == -1 else (-1, *(1,) * (x.ndim - axis - 1))
    levels, low, high = x.to(low.dtype), low.reshape(shape), high.reshape(shape)
    if mode == "SCALED":
        step = (high / last).maximum(low / (first + narrow_range)) if first else high / last
        return (levels * step).to(dtype)
    step = (high - low) / (last - first)
    if mode == "MIN_FIRST":  # which makes zero one of the levels
        ratio = low / step
        low = torch.where(step == 0, low, (ratio.abs() + 0.5).floor() * ratio.sign() * step)
    return ((levels - first) * step + low).to(dtype)
