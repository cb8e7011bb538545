"""Loops and table look-ups for writing one LLVM function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from stepwell.kernels.cpu.arithmetic import I64, POINTER

ENTRY = "run"


class Writer:
    def __init__(self, argument_types: Sequence[Any]) -> None:
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), argument_types), ENTRY)
        function.attributes.add("nounwind")
        self.arguments = function.args
        self.builder = ir.IRBuilder(function.append_basic_block())

    def source(self) -> str:
        return str(self.builder.module)

    def loop(
        self,
        start: Any,
        stop: Any,
        step: int,
        initial: list[Any],
        body: Callable[[Any, list[Any]], list[Any]],
    ) -> list[Any]:
        """`for index in range(start, stop, step): carried = body(index, carried)`."""
        builder = self.builder
        before = builder.block
        test, inside, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)

        builder.position_at_end(test)
        index, *carried = nodes = [builder.phi(value.type) for value in (start, *initial)]
        builder.cbranch(builder.icmp_signed("<", index, stop), inside, after)

        builder.position_at_end(inside)
        following = [builder.add(index, I64(step)), *body(index, carried)]
        for node, first, later in zip(nodes, (start, *initial), following, strict=True):
            node.add_incoming(first, before)
            node.add_incoming(later, builder.block)
        builder.branch(test)

        builder.position_at_end(after)
        return carried

    def each(self, start: Any, stop: Any, body: Callable[[Any], Any], step: int = 1) -> None:
        """A loop that carries nothing from turn to turn."""

        def turn(index: Any, carried: list[Any]) -> list[Any]:
            body(index)
            return carried

        self.loop(start, stop, step, [], turn)

    def share(
        self, counter: Any, count: Any, at_once: Any, body: Callable[[Any, Any], None]
    ) -> None:
        """`body(first, stop)` for runs of `range(count)`, which threads draw from a counter."""
        builder = self.builder
        take, work, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(take)

        builder.position_at_end(take)
        first = builder.atomic_rmw("add", counter, at_once, "monotonic")
        builder.cbranch(builder.icmp_signed("<", first, count), work, done)

        builder.position_at_end(work)
        body(first, self.smaller(builder.add(first, at_once), count))
        builder.branch(take)
        builder.position_at_end(done)

    def on_stack(self, kind: Any) -> Any:
        """Room for a value of this type, on a cache line of its own."""
        room = self.builder.alloca(kind)
        room.align, room.type = 64, POINTER
        return room

    def smaller(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def at(self, base: Any, index: Any, element: Any) -> Any:
        index = I64(int(index)) if isinstance(index, int) else index
        return self.builder.gep(base, [index], source_etype=element)

    def word(self, table: Any, index: Any) -> Any:
        return self.builder.load(self.at(table, index, I64), typ=I64)

    def pointer(self, table: Any, index: Any) -> Any:
        return self.builder.inttoptr(self.word(table, index), POINTER)
