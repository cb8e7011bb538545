"""Saves a run to its store, and restores it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from stepwell._rng import state as rng
from stepwell.checkpoint._store import Store
from stepwell.checkpoint._tree import check_savable
from stepwell.errors import CheckpointError
from stepwell.session._faults import PoisonedWeights, first_nan_weight
from stepwell.session._state import RunState, Tree

if TYPE_CHECKING:
    from stepwell.session._loop import Loop


class Keeper:
    def __init__(
        self,
        loop: Loop,
        state: RunState,
        store: Store,
        *,
        before_save: Callable[[], object],
        after_save: Callable[[int, Path], object],
    ) -> None:
        self._loop, self._state, self._store = loop, state, store
        self._before_save, self._after_save = before_save, after_save
        self.saving = False  # whether a save's outcome is yet to be collected
        self.saved_step: int | None = None  # of the newest checkpoint, on disk or on its way
        self.requested = False  # whether to save as soon as the step in progress ends

    def open(self) -> None:
        self._store.open()

    def close(self) -> None:
        self._store.close(wait=not self._loop.signals.impatient)

    def restore(self, *, announce: bool) -> bool:
        """Load the newest checkpoint, if the folder ever held one."""
        if (saved := self._store.load_newest()) is None:
            return False
        loop, part = self._loop, saved.state["session"]
        self._state.restore(saved.state, saved.path)
        loop.step = self.saved_step = saved.step
        loop.epoch, loop.epoch_before_step = part.get("epochs", (0, 0))
        loop.dropped = list(part.get("dropped", ()))
        loop.owed = [h for name, h in self._state.hooks.items() if name in part.get("owed", ())]
        loop.metrics.load_state_dict(part.get("metrics", {}))
        loop.loss_names = dict.fromkeys(part.get("losses", ()))
        if loop.feed is not None and part.get("data"):
            loop.feed.load_state_dict(part["data"])
        if (scaler := loop.session._precision.scaler) is not None and part.get("scaler"):
            scaler.load_state_dict(part["scaler"])
        if "generators" in part and loop.rank < getattr(
            saved, "ranks", 1
        ):  # a new rank keeps its own
            rng.restore(part["generators"])
        if announce:
            loop.tell(f"Resuming from {saved.path}")
        return True

    def check(self) -> None:
        """Find what cannot be saved now, not after hours of training."""
        check_savable(self._state.capture({}))

    def reserve(self) -> None:
        """Get the memory for a save's copy beforehand, which shortens the first pause."""
        self._store.reserve(self._state.capture({}))

    def roll_back(self) -> None:
        self.wait()
        if not self.restore(announce=False):
            raise CheckpointError(f"{self._loop.session.directory} has no checkpoint to go back to")

    def save(self, *, background: bool) -> None:
        loop = self._loop
        loop.review()
        self.wait()
        self.requested = False
        if loop.half_made:
            if self.saved_step != loop.step:
                loop.tell(f"Step {loop.step} is not saved, since the next one was left half made.")
            return
        own = None if loop.faults.policy == "ignore" else first_nan_weight(loop.session.models)
        if name := loop.objection_to_saving(own):
            raise PoisonedWeights(
                f"The parameter {name!r} holds NaN after step {loop.step}, which was not saved. "
                "An optimizer with skip_nonfinite=True does not apply such gradients."
            )
        with rng.preserved():  # saves by the clock must not change the bits
            self._before_save()
        loop.look()  # at what that has logged
        metrics = loop.metrics.logged_after(loop.step - 1)
        self._store.save(loop.step, self._capture(), metrics, background=True)
        self.saved_step, self.saving = loop.step, True
        if not background:
            self.wait()

    def save_now(self) -> None:
        """Have the last finished step on disk."""
        self.wait()
        if self.saved_step != self._loop.step:
            self.save(background=False)

    def poll(self) -> None:
        self._collect(self._store.poll)

    def wait(self) -> None:
        if self.saving:
            self._collect(self._store.wait)

    def _collect(self, outcome: Callable[[], tuple[int, Path] | None]) -> None:
        try:
            finished = outcome()
        except Exception:
            self.saving, self.saved_step = False, -1  # so that a later save is not thought needless
            raise
        if finished is not None:
            self.saving = False
            if self._loop.rank == 0:
                with rng.preserved():
                    self._after_save(*finished)

    def _capture(self) -> Tree:
        loop, feed, scaler = self._loop, self._loop.feed, self._loop.session._precision.scaler
        if feed is not None and loop.abandoned:
            data, generators = feed.marked_state()
        else:
            snapshot = (loop.abandoned and loop.marked_generators) or rng.capture()
            generators = rng.to_state(snapshot)
            data = {} if feed is None else feed.state_dict()
        metrics = loop.metrics.state_dict()
        return self._state.capture(
            {
                "epochs": (loop.epoch, loop.epoch_before_step),
                "dropped": [step for step in loop.dropped if step >= loop.step],
                "owed": [name for name, hook in self._state.hooks.items() if hook in loop.owed],
                "metrics": {name: each for name, each in metrics.items() if each[0] <= loop.step},
                "losses": [] if loop.abandoned else list(loop.loss_names),
                "data": data,
                "scaler": scaler and scaler.state_dict(),
                "generators": generators,
            }
        )
