"""Writes the Triton source of a stage. Each program of a launch takes one chunk:

find the chunk's entry, and branch on its kind:
    compute the per-tensor values, in float64
    for each whole tile, if the tensors that it stores are aligned, and then for each other tile:
        load, compute, and store or add to the sums
    if this is the entry's last chunk to finish:
        add up the chunks' sums, or advance the counter that the others have by now read

Where a pass sums rows or columns, a chunk is a few whole ones. Where it has quantised tensors, each
row counts as a whole number of blocks, so that no block spans two tiles.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from stepwell.kernels import split
from stepwell.kernels.blockwise import BLOCK, scales_name
from stepwell.kernels.cuda import expressions
from stepwell.kernels.cuda.abi import ARGUMENTS, TILE, TOTALS, Entry, Header, Kind, chunk_length
from stepwell.kernels.cuda.expressions import IN_MEMORY
from stepwell.kernels.job import compute_dtype
from stepwell.kernels.program import GLOBAL_COLUMN, UPDATE, Pass
from stepwell.kernels.values import COMPARISONS, LOGIC

_IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from stepwell.kernels.cuda.blockwise import decode, encode
from stepwell.kernels.cuda.library import (
    INFINITY, add_square, finished_last, from_bfloat16, high_part, joined, low_byte, random_bits,
    random_key, rounded_bfloat16, rounded_float16, sum_in_order, to_bfloat16, total_of_squares,
)"""
_PARAMETERS = ", ".join(ARGUMENTS)
_NOT_NUMBERS = COMPARISONS | LOGIC | {"random_key"}
_ALIGNMENT = 16


def generate(kinds: Sequence[Kind]) -> str:
    """A module whose `kernel` runs entries of these kinds, which are all of one stage."""
    write = _Source()
    write(_IMPORTS)
    for number, kind in enumerate(kinds):
        write("\n\n@triton.jit")
        with write.block(f"def kind_{number}(entry, {_PARAMETERS})"):
            _KindWriter(write, kind).write()
    write(f"\n\n@triton.jit(do_not_specialize_on_alignment={list(ARGUMENTS)})")
    with write.block(f"def kernel({_PARAMETERS})"):
        write(f"entry = schedule + tl.load(schedule + {len(Header)} + tl.program_id(0))")
        write(f"kind = {_field(Entry.KIND)}")
        runs = ""
        if kinds[0].sweep.stage == UPDATE:
            _decide_whether_to_skip(write)
            runs = " & ~skipped"
        for number in range(len(kinds)):
            with write.block(f"if (kind == {number}){runs}"):
                write(f"kind_{number}(entry, {_PARAMETERS})")
    return "\n".join([*write.lines, ""])


def _decide_whether_to_skip(write: _Source) -> None:
    write("overflowed = tl.load(found_inf) != 0")
    write("total = tl.load(squares)")
    write("skipped = overflowed | ((tl.load(settings) != 0) & ~(total < INFINITY))")
    with write.block(f"if (tl.program_id(0) == 0) & ({_header(Header.REPORTS)} != 0)"):
        write("tl.store(norm, tl.where(overflowed, INFINITY, tl.sqrt(total)))")
        # In a skipped step, no other program reads the count.
        write("tl.store(skips, tl.load(skips) + 1, mask=skipped)")


def _field(index: int) -> str:
    return f"tl.load(entry + {int(index)})"


def _header(index: int) -> str:
    return f"tl.load(schedule + {int(index)})"


def _squared_norm(column: int) -> str:
    return f"squares + 1 + {column} * {_header(Header.PLACES)} + {_field(Entry.PLACE)}"


