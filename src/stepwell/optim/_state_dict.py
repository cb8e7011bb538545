"""Saves and loads an optimizer's state, in a form that torch's optimizers share."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell._arguments import integer
from stepwell._compat import distributed_state_dict
from stepwell._compat.tensors import cpu_multiplies_bfloat16
from stepwell.kernels.blockwise import scales_name
from stepwell.optim import _distributed_checkpoint
from stepwell.optim._counts import Counts
from stepwell.optim._extras import AVERAGE, EXTRAS, LAST_UPDATE, LOW_BYTES, MASK
from stepwell.optim._master_weights import kept_bytes
from stepwell.optim._names import in_own_order
from stepwell.optim._options import FusedOptions
from stepwell.optim._quantised_slots import (
    QuantisedSlotSpec,
    can_quantise,
    codes_name,
    dequantised,
    dequantised_state,
    is_quantised,
    quantised_names,
    unquantised,
)
from stepwell.optim._rates import Group
from stepwell.optim._slots import CounterSpec, SlotSpec
from stepwell.optim._state import OptimizerState
from stepwell.optim._trace import STEP
from stepwell.optim._tracer import Tracer
from stepwell.optim._view import Member, OptimizerView, members_of

KEY = "stepwell"  # torch's loader ignores top-level keys that it does not know
# Version 2 added 8-bit slots and low bits. A state with neither is still written as version 1.
VERSION = 2
BUFFERS = "buffer_averages"  # in our part, if there are any
_CPU_BFLOAT16 = "cpu_bfloat16"  # likewise
BYTE_TABLES = ("third_bytes", "fourth_bytes")  # in our part, as many as `master_bits` asks for
_UNQUANTISED = "unquantised"  # in our part, if a sparse gradient has kept any slots out of 8 bits
_ALWAYS_SAVED = {AVERAGE: "averages", MASK: "masks", LAST_UPDATE: "last_updates"}
# The entries of our part that go by parameter, by their keys among the extras.
TABLES = _ALWAYS_SAVED | dict(zip(LOW_BYTES, BYTE_TABLES, strict=True))


def own_part(view: OptimizerView, groups: list[Group]) -> dict[str, Any]:
    """What torch's optimizers do not have, with parameters numbered as in `groups`."""
    options, members = view.state.options, _numbered(view, groups)
    quantises, splits = options.state_dtype is torch.int8, options.master_bits is not None
    version = VERSION if quantises or splits else 1
    part: dict[str, Any] = {"version": version, **dataclasses.asdict(view.state.counts)}
    extras = {n: view.state.extras.get(member.param, {}) for n, member in members.items()}
    for key in (*_ALWAYS_SAVED, *kept_bytes(options)):
        part[TABLES[key]] = {n: found[key] for n, found in extras.items() if key in found}
    if quantises and (wide := [n for n, m in members.items() if _stays_wide(view, m.param)]):
        part[_UNQUANTISED] = wide
    if buffers := view.state.buffer_averages.state_dict():
        part[BUFFERS] = buffers
    if view.state.cpu_bfloat16 is not None:
        part[_CPU_BFLOAT16] = view.state.cpu_bfloat16
    return part


def in_float32(view: OptimizerView, saved: dict[str, Any]) -> dict[str, Any]:
    """Our state dict with each 8-bit slot as numbers, and without what torch has no place for."""
    state = dict(saved["state"])
    for number, member in _numbered(view, saved["param_groups"]).items():
        if number in state:
            state[number] = dequantised_state(member.param, state[number], member.label)
    return {"state": state, "param_groups": saved["param_groups"]}


def _stays_wide(view: OptimizerView, param: Tensor) -> bool:
    slots = view.slots.get(param, {})
    return can_quantise(param) and not is_quantised(param, slots, None)


