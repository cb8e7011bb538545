"""Rewrites a pass as few whole-tensor operations, in place wherever a value is not needed again."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Container, Hashable, Iterable
from typing import NamedTuple

from stepwell.kernels.program import Instruction, Pass

# These can leave their result in their first argument, if that is per element.
IN_PLACE = frozenset({
    "add", "sub", "mul", "div", "pow", "neg", "abs", "sqrt", "reciprocal", "maximum", "minimum",
    "add_scaled", "addcmul", "addcdiv", "lerp",
})  # fmt: skip
_COMMUTATIVE = frozenset({"add", "mul", "maximum", "minimum"})


class Step(NamedTuple):
    result: int
    op: str
    args: tuple[int, ...]
    data: Hashable
    in_place: bool
    spent: tuple[int, ...]  # the values that no later step needs


class Schedule(NamedTuple):
    """Values go by their position in `code`. The per-tensor ones are computed before any step."""

    code: tuple[Instruction, ...]
    numbers: tuple[int, ...]
    taken: frozenset[int]  # the numbers that a step or a store takes
    steps: tuple[Step, ...]
    sums: tuple[tuple[int, int], ...]
    copies: tuple[tuple[str, int], ...]  # the stores that the steps have not made already
    key: int | None  # the number that quantised tensors are rounded by


@functools.cache
def schedule(sweep: Pass, converted: frozenset[str]) -> Schedule:
    """`converted` names the tensors whose dtype is not the one that the pass computes in."""
    fuser = _Fuser(sweep, converted)
    code = fuser.code
    sums = tuple((column, fuser.fused(value)) for column, value in sweep.sums)
    stores = {name: fuser.fused(value) for name, value in sweep.stores}
    for name, value in stores.items():
        source = code[value]
        if source.op == "tensor" and source.data != name and source.data in stores:
            stores[name] = fuser.emit("mul", value, fuser.one)  # another store will overwrite it
    key = None if sweep.key is None else fuser.fused(sweep.key)
    results = [*stores.values(), *(value for _, value in sums), *([] if key is None else [key])]
    needed = _in_order(code, results)
    order = [value for value in needed if code[value].per_element]
    last_use = {arg: value for value in order for arg in code[value].args if arg not in results}

    def is_borrowed(value: int) -> bool:
        return code[value].op == "tensor" and code[value].data not in converted

    def can_take_over(value: int, arg: int) -> bool:
        writable = not is_borrowed(arg) or code[arg].data in stores
        return writable and code[arg].per_element and last_use.get(arg) == value

    heirs: dict[int, int] = {}  # the value that takes over each one's memory
    for value in order:
        op, args, _, _ = code[value]
        if op in _COMMUTATIVE and can_take_over(value, args[1]) > can_take_over(value, args[0]):
            args = args[::-1]
            code[value] = code[value]._replace(args=args)
        if op in IN_PLACE and can_take_over(value, args[0]):
            heirs[args[0]] = value
    # A caller's tensor is overwritten only on the way to its own new value.
    for value in filter(is_borrowed, order):
        name, last = str(code[value].data), value
        while last in heirs:
            last = heirs[last]
        if stores.get(name) == last:
            del stores[name]
        else:
            heirs.pop(value, None)

    steps = []
    for value in order:
        op, args, data, _ = code[value]
        spent = tuple(arg for arg in args if last_use.get(arg) == value and code[arg].per_element)
        steps.append(Step(value, op, args, data, value in heirs.values(), spent))
    numbers = tuple(value for value in needed if not code[value].per_element)
    taken = frozenset(numbers) & {*results, *(arg for step in steps for arg in step.args)}
    return Schedule(tuple(code), numbers, taken, tuple(steps), sums, tuple(stores.items()), key)


def target(data: Hashable) -> str:
    """The tensor whose dtype an "as_stored" or a "rounded" rounds to."""
    return str(data[0] if isinstance(data, tuple) else data)


def _in_order(code: list[Instruction], results: Iterable[int]) -> list[int]:
    """What `results` need. A first argument comes last, by when its inputs may be free to reuse."""
    order: dict[int, None] = {}

    def visit(value: int) -> None:
        if value not in order:
            for arg in reversed(code[value].args):
                visit(arg)
            order[value] = None

    for result in results:
        visit(result)
    return list(order)


class _Fuser:
    """Translates a pass's instructions into new code that has torch's compound operations."""

    def __init__(self, sweep: Pass, converted: Container[str]) -> None:
        self._source = sweep.code
        self._converted = converted
        self._uses = Counter(arg for each in sweep.code for arg in each.args)
        self._uses.update(value for _, value in (*sweep.sums, *sweep.stores))
        self._done: dict[int, int] = {}
        self.code = [Instruction("constant", (), "1.0", per_element=False)]
        self.one = 0

    def emit(self, op: str, *args: int) -> int:
        return self._append(Instruction(op, args, None, any(map(self._varies, args))))

    def fused(self, position: int) -> int:
        """The position in the new code of the value at `position` in the pass."""
        if position not in self._done:
            self._done[position] = self._translate(position)
        return self._done[position]

    def _translate(self, position: int) -> int:
        op, args, _, per_element = instruction = self._source[position]
        if instruction == self.code[self.one]:
            return self.one
        if per_element:
            if op in ("as_stored", "rounded") and self._is_exact(instruction):
                return self.fused(args[0])
            if op in ("add", "sub") and all(self._source[arg].per_element for arg in args):
                return self._sum(op, *args)
            if op == "where" and (extreme := self._extreme(*args)):
                return self._binary(extreme, self.fused(args[1]), self.fused(args[2]))
            if op in ("add", "sub", "mul", "div"):
                return self._binary(op, *map(self.fused, args))
        return self._append(instruction._replace(args=tuple(map(self.fused, args))))

    def _is_exact(self, rounding: Instruction) -> bool:
        name, operand = target(rounding.data), self._source[rounding.args[0]]
        was_rounded = operand.op == "rounded" and target(operand.data) == name
        return was_rounded or name not in self._converted

    def _binary(self, op: str, a: int, b: int) -> int:
        """Emit a binary op, with the per-element argument first where that changes no result."""
        if not self._varies(a):
            if op == "sub":
                return self.emit("add", self.emit("neg", b), a)
            if op == "div" and a == self.one:
                return self.emit("reciprocal", b)
            if op in _COMMUTATIVE:
                a, b = b, a
        return a if op == "mul" and b == self.one else self.emit(op, a, b)

    def _sum(self, op: str, start: int, term: int) -> int:
        """`start` plus or minus `term`, in one operation with the products that make `term`."""
        scale, core = self._factors(term)
        kind, parts = "add_scaled", [core]
        inner, args = self._if_private(core)
        if inner == "sub" and op == "add" and args[1] == start and self._are_per_element(args):
            kind, parts = "lerp", [args[0]]
        elif inner in ("mul", "div") and self._are_per_element(args):
            kind, parts = f"addc{inner}", list(args)
            if scale == self.one:
                scale, parts[0] = self._factors(parts[0])
        elif scale == self.one:
            return self.emit(op, self.fused(start), self.fused(core))
        scale = scale if op == "add" else self.emit("neg", scale)
        return self.emit(kind, self.fused(start), *map(self.fused, parts), scale)

    def _factors(self, position: int) -> tuple[int, int]:
        """A value as a per-tensor number, in the new code, times a value of the pass."""
        op, args = self._if_private(position)
        if op == "neg":
            return self.emit("neg", self.one), args[0]
        if op == "mul" and not self._are_per_element(args):
            number, rest = sorted(args, key=lambda arg: self._source[arg].per_element)
            return self.fused(number), rest
        return self.one, position

    def _extreme(self, condition: int, a: int, b: int) -> str | None:
        """Which of `values.maximum` and `values.minimum` made this `where`, if either did."""
        op, args, _, _ = self._source[condition]
        if op == "or":
            order, is_nan = (self._source[arg] for arg in args)
            if (is_nan.op, is_nan.args) == ("ne", (a, a)):
                # Python turns `a < b` round when `b` is a setting.
                for kind, op, mirrored in (("maximum", "gt", "lt"), ("minimum", "lt", "gt")):
                    if (order.op, order.args) in ((op, (a, b)), (mirrored, (b, a))):
                        return kind
        return None

    def _if_private(self, position: int) -> tuple[str | None, tuple[int, ...]]:
        """A value's operation and arguments, unless something else needs the value itself."""
        op, args, _, _ = self._source[position]
        return (op, args) if self._uses[position] == 1 else (None, ())

    def _are_per_element(self, positions: Iterable[int]) -> bool:
        return all(self._source[position].per_element for position in positions)

    def _varies(self, value: int) -> bool:
        return self.code[value].per_element

    def _append(self, instruction: Instruction) -> int:
        self.code.append(instruction)
        return len(self.code) - 1
