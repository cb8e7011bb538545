"""The back end for any device without a kernel of ours: torch's operations on lists of tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepwell._compat import tensors as ops
from stepwell.kernels import blockwise, foreach, rounding, split
from stepwell.kernels.blockwise import scales_name
from stepwell.kernels.foreach import Bundle, converted
from stepwell.kernels.fusion import Step, schedule, target
from stepwell.kernels.job import Job, Operands, Tables, compute_dtype, walks_in_lockstep
from stepwell.kernels.program import Pass
from stepwell.kernels.values import COMPARISONS

# Bounds each temporary, unless one tensor is larger, and is enough to hide the cost of a launch.
GROUP_ELEMENTS = 1 << 24
# Beyond these, a norm summed in float32 may have lost its squares; the factor brings them back.
_SMALLEST_NORM, _RESCALE = 2.0**-40, 2.0**90
_ON_COLUMNS: dict[str, Callable[..., Any]] = {
    **{
        op: getattr(operator, op) for op in (*COMPARISONS, "add", "sub", "mul", "pow", "neg", "abs")
    },
    **{op: getattr(np, f"logical_{op}") for op in ("and", "or", "not")},
    "div": operator.truediv,
    "random_byte": lambda key: (key & 0xFF).astype(np.float64),
    "sqrt": np.sqrt,
    "where": np.where,
}


def can_batch(job: Job, operands: Operands) -> bool:
    """Whether the job is dense, of one shape and on one device. Another would slow all its list."""
    for sweep in job.program.passes:
        if sweep.compact or sweep.grid or sweep.unsquared:
            return False
        if len({operands[job.operands[n]].device for n in sweep.swept}) > 1:
            return False
    return walks_in_lockstep(job, operands)


class _Group(NamedTuple):
    """Jobs that go through each operation together."""

    span: slice  # their place among all the jobs that run
    positions: dict[str, list[int]]  # of each tensor among the operands


class BatchedLaunch:
    """A pass over jobs that agree in the dtype and device of each tensor, and share no memory."""

    backend = "batched"

    def __init__(self, sweep: Pass, jobs: Mapping[int, Job], tables: Tables) -> None:
        self._pass = sweep
        self._jobs = jobs
        self._tables = tables
        self._gates = [job.gate for job in jobs.values()]
        self._all_indices = np.array(list(jobs), np.int64)
        self._running: list[bool] = []
        self._groups: list[_Group] = []

    def __call__(self, operands: Operands) -> None:
        idle = self._pass.idle
        running = [(operands[gate] is None) == idle for gate in self._gates]
        if running != self._running:
            self._arrange(self._all_indices[running].tolist(), operands)
            self._running = running
        for column, _ in self._pass.sums:
            self._tables.squared_norms[self._all_indices, column] = 0
        if not self._groups:
            return
        with torch.no_grad(), np.errstate(all="ignore"):
            numbers = self._numbers(operands)
            if self._pass.sums:
                self._measure(operands, numbers)
            else:
                for group in self._groups:
                    self._store(group, operands, numbers)

    def _arrange(self, indices: list[int], operands: Operands) -> None:
        """Prepare to run these jobs. Only a job that runs has all its tensors to look at."""
        jobs, swept = self._jobs, self._pass.swept
        sizes = {index: operands[jobs[index].operands[swept[0]]].numel() for index in indices}
        indices = [index for index in indices if sizes[index]]
        positions = {n: [jobs[i].operands[n] for i in indices] for n in self._pass.tensors}
        self._indices = np.array(indices, np.int64)
        self._settings = np.array([jobs[index].settings for index in indices], np.int64)
        self._positions = positions
        names = [*swept, *map(scales_name, self._pass.quantised)]
        self._groups = [
            _Group(span, {name: positions[name][span] for name in names})
            for span in _spans([sizes[index] for index in indices])
        ]
        if not indices:
            return
        self._dtypes = {name: operands[positions[name][0]].dtype for name in swept}
        self._dtypes |= dict.fromkeys(self._pass.quantised, torch.float32)  # once decoded
        self._dtype = compute_dtype(self._dtypes.values())
        self._norm_dtype = foreach.norm_dtype(operands[positions[swept[0]][0]].device)
        self._converted = frozenset(name for name in swept if self._dtypes[name] != self._dtype)
        if self._pass.sums and all(each.op == "tensor" for each in self._pass.code):
            self._converted = frozenset()  # a norm widens as it reads
        self._schedule = schedule(self._pass, self._converted)

    def _numbers(self, operands: Operands) -> dict[int, Any]:
        """The per-tensor numbers that the steps take, each a Python number or an array by job."""
        tables, plan = self._tables, self._schedule
        settings = tables.settings[self._settings]
        alike = (settings == settings[0]).all(axis=0).tolist()
        values: dict[int, Any] = {}
        data: Any
        for position in plan.numbers:
            op, args, data, _ = plan.code[position]
            value: Any
            if op == "constant":
                value = np.float64(data)
            elif op == "setting":
                value = settings[0, data] if alike[data] else settings[:, data]
            elif op == "counter":
                value = _collapsed(_read([operands[at] for at in self._positions[data]]))
            elif op == "norm":
                value = np.sqrt(tables.squared_norms[self._indices, data])
            elif op == "global_norm":
                value = np.sqrt(tables.global_squared_norm[0])
            elif op == "random_key":
                seed, step, offset = (values[arg].astype(np.int64) for arg in args)
                value = rounding.key(seed, step, offset, data)
            else:
                value = _ON_COLUMNS[op](*(values[arg] for arg in args))
            values[position] = value
        # Rounded here, since torch refuses a number that overflows the tensors' dtype.
        precision = np.float32 if self._dtype == torch.float32 else np.float64
        taken = {}
        for position in plan.taken:
            value = values[position]
            value = value.astype(precision) if value.dtype.kind == "f" else value
            taken[position] = value if value.ndim else value.item()
        return taken

    def _compute(
        self, group: _Group, tensors: Mapping[str, list[Tensor]], numbers: Mapping[int, Any]
    ) -> dict[int, Any]:
        like, dtype = tensors[self._pass.swept[0]], self._dtype
        values = {
            position: _collapsed(value[group.span]).tolist() if np.ndim(value) else value
            for position, value in numbers.items()
        }
        for step in self._schedule.steps:
            if step.op == "tensor":
                given = tensors[str(step.data)]
                widen = step.data in self._converted
                values[step.result] = Bundle(converted(given, dtype) if widen else given)
            else:
                values[step.result] = self._apply(step, [values[arg] for arg in step.args], like)
            for position in step.spent:
                values.pop(position, None)
        return values

    def _apply(self, step: Step, args: list[Any], like: Sequence[Tensor]) -> Bundle:
        dtype = self._dtype
        if step.op == "random_bits":
            return foreach.random_bits(args[0], like)
        data: Any = step.data
        if step.op in split.OPERATIONS:
            parts = (foreach.as_joined(arg, like, dtype) for arg in args)
            result = split.OPERATIONS[step.op](*parts, data[1]).to(dtype)
            return Bundle((), result.expand(sum(map(Tensor.numel, like))).contiguous(), like)
        if step.op not in ("as_stored", "rounded"):
            return foreach.apply(step.op, args, like, dtype, in_place=step.in_place)
        exact = foreach.as_bundle(args[0], like, dtype)
        stored = self._dtypes[target(data)]
        if step.op == "rounded" and stored in rounding.HALF_DTYPES:
            narrow = rounding.rounded(exact.joined, args[1].joined, data[1], stored)
            return Bundle((), narrow.to(dtype), like)
        return Bundle(converted(converted(exact.apart, stored), dtype))

    def _store(self, group: _Group, operands: Operands, numbers: Mapping[int, Any]) -> None:
        tensors = self._gather(group, operands)
        values = self._compute(group, tensors, numbers)
        for name, position in self._schedule.copies:
            result = foreach.as_bundle(values[position], tensors[name], self._dtype)
            ops.foreach("copy_")(tensors[name], result.apart)
        if self._schedule.key is None:
            return
        keys = values[self._schedule.key]
        for name in self._pass.quantised:
            for job, decoded in enumerate(tensors[name]):
                codes = operands[group.positions[name][job]]
                key = keys[job] if isinstance(keys, list) else keys
                blockwise.encode(decoded, codes, tensors[scales_name(name)][job], key)

    def _gather(self, group: _Group, operands: Operands) -> dict[str, list[Tensor]]:
        """The group's tensors, with a decoded copy in the place of each quantised one."""
        tensors = {name: [operands[at] for at in each] for name, each in group.positions.items()}
        for name in self._pass.quantised:
            tensors[name] = list(map(blockwise.decode, tensors[name], tensors[scales_name(name)]))
        return tensors

    def _measure(self, operands: Operands, numbers: Mapping[int, Any]) -> None:
        norms = self._norms(operands, numbers, None)
        if self._norm_dtype == torch.float32:
            scales = np.where(np.isinf(norms), 1 / _RESCALE, 1.0)
            scales[norms < _SMALLEST_NORM] = _RESCALE
            if (scales != 1).any():
                norms = np.where(
                    scales == 1, norms, self._norms(operands, numbers, scales) / scales
                )
        for (column, _), each in zip(self._schedule.sums, norms, strict=True):
            self._tables.squared_norms[self._indices, column] = each * each

    def _norms(
        self, operands: Operands, numbers: Mapping[int, Any], scales: np.ndarray | None
    ) -> np.ndarray:
        """A row for each of the pass's norms, and a column for each job, in one transfer."""
        sums = self._schedule.sums
        rows: list[list[Tensor]] = [[] for _ in sums]
        for group in self._groups:
            values = self._compute(group, self._gather(group, operands), numbers)
            for row, (_, position) in enumerate(sums):
                parts = values[position].apart
                if scales is not None:
                    parts = ops.foreach("mul")(parts, scales[row, group.span].tolist())
                rows[row] += ops.foreach("norm")(parts, 2, dtype=self._norm_dtype)
            del values, parts  # before the next group's are made
        norms = torch.stack([norm for row in rows for norm in row]).tolist()
        return np.array(norms).reshape(len(sums), -1)


def _spans(sizes: Sequence[int]) -> Iterator[slice]:
    start = total = 0
    for end, size in enumerate(sizes):
        if total and total + size > GROUP_ELEMENTS:
            yield slice(start, end)
            start, total = end, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


def _read(counters: list[Tensor]) -> np.ndarray:
    if counters[0].is_cpu:
        return np.array(list(map(Tensor.item, counters)), np.float64)
    return np.array(torch.stack(counters).tolist(), np.float64)


def _collapsed(column: np.ndarray) -> Any:
    """The one number of a column whose numbers are all equal, which torch handles faster."""
    return column[0] if (column == column[0]).all() else column
