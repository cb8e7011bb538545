# mypy: ignore-errors
"""Decodes and encodes as `stepwell.kernels.blockwise` does. This is Triton's language."""

import triton
import triton.language as tl

from stepwell.kernels import blockwise
from stepwell.kernels.cuda.library import SCATTER, random_bits

BLOCK, WORDS_DRAWN = tl.constexpr(blockwise.BLOCK), tl.constexpr(blockwise.WORDS_DRAWN)
FRACTION, SIGN = tl.constexpr(blockwise.FRACTION), tl.constexpr(blockwise.SIGN)
INFINITY, NAN = tl.constexpr(blockwise.INFINITY), tl.constexpr(blockwise.NAN)
HIGHEST_CODE = tl.constexpr(blockwise.HIGHEST_CODE)
FINE_LEVELS = tl.constexpr(blockwise.FINE_LEVELS)
FEWEST_DIGITS = tl.constexpr(blockwise.FEWEST_DIGITS)
SPAN_1, SPAN_2, SPAN_3 = map(tl.constexpr, blockwise.UNSIGNED_SPANS)
SIGNED_SPAN, NOT_FINITE = tl.constexpr(blockwise.SIGNED_SPAN), tl.constexpr(blockwise.NOT_FINITE)


@triton.jit
def decode(codes, scale):
    """Each element comes with its block's scale."""
    codes, scale = codes.to(tl.int32), scale.to(tl.int32)
    signed, digits = scale >> 2 & 1, (scale & 3) + FEWEST_DIGITS
    highest = halved_if(signed, HIGHEST_CODE)
    level = codes & highest
    above_knee = (level - knee_level(signed)) << FRACTION
    size = (scale & INFINITY) + tl.minimum(above_knee, above_knee >> digits)
    size = tl.where(level == highest, NAN, tl.where(level == highest - 1, INFINITY, size))
    word = tl.where(level == 0, 0, size) | ((codes - level) << 8)
    return (word << 16).to(tl.float32, bitcast=True)


@triton.jit
def encode(x, key, element, length: tl.constexpr):
    """The codes of whole blocks, and each one's scale. `element` has their numbers."""
    lane = tl.arange(0, length) % BLOCK
    half = (random_bits(key, element - lane + lane % WORDS_DRAWN) * SCATTER) >> 16
    drawn = random_bits(key, element - lane + lane // 4)
    noise = (drawn >> (lane % 4 * 8 + 1).to(tl.uint32) & 0x7F).to(tl.int32)
    bits = tl.where(x == x, x.to(tl.int32, bitcast=True), NAN << 16)
    words = tl.reshape((bits + half.to(tl.int32)) >> 16, [length // BLOCK, BLOCK])

    size, negative = words & (SIGN - 1), (words < 0).to(tl.int32)
    largest = tl.max(size, 1, keep_dims=True)
    top = tl.max(tl.where(size < INFINITY, size, 0), 1, keep_dims=True) >> FRACTION
    span = top - (tl.min(tl.where(size == 0, SIGN, size), 1, keep_dims=True) >> FRACTION)
    signed = tl.max(negative, 1, keep_dims=True)
    more = tl.where(span < SPAN_3, 3, tl.where(span < SPAN_2, 2, tl.where(span < SPAN_1, 1, 0)))
    more = tl.where(signed == 1, tl.where(span < SIGNED_SPAN, 1, 0), more)
    digits = more + FEWEST_DIGITS
    knee = tl.maximum(top + 1 - (halved_if(signed, FINE_LEVELS) >> digits), 0) << FRACTION

    above_knee = size - knee
    position = tl.where(above_knee > 0, above_knee << digits, above_knee)
    level = ((position + tl.reshape(noise, size.shape)) >> FRACTION) + knee_level(signed)
    special = halved_if(signed, HIGHEST_CODE) - (size == INFINITY).to(tl.int32)
    level = tl.where(size < INFINITY, tl.maximum(level, 1 - signed), special)
    codes = tl.where(size == 0, 0, level) | (negative << 7)
    scale = knee | more | (signed << 2) | tl.where(largest < INFINITY, 0, NOT_FINITE)
    scales = tl.reshape(tl.broadcast_to(scale, size.shape), [length])
    return tl.reshape(codes, [length]).to(tl.uint8), scales.to(tl.uint16)


@triton.jit
def halved_if(signed, levels: tl.constexpr):
    return tl.where(signed == 1, levels // 2, levels)


@triton.jit
def knee_level(signed):
    return halved_if(signed, HIGHEST_CODE - FINE_LEVELS) - 2
