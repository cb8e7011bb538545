"""Sums repeated rows through a hash table, which is several times faster than sorting them.

Rows keep the order of their first appearance, and repeats are added in theirs. Each thread takes
whole tensors, so the bits do not depend on how many there are.
"""

from __future__ import annotations

import array
import functools
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from stepwell.kernels.cpu import compiler, threads
from stepwell.kernels.cpu.arithmetic import F32, F64, I8, I32, I64, POINTER, prefetch
from stepwell.kernels.cpu.writer import Writer
from stepwell.kernels.memory import keep_when_freed

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_FEWEST_CELLS = 16
_PREFETCH_ROWS = 16
_ROWS_FOR_A_THREAD = 2048  # fewer take less time than waking it
_NEXT_TASK, _TASK_COUNT, _FIRST_TASK = range(3)  # the words of the kernel's argument


class _Task(IntEnum):
    """The words for one tensor. From `ROWS` on they are addresses."""

    FOUND = 0  # the result: how many rows are distinct
    COUNT = 1
    WIDTH = 2
    ITEM_BYTES = 3
    BITS = 4  # of a cell's number
    ROWS = 5
    VALUES = 6
    DISTINCT = 7
    SUMS = 8
    FIRSTS = 9  # each distinct row's index in `ROWS`
    REPEATS = 10  # each is an index in `ROWS`, and in its high half a place in `DISTINCT`
    CELLS = 11


