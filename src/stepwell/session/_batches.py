"""Draws a session's batches, so that a signal, a rollback or a `break` loses none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stepwell.data._iterator import ResumableIterator
from stepwell.session._signals import Signals
from stepwell.session._train_state import StepState, TrainState

# A loop that fails on one batch and starts over must get past it in the end.
_MOST_RETURNS = 100


class Batches:
    """The loop's side of the data."""

    def __init__(
        self,
        data: ResumableIterator,
        state: TrainState,
        current: StepState,
        signals: Signals,
        accumulate: int,
        log_line: Callable[[str], None],
    ) -> None:
        self.data, self._state, self._current, self._signals = data, state, current, signals
        self._accumulate, self._log_line = accumulate, log_line
        self._returns = 0, 0  # a step, and how often its first batch was given back

    def fetch(self, exit_if_signalled: Callable[[], None]) -> Any:
        """The next batch or END, past those that a rollback leaves out."""
        data, state, current, signals = self.data, self._state, self._current, self._signals
        try:
            if state.skipped_batches and not current.micro_batches and not data.returned:
                for _ in range(state.skipped_batches.count(state.step) * self._accumulate):
                    signals.fetching(data.next)
            return signals.fetching(data.next)
        except Exception:
            current.abandoned = not current.micro_batches
            if not signals.explain_failure():
                raise
        # The signal has killed the loader's workers. A step that was begun must still be finished.
        if not current.micro_batches:
            exit_if_signalled()
        current.abandoned = False
        data.restart()
        return signals.fetching(data.next)

    def give_back(self) -> None:
        """Have the next loop start with the unused batch, just as a resumed run would."""
        step = self._state.step
        count = self._returns[1] + 1 if self._returns[0] == step else 1
        if count <= _MOST_RETURNS:
            self.data.give_back(self._current.batch)
        else:
            self._log_line(
                f"The loop was left {count} times in step {step + 1}. Its batch is dropped."
            )
            count = 0
        self._returns = step, count
