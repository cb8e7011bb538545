"""An optimizer as its stepper and its loader see it, so that neither imports its class."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from stepwell.optim._rates import Group
from stepwell.optim._state import OptimizerState, TensorTable
from stepwell.optim._trace import Rule


class UpdateRule(NamedTuple):
    """What a subclass of `FusedOptimizer` defines. See the methods of the same names there."""

    rule: Rule
    initial_slot: Callable[[str, Tensor, Group], Tensor | float]
    check_group: Callable[[Group], None]
    overrides: Callable[[str | None], dict[str, object]]
    moves_all_rows: Callable[[Group], bool]
    always_counts: bool


class Member(NamedTuple):
    """A parameter, with its place in the optimizer."""

    param: Tensor
    group: Group
    name: str | None  # if it came from `named_parameters()`
    label: str  # how messages refer to it
    index: int  # type: ignore[assignment]  # among all of the optimizer's parameters


class Subset(NamedTuple):
    """The part of an optimizer that one of a step's several updates covers."""

    members: list[Member]
    with_buffers: bool = False  # whether it moves the buffers' averages


class OptimizerView(NamedTuple):
    """Made for each use and never kept, since users may replace the groups or the slots."""

    groups: list[Group]
    slots: TensorTable  # torch's `optimizer.state`
    state: OptimizerState
    make_rule: Callable[[], UpdateRule]  # most steps need none
    subset: Subset | None = None

    @property
    def update_rule(self) -> UpdateRule:
        return self.make_rule()

    def narrowed(self, subset: Subset) -> OptimizerView:
        """The view for a plan that serves only some parameters, and looks at no others."""
        slots = {member.param: self.slots[member.param] for member in subset.members}
        return OptimizerView(self.groups, slots, self.state, self.make_rule, subset)


def parameters_in(groups: list[Group]) -> list[Tensor]:
    params: list[Tensor] = []
    for group in groups:
        params += group["params"]
    return params


def members_of(groups: list[Group]) -> Iterator[Member]:
    count = itertools.count()
    for index, group in enumerate(groups):
        names = group.get("param_names", ())
        for position, param in enumerate(group["params"]):
            name = names[position] if position < len(names) else None
            label = f"{position} of group {index}" if name is None else repr(name)
            yield Member(param, group, name, f"parameter {label}", next(count))
