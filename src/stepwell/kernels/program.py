"""Cuts a trace into passes over memory, each a piece of straight-line code for the back ends."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from stepwell.kernels.blockwise import scales_name
from stepwell.kernels.extent import Extent
from stepwell.kernels.values import ENDS_PASS, NORMS, THROUGH_SCRATCH, SettingAt, Value, extent_of

# Passes run by stage, and within one in order. Norms, sums and functions of matrices take the
# stages from 0 up, as deep as they are nested. Weights and slots are stored only in the last.
UPDATE = 1_000
# In the table of squared norms, this column holds each tensor's share of the global one.
GLOBAL_COLUMN = 0


class Instruction(NamedTuple):
    op: str
    args: tuple[int, ...]  # positions of earlier instructions
    data: Hashable
    per_element: bool


class Grid(NamedTuple):
    """How a pass goes row by row, where one index cannot serve all its tensors."""

    domain: Extent  # what it visits
    extents: tuple[tuple[str, Extent], ...]  # of its tensors: the smaller ones are broadcast
    packed: tuple[str, ...]  # the tensors that have only the rows of the compact one
    summed: int | None = None  # if set, what it stores is first summed along this dimension


@dataclasses.dataclass(frozen=True)
class Pass:
    """One sweep over a job's tensors, which either sums squares or stores results."""

    stage: int
    code: tuple[Instruction, ...]
    sums: tuple[tuple[int, int], ...] = ()  # (column of squared norms, instruction)
    stores: tuple[tuple[str, int], ...] = ()  # (tensor, instruction)
    idle: bool = False  # runs for the jobs whose gate is absent, in place of the other passes
    # If set, this tensor holds only some rows, and the pass visits just those rows of the others.
    compact: str | None = None
    unsquared: tuple[int, ...] = ()  # the columns of `sums` that take the values themselves
    grid: Grid | None = None  # None where the tensors have one shape
    quantised: tuple[str, ...] = ()  # the tensors that are codes, and have scales: see `blockwise`
    key: int | None = None  # the instruction with the key of the random bits that round those

    @cached_property
    def swept(self) -> tuple[str, ...]:
        """The tensors that the pass reads or writes element by element."""
        read = [str(i.data) for i in self.code if i.op in ("tensor", "as_stored")]
        return tuple(dict.fromkeys([*read, *(name for name, _ in self.stores)]))

    @cached_property
    def counters(self) -> tuple[str, ...]:
        """The tensors that it only reads one number from."""
        read = dict.fromkeys(str(i.data) for i in self.code if i.op == "counter")
        return tuple(name for name in read if name not in self.swept)

    @cached_property
    def tensors(self) -> tuple[str, ...]:
        return (*self.swept, *map(scales_name, self.quantised), *self.counters)

    def extent_of(self, name: str) -> Extent:
        return dict(self.grid.extents)[name] if self.grid else Extent.ELEMENT

    def is_packed(self, name: str) -> bool:
        """Whether the tensor has only the rows that a compact pass visits."""
        return name in self.grid.packed if self.grid else name == self.compact


class MatrixCall(NamedTuple):
    """After the passes of `stage`, the scratch tensor `name` is replaced by a function of it."""

    stage: int
    name: str
    function: Callable[..., torch.Tensor]
    arguments: tuple[tuple[str, Any], ...]
    dtype: torch.dtype | None

    def keywords(self, settings: Sequence[float] | Any) -> dict[str, Any]:
        def filled(value: Any) -> Any:
            if isinstance(value, SettingAt):
                return float(settings[value.position])
            return tuple(map(filled, value)) if type(value) is tuple else value

        return {name: filled(value) for name, value in self.arguments}


class Sweep(NamedTuple):
    """Traced results to be stored together, after the norms that they need."""

    stores: Mapping[str, Value]
    idle: bool = False
    extent: Extent = Extent.ELEMENT  # of the tensors that it stores
    key: Value | None = None  # of the random bits that round the quantised ones


class Program:
    """All the passes of one step for one kind of tensor."""

    def __init__(
        self,
        sweeps: Iterable[Sweep],
        *,
        measure: Value | None = None,
        compact: str | None = None,
        quantised: tuple[str, ...] = (),
    ) -> None:
        """`measure` is a global norm to compute even if no result depends on it.

        Whatever depends on the tensor `compact` is computed for its rows alone.
        """
        sweeps = [sweep for sweep in sweeps if sweep.stores]
        results = [value for sweep in sweeps for value in sweep.stores.values()]
        cutter = _Cutter(results if measure is None else [measure, *results], compact)
        self.passes = tuple(
            dataclasses.replace(each, quantised=tuple(n for n in each.swept if n in quantised))
            for each in (*cutter.early_passes(), *map(cutter.update, sweeps))
        )
        self.quantised = quantised
        self.calls = cutter.calls()
        # The scratch tensors that hold sums of rows or columns.
        self.totals = {name: extent_of(v) for v, name in cutter.scratch.items() if v.op == "total"}
        self.norm_columns = max(cutter.columns.values(), default=GLOBAL_COLUMN) + 1
        self.has_global_norm = GLOBAL_COLUMN in cutter.columns.values()
        self.tensors = tuple(dict.fromkeys(name for each in self.passes for name in each.tensors))
        self.scratch = frozenset(cutter.scratch.values())
        self.written = tuple(dict.fromkeys(name for sweep in sweeps for name in sweep.stores))
        self.extents = cutter.extents
        self._hash = hash(self.passes)

    @property
    def needs_matrices(self) -> bool:
        """Whether its tensors must have rows and columns."""
        return bool(self.calls or self.totals)

    @property
    def couples_rows(self) -> bool:
        """Whether a row's update depends on other rows, and not just through a norm."""
        return bool(self.calls) or any(extent != Extent.ROW for extent in self.totals.values())

    # Equal programs of different parameter groups share their launches.
    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Program) and self.passes == other.passes
        return same and self.calls == other.calls  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return self._hash


