"""Compiled code that reads the address and layout of every tensor in a list.

From Python that costs about 1 µs a tensor, more than updating a small one. This gets the address
through torch's stable C interface, which also resolves a copy-on-write storage. It reads the rest
at offsets that are found, and checked, in samples. If either fails, Python reads the layouts.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir

from stepwell._compat.tensor_memory import (
    FORM_BYTES,
    INLINE_DIMS,
    TENSOR_BYTES,
    c_function,
    tensor_offsets,
)
from stepwell.kernels.cpu import compiler
from stepwell.kernels.cpu.arithmetic import I8, I32, I64, POINTER, prefetch
from stepwell.kernels.cpu.writer import Writer
from stepwell.kernels.job import ABSENT

# Layouts with a meaning. Those of tensors are odd, so never one of these.
NONE = 0
UNREAD = 2

# Given the count and the addresses of two tables, it makes the function that fills them for a list.
Reader = Callable[[int, int, int], Callable[[list[Any]], None]]

_QUESTIONS = {"data_ptr": I64, "layout": I32}
_MIXER = 0x5851F42D4C957F2D
# A step pushes the tensors' objects out of the cache. Each leads to the next, so they are fetched
# in turn, this many items ahead: the Python object, the C++ tensor, and its storage.
_AHEAD = (12, 8, 4)


@functools.cache
def tensor_metadata_reader() -> Reader | None:
    """The compiled function, or None where torch's interface cannot be reached."""
    try:
        facts = {name: _address(c_function(f"aoti_torch_get_{name}")) for name in _QUESTIONS}
        facts["element_size"] = _address(c_function("aoti_torch_dtype_element_size"))
        facts["strided"] = c_function("aoti_torch_layout_strided")()
        facts.update(tensor_offsets())
    except (OSError, AttributeError, ValueError):
        return None
    facts.update(none=id(None), tensor=id(torch.Tensor), parameter=id(torch.nn.Parameter))
    # Addresses go in as data, so that the code is the same in every process and can be cached.
    writer = _ReaderWriter([*facts, "count", "addresses", "layouts"])
    writer.write()
    signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)
    function = signature(compiler.address_of(writer.source()))

    def bound(*tables: int) -> Callable[[list[Any]], None]:
        words = [*facts.values(), *tables]
        return functools.partial(function, (ctypes.c_int64 * len(words))(*words))

    return bound


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _ReaderWriter(Writer):
    def __init__(self, facts: list[str]) -> None:
        super().__init__([POINTER, POINTER])
        self._facts = {name: self.word(self.arguments[0], i) for i, name in enumerate(facts)}
        self._answer = self.builder.alloca(I64)
        self._items = self.pointer(self.arguments[1], self._facts["items_word"])

    def write(self) -> None:
        self.loop(I64(0), self._facts["count"], 1, [], self._read_item)
        self.builder.ret_void()

    def _read_item(self, index: Any, _: list[Any]) -> list[Any]:
        builder, facts = self.builder, self._facts
        addresses, layouts = (builder.inttoptr(facts[n], POINTER) for n in ("addresses", "layouts"))
        address, layout = self.at(addresses, index, I64), self.at(layouts, index, I64)
        self._look_ahead(index)
        self._next_item = builder.append_basic_block()

        item = self.pointer(self._items, index)
        is_none = builder.icmp_signed("==", builder.ptrtoint(item, I64), facts["none"])
        builder.store(I64(ABSENT), address)
        builder.store(builder.select(is_none, I64(NONE), I64(UNREAD)), layout)
        self._require(self._is_tensor(item))
        self._handle = self.at(item, facts["handle_offset"], I8)
        self._require(builder.icmp_signed("==", self._ask("layout"), facts["strided"]))

        data = self._ask("data_ptr")
        fingerprint = self._fingerprint(self._cpp_tensor(item), data)
        builder.store(data, address)
        builder.store(fingerprint, layout)
        builder.branch(self._next_item)
        builder.position_at_end(self._next_item)
        return []

    def _look_ahead(self, index: Any) -> None:
        builder, facts = self.builder, self._facts
        count = facts["count"]
        for depth, distance in enumerate(_AHEAD):
            later = builder.add(index, I64(distance))
            with builder.if_then(builder.icmp_signed("<", later, count)):
                item = self.pointer(self._items, later)
                if depth == 0:
                    self._prefetch(item, 32)
                    continue
                with builder.if_then(self._is_tensor(item)):
                    tensor = self._cpp_tensor(item)
                    if depth == 1:
                        self._prefetch(tensor, TENSOR_BYTES)
                    else:
                        self._prefetch(self.pointer(tensor, facts["storage_word"]), 96)

    def _prefetch(self, start: Any, size: int) -> None:
        for offset in [*range(0, size, 64), size - 1]:
            prefetch(self.builder, self.at(start, offset, I8), level=1)

    def _is_tensor(self, item: Any) -> Any:
        kinds = (self._facts[name] for name in ("tensor", "parameter"))
        return self.builder.or_(
            *(self.builder.icmp_signed("==", self.word(item, 1), k) for k in kinds)
        )

    def _cpp_tensor(self, item: Any) -> Any:
        return self.pointer(self.at(item, self._facts["handle_offset"], I8), 0)

    def _fingerprint(self, tensor: Any, data: Any) -> Any:
        """A hash of dtype, device, kind, shape and strides, and of whether the memory is there."""
        builder, facts = self.builder, self._facts
        layout = self.at(tensor, facts["rank_word"], I64)
        rank, storage = self.word(layout, 0), self.word(tensor, facts["storage_word"])
        self._require(builder.icmp_unsigned("<=", rank, I64(INLINE_DIMS)))
        self._require(builder.icmp_signed("!=", storage, I64(0)))
        form = builder.and_(self.word(tensor, facts["form_word"]), I64((1 << 8 * FORM_BYTES) - 1))
        # The dispatch keys tell a negated view, or a wrapper of torch's own, from a plain tensor.
        start = self._mix(I64(1), self.word(tensor, facts["keys_word"]), form, rank)
        sizes, strides = self.at(layout, 1, I64), self.at(layout, 1 + INLINE_DIMS, I64)

        def add_axis(axis: Any, carried: list[Any]) -> list[Any]:
            size, stride = self.word(sizes, axis), self.word(strides, axis)
            reach = builder.add(carried[1], builder.mul(builder.sub(size, I64(1)), stride))
            return [self._mix(carried[0], size, stride), reach]

        first = builder.add(self.word(strides, INLINE_DIMS), I64(1))
        mixed, end = self.loop(I64(0), rank, 1, [start, first], add_axis)
        dtype = builder.trunc(builder.and_(form, I64(0xFFFF)), I32)
        needed = builder.mul(end, self._call("element_size", I64, dtype))
        held = self.word(builder.inttoptr(storage, POINTER), facts["bytes_word"])
        is_there = builder.and_(
            builder.icmp_signed("<=", needed, held), builder.icmp_signed("!=", data, I64(0))
        )
        return builder.or_(self._mix(mixed, builder.zext(is_there, I64)), I64(1))

    def _mix(self, state: Any, *words: Any) -> Any:
        for word in words:
            state = self.builder.mul(self.builder.xor(state, word), I64(_MIXER))
            state = self.builder.xor(state, self.builder.lshr(state, I64(29)))
        return state

    def _ask(self, question: str) -> Any:
        error = self._call(question, I32, self._handle, self._answer)
        self._require(self.builder.icmp_signed("==", error, I32(0)))
        kind = _QUESTIONS[question]
        answer = self.builder.load(self.builder.bitcast(self._answer, POINTER), typ=kind)
        return self.builder.sext(answer, I64) if kind is I32 else answer

    def _require(self, condition: Any) -> None:
        """Unless `condition` holds, leave this item unread."""
        holds = self.builder.append_basic_block()
        self.builder.cbranch(condition, holds, self._next_item)
        self.builder.position_at_end(holds)

    def _call(self, name: str, returns: Any, *args: Any) -> Any:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        function = self.builder.inttoptr(self._facts[name], signature.as_pointer())
        return self.builder.call(function, args)
