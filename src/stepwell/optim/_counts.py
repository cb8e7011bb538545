"""An optimizer's counts of steps, on the host or shared with a GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Counts:
    """An optimizer's own counters. Each parameter's is in its state."""

    steps: int = 0  # calls of step(), which is what schedules count
    skipped_steps: int = 0
    updates: int = 0  # steps made since the state was last reset

    def add_step(self, *, skipped: bool) -> None:
        self.steps += 1
        self.skipped_steps += skipped
        self.updates += not skipped


def _settled(name: str) -> Any:
    def read(counts: DeviceCounts) -> Any:
        counts.settle()
        return vars(counts)[name]

    def write(counts: DeviceCounts, value: int) -> None:
        counts.settle()
        vars(counts)[name] = value

    return property(read, write)


class DeviceCounts(Counts):
    """Counts for steps that a GPU may skip without telling the host.

    The host counts each step as made, and the device counts in `skips` those that were not.
    Only reading or writing `skipped_steps` or `updates` waits for the device, to join the two.
    """

    skips: Tensor
    _may_have_skips = False
    skipped_steps = _settled("skipped_steps")
    updates = _settled("updates")

    @classmethod
    def of(cls, counts: Counts, device: torch.device) -> DeviceCounts:
        if isinstance(counts, cls) and hasattr(counts, "skips") and counts.skips.device == device:
            return counts
        made = cls(counts.steps, counts.skipped_steps, counts.updates)
        with torch.inference_mode(False):
            made.skips = torch.zeros((), dtype=torch.int64, device=device)
        return made

    def optimistic_counts(self) -> tuple[int, int]:
        """The steps not skipped and the updates, each too high by `skips`."""
        known = vars(self)
        return self.steps - known["skipped_steps"], known["updates"]

    def add_queued_step(self, *, may_be_skipped: bool) -> None:
        self.steps += 1
        vars(self)["updates"] += 1
        self._may_have_skips |= may_be_skipped

    def settle(self) -> None:
        if self._may_have_skips:
            if skips := int(self.skips):
                self.skips.zero_()
                vars(self)["skipped_steps"] += skips
                vars(self)["updates"] -= skips
            self._may_have_skips = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Counts, (self.steps, self.skipped_steps, self.updates)
