"""Decides when a session saves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from stepwell._arguments import choice, flag, integer
from stepwell._filesystem import Location
from stepwell.checkpoint import _run
from stepwell.checkpoint._parts import Format, Writers
from stepwell.checkpoint._store import Store
from stepwell.errors import CheckpointError
from stepwell.hook import PeriodicHook, timer_of
from stepwell.session._hook_context import context_of
from stepwell.session.hooks._best_value import BestValue

if TYPE_CHECKING:
    from stepwell.hook import Session

_DEFAULT_SECONDS = 600
_NOT_FOR_TENSORFLOW = (
    'frozen="omit" needs stepwell\'s format, since TensorFlow restores every weight.'
)


class Checkpointer(PeriodicHook):
    """Saves periodically (by default every 10 minutes), at each new best, and at the end.

    Args:
        every_steps: Save at each multiple of this many steps.
        every_seconds: Save when this long has passed since the last save.
        every_epochs: Save at the end of each multiple of this many epochs.
        keep: How many of the newest checkpoints stay. None keeps all.
        keep_every_hours: Also keep one checkpoint for each such period.
        keep_best: A metric. Save whenever it has a new best value, and keep that checkpoint.
        best_is: Whether the best value is the "min" or the "max".
        best_count: How many of the best checkpoints stay.
        background: Whether training goes on while a checkpoint is written.
        frozen: With "omit", a parameter that has never been trainable, and still has the bytes
            that it had on entering the session, is recorded by its checksum alone. Resuming on
            other values is an error. With "save", all are stored.
        format: "stepwell" or "tensorflow". By default it is that of the run in the folder, and
            stepwell's own for a new one.
        flatten: For TensorFlow's format, as in `stepwell.porting.load`.
        before_save: Called with the session, in the training thread, before each save.
        after_save: Called with the step and the path, in the training thread, once the checkpoint
            is safely stored, and before it can be pruned.

    Raises:
        ValueError: Two options do not go together.

    Example:
        >>> saver = sw.hooks.Checkpointer(every_steps=500, keep_best="eval/loss", frozen="omit")
    """

    _frozen = "save"  # for one that an earlier release pickled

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
        frozen: Literal["save", "omit"] = "save",
        format: Literal["stepwell", "tensorflow"] | None = None,
        flatten: Mapping[str, Sequence[int] | None] | None = None,
        before_save: Callable[[Session], object] | None = None,
        after_save: Callable[[int, Any], object] | None = None,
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
        self._frozen = choice("frozen", frozen, ("save", "omit"))
        if (frozen, format) == ("omit", "tensorflow"):
            raise ValueError(_NOT_FOR_TENSORFLOW)
        self._flatten = flatten
        self._before_save = before_save or (lambda _: None)
        self._after_save = after_save or (lambda *_: None)

    def begin(self, session: Session) -> None:
        if self._best is not None:
            self._best.reset()  # the hook may serve several sessions in turn

    def fire(self, session: Session) -> None:
        context = context_of(session)
        context.save(background=True)
        if not self._background:
            context.checkpoints.wait_unless_delayed()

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
            if is_best:
                checkpoints.insist()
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

    def _store_for(self, session: Session, folder: Location, ranks: int) -> Store:
        format: Format | None = None
        writers: Writers | None = None
        # Only a process that is alone may look: NFS would remember for a minute that the folder
        # was not found, after the chief has made it.
        is_found = self._format is None and ranks == 1 and _run.holds_tensorflows(folder)
        if self._format == "tensorflow" or is_found:
            if self._frozen == "omit":
                raise CheckpointError(
                    f"{folder} holds a run of TensorFlow's. {_NOT_FOR_TENSORFLOW}"
                )
            from stepwell.porting._format import TensorFlowFormat

            format = TensorFlowFormat(session.models, session.optimizers, flatten=self._flatten)
        if ranks > 1:
            from stepwell.distributed._control_group import control_group
            from stepwell.distributed._saving.writers import RankWriters

            writers = RankWriters(control_group())
        return Store(folder, format=format, writers=writers, **self._retention)
