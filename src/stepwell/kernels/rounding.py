"""Stochastic rounding in plain torch, which every back end must match to the bit.

The random bits are a hash of where and when they are used. So there is no generator to save, and
no order of work can change them. Words are unsigned and 32 bits wide, held here in wider integers.
"""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor

_Words = TypeVar("_Words", int, Tensor)

HALF_DTYPES = (torch.bfloat16, torch.float16)
# Shift and xor, then multiply; and at last shift and xor again. The constants are those of
# "lowbias32", from Chris Wellons's search for the least biased hash of this shape.
MIX_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B))
MIX_LAST_SHIFT = 16
# 2**32 over the golden ratio, by which element numbers are multiplied first. Without it, elements
# 15,360 apart would round with a correlation of 3%.
SCATTER = 0x9E3779B9
# How many bits of a float32's significand each dtype lacks.
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_WORD = 0xFFFFFFFF


def rng_offset(parameter: int, first_element: int) -> int:
    """Where a tensor's random bits begin, in one number that a float64 holds exactly."""
    return (parameter << 32) | (first_element & _WORD)


def key(seed: int, step: int, offset: int, draw: int) -> int:
    """What a tensor's element numbers are added to. Each step has an unrelated one."""
    word = seed
    for part in (step, offset >> 32, draw):
        word = _mix(word + part)
    return (word + offset) & _WORD


def random_bits(key: int | Tensor, elements: Tensor) -> Tensor:
    """A word for each of these int64 element numbers: enough for two roundings."""
    return _mix(times((elements + key) & _WORD, SCATTER))


def rounded(x: Tensor, bits: Tensor, half: int, dtype: torch.dtype) -> Tensor:
    """`x` as one of its two neighbours in a half-precision `dtype`, with `x` as the mean.

    NaN, and all from the largest finite value up, convert as they do without randomness.
    """
    x, limits, dropped = x.float(), torch.finfo(dtype), DROPPED_BITS[dtype]
    noise = (((bits >> 16) if half else (bits & 0xFFFF)) >> (16 - dropped)).int()

    def cut(size: Tensor) -> Tensor:
        return ((size.view(torch.int32) + noise) & (-1 << dropped)).view(torch.float32)

    size = x.abs()
    if dtype == torch.float16:
        # Its subnormals are spaced like its smallest normal numbers, so are rounded among those.
        lift = (size < limits.smallest_normal).float() * limits.smallest_normal
        chosen = cut(size + lift) - lift
    else:
        chosen = cut(size)
    return torch.where(size < limits.max, chosen.copysign(x), x).to(dtype)


def _mix(word: _Words) -> _Words:
    word = word & _WORD
    for shift, factor in MIX_ROUNDS:
        word = times(word ^ word >> shift, factor)
    return word ^ word >> MIX_LAST_SHIFT


def times(word: _Words, factor: int) -> _Words:
    # As a signed word, the factor gives the same low bits and cannot overflow an int64.
    return word * (factor - (factor >> 31 << 32)) & _WORD
