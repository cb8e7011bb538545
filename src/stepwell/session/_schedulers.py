"""Steps the learning-rate schedulers that a session is given, and finds those that it is not."""

from __future__ import annotations

import copy
import gc
import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from stepwell.errors import StepwellError
from stepwell.optim._interface import state_of

_METHODS = ("step", "state_dict", "load_state_dict")


class Schedulers:
    """torch's schedulers, or any with their three methods, by the names they are saved under."""

    def __init__(self, given: object, optimizers: Mapping[str, Optimizer]) -> None:
        self.named: dict[str, Any] = {}
        if given is not None:
            self.named = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
        for name, scheduler in self.named.items():
            _check(name, scheduler)
        self._positions: dict[str, object] = {}  # after the session's last step of each
        # What `catch_up` starts from. A checkpoint would overwrite it.
        self._first_states: dict[str, Any] = {}
        self._first_groups = {
            each: copy.deepcopy([group | {"params": ()} for group in each.param_groups])
            for each in optimizers.values()
            if self.named
        }

    def step(self, times: int) -> None:
        for name, scheduler in self.named.items():
            if self._positions.get(name, now := _position(scheduler)) != now:
                raise StepwellError(
                    f"The scheduler {name!r} was stepped by the program, but the session steps it "
                    "too. Remove your call of its step(), or pass it in state= and not scheduler=."
                )
            _advance(scheduler, times)
            self._positions[name] = _position(scheduler)

    def catch_up(self, names: Sequence[str], step: int) -> None:
        """Step schedulers up to the step of a run that has come so far without them."""
        for name in names:
            scheduler = self.named[name]
            first = self._first_states.setdefault(name, copy.deepcopy(scheduler.state_dict()))
            scheduler.load_state_dict(copy.deepcopy(first))
            if (optimizer := getattr(scheduler, "optimizer", None)) in self._first_groups:
                pairs = zip(optimizer.param_groups, self._first_groups[optimizer], strict=False)
                for group, given in pairs:
                    own = given.keys() - group.keys() | given.keys() & {"lr", "initial_lr"}
                    group.update({key: copy.deepcopy(given[key]) for key in own})
        for _ in range(step if names else 0):
            for name in names:
                _advance(self.named[name], 1)

    def catch_up_unless_loaded(self, step: int) -> None:
        """`init` has started the run at `step`, and may have loaded the schedulers' state too."""
        if step:
            self.catch_up([name for name, s in self.named.items() if _position(s) == 0], step)

    def after_restore(self) -> None:
        self._positions = {name: _position(each) for name, each in self.named.items()}


class SchedulerWatch:
    """Finds a torch scheduler that moves a run's rates and is in none of its checkpoints."""

    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._optimizers, self._has_looked = optimizers, False
        self._rates, self._had_scheduler = self._unscheduled_rates(), self._has_scheduler()

    def check(self, saved: object, step: int | None) -> None:
        if self._has_looked or (step is None and not self._had_scheduler):
            return
        if not self._has_scheduler() and self._rates == self._unscheduled_rates():
            return
        self._has_looked = True
        # An optimizer has no link to its schedulers, so this slow search is made once at most.
        schedulers = [
            each
            for each in gc.get_objects()
            if issubclass(type(each), LRScheduler)
            and hasattr(each, "last_epoch")
            and any(getattr(each, "optimizer", None) is o for o in self._optimizers.values())
        ]
        if not self._had_scheduler:  # one that is made later may be given the step by the program
            schedulers = [
                each
                for each in schedulers
                if each.last_epoch != step or isinstance(each, ReduceLROnPlateau)
            ]
        if len(schedulers) > _count_key("last_epoch", saved):
            kinds = " or ".join(sorted({type(each).__name__ for each in schedulers}))
            warnings.warn(
                f"{kinds} sets the learning rate, but is not saved, so it starts over when the "
                "run resumes. Pass it as Session(scheduler=...) and remove your calls of its "
                'step(), or keep those and pass state={"scheduler": ...}.',
                stacklevel=2,
            )

    def _has_scheduler(self) -> bool:
        """All of torch's but ReduceLROnPlateau leave this key."""
        return any("initial_lr" in g for o in self._optimizers.values() for g in o.param_groups)

    def _unscheduled_rates(self) -> list[float]:
        return [
            float(group["lr"])
            for each in self._optimizers.values()
            if (state := state_of(each)) is None or not state.rates.has_schedule
            for group in each.param_groups
            if isinstance(group.get("lr"), float | Tensor)
        ]


def _count_key(key: str, tree: object) -> int:
    if isinstance(tree, Mapping):
        return (key in tree) + _count_key(key, list(tree.values()))
    return sum(_count_key(key, each) for each in tree) if isinstance(tree, list | tuple) else 0


def _advance(scheduler: Any, times: int) -> None:
    if not _position(scheduler) and times:
        # torch takes a first step that made no update, as under float16, for a wrong order.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
            scheduler.step()
        times -= 1
    for _ in range(times):
        scheduler.step()


def _position(scheduler: object) -> object:
    return getattr(scheduler, "last_epoch", None)


def _check(name: object, scheduler: Any) -> None:
    if not isinstance(name, str) or not all(hasattr(scheduler, method) for method in _METHODS):
        advice = " Give a function of the step to the optimizer, as lr." * callable(scheduler)
        raise TypeError(
            "scheduler must be one of torch's learning-rate schedulers, or a dict of them by name; "
            f"got {type(scheduler).__name__} for {name!r}.{advice}"
        )
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        raise TypeError(
            f"The session cannot step a {type(scheduler).__name__}, whose step() needs an "
            f"argument. Pass it as state={{{name!r}: ...}}, which saves it, and step it yourself."
        ) from None
