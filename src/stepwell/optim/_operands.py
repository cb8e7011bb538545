"""The operands that stay from step to step: parameters, slots, extras and averaged buffers."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from stepwell.kernels.blockwise import scales_name
from stepwell.kernels.values import SIZES
from stepwell.optim import _tensors
from stepwell.optim._extras import AVERAGE, EXTRAS
from stepwell.optim._quantised_slots import (
    codes_name,
    dequantised_state,
    quantised_names,
    warn_if_large,
)
from stepwell.optim._slots import SlotSpec, counter_device, new_rng_offset
from stepwell.optim._trace import GRADIENT, RNG_OFFSET, WEIGHT, TracedStep
from stepwell.optim._tracer import Tracer
from stepwell.optim._view import Member, OptimizerView, members_of

_PARAMS = itemgetter("params")


class PersistentOperands:
    """Lists the tensors in a fixed order, looked up afresh each time: users may replace any."""

    def __init__(
        self, view: OptimizerView, members: Sequence[Member], traces: Mapping[int, TracedStep]
    ) -> None:
        """Make what `traces` need. They, and `positions`, go by an index in `members`."""
        homes = {index: _prepared(view, members[index], traced) for index, traced in traces.items()}
        params = self._params = [member.param for member in members]
        self._structure = _structure(view, params)
        self.wrapped = any(map(_tensors.is_wrapped, params))
        self.positions = {index: {WEIGHT: index} for index in traces}
        self.count = len(params)

        owners: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, traced in traces.items():
            for key in traced.program.tensors:
                if key not in (WEIGHT, GRADIENT, *traced.program.scratch):
                    owners[key, codes_name(key) if key in traced.program.quantised else key].append(
                        index
                    )
        self._columns: list[tuple[Callable[[Any], Tensor], list[dict[str, Any]]]] = []
        for (key, kept_as), indices in owners.items():
            self._columns.append((itemgetter(kept_as), [homes[index][key] for index in indices]))
            for index in indices:
                self.positions[index][key] = self.count
                self.count += 1

        with_buffers = view.subset is None or view.subset.with_buffers
        self._buffers = list(view.state.buffer_averages.buffers.values()) if with_buffers else []
        self.buffer_positions = []  # of those that can be averaged as they are now
        for each in self._buffers:
            if each.conform():
                self.buffer_positions.append({WEIGHT: self.count, AVERAGE: self.count + 1})
                self.wrapped |= _tensors.is_wrapped(each.live)
            self.count += 2

    def gather(self, view: OptimizerView, params: list[Tensor]) -> list[Any] | None:
        """The tensors as they are now, or None if groups or state were rearranged."""
        objects, sizes = _structure(view, params)
        if sizes != self._structure[1] or not all(map(is_, objects, self._structure[0])):
            return None
        tensors: list[Any] = self._params.copy()
        try:
            for pick, tables in self._columns:
                tensors += map(pick, tables)
        except KeyError:
            return None
        for each in self._buffers:
            tensors += each.live, each.average
        return list(map(_tensors.unwrap, tensors)) if self.wrapped else tensors


def prepare_slots(view: OptimizerView, member: Member, traced: TracedStep) -> None:
    """Create the slots that a step needs, and make those that exist fit the parameter."""
    param = member.param
    if not traced.slots:
        return
    slots = view.slots[param]
    if not traced.program.quantised and quantised_names(slots):
        plain = dequantised_state(param, slots, member.label)
        slots.clear()
        slots.update(plain)
    wants_codes = view.state.options.state_dtype is torch.int8
    for key, spec in traced.slots.items():
        if wants_codes and type(spec) is SlotSpec:
            warn_if_large(param, member.label)
        initial = functools.partial(view.update_rule.initial_slot, key, param, member.group)
        old, what = slots.get(key), f"{key!r} of {member.label}"
        spec.prepare(param, slots, initial, what)
        if slots.get(key) is not old and _is_in_shared_memory(old):
            warnings.warn(
                f"{what} is in shared memory, but its dtype, device or layout does not fit, so "
                "this process goes on with a copy of its own. Share the state that a first step "
                "has made.",
                stacklevel=2,
            )


def prepare_without_values(view: OptimizerView) -> None:
    """Make all that a step would keep for meta or fake parameters, which have nothing to update."""
    tracer = Tracer(view)
    for member in members_of(view.groups):
        if member.param.grad is not None and not view.slots.get(member.param):
            _prepared(view, member, tracer.trace(member))


def _is_in_shared_memory(slot: object) -> bool:
    return type(slot) is Tensor and slot.is_cpu and not slot.is_sparse and slot.is_shared()


def _prepared(view: OptimizerView, member: Member, traced: TracedStep) -> dict[str, dict[str, Any]]:
    """Make all of a parameter's tensors ready, and return the dict in which each is kept."""
    param, state, needed = member.param, view.state, traced.program.tensors
    prepare_slots(view, member, traced)
    homes = dict.fromkeys(
        [*traced.slots, *map(scales_name, traced.program.quantised)], view.slots[param]
    )
    for key, spec in EXTRAS.items():
        if key in needed:
            extras = homes[key] = state.extras.setdefault(param, {})
            if key in extras:
                what = f"The {key.strip('<>')} of {member.label}"
                extras[key] = spec.conform(param, extras[key], what)
            else:
                extras[key] = spec.create(param, param if key == AVERAGE else 0.0)
    for dim, key in SIZES.items():
        if key in needed:
            size, device = param.numel() if dim is None else param.shape[dim], counter_device(param)
            homes[key] = {key: torch.full((), size, dtype=torch.float64, device=device)}
    if RNG_OFFSET in needed:
        place = (member.index,) if state.rng_offsets is None else state.rng_offsets[member.index]
        homes[RNG_OFFSET] = {RNG_OFFSET: new_rng_offset(param, *place)}
    return homes


def _structure(view: OptimizerView, params: list[Tensor]) -> tuple[list[Any], list[int]]:
    """The objects that say who owns which state and settings, and how many there are of each."""
    groups, slots = view.groups, view.slots
    sizes = [len(slots), *map(len, map(_PARAMS, groups))]
    return [*groups, *params, *slots, *slots.values()], sizes
