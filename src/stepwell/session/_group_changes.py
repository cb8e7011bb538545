"""Saves an optimizer's parameter groups as the program gave them, beside what they have become."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stepwell.checkpoint._tree import check_savable
from stepwell.optim._interface import forget_parameters, state_of

Group = dict[str, Any]
# The keys that torch's schedulers write in every step, by a key that shows such a scheduler.
_SCHEDULED = {"initial_lr": ("lr",), "max_momentum": ("momentum", "betas")}
_SCHEDULE = "a schedule"  # as a given rate
_DEFAULT, _UNKNOWN = "the optimizer's", "the program's"  # as an added group's schedule


class GroupChanges:
    """Restores the groups that a run has added, and finds settings that a checkpoint overrides."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._given = self._first_given = self.settings()  # now, and at the run's first start
        self._restored: list[Group] = []

    def state_dict(self) -> dict[str, Any]:
        indices = range(len(self._first_given), len(self._optimizer.param_groups))
        return {"given": self._first_given, "added": [self._schedule_of(i) for i in indices]}

    def fit_groups(
        self,
        saved: Mapping[str, Any],
        groups: Sequence[Group],
        params: Sequence[Tensor | None],
        undo: contextlib.ExitStack,
    ) -> Iterator[str]:
        """Make the optimizer's groups the saved `groups`, of `params`. Yield what prevents it."""
        live, first = self._optimizer.param_groups, len(saved.get("given", groups))
        if len(self._given) <= len(groups):
            self._truncate(len(groups))
        if len(live) < first:  # which is the program's own change
            return
        for index in range(len(live), len(groups)):
            start = sum(len(group["params"]) for group in groups[:index])
            own = params[start : start + len(groups[index]["params"])]
            schedule = saved["added"][index - first]
            if schedule == _UNKNOWN or any(param is None for param in own):
                lacking = "schedule" if schedule == _UNKNOWN else "parameters"
                yield (
                    f"the run added group {index}, whose {lacking} only the program can give: add "
                    "it before entering the session"
                )
                return
            undo.callback(self._truncate, index)
            self._add(groups[index], own, schedule)

    def after_restore(self, saved: Mapping[str, Any]) -> None:
        self._first_given = saved.get("given", self._first_given)
        self._restored = self.settings()

    def overridden(self) -> Iterator[tuple[int, str, Any, Any]]:
        """The group, key, new value and value in force of each change that has no effect."""
        lists = self._first_given, self._given, self._restored, self.settings()
        for index, (first, given, restored, now) in enumerate(zip(*lists, strict=False)):
            scheduled = [key for mark, keys in _SCHEDULED.items() if mark in given for key in keys]
            for key in [k for k in given if k in first and k in now and k not in scheduled]:
                if first[key] != given[key] != now[key] == restored.get(key):
                    yield index, key, given[key], now[key]

    def settings(self) -> list[Group]:
        """The groups' plain values as they are now."""
        state, settings = state_of(self._optimizer), []
        for index, group in enumerate(self._optimizer.param_groups):
            plain = {key: _plain(value) for key, value in group.items()}
            settings.append({key: value for key, value in plain.items() if value is not None})
            if state is not None and state.rates.is_scheduled(index):
                settings[-1]["lr"] = _SCHEDULE
        return settings

    def _schedule_of(self, index: int) -> object:
        state = state_of(self._optimizer)
        if state is None or (schedule := state.rates.schedule_of(index)) is None:
            return None
        if schedule is state.rates.default:
            return _DEFAULT
        try:
            check_savable(schedule)
        except TypeError:
            return _UNKNOWN
        return schedule

    def _add(self, saved: Group, params: Sequence[Tensor | None], schedule: object) -> None:
        group = {key: value for key, value in saved.items() if _plain(value) is not None}
        names = saved.get("param_names")
        group["params"] = list(params if names is None else zip(names, params, strict=True))
        if schedule == _DEFAULT:
            del group["lr"]
        elif schedule is not None:
            group["lr"] = schedule
        self._optimizer.add_param_group(group)

    def _truncate(self, count: int) -> None:
        groups = self._optimizer.param_groups
        if params := [param for group in groups[count:] for param in group["params"]]:
            self._optimizer.zero_grad()
            forget_parameters(self._optimizer, params)
        del groups[count:]


def _plain(value: object) -> object:
    """A setting in a form that can be saved and compared, or None for anything else."""
    if type(value) is Tensor and not value.ndim and value.is_cpu:
        return value.item()
    if type(value) is tuple:
        return None if None in (parts := tuple(map(_plain, value))) else parts
    return value if type(value) in (bool, int, float, str) and value == value else None
