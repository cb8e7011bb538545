"""Slots and averages under TensorFlow's names, so that a saver needs only the variables.

A slot's owner (an optimizer or a moving average) makes its tensors at first use. What was restored
before that waits in the variable's `DeferredRestore`. Owners of one name are told apart by the
order in which they were made, since the order of first use differs after a restart.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stepwell._variables import name_of
from stepwell.errors import CheckpointError

OWNER = "/owner"  # follows a slot's name, where the order alone would give it to the wrong owner

_owners: weakref.WeakKeyDictionary[SlotOwner, None] = weakref.WeakKeyDictionary()  # oldest first
_deferred = WeakIdKeyDictionary()  # by variable


class SlotOwner:
    """Something that keeps tensors beside variables. It must `register` itself."""

    def _slot_names(self, variable: Tensor | None = None) -> list[str]:
        """The slots' names, unnumbered. One that starts with "/" is a part of the one before."""
        raise NotImplementedError

    def _known_variables(self) -> Collection[Tensor]:
        """The variables that it works on, perhaps with repeats. None before its first use."""
        raise NotImplementedError

    def _kept(self, variable: Tensor) -> list[Tensor] | None:
        """The live tensors, in the order of their names, if they exist."""
        raise NotImplementedError

    def _keep(self, variable: Tensor, values: Sequence[Tensor] | None) -> None:
        """Copy `values` into the live tensors, or adopt them. With None, start afresh."""
        raise NotImplementedError


class Held(NamedTuple):
    owner: SlotOwner
    names: list[str]
    values: Sequence[Tensor]
    peers: Sequence[SlotOwner]  # those whose names it competes for, itself included
    notes: Mapping[str, Tensor] = {}  # saved after its first name, as OWNER is


class DeferredRestore:
    """Restored tensors by name. All the variables of one restore share a `common` one."""

    def __init__(
        self, waiting: dict[str, Tensor], common: DeferredRestore | None = None, step: int = 0
    ) -> None:
        self.waiting, self.common = waiting, common
        self.step = step  # the global step that was saved, which stands in for a lost counter
        self.slot_keys: weakref.WeakKeyDictionary[SlotOwner, list[str]] = (
            weakref.WeakKeyDictionary()
        )
        self._names = set(waiting)

    def find(
        self, owner: SlotOwner, names: list[str], peers: Sequence[SlotOwner]
    ) -> list[str] | None:
        """Which of the waiting tensors are the owner's. A ValueError if only some are there."""
        if owner in self.slot_keys:
            return None
        marks = {
            name.removesuffix(OWNER): int(value)
            for name, value in self.waiting.items()
            if name.endswith(OWNER) and int(value) < len(peers)
        }
        return _choose(names, peers.index(owner), self._names, self.waiting, marks)

    def take(self, owner: SlotOwner, keys: list[str]) -> list[Tensor]:
        self.slot_keys[owner] = keys
        self.waiting.pop(keys[0] + OWNER, None)
        return [self.waiting.pop(name) for name in keys]


def register(owner: SlotOwner) -> None:
    _owners.setdefault(owner)


def slot_owners() -> list[SlotOwner]:
    """All that are alive, oldest first."""
    return list(_owners)


def defer_restore(variable: Tensor, deferred: DeferredRestore) -> None:
    _deferred[variable] = deferred


def deferred_restore_of(variable: Tensor) -> DeferredRestore | None:
    deferred: DeferredRestore | None = _deferred.get(variable)
    return deferred


def owners_within(covers: Callable[[Tensor], bool]) -> list[SlotOwner]:
    """All owners but those that work only on variables which are not covered."""
    return [
        owner
        for owner in slot_owners()
        if owner._slot_names()
        and (not (known := owner._known_variables()) or any(map(covers, known)))
    ]


def owners_sharing(common: DeferredRestore) -> list[SlotOwner]:
    """`owners_within` the variables of one restore."""
    return owners_within(lambda each: getattr(deferred_restore_of(each), "common", None) is common)


def same_name_owners(owner: SlotOwner, owners: Iterable[SlotOwner]) -> list[SlotOwner]:
    name = owner._slot_names()[0]
    found = [each for each in owners if each._slot_names()[0] == name]
    return found if owner in found else [*found, owner]


def waiting_for(owner: SlotOwner, variable: Tensor) -> list[Tensor] | None:
    """What `attach` would give. Looking takes nothing, as it may be another owner's."""
    for _, deferred, keys, _ in _claims(owner, [variable]):
        return [deferred.waiting[name] for name in keys]
    return None


