"""Writes the LLVM source of a pass. In outline:

for each chunk, taken in runs from a counter that the threads share:
    if the chunk's job has work in this pass:
        compute the per-tensor values, in float64
        for 16 elements at a time, and then for the rest one by one:
            load, compute, and store or add to the sums
    write the chunk's sums

A pass with a compact tensor or a grid has one more loop, over the chunk's rows, round that over
elements. So has one with quantised tensors, and within each row one over blocks. Several passes
over the rows of one compact tensor can share a kernel, and take turns on each few rows.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from stepwell.kernels.blockwise import BLOCK, scales_name
from stepwell.kernels.cpu.abi import Block, Chunk
from stepwell.kernels.cpu.arithmetic import (
    F64,
    I8,
    I16,
    I32,
    I64,
    IN_MEMORY,
    POINTER,
    Lanes,
    prefetch,
)
from stepwell.kernels.cpu.rounding import Rounder
from stepwell.kernels.cpu.split import Splitter
from stepwell.kernels.cpu.staging import Row, Staging
from stepwell.kernels.cpu.writer import Writer
from stepwell.kernels.job import ABSENT, compute_dtype
from stepwell.kernels.program import Pass

# Fixed, whatever the CPU's own width, because it decides the order of the sums.
_WIDTH = 16
# The hardware's prefetcher stops at each 4 KiB page; this reaches across.
_PREFETCH_BYTES = 1024
_PREFETCH_ROWS = 16
_GROUP = 64  # scattered rows that are fetched together
_PREFETCH_START = 256
_CACHE_LINE = 64


class PassWriter(Writer):
    def __init__(
        self, sweep: Pass, dtypes: Mapping[str, torch.dtype], first: PassWriter | None = None
    ) -> None:
        """`dtypes` is in the chunk table's order. `first` writes this pass after its own rows."""
        super().__init__([POINTER])
        self._followers: list[PassWriter] = []
        if first is not None:
            self.arguments, self.builder = first.arguments, first.builder
            first._followers.append(self)
        (self._block,) = self.arguments
        self._pass = sweep
        self._columns = {name: len(Chunk) + column for column, name in enumerate(dtypes)}
        self._dtypes = dict(dtypes)
        self._dtypes |= dict.fromkeys(sweep.quantised, torch.float32)  # as staged
        self._precision = IN_MEMORY[compute_dtype([self._dtypes[name] for name in sweep.swept])]
        # The tensors with one value for a whole row of the pass.
        wide_rows = sweep.grid is not None and sweep.grid.domain.varies_along(-1)
        self._broadcast = {
            name for name in sweep.swept if wide_rows and not sweep.extent_of(name).varies_along(-1)
        }
        self._staging = Staging(self, sweep)

    def write(self) -> None:
        self._prologue()
        count = self.word(self._block, Block.CHUNK_COUNT)
        at_once = self.word(self._block, Block.CHUNKS_AT_ONCE)

        def run(first: Any, stop: Any) -> None:
            self.each(first, stop, lambda turn: self._take_turn(turn, count, stop))

        self.share(self.at(self._block, Block.NEXT_CHUNK, I64), count, at_once, run)
        self.builder.ret_void()

    def _take_turn(self, turn: Any, count: Any, stop: Any) -> None:
        """Run one chunk of a run that ends before turn `stop`."""
        builder, sweep = self.builder, self._pass
        addresses = self.pointer(self._block, Block.ADDRESSES)

        def chunk_at(turn: Any) -> tuple[Any, Any]:
            # Sums go backwards, so that the update starts with what is still in the cache.
            index = builder.sub(builder.sub(count, I64(1)), turn) if sweep.sums else turn
            row = builder.mul(index, I64(len(Chunk) + len(self._columns)))
            return index, self.at(self.pointer(self._block, Block.CHUNKS), row, I64)

        following = builder.add(turn, I64(1))
        with builder.if_then(builder.icmp_signed("<", following, stop)):
            self._prefetch_starts(addresses, chunk_at(following)[1])
        index, chunk = chunk_at(turn)
        sums = self.at(
            self.pointer(self._block, Block.SUMS), builder.mul(index, I64(len(sweep.sums))), F64
        )
        for column in range(len(sweep.sums)):
            builder.store(F64(0), self.at(sums, column, F64))
        gate = self.word(addresses, self.word(chunk, Chunk.GATE))
        with builder.if_then(builder.icmp_signed("==" if sweep.idle else "!=", gate, I64(ABSENT))):
            for column, total in enumerate(self._run_chunk(chunk)):
                builder.store(total, self.at(sums, column, F64))

    def _prefetch_starts(self, addresses: Any, chunk: Any) -> None:
        """Fetch the beginning of each of a chunk's tensors, which no loop's prefetching covers."""
        for name, column in self._columns.items():
            base = self.pointer(addresses, self.word(chunk, column))
            for offset in range(0, _PREFETCH_START if name in self._pass.swept else 1, _CACHE_LINE):
                prefetch(self.builder, self.at(base, offset, I8))

    def _prologue(self) -> None:
        """Runs once in each thread."""

    def _begin_chunk(self, chunk: Any) -> dict[str, Any]:
        """Compute what holds for the whole chunk, and return where each tensor begins."""
        builder, grid = self.builder, self._pass.grid
        addresses = self.pointer(self._block, Block.ADDRESSES)
        bases = {
            name: self.pointer(addresses, self.word(chunk, self._columns[name]))
            for name in self._pass.tensors
        }
        per_tensor = self._per_tensor_values(chunk, bases)
        self._lanes = [Lanes(builder, width, self._precision) for width in (_WIDTH, 1)]
        self._spread = [
            {position: lanes.spread(value) for position, value in per_tensor.items()}
            for lanes in self._lanes
        ]
        self._key = None if self._pass.key is None else per_tensor[self._pass.key]
        self._width, self._height = (self.word(chunk, n) for n in (Chunk.ROW_WIDTH, Chunk.HEIGHT))
        if grid and not grid.domain.varies_along(-1):
            self._width = I64(1)
        if self._pass.compact:
            self._rows = self.pointer(addresses, self.word(chunk, Chunk.ROWS))
        return bases

    def _run_chunk(self, chunk: Any) -> list[Any]:
        bases = self._begin_chunk(chunk)
        totals = self._zeros(len(self._pass.sums))
        if self._pass.compact or self._pass.grid:
            return self._added_up(self._run_rows(chunk, bases, totals))
        start, stop = self.word(chunk, Chunk.START), self.word(chunk, Chunk.STOP)
        if self._pass.quantised:
            return self._added_up(self._run_blocks(bases, start, stop, totals))
        return self._added_up(
            self._run_span(bases, self._ahead(bases), I64(0), start, stop, totals)
        )

    def _ahead(self, bases: dict[str, Any]) -> dict[str, Any]:
        return {name: self.at(base, _PREFETCH_BYTES, I8) for name, base in bases.items()}

    def _run_blocks(self, bases: dict[str, Any], start: Any, stop: Any, totals: list[Any]) -> Any:
        """Run the blocks that begin among elements [start, stop), row by row."""
        builder, width = self.builder, self._width

        def run_row(index: Any, totals: list[Any]) -> list[Any]:
            first, here = builder.mul(index, width), self._row(bases, index, index)
            columns = (builder.sub(end, self.smaller(first, end)) for end in (start, stop))
            span = (self.smaller(builder.mul(self._blocks(n), I64(BLOCK)), width) for n in columns)
            return self._run_span(here, self._ahead(here), first, next(span), next(span), totals)

        rows = builder.udiv(builder.add(stop, builder.sub(width, I64(1))), width)
        return self.loop(builder.udiv(start, width), rows, 1, totals, run_row)

    def _blocks(self, elements: Any) -> Any:
        return self.builder.udiv(self.builder.add(elements, I64(BLOCK - 1)), I64(BLOCK))

    def _zeros(self, count: int) -> list[Any]:
        """The starts of `count` sums, for the wide loop and then for the one over the rest."""
        return [lanes.constant(F64, 0.0) for lanes in self._lanes for _ in range(count)]

    def _added_up(self, totals: list[Any]) -> list[Any]:
        (wide, single), count = self._lanes, len(totals) // 2
        pairs = zip(totals[:count], totals[count:], strict=True)
        return [self.builder.fadd(wide.total(bulk), single.total(rest)) for bulk, rest in pairs]

    def _run_rows(self, chunk: Any, bases: dict[str, Any], totals: list[Any]) -> list[Any]:
        builder = self.builder
        start, stop = self.word(chunk, Chunk.START), self.word(chunk, Chunk.STOP)
        last = builder.sub(stop, I64(1))
        if not self._pass.compact:
            return self.loop(start, stop, 1, totals, functools.partial(self._visit, bases, last))
        passes = {self: bases} | {each: each._begin_chunk(chunk) for each in self._followers}

        # Each scattered row waits for the page tables. A loop that only fetches overlaps more of
        # those waits than one that also computes.
        def fetch(index: Any) -> None:
            places: dict[str, list[Any]] = {}
            for writer, bases in passes.items():
                places = writer._scattered_places(bases, index) | places
            for place in itertools.chain(*places.values()):
                prefetch(builder, place)

        def run_group(first: Any, totals: list[Any]) -> list[Any]:
            end, beyond = (self.smaller(builder.add(first, I64(n * _GROUP)), stop) for n in (1, 2))
            is_first = builder.icmp_signed("==", first, start)
            self.each(builder.select(is_first, first, end), beyond, fetch)
            for writer, bases in passes.items():
                visit = functools.partial(writer._visit, bases, last)
                totals = self.loop(first, end, 1, totals, visit)
            return totals

        return self.loop(start, stop, _GROUP, totals, run_group)

    def _visit(self, bases: dict[str, Any], last: Any, index: Any, totals: list[Any]) -> list[Any]:
        """Run the pass's row `index`, while fetching a later one."""
        later = self.smaller(self.builder.add(index, I64(_PREFETCH_ROWS)), last)
        here, ahead = (self._row(bases, at, self._number(at)) for at in (index, later))
        first = self.builder.mul(self._number(index), self._width)
        return self._run_row(here, ahead, first, totals)

    def _number(self, index: Any) -> Any:
        return self.word(self._rows, index) if self._pass.compact else index

    def _scattered_places(self, bases: dict[str, Any], index: Any) -> dict[str, list[Any]]:
        """The first two cache lines of a row, in each tensor that has all the rows."""
        sweep, starts, places = self._pass, self._row(bases, index, self._number(index)), {}
        for name in itertools.filterfalse(sweep.is_packed, sweep.swept):
            places[name] = [starts[name]]
            if sweep.extent_of(name).varies_along(-1) and name not in sweep.quantised:
                reach = self.smaller(
                    self._width, I64(2 * _CACHE_LINE // self._dtypes[name].itemsize)
                )
                places[name].append(self._element(name, starts, self.builder.sub(reach, I64(1))))
        return places

    def _run_row(
        self, here: dict[str, Any], ahead: dict[str, Any], first: Any, totals: list[Any]
    ) -> list[Any]:
        return self._run_span(here, ahead, first, I64(0), self._width, totals)

    def _row(self, bases: dict[str, Any], index: Any, number: Any) -> dict[str, Any]:
        """Where a row begins in each tensor: the pass's row `index`, and the whole's `number`."""
        builder, sweep, starts = self.builder, self._pass, {}
        for name in sweep.swept:
            extent, row = sweep.extent_of(name), index if sweep.is_packed(name) else number
            if not extent.varies_along(-2):
                row = builder.udiv(row, self._height)
            offset = builder.mul(row, self._width) if extent.varies_along(-1) else row
            element = I8 if name in sweep.quantised else IN_MEMORY[self._dtypes[name]]
            starts[name] = self.at(bases[name], offset, element)
        for name in map(scales_name, sweep.quantised):
            starts[name] = self.at(bases[name], builder.mul(number, self._blocks(self._width)), I16)
        return starts

    def _per_tensor_values(self, chunk: Any, bases: dict[str, Any]) -> dict[int, Any]:
        single = Lanes(self.builder, 1, F64)
        values: dict[int, Any] = {}

        def read(table: Any, index: int) -> Any:
            return single.load(self.at(table, index, F64), torch.float64)

        data: Any
        for position, (op, args, data, per_element) in enumerate(self._pass.code):
            if per_element:
                continue
            if op == "constant":
                value = single.constant(F64, float(data))
            elif op == "setting":
                value = read(self.pointer(chunk, Chunk.SETTINGS), data)
            elif op == "counter":
                value = single.load(bases[data], self._dtypes[data])
            elif op == "norm":
                value = single.apply("sqrt", [read(self.pointer(chunk, Chunk.SQUARED_NORMS), data)])
            elif op == "sum":
                value = read(self.pointer(chunk, Chunk.SQUARED_NORMS), data)
            elif op == "global_norm":
                table = self.pointer(self._block, Block.GLOBAL_SQUARED_NORM)
                value = single.apply("sqrt", [read(table, 0)])
            elif op == "random_key":
                value = Rounder(self.builder, single).key([values[arg] for arg in args], data)
            elif op == "random_byte":
                byte = self.builder.and_(values[args[0]], single.constant(I32, 0xFF))
                value = self.builder.sitofp(byte, single.of(F64))
            else:
                value = single.apply(op, [values[arg] for arg in args])
            values[position] = value
        return values

    def _run_span(
        self,
        bases: dict[str, Any],
        ahead: dict[str, Any],
        first: Any,
        start: Any,
        stop: Any,
        totals: list[Any],
    ) -> list[Any]:
        """Run elements [start, stop), while fetching the same ones from `ahead`.

        `first` is the number, in its whole tensor, of the element at `bases`.
        """
        if not self._pass.quantised:
            return self._run_range(bases, ahead, first, start, stop, False, totals)

        def run_block(staged: dict[str, Any], *block: Any) -> list[Any]:
            return self._run_range(staged, ahead, first, *block)

        return self._staging.run(
            Row(bases, ahead, run_block, self._key, first), start, stop, totals
        )

    def _run_range(
        self,
        bases: dict[str, Any],
        ahead: dict[str, Any],
        first: Any,
        start: Any,
        stop: Any,
        is_block: bool,
        totals: list[Any],
    ) -> list[Any]:
        builder, count = self.builder, len(totals) // 2
        middle = builder.sub(stop, builder.and_(builder.sub(stop, start), I64(_WIDTH - 1)))
        wide, single = (
            functools.partial(self._run_elements, lanes, spread, bases, ahead, first)
            for lanes, spread in zip(self._lanes, self._spread, strict=True)
        )
        if is_block:  # unrolled, so that what is staged can stay in registers
            bulk = totals[:count]
            for offset in range(0, BLOCK, _WIDTH):
                bulk = wide(builder.add(start, I64(offset)), bulk)
            return [*bulk, *totals[count:]]
        return [
            *self.loop(start, middle, _WIDTH, totals[:count], wide),
            *self.loop(middle, stop, 1, totals[count:], single),
        ]

    def _run_elements(
        self,
        lanes: Lanes,
        per_tensor: dict[int, Any],
        bases: dict[str, Any],
        ahead: dict[str, Any],
        first: Any,
        index: Any,
        totals: list[Any],
    ) -> list[Any]:
        sweep, dtypes = self._pass, self._dtypes
        places = self._places(bases, index)
        for name in [name for name in sweep.swept if name not in sweep.quantised]:
            width = 1 if name in self._broadcast else lanes.width
            for offset in range(0, width * dtypes[name].itemsize, _CACHE_LINE):
                prefetch(self.builder, self.at(self._element(name, ahead, index), offset, I8))
        values, rounder = dict(per_tensor), Rounder(self.builder, lanes)
        splitter = Splitter(self.builder, lanes)
        self._narrowed: dict[str, Any] = {}
        data: Any
        for position, (op, args, data, per_element) in enumerate(sweep.code):
            if op == "tensor" and data in self._broadcast:
                values[position] = lanes.spread(self._lanes[-1].load(places[data], dtypes[data]))
            elif op == "tensor":
                values[position] = lanes.load(places[data], dtypes[data])
            elif op == "as_stored":
                values[position] = lanes.widen(lanes.narrow(values[args[0]], dtypes[data]))
            elif op == "random_bits":
                element = self.builder.add(first, index)
                values[position] = rounder.random_bits(values[args[0]], element)
            elif op == "rounded":
                (name, half), (value, bits) = data, (values[arg] for arg in args)
                self._narrowed[name] = rounder.narrow(value, bits, half, dtypes[name])
                values[position] = lanes.widen(self._narrowed[name])
            elif op == "joined":
                values[position] = splitter.joined(values[args[0]], values[args[1]], data[1])
            elif op == "high_part":  # like the next, it is only ever stored
                self._narrowed[data[0]] = splitter.high_part(values[args[0]], values[args[1]])
            elif op == "low_byte":
                part = splitter.low_byte(values[args[0]], values[args[1]], data[1])
                self._narrowed[data[0]] = part
            elif per_element:
                values[position] = lanes.apply(op, [values[arg] for arg in args])
        return self._emit(lanes, values, places, totals)

    def _emit(
        self, lanes: Lanes, values: dict[int, Any], places: dict[str, Any], totals: list[Any]
    ) -> list[Any]:
        """Store the results of some elements, or add them to the sums."""
        sweep = self._pass
        for name, position in sweep.stores:
            if name in self._narrowed:
                self.builder.store(self._narrowed[name], places[name], align=1)
            else:
                lanes.store(values[position], places[name], self._dtypes[name])
        return [
            (lanes.add if column in sweep.unsquared else lanes.add_squares)(total, values[position])
            for total, (column, position) in zip(totals, sweep.sums, strict=True)
        ]

    def _places(self, bases: dict[str, Any], index: Any) -> dict[str, Any]:
        return {name: self._element(name, bases, index) for name in self._pass.swept}

    def _element(self, name: str, bases: dict[str, Any], index: Any) -> Any:
        index = 0 if name in self._broadcast else index
        return self.at(bases[name], index, IN_MEMORY[self._dtypes[name]])
