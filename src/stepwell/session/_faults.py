"""What a run does about a loss that is not finite, whether it learns of it at once or late."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from torch.optim import Optimizer

from stepwell._arguments import choice
from stepwell._strategy import Fault
from stepwell.errors import NonFiniteError
from stepwell.optim._interface import option_of
from stepwell.session._retries import Retries
from stepwell.session._train_state import StepState, TrainState

_POLICIES = ("stop", "skip", "rollback", "ignore")


class StepOutcome(NamedTuple):
    """What a step's losses showed, when they were read after its update."""

    step: int
    loss_names: Iterable[str]
    fault: Fault | None


class LateFault(NamedTuple):
    """A fault that training has already gone past."""

    message: str
    bad_step: int | None  # the step count before the batches to leave out; None ends the run


class FaultHandler:
    """Applies `on_nonfinite`. On several ranks it sees only what all have agreed on."""

    def __init__(
        self,
        policy: str | None,
        retries: Retries,
        optimizers: Mapping[str, Optimizer],
        state: TrainState,
        current: StepState,
        log_line: Callable[[str], None],
    ) -> None:
        # Such optimizers are shown the bad step, so that their schedules and counts stay right.
        self.optimizers_skip = bool(optimizers) and all(
            option_of(optimizer, "skip_nonfinite") for optimizer in optimizers.values()
        )
        default = "skip" if self.optimizers_skip else "stop"
        self.policy = choice("on_nonfinite", default if policy is None else policy, _POLICIES)
        self.retries = retries
        self.late: LateFault | None = None  # for the loop to act on, where it safely can
        self.needs_rollback = False  # whether updates were made after a fault
        self._state, self._current, self._log_line = state, current, log_line

    @property
    def allows_update(self) -> bool:
        """Whether the optimizers are to see the gradients of the step in progress."""
        return self._current.fault is None or self.optimizers_skip

    @property
    def can_act_late(self) -> bool:
        """Whether a fault that is found after the update can be dealt with to the same effect."""
        return self.policy != "skip" or self.optimizers_skip

    def handle(self, fault: Fault) -> None:
        """Take in a fault of the step in progress, before its update."""
        if self._current.fault is not None:
            return
        self._current.fault = fault
        if (message := self._judge(fault)) is not None:
            self._current.unsafe_to_save = True  # the forward pass may have spoilt statistics
            raise NonFiniteError(message)

    def handle_late(self, outcome: StepOutcome) -> None:
        """Draw the conclusions that reading a step's losses at once would have drawn."""
        (step, names, fault), state, current = outcome, self._state, self._current
        if fault is not None:
            if (message := self._judge(fault)) is not None:
                self.late = LateFault(message, None)
            elif self.policy == "rollback":
                # NaN weights come from the step before, whose loss was still finite.
                self.late = LateFault(fault.message, step - 1 - fault.weights_were_nan)
            if self.late is not None:
                self.needs_rollback = current.unsafe_to_save = True
                return
        if step == state.step + bool(current.micro_batches):
            current.loss_names.update(dict.fromkeys(names))
            current.fault = current.fault or fault
        if step <= state.step:
            if names and fault is None:
                self.retries.note_progress(step)
            state.metrics.note_caught_up(step, names)

    def _judge(self, fault: Fault) -> str | None:
        """Count the fault. If the run must end, return the error's message."""
        if self.policy == "stop":
            return (
                f'{fault.message}. To train past such steps, pass on_nonfinite="skip" or '
                '"rollback".'
            )
        if not self.retries.may_retry(fault.step - 1):
            return f"{fault.message}. {self.retries.given_up()}"
        if self.policy == "skip":
            self._log_line(f"{fault.message}. The step is skipped.")
        return None
