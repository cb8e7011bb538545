"""A session's side of a worker whose optimizer runs on parameter servers."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stepwell._strategy import Run, Strategy
from stepwell.data._iterator import ResumableIterator
from stepwell.distributed._servers.coordinator import WorkerState
from stepwell.distributed._servers.replica import Replica
from stepwell.distributed._servers.wire import Interrupted
from stepwell.errors import StepwellError
from stepwell.hook import Hook
from stepwell.optim._interface import option_of

_REPORT_SECONDS = 1.0  # between reports of a worker's state, where the run is not exact anyway


class Workers(Hook):
    """Puts the other workers' states into the chief's checkpoints, under this class's name."""

    def __init__(self) -> None:
        self.states: dict[int, WorkerState] = {}

    def state_dict(self) -> dict[str, Any]:
        return {str(rank): each._asdict() for rank, each in sorted(self.states.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.states = {int(rank): WorkerState(**each) for rank, each in state.items()}


class ParameterServer(Strategy):
    """The step is the servers' count, which other workers advance too. The chief saves all.

    When the servers' state is lost, the step in progress runs to its end and changes nothing. Then
    the chief loads its checkpoint into the servers, and each worker goes back to its own place.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica, self._link = replica, replica._link
        self.rank, self.owns_state = replica.rank, replica.is_chief
        self.needs_checkpoint = replica.is_chief
        self._workers = Workers()
        self._attachment = contextlib.ExitStack()  # open while steps go to the servers
        self._first_state: dict[str, Any] | None = None
        self._reported_at = 0.0
        replica._on_interruption = self._note_interruption

    def iterator(
        self, data: Iterable[Any], epochs: int | None, *, resumable: bool
    ) -> ResumableIterator:
        iterator = super().iterator(data, epochs, resumable=resumable)
        iterator._ranks = self._replica.size
        return iterator

    def check(self, optimizers: Mapping[str, Optimizer], on_nonfinite: str) -> None:
        if len(optimizers) > 1:
            raise ValueError(
                f"A session on parameter servers takes one optimizer, got {list(optimizers)}. "
                "Use parameter groups."
            )
        if on_nonfinite == "rollback":
            raise ValueError('On parameter servers, use on_nonfinite="skip", not "rollback"')

    def may_defer_losses(self, on_accelerator: bool) -> bool:
        return False  # the gradients go to the host in every step anyway

    def hooks(self) -> list[Hook]:
        return [self._workers] if self._replica.is_chief else []

    def setup(self, run: Run, cleanup: contextlib.ExitStack) -> None:
        cleanup.callback(self._attachment.close)
        self._worker_state, config = run.worker_state, self._link.config
        config.exact = config.aggregate == self._replica.size and run.resumable
        config.last_step = run.last_step

    def join(self, step: int) -> int:
        self._attachment.close()
        self.interruption = self.stop_reason = None
        if self._replica.is_chief:
            return step
        if self._first_state is None:  # to go back to. The buffers will be the chief's.
            self._first_state = self._worker_state.state_dict() | {"buffers": []}
        known = self._link.follow()
        self._worker_state.load_state_dict(self._first_state if known is None else known.content)
        self._attachment.enter_context(self._replica._attached())
        return self._link.step

    def start(self, step: int) -> None:
        if self._replica.is_chief:
            self._link.lead(step, self._workers.states)
            self._attachment.enter_context(self._replica._attached())
        else:
            self._report_state()
            self.stop_reason = self._link.stop_reason

    def total_weight(self, weight: float | Tensor, loss: Tensor, *, read: bool) -> float | Tensor:
        if (aggregate := self._link.config.aggregate or 1) > 1:
            raise StepwellError(
                f"With aggregate={aggregate}, parameter servers take the plain mean of gradients, "
                "so minimize() cannot take a weight. Train on ranks, or leave it out."
            )
        return weight

    def next_step(self, step: int) -> int:
        self.stop_reason = self._link.stop_reason
        return self._link.step

    def after_step(self, step: int, previous_step: int) -> None:
        is_due = self._link.config.exact or time.monotonic() - self._reported_at >= _REPORT_SECONDS
        # A batch that made no step is not reported, as the chief may be saving the step before.
        if not self._replica.is_chief and is_due and step > previous_step:
            self._report_state()

    def before_rollback(self) -> None:
        self._attachment.close()
        self._workers.states = {}

    def prepare_save(self, step: int) -> int | None:
        if self._replica._is_attached and self.interruption is None:
            with self._replica._guarded():
                self._workers.states = self._link.catch_up()
                step = self._link.step
        return step if self.interruption is None else None

    def stop(self, step: int) -> int:
        link = self._link
        if self._replica.is_chief:
            link.hold()
            link.gather()
            return link.step
        if option_of(link.optimizer, "ema_decay") is None:
            link.pull(tables=True)
        else:
            link.gather()
        link.leave(release=False)
        self._attachment.close()
        return step

    def finish(self) -> None:
        if self.interruption is not None:
            raise self.interruption
        if self._replica.is_chief:
            self._link.leave(release=True)

    def _report_state(self) -> None:
        self._reported_at = time.monotonic()
        with self._replica._guarded():
            self._link.report_state(self._worker_state.state_dict())

    def _note_interruption(self, cause: Interrupted) -> None:
        self.interruption = self.interruption or cause
