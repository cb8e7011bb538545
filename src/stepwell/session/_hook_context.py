"""What the built-in hooks may ask of the loop, beyond the session's public methods."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from stepwell._rng import state as rng
from stepwell._strategy import Entry, Stateful
from stepwell._timer import Timer, crosses
from stepwell.hook import Hook
from stepwell.session._loop import Loop

if TYPE_CHECKING:
    from stepwell.hook import Session

_T = TypeVar("_T")


def context_of(session: Session) -> HookContext:
    return session._hook_context


class HookContext:
    """Hides whether losses are deferred and whether there are other ranks."""

    def __init__(self, loop: Loop, generators: Iterable[Stateful]) -> None:
        self._loop, self._generators = loop, list(generators)  # those of the session's `state=`
        self.is_chief = loop.strategy.rank == 0
        self.is_off_schedule = False  # whether a hook is firing only because the run stops
        self.accumulate = loop.accumulate
        self.stop_lag = int(loop.consensus.needs_votes)  # steps that may follow a request to stop
        self.metrics = loop.state.metrics  # on several ranks, only their means
        self.guard = loop.hooks.guard  # a context manager for calls of the program's code
        self.checkpoints = loop.recovery
        self.log_line = loop.log_line  # which writes on the chief alone

    # When a hook is called

    def is_due(self, timer: Timer) -> bool:
        """Whether a periodic hook is to fire after the step just finished."""
        return self._loop.hooks.is_due(timer)

    @contextlib.contextmanager
    def firing(self, hook: Hook, timer: Timer, *, at_end: bool = False) -> Iterator[None]:
        """Surrounds a periodic hook's work. Off its schedule, that must leave no trace on a run."""
        state, earlier = self._loop.state, set(self.metrics.provisional)
        is_on_schedule = not at_end and timer.is_due(state)
        with self.guard, contextlib.nullcontext() if is_on_schedule else self._off_schedule():
            yield
        if at_end and not state.is_paused:
            self.reduce_metrics(hook)
            # The last checkpoint may be from just before.
            self._loop.save_requested |= not earlier.issuperset(self.metrics.provisional)
        timer.restart(state.step)

    @contextlib.contextmanager
    def _off_schedule(self) -> Iterator[None]:
        self.flush()
        with self.preserving_generators(), contextlib.ExitStack() as stack:
            for generator in self._generators:
                stack.callback(generator.load_state_dict, generator.state_dict())
            stack.callback(setattr, self, "is_off_schedule", self.is_off_schedule)
            self.is_off_schedule = True
            yield

    def crossed(self, period: int | None) -> bool:
        """Whether the step just finished reached a multiple of `period`."""
        return crosses(period, self._loop.state.previous_step, self._loop.state.step)

    def sleep(self, hook: Hook, step: float, at_time: float = math.inf) -> None:
        """Leave out the hook's `after_step` until this step, this time or a stop."""
        self._loop.hooks.sleep(hook, step, at_time)

    def sleep_before_steps(self, hook: Hook, step: float) -> None:
        """Leave out the hook's `before_step` until this many steps are finished."""
        self._loop.hooks.sleep_before_steps(hook, step)

    def epochs_drawn(self) -> int:
        """The number of epochs that will be finished after the batch in progress."""
        batches = self._loop.batches
        return 0 if batches is None else batches.data.finished_epochs

    def stop_on_all_ranks(self, reason: str) -> None:
        """Stop at once, at a limit that every rank sees after the same step."""
        self._loop.state.reach_limit(reason)

    # Metrics

    def loss_names(self) -> Iterable[str]:
        """The names of those of the last step's losses that have been read."""
        return self._loop.current.loss_names

    def has_unread(self) -> bool:
        """Whether reading the metrics would wait for a device."""
        return self._loop.losses.has_unread

    def flush(self) -> None:
        """Read all values from the device."""
        self._loop.losses.flush()

    def flush_and_check(self, hook: Hook) -> None:
        """Read all values, and do not return to the hook if training has gone on past a fault."""
        self._loop.catch_up(together=self._loop.consensus.is_shared(hook))
        self._loop.flush_and_check()

    def reduce_metrics(self, hook: Hook) -> None:
        """Make all that was logged a mean over the ranks, if all of them have this hook."""
        if self._loop.consensus.is_shared(hook):
            self._loop.sync("the metrics")
        self._loop.flush_and_check()

    def reduced_entry(self, name: str) -> Entry | None:
        """A metric's latest entry that counts, the same on all ranks. All must ask for it."""
        loop = self._loop
        if not loop.consensus.is_reduced(name):
            loop.sync("the metrics")
            loop.flush_and_check()
        elif loop.losses.is_unread(name):
            loop.flush_and_check()
        return self.metrics.confirmed(name)

    # Evaluating and saving

    def preserving_generators(self) -> contextlib.AbstractContextManager[None]:
        """A block after which the global generators, and those of the data, are as before."""
        batches = self._loop.batches
        return rng.preserved() if batches is None else batches.data.preserved()

    def evaluating(self) -> contextlib.AbstractContextManager[object]:
        """A block in which ranks may make different numbers of forward passes."""
        return self._loop.strategy.evaluating()

    def despite_signals(self, work: Callable[[], _T]) -> _T:
        """Do a hook's work, in which a signal may kill a loader's workers."""
        try:
            return work()
        except Exception:
            # A lone process saves and leaves, and repeats the work when it resumes.
            if not self._loop.consensus.needs_votes or not self._loop.signals.explain_failure():
                raise
        return work()

    @property
    def save_requested(self) -> bool:
        return self._loop.save_requested

    def save(self, *, background: bool) -> None:
        self._loop.save(background=background)

    def save_now(self) -> None:
        """Have the last finished step on disk."""
        self._loop.save_now()
