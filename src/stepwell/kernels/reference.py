"""The plain-torch back end: for any device and layout, and the standard for the others."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from stepwell.kernels import rounding
from stepwell.kernels.job import Job, Operands, Tables, compute_dtype
from stepwell.kernels.program import Pass
from stepwell.kernels.rows import row_index
from stepwell.kernels.values import COMPARISONS

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        op: getattr(operator, op) for op in (*COMPARISONS, "add", "sub", "mul", "pow", "neg", "abs")
    },
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}
_ON_TENSORS: dict[str, Any] = {**_OPERATORS, "sqrt": torch.sqrt, "where": torch.where}
_ON_NUMBERS: dict[str, Any] = {
    **_OPERATORS,
    "sqrt": np.sqrt,
    "where": lambda test, a, b: a if test else b,
}


class ReferenceLaunch:
    """Interprets a pass with torch operations, one job after another."""

    backend = "reference"

    def __init__(self, sweep: Pass, jobs: Mapping[int, Job], tables: Tables) -> None:
        self._pass = sweep
        self._jobs = jobs
        self._tables = tables

    def __call__(self, operands: Operands) -> None:
        with torch.no_grad(), np.errstate(all="ignore"):
            for index, job in self._jobs.items():
                if (operands[job.gate] is None) == self._pass.idle:
                    tensors = {name: operands[job.operands[name]] for name in self._pass.tensors}
                    self._run(index, job, tensors, operands[job.rows])
                else:
                    for column, _ in self._pass.sums:
                        self._tables.squared_norms[index, column] = 0

    def _rows(self, tensors: Mapping[str, torch.Tensor], rows: torch.Tensor) -> Any:
        """The index that picks a compact tensor's rows from the others; None in a dense pass."""
        compact = self._pass.compact
        tables = [tensors[name] for name in self._pass.swept if name != compact]
        if compact is None or not tables:
            return None
        return row_index(rows, tables[0], tensors[compact])

    def _run(self, index: int, job: Job, tensors: Mapping[str, torch.Tensor], numbers: Any) -> None:
        sweep, tables, rows = self._pass, self._tables, self._rows(tensors, numbers)
        dtype = compute_dtype([tensors[name].dtype for name in sweep.swept])
        device = tensors[sweep.swept[0]].device
        written = {name for name, _ in sweep.stores}
        values: list[Any] = []

        def per_element(position: int) -> Any:
            value = values[position]
            if isinstance(value, torch.Tensor):
                return value
            kind = torch.bool if isinstance(value, np.bool_) else dtype
            return torch.tensor(value.item(), dtype=kind, device=device)

        @functools.cache
        def random_bits(key: int) -> torch.Tensor:
            if sweep.compact is None:
                return rounding.random_bits(key, _places(tensors[sweep.stores[-1][0]]))
            return rounding.random_bits(key, _places_in_rows(numbers, tensors[sweep.compact]))

        data: Any
        for op, args, data, is_per_element in sweep.code:
            value: Any
            if op == "tensor":
                value = (
                    tensors[data] if rows is None or data == sweep.compact else tensors[data][rows]
                )
                # A copy, where one store could overwrite what another is about to store.
                value = value.to(dtype, copy=data in written)
            elif op == "as_stored":
                value = per_element(args[0]).to(tensors[data].dtype).to(dtype)
            elif op == "random_key":
                seed, step, offset = (int(values[arg]) for arg in args)
                value = rounding.key(seed, step, offset, data)
            elif op == "random_bits":
                value = values[args[0]]  # the key: wide tensors need no bits
            elif op == "rounded":
                value, stored = per_element(args[0]), tensors[data[0]].dtype
                if stored in rounding.HALF_DTYPES:
                    value = rounding.rounded(value, random_bits(values[args[1]]), data[1], stored)
                value = value.to(stored).to(dtype)
            elif op == "constant":
                value = np.float64(data)
            elif op == "counter":
                value = np.float64(tensors[data].item())
            elif op == "setting":
                value = tables.settings[job.settings, data]
            elif op == "norm":
                value = np.sqrt(tables.squared_norms[index, data])
            elif op == "global_norm":
                value = np.sqrt(tables.global_squared_norm[0])
            elif is_per_element:
                value = _ON_TENSORS[op](*map(per_element, args))
            else:
                value = _ON_NUMBERS[op](*(values[arg] for arg in args))
            values.append(value)

        for column, position in sweep.sums:
            tables.squared_norms[index, column] = _sum_of_squares(values[position])
        for name, position in sweep.stores:
            if rows is None:
                tensors[name].copy_(per_element(position))
            else:
                tensors[name][rows] = per_element(position).to(tensors[name].dtype)


def _places(tensor: torch.Tensor) -> torch.Tensor:
    """Each element's number, in the order of memory."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    places = torch.arange(tensor.numel(), device=tensor.device)
    return places.view([tensor.shape[dim] for dim in order]).movedim([*range(len(order))], order)


def _places_in_rows(rows: torch.Tensor, compact: torch.Tensor) -> torch.Tensor:
    """The numbers that a compact tensor's elements have in the whole table."""
    width = math.prod(compact.shape[1:])
    return (rows[:, None] * width + torch.arange(width, device=rows.device)).view(compact.shape)


def _sum_of_squares(values: torch.Tensor) -> float:
    if values.device.type == "mps":  # which has no float64
        values = values.cpu()
    return float(values.double().square().sum())
