"""Where a run stands: between steps, and within one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from stepwell._rng import state as rng
from stepwell._strategy import Fault
from stepwell.session._metrics import Metrics


@dataclass(slots=True)
class TrainState:
    """The progress of a run."""

    step: int = 0  # finished steps
    # The counts that hooks saw last, and before that. On parameter servers the count may jump.
    seen_step: int = 0
    previous_step: int = -1
    epoch: int = 0  # finished epochs
    epoch_before_step: int = 0
    skipped_batches: list[int] = field(default_factory=list)  # by step, after a rollback
    stop_reason: str | None = None  # of any kind: a pause, or one of the next two
    finish_reason: str | None = None  # given to `Session.finish`, and saved
    limit_reason: str | None = None  # of a limit or early stopping, which each start judges afresh
    metrics: Metrics = field(default_factory=Metrics)

    def start_at(self, step: int) -> None:
        self.step, self.seen_step, self.previous_step = step, step, step - 1

    def advance_to(self, step: int) -> None:
        """Count a step, after which `step` are finished."""
        if step > self.step + 1:
            self.metrics.move(self.step + 1, to=step)
        self.previous_step = self.seen_step
        self.step = self.seen_step = step

    def stop(self, reason: str) -> None:
        """End the loop after the step in progress. The first reason stands."""
        if self.stop_reason is None:
            self.stop_reason = reason

    def reach_limit(self, reason: str) -> None:
        self.limit_reason = self.limit_reason or reason
        self.stop(reason)

    def finish(self, reason: str) -> None:
        self.finish_reason = self.finish_reason or reason
        self.stop(reason)

    def reopen(self) -> None:
        """Undo `finish`."""
        if self.stop_reason == self.finish_reason:
            self.stop_reason = self.limit_reason
        self.finish_reason = None

    @property
    def is_finished(self) -> bool:
        return self.finish_reason is not None or self.limit_reason is not None

    @property
    def is_paused(self) -> bool:
        return self.stop_reason is not None and not self.is_finished

    def state_dict(self) -> dict[str, Any]:
        """All but the step, which names the checkpoint, and what each start judges afresh."""
        metrics = self.metrics.state_dict()
        return {
            "epochs": (self.epoch, self.epoch_before_step),
            "dropped": [step for step in self.skipped_batches if step >= self.step],
            "metrics": {name: each for name, each in metrics.items() if each[0] <= self.step},
            "provisional": dict(self.metrics.provisional),
            "finished": self.finish_reason,
        }

    def load_state_dict(self, state: dict[str, Any], step: int) -> None:
        self.start_at(step)
        self.epoch, self.epoch_before_step = state.get("epochs", (0, 0))
        self.skipped_batches = list(state.get("dropped", ()))
        self.metrics.load_state_dict(state.get("metrics", {}))
        self.metrics.provisional = dict(state.get("provisional", {}))
        if self.stop_reason in (self.finish_reason, self.limit_reason):
            self.stop_reason = None  # it comes from a step that is being undone
        self.finish_reason = self.limit_reason = None
        if state.get("finished") is not None:
            self.finish(state["finished"])


@dataclass(slots=True)
class StepState:
    """The step in progress, or the one just finished."""

    micro_batches: int = 0  # begun in this step; 0 between steps
    batch: Any = None
    fed: dict[str, Any] = field(default_factory=dict)  # what hooks have supplied
    loss_names: dict[str, None] = field(default_factory=dict)
    minimized_batch: int = 0  # the last of its batches for which `minimize` was called
    is_weighted: bool | None = None  # whether those calls had weights
    applied: set[str] = field(default_factory=set)  # the optimizers that they have stepped
    fault: Fault | None = None
    stepped: bool = False  # whether an optimizer has made an update
    is_left: bool = False  # whether the program has left the loop since it began
    abandoned: bool = False  # it was begun, and left before any update
    unsafe_to_save: bool = False  # it was left half made, or was made after a fault
    start_rng: rng.Snapshot | None = None  # the generators as it began, in `Session.run`

    def begin(self) -> None:
        self.stepped, self.fault, self.is_weighted, self.minimized_batch = False, None, None, 0
        self.is_left = False
        self.loss_names.clear()
        self.fed.clear()
        self.applied.clear()

    def is_at_rest(self) -> bool:
        """Whether the run's state is just what the last finished step left."""
        return not (self.micro_batches or self.abandoned or self.unsafe_to_save)
