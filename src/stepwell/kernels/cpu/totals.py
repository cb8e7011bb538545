"""Writes the LLVM source of passes that sum each row, or each column, in float64."""

from __future__ import annotations

from typing import Any

import torch

from stepwell.kernels.cpu.abi import STRIP, Chunk
from stepwell.kernels.cpu.arithmetic import F64, I64, POINTER, Lanes
from stepwell.kernels.cpu.codegen import PassWriter

_PREFETCH_ROWS = 8


class RowTotalsWriter(PassWriter):
    """A chunk is a range of rows. Each is summed in lanes, as a norm is."""

    def _run_row(
        self, here: dict[str, Any], ahead: dict[str, Any], first: Any, _: Any
    ) -> list[Any]:
        stores = self._pass.stores
        totals = self._run_span(here, ahead, first, I64(0), self._width, self._zeros(len(stores)))
        for (name, _position), total in zip(stores, self._added_up(totals), strict=True):
            single = self._lanes[-1]
            single.store(single.from_float64(total), here[name], self._dtypes[name])
        return []

    def _emit(
        self, lanes: Lanes, values: dict[int, Any], places: dict[str, Any], totals: list[Any]
    ) -> list[Any]:
        pairs = zip(totals, self._pass.stores, strict=True)
        return [lanes.add(total, values[position]) for total, (_, position) in pairs]


class ColumnTotalsWriter(PassWriter):
    """A chunk is a range of strips, each some columns of one matrix, summed from top to bottom."""

    def _prologue(self) -> None:
        builder, self._sums = self.builder, {}
        for name, _ in self._pass.stores:  # by way of an integer, for a pointer without a type
            address = builder.ptrtoint(builder.alloca(F64, STRIP), I64)
            self._sums[name] = builder.inttoptr(address, POINTER)

    def _run_rows(self, chunk: Any, bases: dict[str, Any], totals: list[Any]) -> list[Any]:
        builder, single = self.builder, self._lanes[-1]
        strips = builder.udiv(builder.add(self._width, I64(STRIP - 1)), I64(STRIP))

        def run_strip(strip: Any) -> None:
            top = builder.mul(builder.udiv(strip, strips), self._height)
            start = self._start = builder.mul(builder.urem(strip, strips), I64(STRIP))
            stop = self.smaller(builder.add(start, I64(STRIP)), self._width)

            def clear(column: Any) -> None:
                for name in self._sums:
                    builder.store(F64(0), self._sum(name, column))

            def add_row(row: Any) -> None:
                later = builder.add(row, I64(_PREFETCH_ROWS))
                here, ahead = (self._row(bases, at, at) for at in (row, later))
                self._run_span(here, ahead, I64(0), start, stop, [])

            def store(column: Any) -> None:
                for name in self._sums:
                    total = single.from_float64(builder.load(self._sum(name, column), typ=F64))
                    place = self._element(name, bases, builder.add(first_total, column))
                    single.store(total, place, self._dtypes[name])

            first_total = builder.mul(builder.udiv(strip, strips), self._width)
            self.each(start, stop, clear)
            self.each(top, builder.add(top, self._height), add_row)
            self.each(start, stop, store)

        start, stop = self.word(chunk, Chunk.START), self.word(chunk, Chunk.STOP)
        self.each(start, stop, run_strip)
        return []

    def _places(self, bases: dict[str, Any], index: Any) -> dict[str, Any]:
        sums = {name: self._sum(name, index) for name in self._sums}
        return {**super()._places(bases, index), **sums}

    def _emit(
        self, lanes: Lanes, values: dict[int, Any], places: dict[str, Any], totals: list[Any]
    ) -> list[Any]:
        wide = Lanes(self.builder, lanes.width, F64)
        for name, position in self._pass.stores:
            total = lanes.add(wide.load(places[name], torch.float64), values[position])
            wide.store(total, places[name], torch.float64)
        return []

    def _sum(self, name: str, column: Any) -> Any:
        return self.at(self._sums[name], self.builder.sub(column, self._start), F64)
