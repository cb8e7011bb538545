"""LLVM code that decodes and encodes one block, as `stepwell.kernels.blockwise` defines it.

The work is in 16-bit lanes, of which a register holds twice as many as of floats. x86 widens and
narrows cheaply only within each 128 bits of a register, so those lanes are not in the elements'
order. Any order gives the same result.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir

from stepwell.kernels.blockwise import (
    BLOCK,
    FRACTION,
    INFINITY,
    NAN,
    NOT_FINITE,
    SIGN,
    WORDS_DRAWN,
    Format,
)
from stepwell.kernels.cpu.arithmetic import F32, I8, I16, I32, I64, Lanes, call
from stepwell.kernels.cpu.rounding import Rounder
from stepwell.kernels.rounding import SCATTER

CODES, NUMBERS = ir.VectorType(I8, BLOCK), ir.VectorType(F32, BLOCK)
_WORDS, _BITS = ir.VectorType(I16, BLOCK), ir.VectorType(I32, BLOCK)
_HALF, _QUADS = ir.VectorType(I16, BLOCK // 2), ir.VectorType(F32, BLOCK // 4)

# Each 16-bit lane's element, and its byte once the codes are transposed in groups of four.
_LANES = [(half, part, lane) for half in range(2) for part in range(4) for lane in range(8)]
_ELEMENT = [32 * half + 16 * (lane // 4) + 4 * part + lane % 4 for half, part, lane in _LANES]
_BYTE = [16 * part + 8 * half + lane for half, part, lane in _LANES]

_WIDEST_SPAN = 15  # all wider ones have its format
_BY_SCALE = [Format.of_scale(bits) for bits in range(NOT_FINITE)]
_BY_SPAN = [Format.of_span(signed, span) for span in range(_WIDEST_SPAN + 1) for signed in (0, 1)]
_TWICE = 0x10001  # puts a 16-bit number in both halves of a word


class Coder:
    """What follows from a block's format is looked up, since a load can spread it for nothing."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def decode(self, codes: Any, scale: Any) -> Any:
        """A block's float32 numbers."""
        b = self._builder
        knee, highest, knee_level, digits, sign = self._read_scale(
            scale,
            lambda f: (f.highest_level << 8, f.knee_level << FRACTION, f.digits, f.signed * SIGN),
        )
        words = self._in_high_bytes(codes)
        level = b.lshr(b.and_(words, highest), _all(8 - FRACTION))
        above_knee = b.sub(level, knee_level)
        size = self._either("smin", above_knee, b.ashr(above_knee, digits))
        size = b.add(size, knee)
        size = b.select(b.icmp_unsigned("==", level, _all(0)), _all(0), size)

        def with_nonfinite() -> Any:
            below = b.lshr(b.sub(highest, b.and_(words, highest)), _all(8))
            found = b.select(b.icmp_unsigned("==", below, _all(1)), _all(INFINITY), size)
            return b.select(b.icmp_unsigned("==", below, _all(0)), _all(NAN), found)

        size = self._rarely(self._has_nonfinite(scale), with_nonfinite, size)
        halves = (n for element in range(BLOCK) for n in (0, BLOCK + _ELEMENT.index(element)))
        return b.bitcast(self._pick(halves, _all(0), b.or_(size, b.and_(words, sign))), NUMBERS)

    def noise(self, key: Any, element: Any) -> tuple[Any, Any]:
        """The random bits of the block that begins with number `element`, for all its slots."""
        b, lanes = self._builder, Lanes(self._builder, WORDS_DRAWN, F32)
        words = Rounder(b, lanes).random_bits(lanes.spread(key), element)
        halves = b.lshr(b.mul(words, lanes.constant(I32, SCATTER)), lanes.constant(I32, 16))
        sevens = b.lshr(self._in_high_bytes(b.bitcast(words, CODES)), _all(16 - FRACTION))
        return self._pick((n % WORDS_DRAWN for n in range(BLOCK)), halves), sevens

    def measure(self, numbers: Any, noise: Any) -> tuple[Any, Any]:
        """Round a block's float32 numbers to bfloat16 words, and choose their scale."""
        b = self._builder
        words = self._in_bfloat16(numbers, noise)
        size = b.and_(words, _all(SIGN - 1))
        largest = self._over_block("umax", size)
        has_nonfinite = b.icmp_unsigned(">=", largest, I32(INFINITY))

        def largest_finite() -> Any:
            return self._over_block("umax", b.select(self._is_finite(size), size, _all(0)))

        largest = self._rarely(has_nonfinite, largest_finite, largest)
        # Less one, zeros wrap round and are out of the way.
        smallest = b.add(self._over_block("umin", b.sub(size, _all(1))), I32(1))
        top, bottom = (b.lshr(each, I32(FRACTION)) for each in (largest, smallest))
        span = self._either("smin", b.sub(top, bottom), I32(_WIDEST_SPAN))
        signs = b.icmp_signed("<", b.or_(*self._halves(words)), _HALF(None))
        row = b.add(
            b.shl(self._either("smax", span, I32(0)), I32(1)), b.zext(self._any(signs), I32)
        )
        octaves, bits = self._look_up(row, [(f.fine_octaves - 1, f.bits) for f in _BY_SPAN])
        knee = self._either("smax", b.sub(top, b.and_(octaves, I32(0xFF))), I32(0))
        bits = b.or_(bits, b.select(has_nonfinite, I32(NOT_FINITE), I32(0)))
        return words, b.trunc(b.or_(b.shl(knee, I32(FRACTION)), bits), I16)

    def encode(self, words: Any, scale: Any, noise: Any) -> Any:
        """The codes of a block that has been measured."""
        b = self._builder
        knee, factor, knee_level, least, highest = self._read_scale(
            scale,
            lambda f: (
                1 << f.digits,
                f.knee_level << FRACTION,
                f.least_level << FRACTION,
                f.highest_level,
            ),
        )
        size = b.and_(words, _all(SIGN - 1))
        above_knee = b.sub(size, knee)
        level = b.select(
            b.icmp_signed(">", above_knee, _all(0)), b.mul(above_knee, factor), above_knee
        )
        level = b.add(level, b.add(noise, knee_level))
        level = b.lshr(self._either("smax", level, least), _all(FRACTION))
        level = b.select(b.icmp_unsigned("==", size, _all(0)), _all(0), level)

        def with_nonfinite() -> Any:
            infinite = b.zext(b.icmp_unsigned("==", size, _all(INFINITY)), _WORDS)
            return b.select(self._is_finite(size), level, b.sub(highest, infinite))

        level = self._rarely(self._has_nonfinite(scale), with_nonfinite, level)
        codes = b.or_(level, b.and_(b.lshr(words, _all(8)), _all(0x80)))
        return self._pick(map(_ELEMENT.index, range(BLOCK)), b.trunc(codes, CODES))

    def _read_scale(self, scale: Any, wanted: Callable[[Format[int]], Sequence[int]]) -> list[Any]:
        """The knee, and what is `wanted` of the format, each in every lane."""
        b = self._builder
        scale = b.zext(scale, I32)
        knee = b.mul(b.and_(scale, I32(INFINITY)), I32(_TWICE))
        found = self._look_up(b.and_(scale, I32(NOT_FINITE - 1)), [*map(wanted, _BY_SCALE)])
        return [self._spread(each) for each in (knee, *found)]

    def _has_nonfinite(self, scale: Any) -> Any:
        return self._builder.icmp_unsigned("!=", self._builder.and_(scale, I16(NOT_FINITE)), I16(0))

    def _is_finite(self, size: Any) -> Any:
        return self._builder.icmp_unsigned("<", size, _all(INFINITY))

    def _halves(self, block: Any) -> list[Any]:
        return [self._pick(range(start, start + BLOCK // 2), block) for start in (0, BLOCK // 2)]

    def _in_bfloat16(self, numbers: Any, noise: Any) -> Any:
        b = self._builder

        def with_plain_nans() -> Any:  # or the noise could carry one into a zero
            nan = b.bitcast(_BITS([NAN << 16] * BLOCK), NUMBERS)
            return b.select(b.fcmp_unordered("uno", numbers, numbers), nan, numbers)

        has_nan = self._any(b.fcmp_unordered("uno", *self._halves(numbers)))
        numbers = self._rarely(has_nan, with_plain_nans, numbers)
        words = b.lshr(b.add(b.bitcast(numbers, _BITS), noise), _BITS([16] * BLOCK))
        return self._pick(
            (2 * n for n in _ELEMENT), b.bitcast(words, ir.VectorType(I16, 2 * BLOCK))
        )

    def _in_high_bytes(self, codes: Any) -> Any:
        b = self._builder
        quads = self._pick((4 * (n % 4) + n // 4 for n in range(16)), b.bitcast(codes, _QUADS))
        # The fence keeps LLVM from merging the two shuffles into a slower one.
        quads = call(b, "llvm.arithmetic.fence.v16f32", _QUADS, [quads])
        places = (n for byte in _BYTE for n in (byte, BLOCK + byte))
        return b.bitcast(self._pick(places, CODES(None), b.bitcast(quads, CODES)), _WORDS)

    def _look_up(self, row: Any, table: Sequence[Sequence[int]]) -> list[Any]:
        """The numbers in a row of a constant table, each in both halves of a word."""
        b, width = self._builder, len(table[0])
        words = [number * _TWICE for each in table for number in each]
        name, kind = f"formats{zlib.crc32(repr(words).encode())}", ir.ArrayType(I32, len(words))
        if (place := b.module.globals.get(name)) is None:
            place = ir.GlobalVariable(b.module, kind, name)
            place.initializer, place.global_constant, place.linkage = kind(words), True, "private"
        first = b.mul(b.zext(row, I64), I64(width))
        return [b.load(b.gep(place, [I64(0), b.add(first, I64(n))])) for n in range(width)]

    def _spread(self, twice: Any) -> Any:
        single = self._builder.insert_element(ir.VectorType(I32, 1)(None), twice, I32(0))
        return self._builder.bitcast(self._pick([0] * (BLOCK // 2), single), _WORDS)

    def _pick(self, places: Iterable[int], first: Any, second: Any = None) -> Any:
        places = list(places)
        mask = ir.VectorType(I32, len(places))(places)
        return self._builder.shuffle_vector(first, first if second is None else second, mask)

    def _rarely(self, condition: Any, compute: Callable[[], Any], usual: Any) -> Any:
        b, before = self._builder, self._builder.block
        with b.if_then(condition, likely=False):
            rare, branch = compute(), b.block
        chosen = b.phi(usual.type)
        chosen.add_incoming(usual, before)
        chosen.add_incoming(rare, branch)
        return chosen

    def _any(self, conditions: Any) -> Any:
        mask = self._builder.bitcast(conditions, ir.IntType(conditions.type.count))
        return self._builder.icmp_unsigned("!=", mask, mask.type(0))

    def _over_block(self, op: str, words: Any) -> Any:
        found = call(self._builder, f"llvm.vector.reduce.{op}.v{BLOCK}i16", I16, [words])
        return self._builder.zext(found, I32)

    def _either(self, op: str, a: Any, b: Any) -> Any:
        kind = f"v{BLOCK}i16" if a.type == _WORDS else "i32"
        return call(self._builder, f"llvm.{op}.{kind}", a.type, [a, b])


def _all(word: int) -> Any:
    return _WORDS([word] * BLOCK)
