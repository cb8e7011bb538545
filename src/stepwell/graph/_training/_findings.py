"""What a graph says about one of its optimizers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from stepwell._messages import listed
from stepwell.graph._nodes import Node, Ref


class Update(NamedTuple):
    """How one variable is trained."""

    variable: str
    kind: str  # TensorFlow's name for the rule
    nodes: list[Node]  # all that assign to it or to its slots; the last one moves it
    gradient: Ref
    rows: Ref | None  # the indices of a sparse gradient
    slots: dict[str, str]  # variables, by the key in our optimizer's state
    inputs: dict[str, Ref]  # by the name of our optimizer's argument
    flags: dict[str, bool]


class Stage(NamedTuple):
    """One thing that is done to a gradient on its way to the update."""

    kind: Literal["multiplier", "value", "norm", "global_norm"]
    amount: float  # the factor, or the upper limit
    lowest: float = 0.0  # the lower limit of a value
    group: str = ""  # the same for all gradients that share a global norm


class Problem(NamedTuple):
    text: str
    keyword: str | None = None  # the option that settles it
    fatal: bool = False  # strict=False is no way round it


class Average(NamedTuple):
    decay: float
    warmup: bool
    shadows: dict[str, str]  # by variable


@dataclass
class Training:
    name: str
    kind: str | None
    variables: list[str]
    updates: list[Update] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)  # it minimises the sum of all their elements
    settings: dict[str, Any] = field(default_factory=dict)  # lr is a number or a schedule
    stages: dict[str, list[Stage]] = field(default_factory=dict)  # by variable
    sparse: list[str] = field(default_factory=list)
    average: Average | None = None
    advances: list[str] = field(default_factory=list)  # the counters that its train op adds 1 to
    step: int = 0  # where its schedule stands
    updates_made: int = 0  # what its rule counts
    problems: list[Problem] = field(default_factory=list)
    conflicts: list[Problem] = field(default_factory=list)  # problems only beside the others
    notes: list[str] = field(default_factory=list)

    def refuse(self, text: str, keyword: str | None = None, *, fatal: bool = False) -> None:
        if (problem := Problem(text, keyword, fatal)) not in self.problems:
            self.problems.append(problem)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def some(names: Iterable[object], most: int = 3) -> str:
    return listed(dict.fromkeys(map(str, names)), most)
