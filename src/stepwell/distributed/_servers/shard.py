"""One server's share of the weights, with the optimizer that updates it."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell._compat.sparse import coo_tensor, uncoalesced_values
from stepwell.optim import FusedOptimizer
from stepwell.optim._interface import Counts, StepInputs, apply_gradients, state_of


class Rows(NamedTuple):
    """A sparse gradient, without repeats."""

    indices: Tensor
    values: Tensor


Gradient = Tensor | Rows


class Part(NamedTuple):
    """A parameter or some of its rows, with all that the optimizer keeps for it."""

    weight: Tensor
    state: dict[str, Any]
    extras: dict[str, Any]
    first_element: int = 0  # numbers a parameter's parts apart, so that they round independently


@dataclass
class Update:
    """All that a step needs, beside its gradients."""

    settings: list[dict[str, Any]]  # of each parameter group, less the rates that have schedules
    rule_step: int | None
    scale: float = 1.0  # what clipping divides the gradients by
    skip: bool = False


class Shard:
    """Parameters go by their index in the workers' optimizer. One thread must do all calls."""

    def __init__(self, blueprint: bytes, parts: Mapping[int, Part], row_means: bool) -> None:
        self._optimizer: FusedOptimizer = pickle.loads(blueprint)
        self._weights = {index: part.weight for index, part in parts.items()}
        self._order: list[int] = []
        for group in self._optimizer.param_groups:
            held = [place for place, index in enumerate(group["params"]) if index in parts]
            self._order += (group["params"][place] for place in held)
            group["params"] = [self._weights[group["params"][place]] for place in held]
            if "param_names" in group:
                group["param_names"] = [group["param_names"][place] for place in held]
        self._optimizer.state.update({p.weight: p.state for p in parts.values() if p.state})
        state = state_of(self._optimizer)
        state.extras = {p.weight: p.extras for p in parts.values() if p.extras}
        state.rng_offsets = [(index, parts[index].first_element) for index in self._order]
        self._row_means = row_means
        self._staged: dict[Hashable, dict[int, Gradient]] = {}
        self._mean: dict[int, Tensor] = {}

    def read(self, indices: Sequence[int]) -> list[Tensor]:
        """Copies, since the next step may run while they are being sent."""
        return [self._weights[index].clone() for index in indices]

    def read_rows(self, index: int, rows: Tensor) -> Tensor:
        return self._weights[index].index_select(0, rows)

    def export(self) -> dict[int, Part]:
        optimizer = self._optimizer
        return {
            index: Part(
                weight.clone(),
                _copied(optimizer.state.get(weight, {})),
                _copied(state_of(optimizer).extras.get(weight, {})),
            )
            for index, weight in self._weights.items()
        }

    def stage(self, key: Hashable, gradients: dict[int, Gradient]) -> None:
        """Hold a worker's gradients, in the place of any earlier ones that were not used."""
        self._staged[key] = gradients

    def combine(self, keys: Sequence[Hashable], measure: bool) -> float:
        """Average these gradients in this order, and give this share of their squared norm."""
        given = [self._staged.pop(key) for key in keys]
        self._mean = {
            index: self._average(found, len(keys), self._weights[index].shape)
            for index in self._order
            if (found := [each[index] for each in given if index in each])
        }
        if not measure:
            return 0.0
        indices = iter(self._order)
        return sum(
            _squared_norm(self._mean[index]) * _multiplier(group) ** 2
            for group in self._optimizer.param_groups
            for _ in group["params"]
            if (index := next(indices)) in self._mean
        )

    def apply(self, update: Update, keys: Sequence[Hashable] | None) -> Counts:
        """Make a step. With `keys`, the gradients are yet to be combined."""
        optimizer = self._optimizer
        for group, settings in zip(optimizer.param_groups, update.settings, strict=True):
            group.update(settings)
        if keys is not None:
            self.combine(keys, measure=False)
        gradients, self._mean = list(map(self._mean.get, self._order)), {}
        # As GradScaler would, this has the kernel scale the gradients, or skip the step.
        inputs = StepInputs(gradients, update.scale, update.skip, update.rule_step)
        apply_gradients(optimizer, inputs)
        return state_of(optimizer).counts

    def _average(self, found: list[Gradient], count: int, shape: torch.Size) -> Tensor:
        sparse = [each for each in found if isinstance(each, Rows)]
        if len(sparse) < len(found):
            first, *others = (
                _tensor(*each, shape).to_dense() if isinstance(each, Rows) else each
                for each in found
            )
            if count == 1:
                return first
            total = first.to(torch.promote_types(first.dtype, torch.float32))
            for other in others:
                total += other
            return total.div_(count)
        if count == 1:
            return _tensor(*sparse[0], shape)
        indices = torch.cat([each.indices for each in sparse], dim=1)
        total = _tensor(indices, torch.cat([each.values for each in sparse]), shape).coalesce()
        values = uncoalesced_values(total)
        if self._row_means:  # TensorFlow divides a row by the number of gradients that have it
            seen = indices.unique(dim=1, return_counts=True)[1]
            values /= seen.view(-1, *[1] * (values.dim() - 1))
        else:
            values /= count
        return total


def _tensor(indices: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return coo_tensor(indices, values, shape, check=True)


def _squared_norm(gradient: Tensor) -> float:
    values = uncoalesced_values(gradient) if gradient.is_sparse else gradient
    wide = torch.promote_types(values.dtype, torch.float64)
    return float(torch.linalg.vector_norm(values, dtype=wide)) ** 2


def _multiplier(group: Mapping[str, Any]) -> float:
    return 1.0 if (value := group.get("grad_multiplier")) is None else float(value)


def _copied(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: v.clone() if isinstance(v, Tensor) else v for key, v in entries.items()}
