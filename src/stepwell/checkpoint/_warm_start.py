"""Starts a model, or parts of it, from the weights in a checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from stepwell._compat.modules import unwrapped
from stepwell._messages import listed
from stepwell.checkpoint import _modules, _shards
from stepwell.checkpoint._names import suggestion
from stepwell.checkpoint._omitted import Omitted
from stepwell.checkpoint._reader import Reader
from stepwell.errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """What `init_from_checkpoint` did. Print it for a summary.

    Attributes:
        path: The checkpoint that was read.
        step: Its step, if that is known.
        loaded: The checkpoint's name for each variable that was loaded, by the model's name.
        skipped: The reason for each variable that was left as it was, by the model's name.
        unused: The names in the checkpoint that were not read.
        notes: What was guessed or converted, and should be checked once.
    """

    path: str
    step: int | None
    loaded: dict[str, str]  # each name in the model, and the checkpoint's name that filled it
    skipped: dict[str, str]  # each name in the model that was left as it was, and why
    unused: list[str]  # names in the checkpoint
    notes: list[str] = dataclasses.field(default_factory=list)  # on porting from TensorFlow

    def __str__(self) -> str:
        total = len(self.loaded) + len(self.skipped)
        lines = [f"Loaded {len(self.loaded)} of {total} variables from {self.path}"]
        return "\n  ".join([*lines, *self.skipped.values(), *self.notes])


class _Slot(NamedTuple):
    """A value that can be filled: an entry of a module's state, or a bare tensor."""

    module: Module | None
    key: str
    value: Any


def load_by_name(
    reader: Reader,
    model: Module | Mapping[str, Module | Tensor],
    assignment_map: Mapping[str, str] | None,
    *,
    partial: bool,
    advice: str | None = None,
) -> WarmStart:
    """`init_from_checkpoint` for stepwell's own format, whose names and layouts are torch's."""
    with contextlib.ExitStack() as stack:
        slots = _slots(model, reader, stack)
        sources = _sources(assignment_map, slots, reader)
        values, problems = _read(sources, slots, reader)
        if not values or (problems and not partial):
            advice = advice or "Use assignment_map for other names" + (
                ", or partial=True to load the rest." if values else "."
            )
            reasons = list(problems.values()) or ["the model has no variables"]
            heading = f"Nothing was loaded from {reader.path}, which does not fit:"
            raise CheckpointError("\n  ".join([heading, *reasons]) + f"\n{advice}")
        _modules.warn_if_untied((name, slots[name].value, new) for name, new in values.items())
        _assign(values, slots)
    loaded = {name: sources[name] for name, new in values.items() if not isinstance(new, Omitted)}
    same = [name for name in values if name not in loaded]
    notes = [f"{listed(same, 3)}: left out as frozen, and the same in this model"] * bool(same)
    filled = {id(slots[name].value) for name in values}
    skipped = {
        name: problems.get(name, f"{name} is not in assignment_map")
        for name, slot in slots.items()
        if name not in values and not (isinstance(slot.value, Tensor) and id(slot.value) in filled)
    }
    used = {sources[name] for name in values}
    unused = [name for name in reader.shapes if name not in used]
    return WarmStart(reader.path, reader.step, loaded, skipped, unused, notes)


def _slots(model: object, reader: Reader, stack: contextlib.ExitStack) -> dict[str, _Slot]:
    parts = {"": model} if isinstance(model, Module) else model
    if not isinstance(parts, Mapping):
        raise TypeError(f"model must be a module, or a dict of modules and tensors, got {model!r}")
    slots = {}
    for name, part in parts.items():
        if not isinstance(name, str) or not isinstance(part, Module | Tensor):
            raise TypeError(
                f"model must map names to modules and tensors, got {name!r}: {part!r}. "
                "A map from names to names is the third argument."
            )
        if isinstance(part, Tensor):
            slots[name] = _Slot(None, name, part)
            continue
        bare = stack.enter_context(unwrapped(part))
        prefix = _prefix(name, reader.shapes)
        for key, value in bare.state_dict(keep_vars=True).items():
            slots[prefix + key] = _Slot(bare, key, value)
    return slots


