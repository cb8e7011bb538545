# mypy: ignore-errors
"""The Triton functions that generated kernels call. This is Triton's language, not Python."""

import triton
import triton.language as tl

from stepwell.kernels import rounding, split
from stepwell.kernels.cuda import abi

TILE = tl.constexpr(abi.TILE)
INFINITY = tl.constexpr(float("inf"))
(SHIFT_1, FACTOR_1), (SHIFT_2, FACTOR_2) = (map(tl.constexpr, r) for r in rounding.MIX_ROUNDS)
SHIFT_3, SCATTER = tl.constexpr(rounding.MIX_LAST_SHIFT), tl.constexpr(rounding.SCATTER)
# Scaled by these, no float32's square overflows or, in turn, underflows.
DOWN, UP = tl.constexpr(2.0**-70), tl.constexpr(2.0**90)
TOO_SMALL = tl.constexpr(2.0**-80)
LARGEST_BFLOAT16 = tl.constexpr(2.0**128 - 2.0**120)
LARGEST_FLOAT16, SMALLEST_NORMAL_FLOAT16 = tl.constexpr(65504.0), tl.constexpr(2.0**-14)
HALF_STEP, NAN_BITS = tl.constexpr(split.HALF_STEP), tl.constexpr(split.NAN)


@triton.jit
def finished_last(ticket, count):
    """Whether this is the last of `count` programs to get here. It then sees all their stores."""
    tl.debug_barrier()  # one thread takes the ticket, on behalf of all the program's
    last = tl.atomic_add(ticket, 1, sem="acq_rel") == count - 1
    tl.store(ticket, 0, mask=last)
    return last


@triton.jit
def sum_in_order(first, count):
    """The sum of what other programs of this launch stored, whatever order they ran in."""
    totals = tl.full([TILE], 0, tl.float64)
    for start in range(0, count.to(tl.int32), TILE):
        at = start + tl.arange(0, TILE)
        totals += tl.load(first + at, mask=at < count, other=0, volatile=True)
    return tl.sum(totals, 0)


@triton.jit
def add_square(small, usual, large, x):
    """Sums at three scales give float32 the range of float64, which many GPUs are slow at."""
    raised, lowered = x * UP, x * DOWN
    return small + raised * raised, usual + x * x, large + lowered * lowered


@triton.jit
def total_of_squares(small, usual, large):
    overflowed, underflowed = usual == INFINITY, usual < TOO_SMALL
    chosen = tl.where(overflowed, large, tl.where(underflowed, small, usual))
    undo = tl.where(overflowed, 1 / DOWN, tl.where(underflowed, 1 / UP, 1.0)).to(tl.float64)
    return tl.sum(chosen.to(tl.float64) * undo * undo, 0)


@triton.jit
def from_bfloat16(bits):
    """bfloat16 travels as uint16, and is converted with integers, which every GPU has."""
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def to_bfloat16(x):
    bits = x.to(tl.uint32, bitcast=True)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where(x == x, nearest_even, 0x7FC0).to(tl.uint16)


@triton.jit
def mix(word):
    word = (word ^ (word >> SHIFT_1)) * FACTOR_1
    word = (word ^ (word >> SHIFT_2)) * FACTOR_2
    return word ^ (word >> SHIFT_3)


@triton.jit
def random_key(seed, step, offset, draw):
    place = offset.to(tl.int64)
    word = mix(seed.to(tl.int64).to(tl.uint32) + step.to(tl.int64).to(tl.uint32))
    word = mix(word + (place >> 32).to(tl.uint32))
    return mix(word + draw) + place.to(tl.uint32)


@triton.jit
def random_bits(key, element):
    return mix((key + element.to(tl.uint32)) * SCATTER)


@triton.jit
def rounded_bfloat16(x, noise):
    cut = (x.to(tl.uint32, bitcast=True) + noise) >> 16 << 16
    return tl.where(tl.abs(x) < LARGEST_BFLOAT16, cut.to(tl.float32, bitcast=True), x)


@triton.jit
def rounded_float16(x, noise):
    size = tl.abs(x)
    lift = tl.where(size < SMALLEST_NORMAL_FLOAT16, SMALLEST_NORMAL_FLOAT16, 0.0)
    cut = ((size + lift).to(tl.uint32, bitcast=True) + (noise >> 3)) >> 13 << 13
    chosen = (cut.to(tl.float32, bitcast=True) - lift).to(tl.uint32, bitcast=True)
    signed = chosen | (x.to(tl.uint32, bitcast=True) >> 31 << 31)
    return tl.where(size < LARGEST_FLOAT16, signed.to(tl.float32, bitcast=True), x)


@triton.jit
def joined(high, low, shift: tl.constexpr):
    high = high.to(tl.float32)
    whole = high.to(tl.int32, bitcast=True) + (low.to(tl.int32) << shift)
    is_ordinary = (tl.abs(high) < INFINITY) & (high != 0)
    return tl.where(is_ordinary, whole.to(tl.float32, bitcast=True), high)


@triton.jit
def high_part(x, noise, shift: tl.constexpr):
    return ((raised(x, noise) + HALF_STEP) >> shift << shift).to(tl.float32, bitcast=True)


@triton.jit
def low_byte(x, noise, shift: tl.constexpr):
    byte = raised(x, noise) << (24 - shift) >> 24
    return byte if shift else byte & 0xFF


@triton.jit
def raised(x, noise):
    word = x.to(tl.float32).to(tl.int32, bitcast=True)
    return tl.where(x == x, word + noise.to(tl.int32), NAN_BITS)
