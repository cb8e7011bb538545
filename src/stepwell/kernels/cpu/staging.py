"""Lets a pass's loop over elements see slots in 8 bits as float32, one block at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stepwell.kernels.blockwise import BLOCK, scales_name
from stepwell.kernels.cpu.arithmetic import F32, I1, I8, I16, I32, I64, Lanes, call, prefetch
from stepwell.kernels.cpu.blockwise import CODES, NUMBERS, Coder
from stepwell.kernels.cpu.writer import Writer
from stepwell.kernels.program import Pass

# Takes the pointers to use, a range of elements, whether that is a whole block, and the sums.
RunBlock = Callable[[dict[str, Any], Any, Any, bool, list[Any]], list[Any]]


class Staging:
    """Decodes each block onto the stack before it is run, and encodes it from there afterwards."""

    def __init__(self, writer: Writer, sweep: Pass) -> None:
        """Call this in the function's first basic block."""
        self._writer, self._coder = writer, Coder(writer.builder)
        read = {each.data for each in sweep.code if each.op == "tensor"}
        self._read = [name for name in sweep.quantised if name in read]
        self._stored = [name for name, _ in sweep.stores if name in sweep.quantised]
        self._numbers = {name: writer.on_stack(NUMBERS) for name in sweep.quantised}
        self._short = writer.on_stack(CODES) if sweep.quantised else None

    def run(
        self,
        row: Mapping[str, Any],
        ahead: Mapping[str, Any],
        span: Sequence[Any],
        draw: Callable[[Any], Any],
        totals: list[Any],
        run_block: RunBlock,
    ) -> list[Any]:
        """Run a `span` of a row that begins where a block does. `draw` gives a block's noise."""
        writer, builder, (start, stop) = self._writer, self._writer.builder, span
        middle = builder.sub(stop, builder.and_(builder.sub(stop, start), I64(BLOCK - 1)))

        def run(first: Any, totals: list[Any], count: Any = None) -> list[Any]:
            for name in self._numbers:
                prefetch(builder, writer.at(ahead[name], first, I8))
            noise = draw(first) if self._stored else None
            for name in self._read:
                self._decode(name, row, first, count)
            back = builder.neg(first)
            staged = {name: writer.at(each, back, F32) for name, each in self._numbers.items()}
            end = builder.add(first, I64(BLOCK)) if count is None else stop
            totals = run_block({**row, **staged}, first, end, count is None, totals)
            for name in self._stored:
                self._encode(name, row, first, count, noise)
            return totals

        totals = writer.loop(start, middle, BLOCK, totals, run)
        rest = builder.sub(stop, middle)
        return writer.loop(middle, stop, BLOCK, totals, lambda at, sums: run(at, sums, rest))

    def _decode(self, name: str, row: Mapping[str, Any], first: Any, count: Any) -> None:
        builder, (codes, scale) = self._writer.builder, self._places(name, row, first)
        if count is not None:  # the memory after a short block may be nobody's
            codes = self._copy(self._short, codes, count)
        codes, scale = builder.load(codes, typ=CODES, align=1), builder.load(scale, typ=I16)
        self._store(self._coder.decode(codes, scale), self._numbers[name])

    def _encode(
        self, name: str, row: Mapping[str, Any], first: Any, count: Any, noise: Any
    ) -> None:
        builder, (place, scale_place) = self._writer.builder, self._places(name, row, first)
        numbers = builder.load(self._numbers[name], typ=NUMBERS, align=BLOCK)
        if count is not None:
            lanes = Lanes(builder, BLOCK, F32)
            limit = builder.insert_element(lanes.of(I32)(None), builder.trunc(count, I32), I32(0))
            inside = builder.icmp_signed("<", lanes.of(I32)([*range(BLOCK)]), lanes.spread(limit))
            numbers = builder.select(inside, numbers, NUMBERS(None))
        codes, scale = self._coder.encode(numbers, noise)
        builder.store(scale, scale_place)
        self._store(codes, place if count is None else self._short)
        if count is not None:
            self._copy(place, self._short, count)

    def _places(self, name: str, row: Mapping[str, Any], first: Any) -> tuple[Any, Any]:
        block = self._writer.builder.udiv(first, I64(BLOCK))
        return self._writer.at(row[name], first, I8), self._writer.at(
            row[scales_name(name)], block, I16
        )

    def _store(self, value: Any, place: Any) -> None:
        self._writer.builder.store(value, place, align=1)

    def _copy(self, target: Any, source: Any, count: Any) -> Any:
        call(self._writer.builder, "llvm.memcpy.p0.p0.i64", None, [target, source, count, I1(0)])
        return target
