"""Where a run goes back to: its checkpoints, or nowhere."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from stepwell._filesystem import Location, OutageError
from stepwell._rng import state as rng
from stepwell.checkpoint._store import Store
from stepwell.errors import CheckpointError
from stepwell.session._frozen import FrozenParameters
from stepwell.session._loop_state import LoopState
from stepwell.session._state import RunState


class Recovery:
    """The interface that the loop saves and restores through. As it stands, it keeps nothing."""

    saves = False  # whether `save` may be called
    saving = False  # whether a save's outcome is yet to be collected
    saved_step: int | None = None  # of the newest checkpoint, on disk or on its way
    saved_finish: str | None = None  # that checkpoint's reason why the run is finished

    def open(self) -> None:
        """Become the folder's one writer."""

    def close(self, *, wait: bool) -> None:
        """Let go of the folder. With `wait`, the save that is under way ends first."""

    def restore(self) -> Location | None:
        """Load the newest checkpoint and return its path, if the folder ever held one."""
        return None

    def rollback(self) -> None:
        """Load the newest checkpoint in mid-run."""

    def is_outdated(self) -> bool:
        """Whether the program has changed flags or settings since they were restored."""
        return False

    def after_init(self) -> None:
        """The run starts afresh, and `init` has been called."""

    def check(self) -> None:
        """Find what cannot be saved now, not after hours of training."""

    def reserve(self) -> None:
        """Get the memory for a save's copy beforehand, which shortens the first pause."""

    def before_save(self) -> None:
        """Tell the program's listener that a save is coming."""

    def save(self, *, in_loop: bool) -> None:
        """Copy the state, and write it in the background. `in_loop` is False after the loop."""

    def insist(self) -> None:
        """No later save can take the place of the last, so `wait` must wait out an outage."""

    def poll(self) -> None:
        """Collect the last save's outcome, if it has one by now."""

    def wait(self) -> None:
        """Wait for the last save, and raise its failure. One that meets an outage is given up."""

    def wait_unless_delayed(self) -> None:
        """The same, but a save that meets an outage goes on in the background."""

    def wait_patiently(self) -> None:
        """The same for a save that nothing can replace: an outage is waited out, or raised."""


class NoRecovery(Recovery):
    """For a run without a folder, and for a worker whose chief saves for it."""


class CheckpointManager(Recovery):
    """Saves a run's state to its store, and restores it."""

    saves = True

    def __init__(
        self,
        store: Store,
        run_state: RunState,
        loop_state: LoopState,
        *,
        before_save: Callable[[], object],
        after_save: Callable[[int, Any], object],
        frozen: FrozenParameters,
    ) -> None:
        self._frozen = frozen
        self.store, self._run_state, self._loop_state = store, run_state, loop_state
        self._before_save, self._after_save = before_save, after_save
        self._restored_settings: object = None
        self._insists = False

    def open(self) -> None:
        self.store.open()

    def close(self, *, wait: bool) -> None:
        self.store.close(wait=wait)

    def restore(self) -> Location | None:
        saved = self.store.load_newest()
        self._frozen.before_restore(None if saved is None else saved.state)
        if saved is None:
            return None
        self._run_state.restore(saved.state, saved.path, step=saved.step, saved_ranks=saved.ranks)
        self._loop_state.restore(saved.state["session"], saved.step, saved.ranks)
        self.saved_step, self.saved_finish = saved.step, self._loop_state.state.finish_reason
        self._restored_settings = self._run_state.settings()
        return saved.path

    def rollback(self) -> None:
        self.wait()
        if self.restore() is None:
            raise CheckpointError(f"{self.store.directory} has no checkpoint to go back to")

    def is_outdated(self) -> bool:
        return self._restored_settings not in (None, self._run_state.settings())

    def after_init(self) -> None:
        self._run_state.after_init()

    def check(self) -> None:
        self._frozen.check(tree := self._run_state.capture({}))
        self._run_state.check_schedulers(tree, None)

    def reserve(self) -> None:
        self.store.reserve(self._frozen.outline(self._run_state.capture({})))

    def before_save(self) -> None:
        with rng.preserved():  # saves by the clock must not change the bits
            self._before_save()

    def save(self, *, in_loop: bool) -> None:
        step, logged = self._loop_state.state.step, self._loop_state.state.metrics
        self._run_state.prepare_save(in_loop=in_loop)
        state = self._frozen.to_save(self._run_state.capture(self._loop_state.capture()))
        self._run_state.check_schedulers(state, step)
        metrics = logged.logged_after(step - 1)
        provisional = sorted(metrics.keys() & logged.provisional.keys())
        self.store.save(step, state, metrics, provisional=provisional, background=True)
        self.saved_step, self.saved_finish = step, self._loop_state.state.finish_reason
        self.saving, self._insists = True, False

    def insist(self) -> None:
        self._insists = True

    def poll(self) -> None:
        self._collect_or_go_on(self.store.poll)

    def wait(self) -> None:
        self._collect_or_go_on(self.store.wait if self._insists else self.store.settle)

    def wait_unless_delayed(self) -> None:
        self._collect_or_go_on(self.store.wait_unless_delayed)

    def wait_patiently(self) -> None:
        if self.saving:
            self._collect(self.store.wait)

    def _collect_or_go_on(self, outcome: Callable[[], tuple[int, Location] | None]) -> None:
        step = self.saved_step
        try:
            if self.saving:
                self._collect(outcome)
        except OutageError as error:
            message = f"Step {step} was not saved, and the next save takes its place. {error}"
            warnings.warn(message, stacklevel=2)

    def _collect(self, outcome: Callable[[], tuple[int, Location] | None]) -> None:
        try:
            finished = outcome()
        except Exception:
            self.saving, self.saved_step = False, -1  # so that a later save is not thought needless
            raise
        if finished is not None:
            self.saving = False
            with rng.preserved():
                self._after_save(*finished)
