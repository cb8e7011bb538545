"""How a process's findings become the run's. In a lone process they are the run's at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from torch import Tensor

from stepwell._strategy import Fault, Occasion
from stepwell.hook import Hook
from stepwell.session._faults import FaultHandler, StepOutcome
from stepwell.session._metrics import Recorder
from stepwell.session._train_state import TrainState


class Consensus:
    """The loop reports faults and requests here. `RankConsensus` puts them to a vote."""

    needs_votes = False
    pending_finish: str | None = None  # this rank's reason to finish, until a vote takes it
    is_behind = False  # whether there are steps whose losses the ranks have not compared yet

    def __init__(self, state: TrainState, faults: FaultHandler) -> None:
        self.recorder: Recorder = state.metrics  # where this process's own values go
        self._state, self._faults = state, faults

    def setup(self, cleanup: contextlib.ExitStack) -> None:
        """The session is being entered."""

    def report_fault(self, fault: Fault) -> None:
        """A loss of the step in progress is not finite."""
        self._faults.handle(fault)

    def report_step(self, outcome: StepOutcome) -> None:
        """A step's losses were read after its update."""
        self._faults.handle_late(outcome)

    def report_provisional(self, names: Iterable[str]) -> None:
        """These are about to be logged by a hook that fires only because the run stops."""
        self._state.metrics.mark_provisional(names)

    @property
    def is_finished(self) -> bool:
        return self._state.is_finished

    def request_stop(self, reason: str) -> None:
        self._state.stop(reason)

    def request_finish(self, reason: str) -> None:
        self._state.finish(reason)

    def start_vote(self) -> None:
        """The step's last backward pass is about to run."""

    def finish_vote(self) -> None:
        """Act on the vote that is under way, if one is."""

    def end_step(self) -> None:
        """Hold the step's vote, if `minimize` has not."""

    def before_hooks(self) -> bool:
        """Whether another rank's hooks need the metrics of the step just finished."""
        return False

    def sync(self, occasion: Occasion, objection: str | None = None) -> str | None:
        """Wait for all ranks, and agree on all that is known. Return any rank's `objection`."""
        return objection

    def on_any_rank(self, flag: bool) -> bool:
        """Whether `flag` is true anywhere. This waits for all ranks."""
        return flag

    def all_failed(self, place: str) -> bool:
        """Whether every rank has failed at this place, so that they can still act together."""
        return True

    def on_all_ranks(self, flag: Tensor) -> Tensor:
        """Whether `flag` is true everywhere, without waiting for its device."""
        return flag

    def is_shared(self, hook: Hook) -> bool:
        """Whether all ranks call this hook at the same steps, so that it may wait for them."""
        return True

    def is_reduced(self, metric: str) -> bool:
        """Whether all ranks can be sure to have the same value of this metric, without a `sync`."""
        return True

    def discard_step(self) -> None:
        """The step in progress is over without an update."""

    def reset(self) -> None:
        """A checkpoint was restored, which outdates all that was reported."""