def walk(roots: Iterable[Value], *, across_passes: bool = True) -> Iterator[Value]:
    """Every value that `roots` need, once, after its arguments."""
    seen: set[int] = set()

    def visit(value: Value) -> Iterator[Value]:
        if id(value) not in seen:
            seen.add(id(value))
            if across_passes or value.op not in ENDS_PASS:
                for arg in value.args:
                    yield from visit(arg)
            yield value

    for root in roots:
        yield from visit(root)


class _Cutter:
    """Gives each value that ends a pass its stage, and a place to wait for the later passes."""

    def __init__(self, roots: Iterable[Value], compact: str | None) -> None:
        self._compact = compact
        self._stages: dict[Value, int] = {}
        self._packed = {compact}  # the tensors that have only the compact one's rows
        self.columns: dict[Value, int] = {}  # in the table of squared norms
        self.scratch: dict[Value, str] = {}
        self.extents: dict[str, Extent] = {}
        for value in walk(roots):
            stage = max((self._stages[arg] for arg in value.args), default=-1)
            stage += value.op in ENDS_PASS
            # Stage 0 is common to all waves, so it cannot use the space that they share.
            self._stages[value] = max(stage, 1) if value.op == "on_matrices" else stage
            if value.op in NORMS:
                own = GLOBAL_COLUMN + 1 + len(self.columns)
                self.columns[value] = GLOBAL_COLUMN if value.op == "global_norm" else own
            elif value.op in THROUGH_SCRATCH:
                name = self.scratch[value] = f"<scratch {len(self.scratch)}>"
                self.extents[name] = extent_of(value)
                if self._rows_of(value.args):
                    self._packed.add(name)
            elif value.op == "tensor":
                self.extents[str(value.data)] = extent_of(value)

    def early_passes(self) -> list[Pass]:
        """The passes before the update. Values of one kind and stage share one."""
        due: dict[tuple[Any, ...], list[Value]] = defaultdict(list)
        for value in (*self.columns, *self.scratch):
            is_total = value.op == "total"
            domain = extent_of(value.args[0]) if is_total else Extent.ELEMENT
            kind = value in self.columns, domain, value.data if is_total else None
            due[self._stages[value], self._rows_of(value.args), *kind].append(value)
        passes = []
        for (stage, rows_of, are_norms, domain, summed), together in due.items():
            code, outputs = self._linearise([value.args[0] for value in together])
            places: Mapping[Value, Any] = self.columns if are_norms else self.scratch
            results = tuple(zip((places[value] for value in together), outputs, strict=True))
            if are_norms:
                unsquared = tuple(places[value] for value in together if value.op == "sum")
                each = Pass(stage, code, sums=results, compact=rows_of, unsquared=unsquared)
            else:
                each = Pass(stage, code, stores=results, compact=rows_of)
            passes.append(self._on_grid(each, domain, summed))
        return sorted(passes, key=lambda each: each.stage)

    def update(self, sweep: Sweep) -> Pass:
        keys = [] if sweep.key is None else [sweep.key]
        code, outputs = self._linearise([*sweep.stores.values(), *keys])
        key = outputs.pop() if keys else None
        stores = tuple(zip(sweep.stores, outputs, strict=True))
        # A row's slots move when its weights do, whatever they are made from.
        is_of_rows = sweep.extent == Extent.ROW
        rows_of = self._compact if is_of_rows else self._rows_of(sweep.stores.values())
        self.extents.update(dict.fromkeys(sweep.stores, sweep.extent))
        each = Pass(UPDATE, code, stores=stores, idle=sweep.idle, compact=rows_of, key=key)
        return self._on_grid(each, sweep.extent, None)

    def calls(self) -> tuple[MatrixCall, ...]:
        return tuple(
            MatrixCall(self._stages[value], name, *value.data)  # type: ignore[misc]
            for value, name in self.scratch.items()
            if value.op == "on_matrices"
        )

    def _on_grid(self, each: Pass, domain: Extent, summed: int | None) -> Pass:
        extents = tuple((name, self.extents.get(name, Extent.ELEMENT)) for name in each.swept)
        alike = all(extent == domain for _, extent in extents)
        if alike and (each.compact is None or domain == Extent.ELEMENT):
            return each
        packed = tuple(name for name in each.swept if name in self._packed)
        return dataclasses.replace(each, grid=Grid(domain, extents, packed, summed))

    def _rows_of(self, roots: Iterable[Value]) -> str | None:
        """The compact tensor, if a pass that computes `roots` must keep to its rows."""
        for value in walk(roots, across_passes=False):
            name = value.data if value.op == "tensor" else self.scratch.get(value)
            if name is not None and name in self._packed:
                return self._compact
        return None

    def _linearise(self, roots: Iterable[Value]) -> tuple[tuple[Instruction, ...], list[int]]:
        """Straight-line code for `roots`, with repeated expressions computed once."""
        roots = list(roots)
        code: dict[Instruction, int] = {}
        positions: dict[Value, int] = {}
        for value in walk(roots, across_passes=False):
            if value.op in NORMS:
                instruction = Instruction(value.op, (), self.columns[value], per_element=False)
            elif value.op in THROUGH_SCRATCH:
                instruction = Instruction("tensor", (), self.scratch[value], per_element=True)
            else:
                args = tuple(positions[arg] for arg in value.args)
                instruction = Instruction(value.op, args, value.data, value.per_element)
            positions[value] = code.setdefault(instruction, len(code))
        return tuple(code), [positions[root] for root in roots]