def _sources(
    assignment_map: Mapping[str, str] | None, slots: dict[str, _Slot], reader: Reader
) -> dict[str, str]:
    """The checkpoint's name for each of the model's that is to be loaded."""
    if assignment_map is None:
        return {name: name for name in slots}
    if not isinstance(assignment_map, Mapping) or not all(
        isinstance(name, str) for pair in assignment_map.items() for name in pair
    ):
        raise TypeError(f"assignment_map must map names to names, got {assignment_map!r}")
    by_target: dict[str, dict[str, str]] = {}
    for source, target in assignment_map.items():
        if target in slots:
            known, found = source in reader.shapes, {target: source}
        else:
            theirs, target = _prefix(source, reader.shapes), _prefix(target, slots)
            known = any(name.startswith(theirs) for name in reader.shapes)
            found = {n: theirs + n.removeprefix(target) for n in slots if n.startswith(target)}
        if not found:
            given = assignment_map[source]
            raise ValueError(
                f"The model has no variable or scope {given!r}{suggestion(given, slots)}"
            )
        if not known:
            raise CheckpointError(
                f"{reader.path} has no {'variable' if target in slots else 'scope'} "
                f"{source!r}{suggestion(source, reader.shapes)}."
            )
        if by_target.setdefault(target, found) is not found:
            raise ValueError(f"assignment_map fills {assignment_map[source]!r} twice")
    sources: dict[str, str] = {}
    for target in sorted(by_target, key=len):  # so that the narrowest entry decides
        sources |= by_target[target]
    return {name: sources[name] for name in slots if name in sources}


def _prefix(scope: str, names: Collection[str]) -> str:
    """What the names in `scope` begin with. It may be written with a closing "." or "/"."""
    scope = scope.rstrip("./")
    if not scope:
        return ""
    return f"{scope}/" if any(name.startswith(f"{scope}/") for name in names) else f"{scope}."


def _read(
    sources: dict[str, str], slots: dict[str, _Slot], reader: Reader
) -> tuple[dict[str, Any], dict[str, str]]:
    """The values that fit, and what is wrong with the others."""
    found = {}
    for name, source in sources.items():
        if source in reader.shapes:
            is_split = _shards.is_split(slots[name].value)
            read = getattr(reader, "unread", reader.read) if is_split else reader.read
            found[name] = read(source)
    misfits = {
        module: _modules.misfits(module, state, rounding=True)
        for module, state in _by_module(found, slots).items()
    }
    labels = {name: name if name == s else f"{name} (from {s})" for name, s in sources.items()}
    values, problems = {}, {}
    for name, value in found.items():
        module, key, own = slots[name]
        if module is None:
            problem = _modules.misfit(key, own, value, rounding=True)
        else:
            problem = misfits[module].get(key)
        if problem:
            problems[name] = f"{labels[name]} {problem}"
        else:
            values[name] = _shards.placed(value, own)
    filled = {id(slots[name].value) for name in values if isinstance(slots[name].value, Tensor)}
    for name in sources:
        if name not in found and id(slots[name].value) not in filled:  # else it is tied to one
            problems[name] = f"{labels[name]} is not in the checkpoint"
    return values, problems


@torch.no_grad()
def _assign(values: dict[str, Any], slots: dict[str, _Slot]) -> None:
    for name, value in values.items():
        if slots[name].module is None and not isinstance(value, Omitted):
            slots[name].value.copy_(value)
    for module, state in _by_module(values, slots).items():
        _modules.load_some(module, state)


def _by_module(values: dict[str, Any], slots: dict[str, _Slot]) -> dict[Module, dict[str, Any]]:
    """The values that are for modules, by their keys there."""
    states: dict[Module, dict[str, Any]] = {}
    for name, value in values.items():
        if (module := slots[name].module) is not None:
            states.setdefault(module, {})[slots[name].key] = value
    return states
