"""Calls a session's hooks in order, and leaves out the calls that cannot be due."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stepwell._timer import Timer
from stepwell.hook import Hook, PeriodicHook, timer_of
from stepwell.session._hook_guard import HookGuard
from stepwell.session._train_state import TrainState

if TYPE_CHECKING:
    from stepwell.hook import Session


@dataclass(slots=True, eq=False)
class _Scheduled:
    """A hook, and the moment before which it need not be called."""

    hook: Hook
    timer: Timer | None  # if the timer alone decides whether `after_step` does anything
    is_foreign: bool  # whether calling it runs the program's code, other than through `fire`
    wake_step: float = 0  # `after_step` waits for this step, this time or a stop
    wake_time: float = math.inf
    early_step: float = 0  # `before_step` waits until this many steps are finished


class HookRunner:
    """Also knows which hooks have yet to see the last finished step, and saves that."""

    def __init__(
        self, session: Session, hooks: Iterable[Hook], state: TrainState, guard: HookGuard
    ) -> None:
        self._session, self._state, self.guard = session, state, guard
        self.named = named_hooks(hooks)
        self._all = [
            _Scheduled(hook, _plain_timer(hook), _is_foreign(hook)) for hook in self.named.values()
        ]
        self._by_id = {id(each.hook): each for each in self._all}  # a hook may not be hashable
        self._early = [each for each in self._all if overrides(each.hook, "before_step")]
        self.at_update = [hook for hook in self.named.values() if overrides(hook, "before_update")]
        self._unfired: set[str] = set()  # as restored: those whose last `fire` is before the step
        self._timers = [(hook, t) for hook in self.named.values() if (t := timer_of(hook))]
        self.pending: list[_Scheduled] = []  # those yet to see the step just finished
        self.cut_short: list[_Scheduled] = []  # the hook that raised, and those after it
        self.running = False  # whether `after_step` is being called

    def begin(self) -> None:
        for each in self._all:
            each.hook.begin(self._session)

    def after_restore(self) -> None:
        for name, each in zip(self.named, self._all, strict=True):
            each.wake_step = each.early_step = 0
            if (timer := timer_of(each.hook)) is not None:
                timer.restart(-1 if name in self._unfired else self._state.step)
            each.hook.after_restore(self._session)

    def before_step(self) -> None:
        for each in self._early:
            if self._state.step >= each.early_step:
                self._call(each, each.hook.before_step)

    def before_update(self) -> None:
        for hook in self.at_update:
            hook.before_update(self._session)

    def note_step(self) -> None:
        """A step has finished, which every hook is to see."""
        self.pending = self._all

    def after_step(self) -> None:
        """Show the last finished step to the hooks that have not seen it."""
        pending, self.pending, state = self.pending, [], self._state
        step, now, self.running = state.step, time.monotonic(), True
        try:
            for each in pending:
                if step >= each.wake_step or now >= each.wake_time or state.stop_reason is not None:
                    if each.is_foreign:
                        self._call(each, each.hook.after_step)
                    else:  # without a further call, as the default hooks are in every step
                        each.hook.after_step(self._session)
                    if each.timer is not None:
                        each.wake_step, each.wake_time = each.timer.next_due(state.step)
        except Exception:
            self.cut_short = pending[pending.index(each) :]
            raise
        finally:
            self.running = False

    def end(self) -> None:
        for index, each in enumerate(self._all):
            self.pending = []  # what one hook's `end` logs, those after it see in their own
            self.cut_short = self._all[index:]
            self._call(each, each.hook.end)

    @property
    def has_failed_last(self) -> bool:
        """Whether the hook that raised is the last, which in a run with a folder is what saves."""
        return len(self.cut_short) == 1

    def is_due(self, timer: Timer) -> bool:
        """Whether a periodic hook is to fire after the step just finished."""
        # Firing at a stop, not in `end`, puts the result into the last checkpoint.
        return timer.is_due(self._state) or self._state.stop_reason is not None

    def due(self) -> Iterator[Hook]:
        """The periodic hooks that are about to fire."""
        return (hook for hook, timer in self._timers if self.is_due(timer))

    def sleep(self, hook: Hook, step: float, at_time: float = math.inf) -> None:
        """Leave out the hook's `after_step` until this step, this time or a stop."""
        if (each := self._by_id.get(id(hook))) is not None:
            each.wake_step, each.wake_time = step, at_time

    def wake(self, hook: Hook) -> None:
        self.sleep(hook, 0)

    def sleep_before_steps(self, hook: Hook, step: float) -> None:
        """Leave out the hook's `before_step` until this many steps are finished."""
        if (each := self._by_id.get(id(hook))) is not None:
            each.early_step = step

    def repeat(self, hook: Hook) -> None:
        """Show the last finished step to this hook once more, before the next one starts."""
        self.pending = self.pending or [self._by_id[id(hook)]]

    def state_dict(self) -> dict[str, list[str]]:
        pairs = zip(self.named, self._all, strict=True)
        timers = ((name, timer_of(hook)) for name, hook in self.named.items())
        return {
            "owed": [name for name, each in pairs if each in self.pending],
            "unfired": [name for name, t in timers if t and t.fired_step != self._state.step],
        }

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        pairs = zip(self.named, self._all, strict=True)
        self.pending = [each for name, each in pairs if name in state.get("owed", ())]
        self._unfired = set(state.get("unfired", ()))

    def _call(self, each: _Scheduled, method: Callable[[Session], None]) -> None:
        if each.is_foreign:
            with self.guard:
                method(self._session)
        else:
            method(self._session)


def named_hooks(hooks: Iterable[Hook]) -> dict[str, Hook]:
    """The names under which hooks are saved: by class, so that hooks can be added between runs."""
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for hook in hooks:
        seen[kind := type(hook).__name__] += 1
        named[kind if seen[kind] == 1 else f"{kind} {seen[kind]}"] = hook
    return named


def overrides(hook: Hook, method: str, base: type[Hook] = Hook) -> bool:
    return getattr(getattr(hook, method), "__func__", None) is not getattr(base, method)


def _plain_timer(hook: Hook) -> Timer | None:
    return None if overrides(hook, "after_step", PeriodicHook) else timer_of(hook)


def _is_foreign(hook: Hook) -> bool:
    is_ours = type(hook).__module__.startswith("stepwell.")
    only_fires = _plain_timer(hook) is not None and not overrides(hook, "before_step")
    return not is_ours and not (only_fires and not overrides(hook, "end", PeriodicHook))
