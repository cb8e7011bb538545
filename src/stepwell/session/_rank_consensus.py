"""How several ranks come to take the same turns.

They vote once in a step. The vote is cast before backward and read after it, when the gradients
have made the ranks wait for each other anyway. It carries the hooks' timers, signals, requests to
stop and, if losses are read at once, the metrics and faults. A `sync` is a round that does wait,
and is held only beside slower work. Deferred losses travel in those rounds alone.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping

from torch import Tensor
from torch.optim import Optimizer

from stepwell._strategy import Entry, Fault, Occasion, StepStatus, Voting
from stepwell.hook import Hook
from stepwell.session._consensus import Consensus
from stepwell.session._faults import FaultHandler, StepOutcome
from stepwell.session._hook_runner import HookRunner
from stepwell.session._hook_sync import HookSync
from stepwell.session._metrics import LocalMetrics
from stepwell.session._signals import Signals
from stepwell.session._train_state import StepState, TrainState

_FAILURE_SECONDS = 3.0  # how long a failing rank waits to see whether the others fail too


class RankConsensus(Consensus):
    """Holds this rank's findings until a vote, and applies what the vote gives."""

    needs_votes = True
    recorder: LocalMetrics

    def __init__(
        self,
        state: TrainState,
        faults: FaultHandler,
        *,
        voting: Voting,
        rank: int,
        current: StepState,
        hooks: HookRunner,
        signals: Signals,
        optimizers: Iterable[Optimizer],
        accumulate: int,
        losses_are_deferred: bool,
    ) -> None:
        super().__init__(state, faults)
        self.recorder = LocalMetrics(state.metrics)
        self._voting, self._rank, self._current, self._signals = voting, rank, current, signals
        self._optimizers, self._accumulate = list(optimizers), accumulate
        self._hooks, self._is_deferred = HookSync(hooks), losses_are_deferred
        signals.needs_agreement = True
        self._runner = hooks
        self._provisional: list[str] = []
        self._stop: str | None = None
        self._finish_is_from_step = True  # as is one that a checkpoint holds
        self._fault: Fault | None = None
        self._outcomes: dict[int, StepOutcome] = {}  # read from the device since the last `sync`
        self._synced_step = 0
        self._has_voted = self._is_voting = self._summary_is_due = False

    def setup(self, cleanup: contextlib.ExitStack) -> None:
        self._hooks.compare(self._voting)
        cleanup.callback(self._hooks.release)
        for optimizer in self._optimizers:
            cleanup.callback(optimizer.register_step_pre_hook(self._vote_before_step).remove)

    def report_fault(self, fault: Fault) -> None:
        self._fault = self._fault or self._with_rank(fault)

    def report_step(self, outcome: StepOutcome) -> None:
        step, names, fault = outcome
        earlier = self._outcomes.get(step, StepOutcome(step, (), None))
        fault = earlier.fault or (fault and self._with_rank(fault))
        self._outcomes[step] = StepOutcome(step, [*earlier.loss_names, *names], fault)
        if step == self._state.step + bool(self._current.micro_batches):
            self._current.loss_names.update(dict.fromkeys(names))

    def report_provisional(self, names: Iterable[str]) -> None:
        self._provisional += names

    @property
    def is_finished(self) -> bool:
        is_certain = self.pending_finish is not None and not self._finish_is_from_step
        return is_certain or self._state.is_finished

    def request_stop(self, reason: str) -> None:
        if self._state.stop_reason is None and self._stop is None:
            self._stop = reason

    def request_finish(self, reason: str) -> None:
        if self._state.finish_reason is None and self.pending_finish is None:
            self.pending_finish = reason
            self._finish_is_from_step = bool(self._current.micro_batches) or self._runner.running

    def start_vote(self) -> None:
        self._propose("a step", StepStatus(self._hooks.due_flags()))
        self._has_voted, self.is_behind = True, self._is_deferred

    def finish_vote(self) -> None:
        if self._is_voting:
            self._decide()

    def end_step(self) -> None:
        if not self._has_voted:
            self.start_vote()
        self.finish_vote()
        self._has_voted = False

    def before_hooks(self) -> bool:
        self.finish_vote()
        is_due, self._summary_is_due, self._has_voted = self._summary_is_due, False, False
        return is_due

    def sync(self, occasion: Occasion, objection: str | None = None) -> str | None:
        faults = [each.fault for each in self._outcomes.values() if each.fault is not None]
        self._propose(occasion, StepStatus(self._hooks.no_flags, {}, faults, objection=objection))
        agreed = self._decide()
        if self._is_deferred:
            self._catch_up(agreed.faults, since_start=occasion == "the start")
        return agreed.objection

    def on_any_rank(self, flag: bool) -> bool:
        return any(self._voting.gather("the other ranks' weights", flag))

    def all_failed(self, place: str) -> bool:
        return self._voting.all_arrive(place, _FAILURE_SECONDS)

    def on_all_ranks(self, flag: Tensor) -> Tensor:
        return self._voting.all_true(flag)

    def is_shared(self, hook: Hook) -> bool:
        return self._hooks.is_shared(hook)

    def is_reduced(self, metric: str) -> bool:
        was_voted_on = not self._is_deferred and metric in self._current.loss_names
        return was_voted_on or self._hooks.is_evaluated(metric)

    def discard_step(self) -> None:
        self._fault, self._has_voted = None, False

    def reset(self) -> None:
        self.recorder.clear()
        self._outcomes.clear()
        self._finish_is_from_step = True

    def _vote_before_step(self, *_: object) -> None:
        """Overlap the vote with the reduction of a program that steps the optimizer itself."""
        if self._current.micro_batches == self._accumulate and not self._has_voted:
            self.start_vote()

    def _propose(self, occasion: Occasion, status: StepStatus) -> None:
        self.finish_vote()
        if not self._is_deferred:
            status.metrics = self.recorder.send_latest()
            status.faults, self._fault = [self._fault] if self._fault else (), None
        status.provisional, self._provisional = self._provisional, []
        status.stop, self._stop = self._stop, None
        if self.pending_finish is not None and self._may_finish_at(occasion):
            status.finish, self.pending_finish = self.pending_finish, None
        if self._signals.received is None:
            status.signal = self._signals.noticed
        self._voting.propose(occasion, self._state.step, status)
        self._is_voting = True

    def _may_finish_at(self, occasion: Occasion) -> bool:
        """A step's request waits for the next step's vote, so no save or pause moves the end."""
        if occasion == "a step" or not self._finish_is_from_step:
            return True
        return occasion == "the end of the run" and not self._state.is_paused

    def _decide(self) -> StepStatus:
        self._is_voting = False
        agreed = self._voting.decide()
        self._summary_is_due |= self._hooks.apply_due_flags(agreed.due)
        self._state.metrics.mark_provisional(agreed.provisional)
        if agreed.finish is not None:
            self._state.finish(agreed.finish)
        if agreed.stop is not None:
            self._state.stop(agreed.stop)
        if agreed.signal is not None:
            self._signals.agree(agreed.signal)
        if not self._is_deferred:
            fault = agreed.faults[0] if agreed.faults else None
            self._merge(agreed.metrics, self._state.step + bool(self._current.micro_batches), fault)
            if fault is not None:
                self._faults.handle(fault)
        return agreed

    def _catch_up(self, faults: Iterable[Fault], *, since_start: bool) -> None:
        """Reduce the metrics of each step since the last `sync`, and go through them in order."""
        first = self._state.step if since_start else self._synced_step
        steps = range(first, self._state.step + 2)  # with the one in progress
        rows = self._voting.reduce_metrics(self.recorder.send_rows(steps))
        outcomes, self._outcomes = self._outcomes, {}
        self._synced_step, self.is_behind = self._state.step, False
        by_step = {fault.step: fault for fault in faults}
        for step, row in zip(steps, rows, strict=True):
            if self._faults.late is None and row:
                self._merge(row, step, fault := by_step.get(step))
                own = outcomes[step].loss_names if step in outcomes else ()
                names = [name for name in own if self._state.metrics.is_of_step(name, step)]
                self._faults.handle_late(StepOutcome(step, dict.fromkeys(names), fault))

    def _merge(self, means: Mapping[str, Entry], step: int, fault: Fault | None) -> None:
        """Enter a step's metrics. After a fault, those that are not finite are left out."""
        if fault is not None:
            means = {name: entry for name, entry in means.items() if math.isfinite(entry[1])}
        self.recorder.receive(means)
        current, metrics = self._current, self._state.metrics
        may_lack_losses = fault is not None or current.is_weighted
        if may_lack_losses and step == self._state.step + bool(current.micro_batches):
            names = [name for name in current.loss_names if metrics.is_of_step(name, step)]
            current.loss_names = dict.fromkeys(names)

    def _with_rank(self, fault: Fault) -> Fault:
        return fault._replace(message=f"{fault.message} on rank {self._rank}")
