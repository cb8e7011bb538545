"""What a rule of your own computes with, beside `+ - * / **`, `abs` and comparisons."""

from stepwell.kernels.settings import Settings
from stepwell.kernels.values import (
    Value,
    maximum,
    mean,
    minimum,
    norm,
    on_matrices,
    sign,
    sqrt,
    where,
)
from stepwell.optim._trace import Slots, Weight

__all__ = [
    "Settings",
    "Slots",
    "Value",
    "Weight",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "on_matrices",
    "sign",
    "sqrt",
    "where",
]
