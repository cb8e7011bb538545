"""Element-wise arithmetic, comparison and logic, and casts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from stepwell.graph._ops._checks import is_readable
from stepwell.graph._ops.table import op

# TensorFlow's operands share one dtype, so torch's promotion never comes into play.
_AS_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Acos": torch.acos,
    "Acosh": torch.acosh,
    "Add AddV2": torch.add,
    "Asin": torch.asin,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Atan2": torch.atan2,
    "Atanh": torch.atanh,
    "BesselI0e": torch.special.i0e,
    "BesselI1e": torch.special.i1e,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Digamma": torch.digamma,
    "Erf": torch.erf,
    "Erfc": torch.erfc,
    "Erfinv": torch.erfinv,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Floor": torch.floor,
    "FloorMod": torch.remainder,
    "Greater": torch.gt,
    "GreaterEqual": torch.ge,
    "Inv Reciprocal": torch.reciprocal,
    "Invert": torch.bitwise_not,
    "IsFinite": torch.isfinite,
    "IsInf": torch.isinf,
    "IsNan": torch.isnan,
    "Less": torch.lt,
    "LessEqual": torch.le,
    "Lgamma": torch.lgamma,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "LogicalAnd": torch.logical_and,
    "LogicalNot": torch.logical_not,
    "LogicalOr": torch.logical_or,
    "Mod TruncateMod": torch.fmod,
    "Mul": torch.mul,
    "Ndtri": torch.special.ndtri,
    "Neg": torch.neg,
    "Rint Round": torch.round,
    "Rsqrt": torch.rsqrt,
    "Sign": torch.sgn,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Sqrt": torch.sqrt,
    "Square": torch.square,
    "Sub": torch.sub,
    "Tan": torch.tan,
}
for _names, _function in _AS_IN_TORCH.items():
    op(*_names.split())(_function)


@op("AddN", "AccumulateNV2")
def add_n(*terms: Tensor) -> Tensor:
    if any(term.shape != terms[0].shape for term in terms):
        raise ValueError(f"the shapes differ: {[list(term.shape) for term in terms]}")
    return functools.reduce(torch.add, terms)


@op("Div", "RealDiv", "TruncateDiv")
def divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() or x.is_complex() else x.div(y, rounding_mode="trunc")


@op("FloorDiv")
def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    # The quotient is rounded first: 1 // 0.1 is 10 in TensorFlow, and 9 in torch.
    return (x / y).detach().floor() if x.is_floating_point() else x // y


@op("DivNoNan")
def divide_no_nan(x: Tensor, y: Tensor) -> Tensor:
    zero = y == 0
    return (x / y.masked_fill(zero, 1)).masked_fill(zero, 0)


@op("MulNoNan")
def multiply_no_nan(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((y == 0) & ~x.isfinite(), 0, x) * y


@op("Xdivy")
def x_divide_y(x: Tensor, y: Tensor) -> Tensor:
    zero = x == 0
    return (x / torch.where(zero, 1, y)).masked_fill(zero, 0)


@op("Xlogy")
def x_log_y(x: Tensor, y: Tensor) -> Tensor:
    return x * torch.where(x == 0, 1, y).log()


@op("Xlog1py")
def x_log1p_y(x: Tensor, y: Tensor) -> Tensor:
    return x * torch.where(x == 0, 0, y).log1p()


@op("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    if y.requires_grad:  # where the base has no logarithm, the exponent's gradient is 0, not NaN
        y = torch.where(x > 0, y, y.detach())
    elif not (y.is_floating_point() or y.is_complex()) and is_readable(y) and (y < 0).any():
        raise ValueError("an integer cannot be raised to a negative power")
    elif y.ndim == 0 and is_readable(y) and y.item() == 2:  # torch's general power is far slower
        return x.square()
    return x.pow(y)


@op("SquaredDifference")
def squared_difference(x: Tensor, y: Tensor) -> Tensor:
    difference = x - y
    return difference * difference.conj() if x.is_complex() else difference.square()


@op("Maximum")
def maximum(x: Tensor, y: Tensor) -> Tensor:
    """The larger value. Unlike in torch, `x` wins a tie's gradient, and NaN in `y` is ignored."""
    return torch.where(x < y, y, x)


@op("Minimum")
def minimum(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y < x, y, x)


@op("ClipByValue")
def clip_by_value(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return maximum(minimum(x, high), low)


@op("Equal")
def equal(x: Tensor, y: Tensor, *, incompatible_shape_error: Literal[True] = True) -> Tensor:
    return x == y


@op("NotEqual")
def not_equal(x: Tensor, y: Tensor, *, incompatible_shape_error: Literal[True] = True) -> Tensor:
    return x != y


@op("ApproximateEqual")
def approximately_equal(x: Tensor, y: Tensor, *, tolerance: float = 1e-5) -> Tensor:
    return (x - y).abs() < tolerance


@op("LeftShift")
def left_shift(x: Tensor, y: Tensor) -> Tensor:
    return x << y.clamp(0, 8 * x.itemsize - 1)


@op("RightShift")
def right_shift(x: Tensor, y: Tensor) -> Tensor:
    return x >> y.clamp(0, 8 * x.itemsize - 1)


@op("Cast")
def cast(x: Tensor, *, DstT: torch.dtype, Truncate: Literal[False] = False) -> Tensor:
    return (x.real if x.is_complex() and not DstT.is_complex else x).to(DstT)


@op("Bitcast")
def bitcast(x: Tensor, *, type: torch.dtype) -> Tensor:
    x = x.detach().contiguous()
    if type.itemsize < x.itemsize:
        return x.unsqueeze(-1).view(type)
    if type.itemsize == x.itemsize:
        return x.view(type)
    if x.shape[-1:] != (type.itemsize // x.itemsize,):
        raise ValueError(f"the last axis of {list(x.shape)} does not make one {type}")
    return x.view(type).squeeze(-1)


@op("Bucketize")
def bucketize(x: Tensor, *, boundaries: tuple[float, ...]) -> Tensor:
    edges = torch.tensor(boundaries, dtype=torch.float32, device=x.device)
    return torch.bucketize(x.contiguous(), edges, right=True, out_int32=True)


# A loss that holds `tf.gradients`, as a gradient penalty does, runs the ops below.


@op("SqrtGrad")
def sqrt_gradient(y: Tensor, gradient: Tensor) -> Tensor:
    return 0.5 * gradient / y


@op("RsqrtGrad")
def rsqrt_gradient(y: Tensor, gradient: Tensor) -> Tensor:
    return -0.5 * gradient * y**3


@op("InvGrad", "ReciprocalGrad")
def reciprocal_gradient(y: Tensor, gradient: Tensor) -> Tensor:
    return -gradient * y.square()
