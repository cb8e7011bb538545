"""Decides which of a session's logged values become summaries.

A name's values come in streaks of consecutive steps. The first and last of each streak are always
written, and those between only when a sample is due. So a value that stands alone is never lost,
and a step that continues a streak costs nothing. Losses are only sampled, and are also averaged.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from stepwell._strategy import Entry
from stepwell.session._hook_context import HookContext
from stepwell.session._metrics import mean
from stepwell.session.hooks._writer_group import WriterGroup


class SummaryThrottle:
    def __init__(self, context: HookContext, output: WriterGroup) -> None:
        metrics, self._has_unread = context.metrics, context.has_unread
        # The names that began a streak, each with the end of its last one.
        self.started: list[tuple[str, Entry | None]] = [(name, None) for name in metrics.entries]
        self._metrics, self._output = metrics, output
        self._averages: dict[str, _Average] = {}
        metrics.watch(self._note_start)

    def add_losses(self, step: int, names: Iterable[str]) -> None:
        """Add a step's losses to their averages, unless the ranks have yet to reduce them."""
        for name in names:
            if (entry := self._metrics.entries.get(name)) is not None and entry[0] >= step:
                if name not in self._averages:
                    self._averages[name] = _Average()
                self._averages[name].waiting.append(entry)

    def write_started(self, step: int) -> None:
        """Write what the new streaks call for, up to `step`."""
        if self._has_unread():  # this is called again for each step as they catch up
            return
        started, self.started = self.started, []
        for name, previous in started:
            if previous is not None:
                self._write(name, previous)
            if (entry := self._metrics.entries.get(name)) is None:  # it was provisional
                continue
            if entry[0] <= step:
                self._write(name, entry)
            else:  # its step is not over
                self.started.append((name, None))

    def write_latest(self, step: int) -> None:
        """Write each name's latest value, unless that is from after `step`."""
        for name, entry in self._metrics.entries.items():
            if entry[0] <= step:
                self._write(name, entry)

    def write_own(self, tag: str, value: float | None, step: int) -> None:
        """Write a value that nobody logged. What the user logs under the same name comes first."""
        if value is not None and tag not in self._metrics:
            self._output.scalar(tag, value, step)

    def averages(self) -> dict[str, list[float]]:
        return {name: list(average.sums()) for name, average in self._averages.items()}

    def restart(self, averages: Mapping[str, Sequence[float]]) -> None:
        self._averages = {name: _Average(*sums) for name, sums in averages.items()}
        self.started = [(name, None) for name, _ in self.started if name in self._metrics]

    def _note_start(self, name: str, previous: Entry | None) -> None:
        if name not in self._averages:
            self.started.append((name, previous))

    def _write(self, name: str, entry: Entry) -> None:
        if self._output.wants(name, entry[0]):
            self._output.scalar(name, mean(entry), entry[0])
            if name in self._averages:
                self.write_own(f"{name}_average", self._averages[name].value(), entry[0])


class _Average:
    """A moving average with decay 0.9, corrected for its start. It passes over NaN and infinity."""

    def __init__(self, total: float = 0.0, weight: float = 0.0) -> None:
        self._total, self._weight = total, weight
        # Values wait until they are needed. Those that fall out weigh under 1e-45.
        self.waiting: deque[Entry] = deque(maxlen=1000)

    def sums(self) -> tuple[float, float]:
        total, weight = self._total, self._weight
        for _, added, count in self.waiting:
            if math.isfinite(value := float(added) / count):
                total, weight = 0.9 * total + 0.1 * value, 0.9 * weight + 0.1
        self.waiting.clear()
        self._total, self._weight = total, weight
        return total, weight

    def value(self) -> float | None:
        total, weight = self.sums()
        return total / weight if weight else None
