"""The plain-torch back end: for any device and layout, and the standard for the others."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from stepwell.kernels import blockwise, rounding, split
from stepwell.kernels.blockwise import scales_name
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
                    self._run(index, job, tensors, operands[job.gate], operands[job.rows])
                else:
                    for column, _ in self._pass.sums:
                        self._tables.squared_norms[index, column] = 0

    def _visited(self, name: str, tensor: torch.Tensor, gate: Any, numbers: Any) -> tuple[Any, Any]:
        """A tensor and an index into it, which give what the pass visits."""
        sweep = self._pass
        if sweep.compact is None or name == sweep.compact:
            return tensor, ...
        if sweep.is_packed(name):
            return tensor.view(-1, 1)[: len(gate)], ...
        return tensor, row_index(numbers, tensor, gate)

    def _run(
        self, index: int, job: Job, tensors: Mapping[str, torch.Tensor], gate: Any, numbers: Any
    ) -> None:
        sweep, tables = self._pass, self._tables
        visited = {name: self._visited(name, tensors[name], gate, numbers) for name in sweep.swept}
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
            return rounding.random_bits(key, _places_in_rows(numbers, gate))

        data: Any
        for op, args, data, is_per_element in sweep.code:
            value: Any
            if op == "tensor" and data in sweep.quantised:
                codes, where = visited[data]
                value = blockwise.decode(codes[where], tensors[scales_name(data)][where]).to(dtype)
            elif op == "tensor":
                tensor, where = visited[data]
                value = tensor[where]
                # A copy, where one store could overwrite what another is about to store.
                value = value.to(dtype, copy=data in written)
            elif op == "as_stored":
                value = per_element(args[0]).to(tensors[data].dtype).to(dtype)
            elif op == "random_key":
                seed, step, offset = (int(values[arg]) for arg in args)
                value = rounding.key(seed, step, offset, data)
            elif op == "random_bits":
                value = values[args[0]]  # the key: wide tensors need no bits
            elif op == "random_byte":
                value = np.float64(values[args[0]] & 0xFF)
            elif op in split.OPERATIONS:
                value = split.OPERATIONS[op](*map(per_element, args), data[1]).to(dtype)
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
            elif op == "sum":
                value = tables.squared_norms[index, data]
            elif op == "global_norm":
                value = np.sqrt(tables.global_squared_norm[0])
            elif is_per_element:
                value = _ON_TENSORS[op](*map(per_element, args))
            else:
                value = _ON_NUMBERS[op](*(values[arg] for arg in args))
            values.append(value)

        for column, position in sweep.sums:
            summed = _widened(values[position])
            if sweep.grid:
                summed = summed.expand(gate.shape)
            summed = summed if column in sweep.unsquared else summed.square()
            tables.squared_norms[index, column] = float(summed.sum())
        for name, position in sweep.stores:
            (tensor, where), result = visited[name], per_element(position)
            if sweep.grid and sweep.grid.summed:
                result = _widened(result).sum(sweep.grid.summed, keepdim=True)
            if name in sweep.quantised:
                assert sweep.key is not None
                _encode(result, tensor, tensors[scales_name(name)], where, values[sweep.key])
            elif where is ...:
                tensor.copy_(result)
            else:
                tensor[where] = result.to(tensor.dtype)


def _encode(
    numbers: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, where: Any, key: int
) -> None:
    if where is ...:
        blockwise.encode(numbers.expand(codes.shape), codes, scales, key)
        return
    own = codes[where], scales[where]
    blockwise.encode(numbers.expand(own[0].shape), *own, key, *where)
    codes[where], scales[where] = own


def _places(tensor: torch.Tensor) -> torch.Tensor:
    """Each element's number, in the order of memory."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    places = torch.arange(tensor.numel(), device=tensor.device)
    return places.view([tensor.shape[dim] for dim in order]).movedim([*range(len(order))], order)


def _places_in_rows(rows: torch.Tensor, compact: torch.Tensor) -> torch.Tensor:
    """The numbers that a compact tensor's elements have in the whole table."""
    width = math.prod(compact.shape[1:])
    return (rows[:, None] * width + torch.arange(width, device=rows.device)).view(compact.shape)


def _widened(values: torch.Tensor) -> torch.Tensor:
    if values.device.type == "mps":  # which has no float64
        values = values.cpu()
    return values.double()