class _Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0

    def __call__(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1


class _KindWriter:
    """Tensors and values go by number, so that no name of a rule's own enters the source."""

    def __init__(self, write: _Source, kind: Kind) -> None:
        self._write = write
        self._kind = kind
        self._numbers = {name: number for number, name in enumerate(kind.tensors)}
        self._dtypes = dict(zip(kind.tensors, kind.dtypes, strict=True))
        self._if_unaligned: dict[str, str] = {}  # the other place of each tensor that is only read
        # Half a tile is still 16 bytes of float32 for each thread. It takes fewer registers, and
        # spares mixed dtypes a trip through shared memory to be stored.
        widest = max(self._dtypes[name].itemsize for name in kind.sweep.swept)
        self._tile = TILE if kind.sweep.sums or widest == 2 else TILE // 2

    def write(self) -> None:
        write, sweep, tail = self._write, self._kind.sweep, self._kind.tail
        write(f"start = (tl.program_id(0) - {_field(Entry.FIRST_CHUNK)}) * {chunk_length(sweep)}")
        write(
            f"length = tl.minimum({_field(Entry.SIZE)} - start, {chunk_length(sweep)}).to(tl.int32)"
        )
        for number in self._numbers.values():
            write(f"address{number} = tl.load(addresses + {_field(len(Entry) + number)})")
        self._per_tensor_values(sweep, "v")
        in_float64 = self._precision(sweep) == torch.float64
        self._sums = [
            f"usual{n}"
            if in_float64 or column in sweep.unsquared
            else f"small{n}, usual{n}, large{n}"
            for n, (column, _) in enumerate(sweep.sums)
        ]
        for name in (name for names in self._sums for name in names.split(", ")):
            write(f"{name} = tl.full([{self._tile}], 0, {IN_MEMORY[self._precision(sweep)]})")

        if sweep.grid and sweep.grid.summed:
            self._run_totals(sweep.grid.summed)
        elif sweep.compact or sweep.grid:
            self._run_rows()
        else:
            self._run_dense()

        last = f"finished_last(tickets + {_field(Entry.TICKET)}, {_field(Entry.CHUNKS)})"
        if sweep.sums:
            self._add_up(last)
        elif tail is not None:
            with write.block(f"if {last}"):
                self._per_tensor_values(tail, "t")
                self._run_elements(tail, "t", {name: self._pointer(name) for name in tail.swept})

    def _run_dense(self) -> None:
        write, sweep = self._write, self._kind.sweep
        # A gradient may lie anywhere in a bucket, which must not make the other tensors slow.
        stored = {*(name for name, _ in sweep.stores), *sweep.quantised}
        addresses = [f"address{self._numbers[name]}" for name in sweep.swept if name in stored]
        low_bits = " | ".join(addresses) or "start"
        write(f"aligned = (({low_bits}) & {_ALIGNMENT - 1}) == 0")
        if sweep.quantised:
            self._read_sizes()
            write("aligned &= padded == width")
        write(f"whole = tl.where(aligned, length // {self._tile}, 0) * {self._tile}")
        narrow, wide = {}, {}
        for name in sweep.swept:
            number, dtype = self._numbers[name], self._dtypes[name]
            write(f"first{number} = {self._pointer(name)} + start")
            # The mask changes no address that is used, and makes the hint true of all the others.
            address = f"(address{number} + start * {dtype.itemsize}) & {-_ALIGNMENT}"
            pointer = f"({address}).to(tl.pointer_type({IN_MEMORY[dtype]}))"
            write(f"wide{number} = tl.multiple_of({pointer}, {_ALIGNMENT})")
            narrow[name], wide[name] = f"first{number} + at", f"wide{number} + at"
        for name in map(scales_name, sweep.quantised):
            wide[name] = f"{self._pointer(name)} + (start + at) // {BLOCK}"
        with write.block(f"for tile in range(0, whole, {self._tile})"):
            write(f"at = tile + tl.arange(0, {self._tile})")
            self._if_unaligned = {name: at for name, at in narrow.items() if name not in stored}
            self._run_elements(sweep, "v", wide, element="start + at")
            self._if_unaligned = {}
        if sweep.quantised:
            self._run_rows(first="whole")
            return
        with write.block(f"for rest in range(whole, length, {self._tile})"):
            write(f"at = rest + tl.arange(0, {self._tile})")
            write("inside = at < length")
            self._run_elements(sweep, "v", narrow, element="start + at", masked=True)

    def _run_rows(self, first: str = "0") -> None:
        write, sweep = self._write, self._kind.sweep
        self._read_sizes()
        stride = "padded" if sweep.quantised else "width"
        with write.block(f"for rest in range({first}, length, {self._tile})"):
            write(f"at = rest + tl.arange(0, {self._tile})")
            write(f"index = (start + at) // {stride}")
            write(f"column = start + at - index * {stride}")
            write("inside = (at < length) & (column < width)")
            self._run_elements(
                sweep, "v", self._places(), element="row * width + column", masked=True
            )

    def _run_totals(self, dim: int) -> None:
        write, sweep = self._write, self._kind.sweep
        precision = self._precision(sweep)
        self._read_sizes()
        write(f"cell = start + tl.arange(0, {TOTALS})")
        write("wanted = cell < start + length")
        write(f"count = tl.where(length > 0, {'width' if dim == -1 else 'height'}, 0).to(tl.int32)")
        for name, _ in sweep.stores:
            zeros = f"tl.full([{TOTALS}, {TOTALS}], 0, {IN_MEMORY[precision]})"
            write(f"total{self._numbers[name]} = {zeros}")
        with write.block(f"for tile in range(0, count, {TOTALS})"):
            write(f"along = (tile + tl.arange(0, {TOTALS})).to(tl.int64)[None, :]")
            write("inside = wanted[:, None] & (along < count)")
            across = "cell[:, None]"
            place = f"{across} // width * height + along, {across} % width"
            write(f"index, column = tl.broadcast({f'{across}, along' if dim == -1 else place})")
            self._compute(sweep, "v", self._places(), element="", masked=True)
            for name, position in sweep.stores:
                write(f"total{self._numbers[name]} += tl.where(inside, v{position}, 0)")
        for name, _ in sweep.stores:
            total = f"tl.sum(total{self._numbers[name]}.to(tl.float64), 1)"
            total = expressions.narrowed(total, torch.float64, self._dtypes[name])
            write(f"tl.store({self._pointer(name)} + cell, {total}, mask=wanted)")

    def _read_sizes(self) -> None:
        write = self._write
        write(f"height, width = {_field(Entry.HEIGHT)}, {_field(Entry.ROW_WIDTH)}")
        if self._kind.sweep.quantised:
            write(f"padded = (width + {BLOCK - 1}) // {BLOCK} * {BLOCK}")
        if self._kind.sweep.compact:
            write(f"rows = tl.load(addresses + {_field(Entry.ROWS)}).to(tl.pointer_type(tl.int64))")

    def _places(self) -> dict[str, str]:
        """Where each tensor has the elements at `column` of the pass's rows number `index`."""
        sweep, places = self._kind.sweep, {}
        whole = "tl.load(rows + index, mask=inside, other=0)" if sweep.compact else "index"
        self._write(f"row = {whole}")
        for name in sweep.swept:
            extent, row = sweep.extent_of(name), "index" if sweep.is_packed(name) else "row"
            row = row if extent.varies_along(-2) else f"{row} // height"
            offset = f"{row} * width + column" if extent.varies_along(-1) else row
            places[name] = f"{self._pointer(name)} + ({offset})"
        for name in map(scales_name, sweep.quantised):
            places[name] = f"{self._pointer(name)} + (row * padded + column) // {BLOCK}"
        return places

    def _add_up(self, last: str) -> None:
        write, sums = self._write, self._kind.sweep.sums
        partials = [f"partials + {n} * tl.num_programs(0)" for n in range(len(sums))]
        for names, first in zip(self._sums, partials, strict=True):
            total = (
                f"total_of_squares({names})"
                if "," in names
                else f"tl.sum({names}.to(tl.float64), 0)"
            )
            write(f"tl.store({first} + tl.program_id(0), {total})")
        with write.block(f"if {last}"):
            for (column, _), first in zip(sums, partials, strict=True):
                chunks = f"{first} + {_field(Entry.FIRST_CHUNK)}, {_field(Entry.CHUNKS)}"
                write(f"tl.store({_squared_norm(column)}, sum_in_order({chunks}))")
            if any(column == GLOBAL_COLUMN for column, _ in sums):
                with write.block(f"if finished_last(tickets, {_header(Header.SHARES)})"):
                    write(f"places = {_header(Header.PLACES)}")
                    shares = f"squares + 1 + {GLOBAL_COLUMN} * places, places"
                    write(f"tl.store(squares, sum_in_order({shares}))")

    def _per_tensor_values(self, sweep: Pass, prefix: str) -> None:
        """Each is written in float64, and then as the elements take it."""
        scalars, precision = dict(self._kind.scalars), self._precision(sweep)
        data: Any
        for position, (op, args, data, per_element) in enumerate(sweep.code):
            if per_element:
                continue
            given = [f"{prefix}{arg}_exact" for arg in args]
            if op == "constant":
                value = expressions.constant(float(data))
            elif op == "setting":
                value = f"tl.load(settings + {_field(Entry.SETTINGS)} + {data})"
                value += f" {scalars[data].value}" if data in scalars else ""
            elif op == "counter":
                stored = f"tl.load({self._pointer(data)})"
                value = expressions.widened(stored, self._dtypes[data], torch.float64)
            elif op == "norm":
                value = f"tl.sqrt(tl.load({_squared_norm(data)}))"
            elif op == "sum":
                value = f"tl.load({_squared_norm(data)})"
            elif op == "global_norm":
                value = "tl.sqrt(tl.load(squares))"
            elif op == "random_key":
                value = f"random_key({', '.join(given)}, {data})"
            elif op == "random_byte":
                value = f"({given[0]} & 0xFF).to(tl.float64)"
            else:
                value = expressions.apply(op, given, torch.float64)
            name = f"{prefix}{position}"
            self._write(f"{name}_exact = {value}")
            cast = "" if op in _NOT_NUMBERS else f".to({IN_MEMORY[precision]})"
            self._write(f"{name} = {name}_exact{cast}")

    def _compute(
        self, sweep: Pass, prefix: str, places: dict[str, str], *, element: str, masked: bool
    ) -> None:
        write, dtypes, precision = self._write, self._dtypes, self._precision(sweep)

        def load(name: str) -> str:
            if name in self._if_unaligned:  # masks, since the compiler would merge two branches
                fits = f"(address{self._numbers[name]} & {_ALIGNMENT - 1}) == 0"
                wide = f"tl.load({places[name]}, mask={fits}, other=0)"
                narrow = f"tl.load({self._if_unaligned[name]}, mask=~({fits}), other=0)"
                return f"tl.where({fits}, {wide}, {narrow})"
            return f"tl.load({places[name]}{', mask=inside, other=0' if masked else ''})"

        # Loads first, to be in flight together: the compiler moves none across a division's branch.
        code = sorted(enumerate(sweep.code), key=lambda item: item[1].op != "tensor")
        data: Any
        for position, (op, args, data, per_element) in code:
            if not per_element:
                continue
            given = [f"{prefix}{arg}" for arg in args]
            if op == "tensor":
                stored, dtype = load(data), dtypes[data]
                if data in sweep.quantised:
                    stored, dtype = f"decode({stored}, {load(scales_name(data))})", torch.float32
                value = expressions.widened(stored, dtype, precision)
            elif op in split.OPERATIONS:
                value = f"{op}({', '.join(given)}, {data[1]}).to({IN_MEMORY[precision]})"
            elif op == "as_stored":
                value = expressions.as_stored(given[0], precision, dtypes[data])
            elif op == "random_bits":
                value = f"random_bits({given[0]}, {element})"
            elif op == "rounded":
                name, half = data
                value = expressions.rounded(given[0], given[1], half, precision, dtypes[name])
            else:
                value = expressions.apply(op, given, precision)
            write(f"{prefix}{position} = {value}")

    def _run_elements(
        self,
        sweep: Pass,
        prefix: str,
        places: dict[str, str],
        *,
        element: str = "start * 0",
        masked: bool = False,
    ) -> None:
        write, dtypes, precision = self._write, self._dtypes, self._precision(sweep)
        mask = ", mask=inside" if masked else ""
        self._compute(sweep, prefix, places, element=element, masked=masked)
        read = {data for op, _, data, _ in sweep.code if op in ("tensor", "counter")}
        if sweep.key is not None:
            write("tl.debug_barrier()")  # one thread stores a scale that many have to read first
        elif any(name in read and not sweep.code[at].per_element for name, at in sweep.stores):
            write("tl.debug_barrier()")  # this store awaits no load, and may be another thread's
        for name, position in sweep.stores:
            if name in sweep.quantised:
                self._encode(name, f"{prefix}{position}", places, element, masked=masked)
                continue
            value = expressions.narrowed(f"{prefix}{position}", precision, dtypes[name])
            write(f"tl.store({places[name]}, {value}{mask})")
        for number, (column, position) in enumerate(sweep.sums):
            value, sums = f"{prefix}{position}", self._sums[number]
            value = f"tl.where(inside, {value}, 0)" if masked else value
            if column in sweep.unsquared:
                write(f"{sums} += {value}")
            elif precision == torch.float64:
                write(f"{sums} += {value} * {value}")
            else:
                write(f"{sums} = add_square({sums}, {value})")

    def _encode(
        self, name: str, value: str, places: dict[str, str], element: str, *, masked: bool
    ) -> None:
        write, inside = self._write, "inside" if masked else "(at >= 0)"
        numbers = f"tl.where({inside}, {value}.to(tl.float32), 0.0)"
        key = f"v{self._kind.sweep.key}"
        write(f"codes, scales = encode({numbers}, {key}, {element}, {self._tile})")
        write(f"tl.store({places[name]}, codes{', mask=inside' if masked else ''})")
        write(f"tl.store({places[scales_name(name)]}, scales, mask={inside} & (at % {BLOCK} == 0))")

    def _pointer(self, name: str) -> str:
        return f"address{self._numbers[name]}.to(tl.pointer_type({IN_MEMORY[self._dtypes[name]]}))"

    def _precision(self, sweep: Pass) -> torch.dtype:
        return compute_dtype([self._dtypes[name] for name in sweep.swept])
