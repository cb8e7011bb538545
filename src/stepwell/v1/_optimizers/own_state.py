"""The slots and other variables that a user's subclass of `Optimizer` makes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor

from stepwell.errors import CheckpointError
from stepwell.optim._named_slots import (
    DeferredRestore,
    SlotOwner,
    attach,
    deferred_restore_of,
    register,
)

NON_SLOT = "/non_slot/"  # lies between an optimizer's name and that of a variable of its own


class OwnState(SlotOwner):
    """What was restored before it existed takes the place of its first value.

    A slot that is not of its variable's shape is saved as if it belonged to no variable.
    """

    def __init__(self, name: str) -> None:
        self.name, self.steps = name, 0
        self.variables: dict[Tensor, None] = {}  # all that it has updated
        self.slots: dict[Tensor, dict[str, Tensor]] = {}
        self.non_slots: dict[str, Tensor] = {}
        self._op_names: dict[str, str] = {}  # by slot, what follows the variable's name in a file
        self._waiting: dict[tuple[Tensor | None, str], Tensor] = {}
        self._fresh: set[Tensor] = set()  # the variables whose slots may yet be restored
        register(self)

    def slot(
        self, variable: Tensor, name: str, op_name: str, first: Callable[[], Tensor]
    ) -> Tensor:
        if name not in (slots := self.slots.setdefault(variable, {})):
            self._fresh.update([] if slots else [variable])
            self._op_names.setdefault(name, op_name)
            if (value := first()).shape == variable.shape:
                slots[name] = self._started(value, self._waiting.pop((variable, name), None), name)
            else:
                place = next(at for at, each in enumerate(self.slots) if each is variable)
                slots[name] = self.non_slot(f"{name}_of_{place}", variable, lambda: value)
        return slots[name]

    def non_slot(self, name: str, beside: Tensor, first: Callable[[], Tensor]) -> Tensor:
        if name not in self.non_slots:
            self.non_slots[name] = self._started(
                first(), self._waiting.pop((None, name), None), name
            )
            if (deferred := deferred_restore_of(beside)) and deferred.common:
                self.take_restored_non_slots(deferred.common)
        return self.non_slots[name]

    def take_restored_slots(self, variables: Iterable[Tensor]) -> None:
        """Call this when all the slots of these variables have been made."""
        if fresh := [each for each in variables if each in self._fresh]:
            attach(self, fresh)
            self._fresh.difference_update(fresh)

    def take_restored_non_slots(self, common: DeferredRestore) -> None:
        for name, tensor in self.non_slots.items():
            for key in (name, self.name + NON_SLOT + name):  # TensorFlow's key, and then ours
                self._started(tensor, common.waiting.pop(key, None), name)

    def restore(self, variable: Tensor | None, name: str, value: Tensor) -> None:
        """Give a slot its saved value, now or when it is made. None stands for no variable."""
        live = self.non_slots if variable is None else self.slots.get(variable, {})
        if name in live:
            self._started(live[name], value, name)
        else:
            self._waiting[variable, name] = value

    def saved_beside(self, variable: Tensor) -> dict[str, Tensor]:
        """The slots of a variable's shape, with those that wait to be made."""
        waiting = {name: value for (of, name), value in self._waiting.items() if of is variable}
        return waiting | self._shaped(variable)

    def saved_alone(self) -> dict[str, Tensor]:
        waiting = {name: value for (of, name), value in self._waiting.items() if of is None}
        return waiting | self.non_slots

    def _shaped(self, variable: Tensor) -> dict[str, Tensor]:
        slots = self.slots.get(variable, {})
        return {name: slot for name, slot in slots.items() if slot.shape == variable.shape}

    @torch.no_grad()
    def _started(self, tensor: Tensor, saved: Tensor | None, name: str) -> Tensor:
        if saved is not None and saved.numel() != tensor.numel():
            raise CheckpointError(
                f"{self.name}'s {name!r} has shape {list(tensor.shape)}, but was saved with "
                f"{list(saved.shape)}."
            )
        return tensor if saved is None else tensor.copy_(saved.reshape(tensor.shape))

    def _slot_names(self, variable: Tensor | None = None) -> list[str]:
        if variable is None:
            return [self.name, *self._op_names.values()]
        return [self._op_names[name] for name in self._shaped(variable)]

    def _known_variables(self) -> Collection[Tensor]:
        return [variable for variable in self.slots if self._shaped(variable)]

    def _kept(self, variable: Tensor) -> list[Tensor] | None:
        return None if variable in self._fresh else list(self._shaped(variable).values()) or None

    def _keep(self, variable: Tensor, values: Sequence[Tensor] | None) -> None:
        slots = self._shaped(variable)
        if values is None:
            self.slots[variable] = {n: s for n, s in self.slots[variable].items() if n not in slots}
            return
        for (name, slot), value in zip(slots.items(), values, strict=True):
            self._started(slot, value, name)