class RowMerger:
    """Takes contiguous row numbers, and their contiguous values in float32 or float64."""

    def __init__(self) -> None:
        self._space: Tensor | None = None  # kept, as fresh pages would cost more than the work

    def merge(self, entries: Sequence[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """Each tensor's distinct rows and their sums, which the next call overwrites."""
        tasks, starts = [], [0]  # the latter of each tensor's five parts of the space, in words
        for rows, values in entries:
            count, width = rows.numel(), math.prod(values.shape[1:])
            bits = (max(_FEWEST_CELLS, 2 * count) - 1).bit_length()
            tasks.append(
                [0, count, width, values.itemsize, bits, rows.data_ptr(), values.data_ptr()]
            )
            for words in (count, values.nbytes // 8 + 1, count, count, 1 << bits - 1):
                starts.append(starts[-1] + words + -words % 8)
        if self._space is None or self._space.numel() < starts[-1]:
            self._space = torch.empty(starts[-1] * 5 // 4, dtype=torch.int64, device="cpu")
            keep_when_freed(sum(values.nbytes for _, values in entries))
        space, base = self._space, self._space.data_ptr()

        block = array.array("q", [0, len(entries)])
        for n, task in enumerate(tasks):
            block.extend([*task, *[base + 8 * start for start in starts[5 * n : 5 * n + 5]]])
        work = sum(block[_FIRST_TASK + _Task.COUNT :: len(_Task)])
        most_threads = min(len(entries), 1 + work // _ROWS_FOR_A_THREAD)
        threads.run(_kernel(), block.buffer_info()[0], most_threads)
        found = block[_FIRST_TASK + _Task.FOUND :: len(_Task)]
        merged = []
        for count, (_, values), at, sums_at in zip(
            found, entries, starts[:-1:5], starts[1::5], strict=True
        ):
            shape, first = (count, *values.shape[1:]), sums_at * 8 // values.itemsize
            sums = space.view(values.dtype).as_strided(shape, values.stride(), first)
            merged.append((space[at : at + count], sums))
        return merged


@functools.cache
def _kernel() -> compiler.Kernel:
    writer = _MergeWriter([POINTER])
    writer.write()
    return compiler.as_kernel(writer.source())


class _MergeWriter(Writer):
    def write(self) -> None:
        (block,) = self.arguments
        count = self.word(block, _TASK_COUNT)
        self.share(self.at(block, _NEXT_TASK, I64), count, I64(1), self._run_task)
        self.builder.ret_void()

    def _run_task(self, number: Any, _: Any) -> None:
        builder = self.builder
        task = self.at(self.arguments[0], builder.mul(number, I64(len(_Task))), I64)
        task = self.at(task, _FIRST_TASK, I64)
        self._task = {n: (self.word if n < _Task.ROWS else self.pointer)(task, n) for n in _Task}
        self._row_bytes = builder.mul(self._task[_Task.WIDTH], self._task[_Task.ITEM_BYTES])
        found = self._number_rows()
        builder.store(found, self.at(task, _Task.FOUND, I64))
        for element, size in ((F32, 4), (F64, 8)):
            is_element = builder.icmp_signed("==", self._task[_Task.ITEM_BYTES], I64(size))
            with builder.if_then(is_element):
                self._sum_rows(found, element)

    def _number_rows(self) -> Any:
        """List the distinct rows and the repeats, and return how many are distinct."""
        builder, task = self.builder, self._task
        cells, distinct = task[_Task.CELLS], task[_Task.DISTINCT]
        size = builder.shl(I64(1), task[_Task.BITS])
        empty, mask = ir.VectorType(I32, _FEWEST_CELLS)(-1), builder.sub(size, I64(1))
        clear = functools.partial(builder.store, empty, align=4)
        self.each(I64(0), size, lambda cell: clear(self.at(cells, cell, I32)), _FEWEST_CELLS)

        # Whether a row is new is a toss-up, so nothing branches on it. An empty cell stands for the
        # next free place, where the row has been put in advance.
        def number(index: Any, carried: list[Any]) -> list[Any]:
            (found,), row = carried, self.word(task[_Task.ROWS], index)
            builder.store(row, self.at(distinct, found, I64))
            builder.store(index, self.at(task[_Task.FIRSTS], found, I64))
            mixed = builder.mul(row, I64(_GOLDEN_RATIO))
            first = builder.lshr(mixed, builder.sub(I64(64), task[_Task.BITS]))
            before = builder.block
            probe, settled = builder.append_basic_block(), builder.append_basic_block()
            builder.branch(probe)

            builder.position_at_end(probe)
            tried = builder.phi(I64)
            tried.add_incoming(first, before)
            cell = self.at(cells, tried, I32)
            place = self.smaller(builder.zext(builder.load(cell, typ=I32), I64), found)
            tried.add_incoming(builder.and_(builder.add(tried, I64(1)), mask), probe)
            is_row = builder.icmp_signed("==", self.word(distinct, place), row)
            builder.cbranch(is_row, settled, probe)

            builder.position_at_end(settled)
            builder.store(builder.trunc(place, I32), cell)
            repeat = builder.or_(index, builder.shl(place, I64(32)))
            builder.store(repeat, self.at(task[_Task.REPEATS], builder.sub(index, found), I64))
            return [builder.add(found, builder.zext(builder.icmp_signed("==", place, found), I64))]

        return self.loop(I64(0), task[_Task.COUNT], 1, [I64(0)], number)[0]

    def _sum_rows(self, found: Any, element: Any) -> None:
        builder, task = self.builder, self._task

        def values(table: _Task, number: Any, count: Any) -> Any:
            """Where the row at `number` in a list is. A later one is fetched meanwhile."""
            later = self.smaller(
                builder.add(number, I64(_PREFETCH_ROWS)), builder.sub(count, I64(1))
            )
            indices = (
                builder.and_(self.word(task[table], n), I64(2**32 - 1)) for n in (number, later)
            )
            here, ahead = (self._row(_Task.VALUES, index) for index in indices)
            prefetch(builder, ahead)
            prefetch(builder, self.at(ahead, 64, I8))
            return here

        def copy(place: Any) -> None:
            self._add(self._row(_Task.SUMS, place), [values(_Task.FIRSTS, place, found)], element)

        def add(number: Any) -> None:
            place = builder.lshr(self.word(task[_Task.REPEATS], number), I64(32))
            total = self._row(_Task.SUMS, place)
            self._add(total, [total, values(_Task.REPEATS, number, repeats)], element)

        repeats = builder.sub(task[_Task.COUNT], found)
        self.each(I64(0), found, copy)
        self.each(I64(0), repeats, add)

    def _add(self, total: Any, rows: list[Any], element: Any) -> None:
        builder, width = self.builder, self._task[_Task.WIDTH]

        def add(kind: Any, column: Any) -> None:
            parts = [builder.load(self.at(row, column, element), typ=kind, align=1) for row in rows]
            result = functools.reduce(builder.fadd, parts)
            builder.store(result, self.at(total, column, element), align=1)

        middle = builder.and_(width, I64(-8))
        self.each(I64(0), middle, functools.partial(add, ir.VectorType(element, 8)), 8)
        self.each(middle, width, functools.partial(add, element))

    def _row(self, tensor: _Task, index: Any) -> Any:
        return self.at(self._task[tensor], self.builder.mul(index, self._row_bytes), I8)
