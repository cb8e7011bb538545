"""Lets a pass's loop over elements see slots in 8 bits as float32, one block at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from stepwell.kernels.blockwise import BLOCK, scales_name
from stepwell.kernels.cpu.arithmetic import F32, I8, I16, I32, I64, Lanes, call, prefetch
from stepwell.kernels.cpu.blockwise import CODES, NUMBERS, Coder
from stepwell.kernels.cpu.writer import Writer
from stepwell.kernels.program import Pass

_MASKED = f"llvm.masked.%s.v{BLOCK}i8.p0"  # the memory after a short block may be nobody's
# Takes the pointers to use, a range of elements, whether that is a whole block, and the sums.
RunBlock = Callable[[dict[str, Any], Any, Any, bool, list[Any]], list[Any]]


class Row(NamedTuple):
    """What stays the same for the blocks of one row."""

    bases: Mapping[str, Any]
    ahead: Mapping[str, Any]  # what to fetch meanwhile
    run: RunBlock
    key: Any  # of the random bits, if the pass stores codes
    first: Any  # the number of its first element


class Staging:
    """Decodes each block onto the stack before it is run, and encodes it from there afterwards."""

    def __init__(self, writer: Writer, sweep: Pass) -> None:
        """Call this in the function's first basic block."""
        self._writer, self._builder, self._coder = writer, writer.builder, Coder(writer.builder)
        read = {each.data for each in sweep.code if each.op == "tensor"}
        self._read = [name for name in sweep.quantised if name in read]
        self._stored = [name for name, _ in sweep.stores if name in sweep.quantised]
        self._numbers = {name: writer.on_stack(NUMBERS) for name in sweep.quantised}

    def run(self, row: Row, start: Any, stop: Any, totals: list[Any]) -> list[Any]:
        """Run elements [start, stop) of a row. A block begins at `start`."""
        builder, loop = self._builder, self._writer.loop
        rest = builder.and_(builder.sub(stop, start), I64(BLOCK - 1))
        middle = builder.sub(stop, rest)
        if self._stored:  # such a pass has no sums
            self._update_whole_blocks(row, start, middle)
        else:
            totals = loop(start, middle, BLOCK, totals, lambda at, sums: self._run(row, at, sums))

        def run_short_block(at: Any, totals: list[Any]) -> list[Any]:
            lanes = Lanes(builder, BLOCK, F32)
            count = builder.insert_element(lanes.of(I32)(None), builder.trunc(rest, I32), I32(0))
            inside = builder.icmp_signed("<", lanes.of(I32)([*range(BLOCK)]), lanes.spread(count))
            totals = self._run(row, at, totals, stop, inside)
            if self._stored:
                self._encode(row, at, self._measure(self._noise(row, at), inside), inside)
            return totals

        return loop(middle, stop, BLOCK, totals, run_short_block)

    def _update_whole_blocks(self, row: Row, start: Any, stop: Any) -> None:
        """Each turn draws the next block's noise and encodes the last block.

        A block's own work is one long chain, which alone would leave the CPU waiting.
        """
        builder = self._builder

        def encode_before(at: Any, measured: list[Any]) -> None:
            with builder.if_then(builder.icmp_signed(">", at, start), likely=True):
                self._encode(row, builder.sub(at, I64(BLOCK)), measured)

        def turn(at: Any, carried: list[Any]) -> list[Any]:
            self._run(row, at, [])
            measured = self._measure(carried[:2])
            encode_before(at, carried[2:])
            return [*self._noise(row, builder.add(at, I64(BLOCK))), *measured]

        noise = self._noise(row, start)
        unused = [noise[1], *[noise[1], I16(0)] * len(self._stored)]
        encode_before(stop, self._writer.loop(start, stop, BLOCK, [*noise, *unused], turn)[2:])

    def _run(
        self, row: Row, at: Any, totals: list[Any], stop: Any = None, inside: Any = None
    ) -> list[Any]:
        """Decode the block `at` a column and run it. A short one has `stop`, and lanes `inside`."""
        writer, builder = self._writer, self._builder
        for name in self._numbers:
            prefetch(builder, writer.at(row.ahead[name], at, I8))
        for name in self._read:
            place, scale = self._places(row, name, at)
            if inside is None:
                codes = builder.load(place, typ=CODES, align=1)
            else:
                codes = call(builder, _MASKED % "load", CODES, [place, I32(1), inside, CODES(None)])
            numbers = self._coder.decode(codes, builder.load(scale, typ=I16))
            builder.store(numbers, self._numbers[name], align=BLOCK)
        staged = {
            name: writer.at(each, builder.neg(at), F32) for name, each in self._numbers.items()
        }
        end = builder.add(at, I64(BLOCK)) if stop is None else stop
        return row.run({**row.bases, **staged}, at, end, stop is None, totals)

    def _noise(self, row: Row, at: Any) -> list[Any]:
        return [*self._coder.noise(row.key, self._builder.add(row.first, at))]

    def _measure(self, noise: list[Any], inside: Any = None) -> list[Any]:
        """The noise that is left to use, and then each stored slot's words and scale."""
        measured = [noise[1]]
        for name in self._stored:
            numbers = self._builder.load(self._numbers[name], typ=NUMBERS, align=BLOCK)
            if inside is not None:
                numbers = self._builder.select(inside, numbers, NUMBERS(None))
            measured += self._coder.measure(numbers, noise[0])
        return measured

    def _encode(self, row: Row, at: Any, measured: list[Any], inside: Any = None) -> None:
        builder, (noise, *slots) = self._builder, measured
        for name, words, scale in zip(self._stored, slots[::2], slots[1::2], strict=True):
            place, scale_place = self._places(row, name, at)
            builder.store(scale, scale_place)
            codes = self._coder.encode(words, scale, noise)
            if inside is None:
                builder.store(codes, place, align=1)
            else:
                call(builder, _MASKED % "store", None, [codes, place, I32(1), inside])

    def _places(self, row: Row, name: str, at: Any) -> tuple[Any, Any]:
        """Of a block's codes and of its scale."""
        block = self._builder.udiv(at, I64(BLOCK))
        scale = self._writer.at(row.bases[scales_name(name)], block, I16)
        return self._writer.at(row.bases[name], at, I8), scale