class Loader:
    """Hooks round torch's loader, which would cast each slot to its parameter's dtype.

    `take` checks and copies everything, and leaves torch only the groups. `install` cannot fail.
    """

    def __init__(self, class_name: str, defaults: Group) -> None:
        self._class_name, self._defaults = class_name, defaults

    @torch.inference_mode(False)
    @torch.no_grad()
    def take(self, view: OptimizerView, saved: dict[str, Any]) -> dict[str, Any]:
        if not {"state", "param_groups"} <= saved.keys():
            raise ValueError(
                f"An optimizer's state dict has 'state' and 'param_groups', got {list(saved)[:8]}"
            )
        part = saved.get(KEY)
        if part is None:
            saved, part = _distributed_checkpoint.unfold(saved, TABLES)
        groups = self._merged_groups(view, saved["param_groups"])
        self._members = _numbered(view, groups)
        self._slots: dict[Any, Any] = {}
        self._others = {}  # what a wrapper keeps in `optimizer.state` under keys of its own
        # The saved state decides the slots' form, and not the one that it is to replace.
        state, tracer = view.state, Tracer(view._replace(slots={}))
        for number, entries in saved["state"].items():
            if (member := self._members.get(number)) is None:
                self._others[number] = copy.deepcopy(entries)
                continue
            specs = tracer.trace(member).slots if entries else {}
            if number in part.get(_UNQUANTISED, ()):
                specs = {key: unquantised(spec) for key, spec in specs.items()}
            self._slots[member.param] = _loaded_slots(member, entries, specs, state)

        self._extras, self._counts = state.extras, state.counts
        self._buffer_averages, self._cpu_bfloat16 = state.buffer_averages, state.cpu_bfloat16
        counts = [slots[STEP] for slots in self._slots.values() if slots.get(STEP) is not None]
        # A partial load of torch's own distributed checkpoint leaves a new optimizer's part.
        if KEY in saved or (part and (part.get("steps") or not any(counts))):
            self._take_own_part(state, part)
            return {"state": {}, "param_groups": groups}
        if counts := list(map(int, counts)):
            # torch's counters are the best guess at where a schedule stands.
            self._counts = Counts(steps=max(counts), updates=max(counts))
        if not part:
            _warn_of_losses(state, counted=bool(counts))
        return {"state": {}, "param_groups": groups}

    def install(self, view: OptimizerView) -> None:
        view.slots.update(self._slots | self._others)
        view.state.extras, view.state.counts = self._extras, self._counts
        view.state.buffer_averages = self._buffer_averages
        view.state.cpu_bfloat16 = self._cpu_bfloat16
        view.state.rates.move_to(view.groups, self._counts.steps)

    def _take_own_part(self, state: OptimizerState, part: Mapping[str, Any]) -> None:
        if part.get("version") not in range(1, VERSION + 1):
            raise ValueError(
                f"The optimizer's state has format version {part.get('version')!r}, and this "
                f"stepwell reads up to version {VERSION}. Upgrade stepwell."
            )
        fields = dataclasses.fields(Counts)
        names = [*(field.name for field in fields), *_ALWAYS_SAVED.values()]
        if missing := [name for name in names if name not in part]:
            raise ValueError(
                f"The saved state is incomplete: its {KEY!r} lacks {', '.join(missing)}"
            )
        self._counts = Counts(*(integer(field.name, part[field.name]) for field in fields))
        if state.options.ema_decay is not None:
            self._buffer_averages = state.buffer_averages.loaded(part.get(BUFFERS, {}))
        if state.cpu_bfloat16 is not None and _CPU_BFLOAT16 in part:
            self._cpu_bfloat16 = bool(part[_CPU_BFLOAT16])
            on_cpu = any(member.param.is_cpu for member in self._members.values())
            if self._cpu_bfloat16 and on_cpu and not cpu_multiplies_bfloat16():
                warnings.warn(
                    "This run began with Muon's matrices in bfloat16, and keeps to that for the "
                    "sake of its bits. This CPU has no bfloat16 instructions, so steps will be "
                    "slow. To change, pass ns_dtype=torch.float32.",
                    stacklevel=2,
                )
        # A mask that the saved state says nothing about stays, as options do.
        self._extras = {p: {MASK: e[MASK]} for p, e in state.extras.items() if MASK in e}
        for key in _tables_to_load(state.options, part):
            saved_name = TABLES[key]
            for number, value in part.get(saved_name, {}).items():
                member = self._members[number]
                copied = _copy(member, saved_name, value, EXTRAS[key])
                self._extras.setdefault(member.param, {})[key] = copied

    def _merged_groups(self, view: OptimizerView, saved: list[Group]) -> list[Group]:
        """The saved groups, with the keys that some of torch's optimizers do not write."""
        ours, theirs = ([len(g["params"]) for g in each] for each in (view.groups, saved))
        if ours != theirs:
            raise ValueError(
                f"The saved parameter groups have sizes {theirs}, but this optimizer's have {ours}"
            )
        if not distributed_state_dict.is_calling():  # which has matched them by name already
            saved = in_own_order(saved, view.groups)
        merged = []
        for group, saved_group in zip(view.groups, saved, strict=True):
            missing = [
                key
                for key, default in self._defaults.items()
                if key not in saved_group
                and key != "weight_decay"
                and not isinstance(default, bool | None)
            ]
            if missing:
                raise ValueError(
                    f"The saved state is not that of {self._class_name}: its parameter groups "
                    f"lack {', '.join(missing)}"
                )
            # How the saving program ran its step says nothing about the state.
            own: Group = {
                key: group[key] for key in ("capturable", "differentiable") if key in group
            }
            merged.append({**group, **saved_group, **own})
            view.update_rule.check_group(merged[-1])
        return merged


