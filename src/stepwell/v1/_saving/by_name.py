"""What a `Saver` writes and restores: variables, with all that is kept beside them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell._messages import nearest
from stepwell.checkpoint._tensorflow import RESERVED
from stepwell.errors import CheckpointError
from stepwell.optim._named_slots import (
    OWNER,
    DeferredRestore,
    Held,
    SlotOwner,
    arrange,
    defer_restore,
    deferred_restore_of,
    named_slots_of,
    owners_within,
    same_name_owners,
)
from stepwell.v1._default_graph import LOSS_AVERAGE, default_graph
from stepwell.v1._global_step import get_global_step, restore_step, step_to_save
from stepwell.v1._optimizers.adam_powers import EXACT_COUNT, POWERS, AdamLike
from stepwell.v1._optimizers.own_state import NON_SLOT, OwnState
from stepwell.v1._saving.saveables import (
    BATCH_COUNT,
    Saveable,
    assign,
    check_ready,
    is_average_name,
    one_number,
)

STEP = "global_step"
NOTES = f"{RESERVED}notes/"  # before the names of what TensorFlow does not save
# TensorFlow puts the scope of the call to minimize() in front.
_POWER = re.compile(rf"(?:(.*)/)?(beta[12]_power)(?:_(\d+))?({OWNER}|{EXACT_COUNT})?")
_COUNTS = (OWNER, "/local_step")  # the slots that are one number, whatever the variable is
_USUAL = re.compile(
    r"(Ada(m|mOpt|grad|gradDA|delta)|Momentum|RMSProp|Ftrl|ProximalAdagrad|LARSOptimizer"
    r"|ExponentialMovingAverage)(_\d+)?"
)


def values_to_save(saveables: Mapping[str, Saveable]) -> dict[str, Tensor]:
    for name, each in saveables.items():
        check_ready(name, each.tensor, saving=True)
    names = _first_names(saveables)
    owners = owners_within(names.__contains__)
    values = {name: each.to_file() for name, each in saveables.items()}

    def add(name: str, source: Tensor, value: Tensor) -> None:
        if name in saveables and saveables[name].tensor is not source:
            raise ValueError(f"{name!r} is the name of a variable and of a slot. Rename one.")
        values[name] = value

    for tensor, name in names.items():
        for suffix, value in named_slots_of(tensor, owners).items():
            converts = not suffix.endswith(_COUNTS)
            add(f"{name}/{suffix}", value, saveables[name].to_file(value) if converts else value)
    adams = [each for each in owners if isinstance(each, AdamLike)]
    held = [
        Held(adam, POWERS, powers, adams, notes)
        for adam in adams
        if adam._has_slots()
        for powers, notes in [adam._counters()]
    ]
    restores = {
        deferred.common: None
        for each in names
        if (deferred := deferred_restore_of(each)) and deferred.common
    }
    values = default_graph().loss_averages | arrange(held, list(restores)) | values
    for own in (each for each in owners if isinstance(each, OwnState)):
        for name, value in own.saved_alone().items():
            values[own.name + NON_SLOT + name] = value
            values.setdefault(name, value)  # where TensorFlow looks
    if (step := step_to_save()) is not None and step not in names:
        values.setdefault(STEP, step)
    notes = {name for name in values.keys() - saveables if name.endswith((OWNER, EXACT_COUNT))}
    notes |= {name for name in values.keys() - saveables if NON_SLOT in name}
    return {NOTES + name if name in notes else name: value for name, value in values.items()}


@torch.inference_mode(False)
def restore_values(
    saveables: Mapping[str, Saveable],
    keys: Collection[str],
    read: Callable[[str], Any],
    *,
    path: str,
    reshape: bool,
) -> None:
    """Restore variables by name. All is read and checked before anything changes."""
    for name, each in saveables.items():
        check_ready(name, each.tensor, saving=False)
    names = _first_names(saveables)
    owners = owners_within(names.__contains__)
    problems: list[str] = []

    @contextlib.contextmanager
    def noting(name: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            problems.append(f"{name} {error}")

    values: dict[Tensor, Tensor] = {}
    for name, each in saveables.items():
        if name in keys:
            with noting(name):
                values.setdefault(each.tensor, each.from_file(read(name), reshape=reshape))
        elif name.rpartition(".")[2] != BATCH_COUNT and names[each.tensor] == name:
            hint = _hint(name, keys, saveables) if len(problems) < 10 else ""  # each is a search
            problems.append(f"{name} is not in the checkpoint{hint}")

    step = None
    if STEP in keys and STEP not in saveables and get_global_step() not in names:
        with noting(STEP):
            step = int(one_number(read(STEP), whole=True))
    counters = {}
    for name, key in _counter_keys(keys).items():
        with noting(key):
            counters[name] = one_number(read(key), whole=name.endswith((OWNER, EXACT_COUNT)))
    counters |= {key: read(key) for key in keys if NON_SLOT in key and key not in saveables}
    common = DeferredRestore(counters, step=step or 0)
    loss_averages = {}
    for key in keys:
        if key.endswith(LOSS_AVERAGE) and key not in saveables:
            with contextlib.suppress(ValueError):  # then it is something else of that name
                loss_averages[key] = one_number(read(key))

    slots = {slot for each in owners for tensor in names for slot in each._kept(tensor) or ()}
    # A weight that only borrows its average's value keeps what it has beside it.
    variables = {
        name: tensor
        for tensor, name in names.items()
        if tensor not in slots and not is_average_name(name, tensor)
    }
    waiting: dict[Tensor, dict[str, Tensor]] = {tensor: {} for tensor in variables.values()}
    in_use = {name for each in owners for name in each._slot_names()}
    for (name, suffix), key in _companion_keys(keys, variables).items():
        value, found = read(key), waiting[variables[name]]
        # Anything else may be a variable that only shares the start of its name.
        is_slot = _USUAL.fullmatch(suffix) or re.sub(r"_\d+$", "", suffix) in in_use
        with noting(key) if is_slot else contextlib.suppress(ValueError):
            if suffix.endswith(_COUNTS):
                found[suffix] = one_number(value, whole=True)
            else:
                found[suffix] = saveables[name].from_file(value, reshape=reshape, is_slot=True)
    deferrals = {tensor: DeferredRestore(found, common) for tensor, found in waiting.items()}

    given: dict[SlotOwner, dict[Tensor, list[Tensor] | None]] = {}
    for owner in owners:
        peers = same_name_owners(owner, owners)
        for tensor in filter(deferrals.__contains__, dict.fromkeys(owner._known_variables())):
            with noting(f"The state of {names[tensor]}"):
                found_at = deferrals[tensor].find(owner, owner._slot_names(tensor), peers)
                taken = deferrals[tensor].take(owner, found_at) if found_at else None
                if taken or names.keys().isdisjoint(owner._kept(tensor) or ()):
                    given.setdefault(owner, {})[tensor] = taken
    if problems:
        raise CheckpointError("\n  ".join([f"{path} does not fit; nothing changed:", *problems]))

    for tensor, value in values.items():
        assign(tensor, value)
    for tensor, deferred in deferrals.items():
        defer_restore(tensor, deferred)
    for owner, own in given.items():
        for tensor, taken in own.items():
            owner._keep(tensor, taken)
        if isinstance(owner, AdamLike) and any(own.values()):
            owner._take_count(common, owners)
        elif isinstance(owner, AdamLike) and not owner._has_slots():
            owner._set_count([], None)
    for own_state in (each for each in owners if isinstance(each, OwnState)):
        own_state.take_restored_non_slots(common)
    if step is not None:
        restore_step(step)
    if STEP in keys or loss_averages:
        default_graph().loss_averages = loss_averages
    torch.clear_autocast_cache()  # which holds half-precision copies of the old weights


def _first_names(saveables: Mapping[str, Saveable]) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    for name, each in saveables.items():
        names.setdefault(each.tensor, name)
    return names


def _companion_keys(keys: Collection[str], names: Collection[str]) -> dict[tuple[str, str], str]:
    """The keys of what is kept beside the variables, by the variable's name and what follows it."""
    found: dict[tuple[str, str], str] = {}
    for key in keys:
        parts = key.split("/")
        suffix_length = 2 if key.endswith((*_COUNTS, "/biased")) else 1
        head, suffix = parts[:-suffix_length], "/".join(parts[-suffix_length:])
        if key in names or _POWER.fullmatch(key):
            continue
        if (name := "/".join(head)) in names:
            found[name, suffix] = key
        elif name not in keys and _USUAL.fullmatch(suffix.partition("/")[0]):
            # As in train/dense/kernel/Adam, from a call to minimize() inside a variable scope.
            tails = ("/".join(head[start:]) for start in range(1, len(head)))
            if tail := next(filter(names.__contains__, tails), None):
                found.setdefault((tail, suffix), key)
    return found


def _counter_keys(keys: Collection[str]) -> dict[str, str]:
    """The keys of Adam's whole pairs of powers, by the names that they have outside any scope."""
    groups: dict[tuple[str, int], dict[tuple[str, str], str]] = {}
    for match in filter(None, map(_POWER.fullmatch, keys)):
        scope, power, digits, note = match.groups("")
        groups.setdefault((scope, int(digits or 0)), {})[power, note] = match[0]
    found, following = dict[str, str](), 0
    for (scope, number), group in sorted(groups.items()):
        if all((power, "") in group for power in POWERS):
            number = following if scope else number
            end, following = f"_{number}" if number else "", number + 1
            found |= {power + end + note: key for (power, note), key in group.items()}
    return found


def _hint(name: str, keys: Collection[str], used: Collection[str]) -> str:
    near = nearest(name, [key for key in keys if key not in used][:2000])
    return f" (it has {near})" if near else ""
