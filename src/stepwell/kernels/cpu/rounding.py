"""LLVM code for stochastic rounding, as `stepwell.kernels.rounding` defines it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from llvmlite import ir

from stepwell.kernels.cpu.arithmetic import F32, I16, I32, I64, Lanes
from stepwell.kernels.rounding import DROPPED_BITS, HALF_DTYPES, MIX_LAST_SHIFT, MIX_ROUNDS, SCATTER

_SIGN = 0x80000000


class Rounder:
    """Works in 32-bit lanes throughout, since AVX2 has no wider multiplication."""

    def __init__(self, builder: Any, lanes: Lanes) -> None:
        self._builder = builder
        self._lanes = lanes

    def key(self, args: Sequence[Any], draw: int) -> Any:
        builder, lanes = self._builder, self._lanes
        seed, step, offset = (builder.fptosi(arg, lanes.of(I64)) for arg in args)
        parameter = builder.lshr(offset, lanes.constant(I64, 32))
        word, step, parameter, first = (
            builder.trunc(each, lanes.of(I32)) for each in (seed, step, parameter, offset)
        )
        for part in (step, parameter, self._word(draw)):
            word = self._mix(builder.add(word, part))
        return builder.add(word, first)

    def random_bits(self, key: Any, element: Any) -> Any:
        """The words of the elements from number `element` on."""
        builder, lanes = self._builder, self._lanes
        # Multiplied out, so that the loop over elements is left with one scalar product.
        first = builder.mul(builder.trunc(element, I32), I32(SCATTER))
        first = builder.insert_element(ir.VectorType(I32, 1)(None), first, I32(0))
        by_lane = builder.add(key, lanes.of(I32)(list(range(lanes.width))))
        by_lane = builder.mul(by_lane, self._word(SCATTER))
        return self._mix(builder.add(by_lane, lanes.spread(first)))

    def narrow(self, value: Any, bits: Any, half: int, dtype: torch.dtype) -> Any:
        """`value` as it is to lie in memory."""
        builder, lanes = self._builder, self._lanes
        if dtype not in HALF_DTYPES:
            return lanes.narrow(value, dtype)
        value = builder.fptrunc(value, lanes.of(F32))
        noise = self._right(bits, 16) if half else builder.and_(bits, self._word(0xFFFF))
        size = self._as_float(builder.and_(self._as_word(value), self._word(_SIGN - 1)))
        in_range = self._below(size, torch.finfo(dtype).max)
        if dtype == torch.bfloat16:
            return self._bfloat16(value, noise, in_range)
        return lanes.narrow(
            builder.select(in_range, self._float16(value, size, noise), value), dtype
        )

    def _bfloat16(self, value: Any, noise: Any, in_range: Any) -> Any:
        builder, lanes = self._builder, self._lanes
        usual = builder.add(self._as_word(value), noise)
        before, mask = builder.block, builder.bitcast(in_range, ir.IntType(lanes.width))
        # A branch that is hardly ever taken costs less than choosing in every lane.
        with builder.if_then(builder.icmp_signed("!=", mask, mask.type(-1)), likely=False):
            nearest = builder.zext(lanes.narrow(value, torch.bfloat16), usual.type)
            nearest = builder.shl(nearest, self._word(16))
            rare, branch = builder.select(in_range, usual, nearest), builder.block
        word = builder.phi(usual.type)
        word.add_incoming(usual, before)
        word.add_incoming(rare, branch)
        return builder.trunc(self._right(word, 16), lanes.of(I16))

    def _float16(self, value: Any, size: Any, noise: Any) -> Any:
        builder, lanes = self._builder, self._lanes
        dropped, normal = DROPPED_BITS[torch.float16], torch.finfo(torch.float16).smallest_normal
        lift = builder.select(
            self._below(size, normal), lanes.constant(F32, normal), lanes.constant(F32, 0.0)
        )
        word = self._as_word(builder.fadd(size, lift))
        word = builder.add(word, self._right(noise, 16 - dropped))
        chosen = builder.fsub(self._as_float(builder.and_(word, self._word(-1 << dropped))), lift)
        sign = builder.and_(self._as_word(value), self._word(_SIGN))
        return self._as_float(builder.or_(self._as_word(chosen), sign))

    def _mix(self, word: Any) -> Any:
        builder = self._builder
        for shift, factor in MIX_ROUNDS:
            word = builder.mul(builder.xor(word, self._right(word, shift)), self._word(factor))
        return builder.xor(word, self._right(word, MIX_LAST_SHIFT))

    def _below(self, value: Any, limit: float) -> Any:
        return self._builder.fcmp_ordered("<", value, self._lanes.constant(F32, limit))

    def _right(self, word: Any, shift: int) -> Any:
        return self._builder.lshr(word, self._word(shift))

    def _word(self, value: int) -> Any:
        return self._lanes.constant(I32, value)

    def _as_word(self, value: Any) -> Any:
        return self._builder.bitcast(value, self._lanes.of(I32))

    def _as_float(self, word: Any) -> Any:
        return self._builder.bitcast(word, self._lanes.of(F32))