def attach(owner: SlotOwner, variables: Iterable[Tensor]) -> dict[DeferredRestore, list[SlotOwner]]:
    """Give the owner what waits for it. Return the owners of each restore that had some."""
    register(owner)
    found = list(_claims(owner, variables))  # all are checked before any is taken
    for variable, deferred, keys, _ in found:
        owner._keep(variable, deferred.take(owner, keys))
    return {deferred.common: owners for _, deferred, _, owners in found if deferred.common}


def named_slots_of(variable: Tensor, owners: Sequence[SlotOwner]) -> dict[str, Tensor]:
    """What the owners hold for `variable`, and what still waits, by what follows its name."""
    held = [
        Held(owner, owner._slot_names(variable), values, same_name_owners(owner, owners))
        for owner in owners
        if (values := owner._kept(variable))
    ]
    return arrange(held, [deferred] if (deferred := deferred_restore_of(variable)) else [])


def arrange(held: Sequence[Held], deferrals: Sequence[DeferredRestore]) -> dict[str, Tensor]:
    """Name the tensors. Restored ones keep their names, and the rest are numbered round them."""
    named = {name: value for deferred in deferrals for name, value in deferred.waiting.items()}
    given: dict[SlotOwner, list[str]] = {}
    for each, deferred in itertools.product(held, deferrals):
        keys = deferred.slot_keys.get(each.owner)
        if keys and each.owner not in given and keys not in given.values():
            given[each.owner] = keys
            named.update(zip(keys, each.values, strict=True))
    for each in held:
        if each.owner not in given:
            candidates = (_numbered(each.names, start) for start in itertools.count())
            given[each.owner] = next(keys for keys in candidates if named.keys().isdisjoint(keys))
            named.update(zip(given[each.owner], each.values, strict=True))
    for each in held:
        keys, rank = given[each.owner], each.peers.index(each.owner)
        named.update((keys[0] + note, value) for note, value in each.notes.items())
        try:
            obvious = _choose(each.names, rank, named, named, {}) == keys
        except ValueError:
            obvious = False
        if not obvious or not all(peer._known_variables() for peer in each.peers):
            named[keys[0] + OWNER] = torch.tensor(rank, device="cpu")
    return named


def _claims(
    owner: SlotOwner, variables: Iterable[Tensor]
) -> Iterator[tuple[Tensor, DeferredRestore, list[str], list[SlotOwner]]]:
    sharing = functools.cache(owners_sharing)
    for variable in variables:
        deferred, names = deferred_restore_of(variable), owner._slot_names(variable)
        if not (deferred and deferred.common and deferred.waiting and names):
            continue
        if owner._kept(variable):
            continue
        owners = sharing(deferred.common)
        try:
            keys = deferred.find(owner, names, same_name_owners(owner, owners))
        except ValueError as error:
            raise CheckpointError(
                f"The state restored with {name_of(variable) or 'a variable'} {error}"
            ) from None
        if keys:
            yield variable, deferred, keys, owners


def _choose(
    names: list[str],
    rank: int,
    present: Collection[str],
    free: Collection[str],
    marks: Mapping[str, int],
) -> list[str] | None:
    starts = range(len(present))
    candidates = [keys for start in starts if (keys := _numbered(names, start))[0] in present]
    if marked := [keys for keys in candidates if marks.get(keys[0]) == rank]:
        candidates = marked
    else:
        candidates = candidates[:: names.count(names[0])]
        if (
            rank < len(candidates)
            and candidates[rank][0] in free
            and candidates[rank][0] not in marks
        ):
            candidates.insert(0, candidates.pop(rank))
        candidates = [keys for keys in candidates if keys[0] not in marks]
    if not (unclaimed := [keys for keys in candidates if keys[0] in free]):
        return None
    for keys in unclaimed:  # one that is cut short shows that the settings differ
        if missing := [name for name in keys if name not in free]:
            raise ValueError(
                f"has {keys[0]}, but not {', '.join(missing)}. Was it saved with other settings, "
                "such as centered or zero_debias?"
            )
    return unclaimed[0]


def _numbered(names: list[str], start: int) -> list[str]:
    """Adam, Adam become Adam, Adam_1 from 0, and Adam_2, Adam_3 from 2."""
    seen: Counter[str] = Counter()
    result, last = [], ""
    for name in names:
        if name.startswith("/"):
            result.append(last + name)
            continue
        number = start + seen[name]
        seen[name] += 1
        result.append(last := f"{name}_{number}" if number else name)
    return result
