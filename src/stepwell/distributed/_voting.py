"""Carries the ranks' votes: flags and metrics as numbers that are added up, the rest as notes."""

from __future__ import annotations

import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell._logging import log_line
from stepwell._strategy import Entry, Fault, Occasion, StepStatus
from stepwell.distributed._control_group import Answer, ControlGroup
from stepwell.distributed._gradients.all_reduce import OneShotAllReduce
from stepwell.distributed._health import failure_detection

_OCCASIONS = typing.get_args(Occasion)
_RARE_FIELDS = ("faults", "provisional", "stop", "finish", "signal", "objection")
_WIDTH = 3  # numbers for each metric: the total, the weight, and the weight times the step


class GroupVoting:
    """`Voting` on the control group. A usual vote is one small message, with no note."""

    def __init__(self, group: ControlGroup) -> None:
        self._group = group
        self._columns = _MetricColumns()
        self._answer: Callable[[], Answer] | None = None
        self._flag_count = 0
        self._fingerprint: int | None = None
        # A step's vote travels with the gradients if the last one could have.
        self._piggybacks = False
        self._reductions_at_vote: int | None = None

    def compare_batches(self, fingerprint: int) -> None:
        """Find out in the next vote whether all ranks drew the same batch."""
        self._fingerprint = fingerprint

    def propose(self, occasion: Occasion, step: int, status: StepStatus) -> None:
        numbers, new_metrics = self._columns.encode(status.metrics)
        note = {name: value for name in _RARE_FIELDS if (value := getattr(status, name))}
        if status.stop is not None:  # which may be an empty string
            note["stop"] = status.stop
        if new_metrics:
            note["metrics"] = new_metrics
        if self._fingerprint:
            note["batch"], self._fingerprint = self._fingerprint, None
        is_step = occasion == "a step"
        self._flag_count = len(status.due)
        self._answer = self._group.start(
            f"step {step + 1}" if is_step else occasion,
            [*status.due, *numbers],
            note or None,
            mark=step * len(_OCCASIONS) + _OCCASIONS.index(occasion),
            piggyback=is_step and self._piggybacks,
        )
        self._reductions_at_vote = OneShotAllReduce.count if is_step else None

    def decide(self) -> StepStatus:
        answer, self._answer = self._answer, None
        assert answer is not None
        if self._reductions_at_vote is not None:
            self._piggybacks = OneShotAllReduce.count > self._reductions_at_vote
        sums, by_rank = answer()
        notes = list(by_rank.values())
        new_metrics = [note["metrics"] for note in notes if "metrics" in note]
        metrics = self._columns.decode(sums[self._flag_count :], new_metrics)
        self._columns.add(new_metrics)
        if not notes:
            return StepStatus(sums[: self._flag_count], metrics)
        self._remark_on_batches(notes)
        said = {key: value for note in reversed(notes) for key, value in note.items()}
        return StepStatus(
            sums[: self._flag_count],
            metrics,
            _first_of_each_step(Fault(*each) for note in notes for each in note.get("faults", ())),
            [name for note in notes for name in note.get("provisional", ())],
            said.get("stop"),
            said.get("finish"),
            said.get("signal"),
            said.get("objection"),
        )

    def reduce_metrics(self, rows: Sequence[Mapping[str, Entry]]) -> list[dict[str, Entry]]:
        columns = self._columns
        encoded = [columns.encode(row) for row in rows]
        new = [new_metrics for _, new_metrics in encoded]
        numbers = [number for row, _ in encoded for number in row]
        sums, notes = self._group.start("the metrics", numbers, new if any(new) else None)()
        width = len(sums) // len(rows)
        reduced = [
            columns.decode(sums[i * width : (i + 1) * width], [note[i] for note in notes.values()])
            for i in range(len(rows))
        ]
        columns.add(reduced)
        return reduced

    def all_true(self, flag: Tensor) -> Tensor:
        number = flag.to(torch.int32)
        with failure_detection.waiting_for("the other ranks' losses"):
            dist.all_reduce(number, dist.ReduceOp.MIN)
        return number.bool()

    def all_arrive(self, place: str, seconds: float) -> bool:
        return self._group.all_arrive(place, seconds)

    def gather(self, what: str, value: Any) -> list[Any]:
        return self._group.gather(what, value)

    def _remark_on_batches(self, notes: list[dict[str, Any]]) -> None:
        fingerprints = [note["batch"] for note in notes if "batch" in note]
        if self._group.is_chief and fingerprints == fingerprints[:1] * self._group.size != []:
            log_line(
                "All ranks drew the same first batch. To give each its own part, pass "
                "data=stepwell.distributed.split(data)."
            )


class _MetricColumns:
    """Each metric's place among a round's numbers.

    Ranks need not log the same names. A new name travels in a note, and then has its place in
    every later round.
    """

    def __init__(self) -> None:
        self._places: dict[str, int] = {}

    def encode(self, entries: Mapping[str, Entry]) -> tuple[list[float], dict[str, list[float]]]:
        """The numbers for a round, and those of the names that have no place yet."""
        numbers, new = [0.0] * (_WIDTH * len(self._places)), {}
        for name, (step, total, count) in entries.items():
            cells = [float(total), count, count * step]
            if (place := self._places.get(name)) is None:
                new[name] = cells
            else:
                numbers[place : place + _WIDTH] = cells
        return numbers, new

    def decode(
        self, sums: Sequence[float], new: Iterable[Mapping[str, list[float]]]
    ) -> dict[str, Entry]:
        """The entries of the names that any rank logged. `new` has each rank's new names."""
        cells = {name: sums[place : place + _WIDTH] for name, place in self._places.items()}
        for name, own in (item for of_rank in new for item in of_rank.items()):
            cells[name] = [a + b for a, b in zip(cells.get(name, [0] * _WIDTH), own, strict=True)]
        return {
            name: (round(steps / count), total, count)
            for name, (total, count, steps) in cells.items()
            if count
        }

    def add(self, lists_of_names: Iterable[Iterable[str]]) -> None:
        """Give each new name a place. All ranks must add the same names in the same order."""
        for names in lists_of_names:
            for name in names:
                self._places.setdefault(name, _WIDTH * len(self._places))


def _first_of_each_step(faults: Iterable[Fault]) -> list[Fault]:
    by_step: dict[int, Fault] = {}
    for fault in faults:
        first = by_step.setdefault(fault.step, fault)
        if fault.weights_were_nan:  # which under FSDP2 only some ranks may have seen
            by_step[fault.step] = first._replace(weights_were_nan=True)
    return [by_step[step] for step in sorted(by_step)]