def _tables_to_load(options: FusedOptions, part: Mapping[str, Any]) -> list[str]:
    """The keys of the extras that these options have a use for. It warns of what is lost."""
    for key, what, option in [
        (AVERAGE, "weight averages", "ema_decay"),
        (LOW_BYTES[0], "low bits of the weights", "master_bits"),
    ]:
        if part.get(TABLES[key]) and getattr(options, option) is None:
            warnings.warn(
                f"The saved {what} are not loaded: this optimizer has no {option}.", stacklevel=2
            )
    return [*[AVERAGE] * (options.ema_decay is not None), MASK, LAST_UPDATE, *kept_bytes(options)]


def _loaded_slots(
    member: Member, saved: Mapping[str, Any], specs: Mapping[str, SlotSpec], state: OptimizerState
) -> dict[str, Any]:
    """A copy of one parameter's state, converted one slot at a time to the forms in `specs`."""
    param, slots, coded = member.param, {}, quantised_names(saved)
    parts = {key for name in coded for key in (codes_name(name), scales_name(name))}
    for key in dict.fromkeys([*(key for key in saved if key not in parts), *coded]):
        spec, value, what = specs.get(key), saved.get(key), f"The saved {key!r} of {member.label}"
        if isinstance(spec, QuantisedSlotSpec) and (key in coded or isinstance(value, Tensor)):
            slots.update(spec.loaded(param, saved, what))
            continue
        if value is None and key in coded:
            value = dequantised(param, saved, key, what)
        slots[key] = _copy(member, key, value, spec or _spec(member, key, value, state))
    return slots


def _spec(member: Member, key: str, value: Any, state: OptimizerState) -> SlotSpec | None:
    """How to load what the rule does not use now. None is for what cannot be a slot."""
    if key == STEP:
        return CounterSpec(key)
    is_slot = isinstance(value, Tensor) and value.shape == member.param.shape
    is_real_or_complex = is_slot and (value.is_floating_point() or value.is_complex())
    dtype = torch.bfloat16 if state.options.state_dtype is torch.bfloat16 else None
    return SlotSpec(key, dtype) if is_real_or_complex else None


def _copy(member: Member, key: str, value: Any, spec: SlotSpec | None) -> Any:
    if spec is None and isinstance(value, Tensor):
        return value.detach().to(member.param.device, copy=True)
    if spec is None or not (isinstance(value, Tensor) or isinstance(spec, CounterSpec)):
        return copy.deepcopy(value)
    return spec.load(member.param, value, f"The saved {key!r} of {member.label}")


def _warn_of_losses(state: OptimizerState, *, counted: bool) -> None:
    """Flattened, a distributed checkpoint gives back only the keys that torch's optimizers have."""
    needed = {
        "the weight average": state.options.ema_decay is not None,
        "the weights' low bits": state.options.master_bits is not None,
        "the schedule's position": state.rates.has_schedule and not counted,
    }
    lost = [name for name, is_needed in needed.items() if is_needed]
    if lost and distributed_state_dict.is_calling():
        warnings.warn(
            f"The loaded state lacks {' and '.join(lost)}. If a stepwell optimizer saved it, do "
            "without flatten_optimizer_state_dict=True, which drops them.",
            stacklevel=2,
        )


def _numbered(view: OptimizerView, groups: list[Group]) -> dict[int, Member]:
    """The optimizer's parameters by their numbers in the saved `groups`, with those settings."""
    places = [(number, group) for group in groups for number in group["params"]]
    pairs = zip(places, members_of(view.groups), strict=True)
    return {number: member._replace(group=group) for (number, group), member in pairs}
