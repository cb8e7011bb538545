"""Decides when a session saves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from stepwell._arguments import choice, flag, integer
from stepwell.checkpoint import _run
from stepwell.checkpoint._parts import Format, Writers
from stepwell.checkpoint._store import Store
from stepwell.hook import PeriodicHook, timer_of
from stepwell.session._hook_context import context_of
from stepwell.session.hooks._best_value import BestValue

if TYPE_CHECKING:
    from stepwell.hook import Session

_DEFAULT_SECONDS = 600


class Checkpointer(PeriodicHook):
    """Saves periodically (by default every 10 minutes), at each new best, and at the end.

    `before_save(session)` and `after_save(step, path)` are called in the training thread, the
    second once the checkpoint is safely on disk. `format` is by default that of the run in the
    folder, and stepwell's own for a new one. `flatten` is as in `stepwell.porting.load`.
    """

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        every_epochs: int | None = None,
        keep: int | None = 5,
        keep_every_hours: float | None = None,
        keep_best: str | None = None,
        best_is: Literal["min", "max"] = "min",
        best_count: int = 1,
        background: bool = True,
        format: Literal["stepwell", "tensorflow"] | None = None,
        flatten: Mapping[str, Sequence[int] | None] | None = None,
        before_save: Callable[[Session], object] | None = None,
        after_save: Callable[[int, Path], object] | None = None,
    ) -> None:
        if every_steps is None and every_seconds is None and every_epochs is None:
            every_seconds = _DEFAULT_SECONDS
        super().__init__(
            every_steps=every_steps, every_seconds=every_seconds, every_epochs=every_epochs
        )
        best_count = integer("best_count", best_count, at_least=1)
        if keep_best is None and best_count != 1:
            raise ValueError(f"best_count={best_count} needs keep_best, the metric to rank by")
        self._best = None if keep_best is None else BestValue(keep_best, best_is, count=best_count)
        self._retention: dict[str, Any] = dict(
            keep=keep,
            keep_every_hours=keep_every_hours,
            keep_best=keep_best,
            best_is=best_is,
            best_count=best_count,
        )
        self._background = flag("background", background)
        self._format = choice("format", format, ("stepwell", "tensorflow", None))
        if flatten is not None and format != "tensorflow":
            raise ValueError(f'flatten needs format="tensorflow", got format={format!r}')
        self._flatten = flatten
        self._before_save = before_save or (lambda _: None)
        self._after_save = after_save or (lambda *_: None)

    def begin(self, session: Session) -> None:
        if self._best is not None:
            self._best.reset()  # the hook may serve several sessions in turn

    def fire(self, session: Session) -> None:
        context_of(session).save(background=self._background)

    def after_restore(self, session: Session) -> None:
        self._first_step = True

    def after_step(self, session: Session) -> None:
        context, timer = context_of(session), timer_of(self)
        assert timer is not None
        checkpoints = context.checkpoints
        if checkpoints.saving:
            checkpoints.poll()
        is_best = self._best is not None and self._best.update(session)
        if is_best or context.save_requested or context.is_due(timer):
            self.fire(session)
            timer.restart(session.step)
        elif self._first_step:  # which has made the optimizers' slots
            checkpoints.reserve()
        self._first_step = False
        may_sleep = not checkpoints.saving and self._best is None and type(self) is Checkpointer
        context.sleep(self, *timer.next_due(session.step) if may_sleep else (0,))

    def end(self, session: Session) -> None:
        context = context_of(session)
        if (self._best is not None and self._best.update(session)) or context.save_requested:
            self.fire(session)
        context.save_now()
        if self._best is not None:
            self._best.warn_if_never_logged(session, "keep_best")

    def state_dict(self) -> dict[str, Any]:
        return {} if self._best is None else self._best.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._best is not None:
            self._best.load_state_dict(state)

    def _follows(self, names: Mapping[str, object]) -> bool:
        return self._best is not None and self._best.metric in names

    def _store_for(self, session: Session, folder: Path, ranks: int) -> Store:
        format: Format | None = None
        writers: Writers | None = None
        # Only a process that is alone may look: NFS would remember for a minute that the folder
        # was not found, after the chief has made it.
        is_found = self._format is None and ranks == 1 and _run.holds_tensorflows(folder)
        if self._format == "tensorflow" or is_found:
            from stepwell.porting._format import TensorFlowFormat

            format = TensorFlowFormat(session.models, session.optimizers, flatten=self._flatten)
        if ranks > 1:
            from stepwell.distributed._control_group import control_group
            from stepwell.distributed._saving.writers import RankWriters

            writers = RankWriters(control_group())
        return Store(folder, format=format, writers=writers, **self._retention)
