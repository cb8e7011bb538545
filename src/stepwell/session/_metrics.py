"""The latest value of everything that was logged."""

from __future__ import annotations

import abc
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell._strategy import Entry


def mean(entry: Entry) -> float:
    return float(entry[1]) / entry[2]


class Recorder(Mapping[str, float]):
    """Takes in logged values, and reads as the latest of each name.

    A name that is logged several times in one step, as under accumulation, reads as the mean.
    """

    @abc.abstractmethod
    def record(self, step: int, name: str, value: Any, weight: float = 1) -> None:
        """Take in a value that was logged during `step`. Its weight in the mean is above 0."""

    def record_late(self, step: int, name: str, value: Any) -> None:
        """Take in a value that was logged after `step` had finished."""
        self.record(step, name, value)

    def __repr__(self) -> str:
        return repr(dict(self))


class Metrics(Recorder):
    """The run's metrics, as hooks see them and checkpoints hold them.

    Values stay on their device until someone reads them, so logging does not wait for a GPU.
    """

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        # Values that were taken only because the run stopped, each with the entry it replaced.
        self.provisional: dict[str, Entry | None] = {}
        self._restored: dict[str, Entry] = {}
        self._watchers: list[Callable[[str, Entry | None], object]] = []
        self._followers: list[Callable[[int, Iterable[str]], object]] = []

    def record(self, step: int, name: str, value: Any, weight: float = 1) -> None:
        if type(value) is not float:
            value = one_number(name, value)
        last = self.entries.get(name)
        if last is not None and last[0] == step:
            self.entries[name] = (step, last[1] + value * weight, last[2] + weight)
            return
        if last is None:
            check_name(name)
        self.entries[name] = (step, value * weight, weight)
        if last is None or last[0] != step - 1:
            for watcher in self._watchers:
                watcher(name, last)

    def record_late(self, step: int, name: str, value: Any) -> None:
        # A restarted program logs again what it logged before the save.
        restored = self._restored.pop(name, None)
        if restored is not None and restored is self.entries[name] and restored[0] == step:
            self.entries[name] = (step, one_number(name, value), 1)
        else:
            self.record(step, name, value)

    def merge(self, name: str, entry: Entry) -> None:
        """Take in the ranks' total of a metric."""
        last = self.entries.get(name)
        is_repeat = self._restored.pop(name, None) is last  # as in `record_late`
        self.entries[name] = entry if is_repeat else _joined(last, entry)
        if last is None or entry[0] - last[0] not in (0, 1):
            for watcher in self._watchers:
                watcher(name, last)

    def move(self, step: int, to: int) -> None:
        """File the values of `step` under another number."""
        self.entries.update({n: (to, *e[1:]) for n, e in self.entries.items() if e[0] == step})

    def mark_provisional(self, names: Iterable[str]) -> None:
        """The values that are about to be entered under these names are provisional."""
        for name in names:
            self.provisional.setdefault(name, self.entries.get(name))

    def confirmed(self, name: str) -> Entry | None:
        """The latest entry that a run without stops would have too."""
        return self.provisional[name] if name in self.provisional else self.entries.get(name)

    def retract_provisional(self) -> None:
        """The run goes on."""
        provisional, self.provisional = self.provisional, {}
        for name, replaced in provisional.items():
            self._restored.pop(name, None)
            if replaced is None:
                self.entries.pop(name, None)
            else:
                self.entries[name] = replaced

    def watch(self, watcher: Callable[[str, Entry | None], object]) -> None:
        """Tell `watcher` of each name that is new or back after a gap, with its previous entry."""
        self._watchers.append(watcher)

    def follow(self, follower: Callable[[int, Iterable[str]], object]) -> None:
        """Tell `follower` of each finished step that is entered late, with its losses' names."""
        self._followers.append(follower)

    def note_caught_up(self, step: int, losses: Iterable[str]) -> None:
        for follower in self._followers:
            follower(step, losses)

    def is_of_step(self, name: str, step: int) -> bool:
        return name in self.entries and self.entries[name][0] == step

    def logged_after(self, step: int) -> dict[str, float]:
        """The latest values of the names that were logged later than `step`."""
        return {name: mean(entry) for name, entry in self.entries.items() if entry[0] > step}

    def state_dict(self) -> dict[str, tuple[int, float]]:
        return {name: (entry[0], mean(entry)) for name, entry in self.entries.items()}

    def load_state_dict(self, state: Mapping[str, tuple[int, float]]) -> None:
        self.entries = {name: (step, value, 1) for name, (step, value) in state.items()}
        self._restored = dict(self.entries)

    def __getitem__(self, name: str) -> float:
        return mean(self.entries[name])

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


class LocalMetrics(Recorder):
    """One rank's values until they are reduced, in front of the means over all ranks."""

    def __init__(self, means: Metrics) -> None:
        self._means = means
        self._unsent: dict[int, dict[str, Entry]] = {}  # by step, in order
        self._sent: dict[str, Entry] = {}  # in the vote under way

    def record(self, step: int, name: str, value: Any, weight: float = 1) -> None:
        if type(value) is not float:
            value = one_number(name, value)
        check_name(name)
        row = self._unsent.setdefault(step, {})
        row[name] = _joined(row.get(name), (step, value * weight, weight))

    def send_latest(self) -> dict[str, Entry]:
        """Hand over each name's latest entry."""
        self._sent, self._unsent = self._latest(), {}
        return self._sent

    def send_rows(self, steps: range) -> list[dict[str, Entry]]:
        """Hand over the entries of each step. Earlier ones join the first row."""
        rows: list[dict[str, Entry]] = [{} for _ in steps]
        for step, row in self._unsent.items():
            rows[max(step - steps.start, 0)].update(row)
        self._unsent = {}
        return rows

    def receive(self, totals: Mapping[str, Entry]) -> None:
        """Take in the totals over the ranks of what was sent."""
        self._sent = {}
        for name, entry in totals.items():
            self._means.merge(name, entry)

    def clear(self) -> None:
        self._unsent, self._sent = {}, {}

    def _latest(self) -> dict[str, Entry]:
        return {name: entry for row in self._unsent.values() for name, entry in row.items()}

    def _all(self) -> dict[str, Entry]:
        return self._means.entries | self._sent | self._latest()

    def __getitem__(self, name: str) -> float:
        return mean(self._all()[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())


def _joined(earlier: Entry | None, later: Entry) -> Entry:
    if earlier is None or earlier[0] != later[0]:
        return later
    return later[0], earlier[1] + later[1], earlier[2] + later[2]


def check_name(name: object) -> None:
    if not (isinstance(name, str) and name):
        raise TypeError(f"A metric's name must be a string that is not empty, got {name!r}")


def one_number(name: str, value: Any) -> Any:
    """A logged value as a number, or as a tensor of its own if it is on an accelerator."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        wide = torch.promote_types(value.dtype, torch.float32)  # since values are added up
        return value.item() if value.is_cpu else value.detach().to(wide, copy=True)
    if getattr(value, "size", None) == 1:  # from NumPy
        value = value.item()
    if not isinstance(value, numbers.Real):
        found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise TypeError(f"The metric {name!r} must be one number, got {found}")
    return value
