"""A number as a bfloat16 and one or two more bytes, in plain torch, which every back end matches.

The high part is the nearest bfloat16, so that a model can compute with it. The low part is what
must be added to its bits, as a signed whole number. It is thus at most half a step of the high
part, also after someone has put another number there. Its bytes are the float32's own last two.
They are tensors apart, since neither gloo nor NCCL can send an int16.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

BYTE_DTYPES = (torch.int8, torch.uint8)  # of the low part, the more significant first
HALF_STEP = 0x8000
NAN = 0x7FC00000


def joined(high: Tensor, low: Tensor, shift: int) -> Tensor:
    """The float32 number, with `low` shifted up. Zero, infinity and NaN stay as they are."""
    high = high.float()
    whole = (high.view(torch.int32) + (low.int() << shift)).view(torch.float32)
    return torch.where(high.isfinite() & (high != 0), whole, high)


def high_part(x: Tensor, noise: Tensor, shift: int) -> Tensor:
    """In float32. `noise` is added to the bits of `x`, to round off those that no part has."""
    return (_raised(x, noise) + HALF_STEP >> shift << shift).view(torch.float32)


def low_byte(x: Tensor, noise: Tensor, shift: int) -> Tensor:
    """The number in the 8 bits from `shift` up, which has a sign unless it is the last."""
    bits = _raised(x, noise)
    return (bits << 24 - shift >> 24 if shift else bits & 0xFF).float()


def _raised(x: Tensor, noise: Tensor) -> Tensor:
    return torch.where(x.isnan(), NAN, x.float().view(torch.int32) + noise.int())


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    each.__name__: each for each in (joined, high_part, low_byte)
}
