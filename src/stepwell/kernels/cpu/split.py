"""LLVM code for numbers in two parts, as `stepwell.kernels.split` defines them."""

from __future__ import annotations

from typing import Any

from stepwell.kernels.cpu.arithmetic import F32, I8, I16, I32, Lanes
from stepwell.kernels.split import HALF_STEP, NAN


class Splitter:
    """The parts that it makes are as they are to lie in memory."""

    def __init__(self, builder: Any, lanes: Lanes) -> None:
        self._builder, self._lanes = builder, lanes

    def joined(self, high: Any, low: Any, shift: int) -> Any:
        builder, lanes = self._builder, self._lanes
        narrow, word = builder.fptrunc(high, lanes.of(F32)), self._as_word(high)
        # Only zero, infinity and NaN are their own doubles.
        is_ordinary = builder.fcmp_ordered("!=", builder.fadd(narrow, narrow), narrow)
        low = builder.shl(builder.fptosi(low, word.type), self._word(shift))
        whole = builder.select(is_ordinary, builder.add(word, low), word)
        return lanes.widen(builder.bitcast(whole, lanes.of(F32)))

    def high_part(self, value: Any, noise: Any) -> Any:
        nearest = self._builder.add(self._raised(value, noise), self._word(HALF_STEP))
        return self._builder.trunc(self._builder.lshr(nearest, self._word(16)), self._lanes.of(I16))

    def low_byte(self, value: Any, noise: Any, shift: int) -> Any:
        kept = self._builder.lshr(self._raised(value, noise), self._word(shift))
        return self._builder.trunc(kept, self._lanes.of(I8))

    def _raised(self, value: Any, noise: Any) -> Any:
        builder = self._builder
        raised = builder.add(self._as_word(value), builder.fptosi(noise, self._lanes.of(I32)))
        return builder.select(builder.fcmp_unordered("uno", value, value), self._word(NAN), raised)

    def _as_word(self, value: Any) -> Any:
        lanes = self._lanes
        return self._builder.bitcast(self._builder.fptrunc(value, lanes.of(F32)), lanes.of(I32))

    def _word(self, value: int) -> Any:
        return self._lanes.constant(I32, value)
