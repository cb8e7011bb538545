from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from stepwell._arguments import choice, flag
from stepwell.checkpoint import _run
from stepwell.checkpoint._store import Store
from stepwell.hook import PeriodicHook
from stepwell.session._keeper import Keeper
from stepwell.session.hooks._watching import Best

if TYPE_CHECKING:
    from stepwell.session import Session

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
        self._best = None if keep_best is None else Best(keep_best, best_is)
        self._retention: dict[str, Any] = dict(
            keep=keep, keep_every_hours=keep_every_hours, keep_best=keep_best, best_is=best_is
        )
        self._background = flag("background", background)
        self._format = choice("format", format, ("stepwell", "tensorflow", None))
        if flatten is not None and format != "tensorflow":
            raise ValueError(f'flatten needs format="tensorflow", got format={format!r}')
        self._flatten = flatten
        self._before_save = before_save or (lambda _: None)
        self._after_save = after_save or (lambda *_: None)

    def begin(self, session: Session) -> None:
        assert session._loop.keeper is not None
        self._keeper: Keeper = session._loop.keeper  # the hook may serve several sessions in turn
        if self._best is not None:
            self._best.reset()

    def fire(self, session: Session) -> None:
        self._keeper.save(background=self._background)

    def after_restore(self, session: Session) -> None:
        super().after_restore(session)
        self._first_step = True

    def after_step(self, session: Session) -> None:
        keeper = self._keeper
        if keeper.saving:
            keeper.poll()
        is_best = self._best is not None and self._best.update(session)
        if is_best or keeper.requested or self._is_due(session):
            self._fire(session)
        elif self._first_step:  # which has made the optimizers' slots
            keeper.reserve()
        self._first_step, self._wake_step = False, 0
        if not keeper.saving and self._best is None and type(self) is Checkpointer:
            self._doze(session.step)

    def end(self, session: Session) -> None:
        session._loop.owed = []  # what another hook's `end` has logged is seen to here
        if (self._best is not None and self._best.update(session)) or self._keeper.requested:
            self._fire(session)
        self._keeper.save_now()
        if self._best is not None:
            self._best.warn_if_never_logged(session, "keep_best")

    def state_dict(self) -> dict[str, Any]:
        return {} if self._best is None else self._best.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._best is not None:
            self._best.load_state_dict(state)

    def _follows(self, names: Mapping[str, object]) -> bool:
        return self._best is not None and self._best.metric in names

    def _keeper_for(self, session: Session) -> Keeper:
        assert session.directory is not None
        self._keeper = session._loop.keeper_kind()(
            session._loop,
            session._state,
            self._store_for(session, session.directory),
            before_save=lambda: self._before_save(session),
            after_save=self._after_save,
        )
        return self._keeper

    def _store_for(self, session: Session, folder: Path) -> Store:
        found = any(folder.glob("model.ckpt-*.*")) or (folder / "checkpoint").is_file()
        foreign = self._format == "tensorflow" or (
            not self._format and found and not _run.entries(folder)
        )
        if session._loop.ranks > 1:
            from stepwell.distributed._control_group import team
            from stepwell.distributed._saving.store import store_for

            return store_for(folder, team(), in_tensorflows_format=foreign, **self._retention)
        if foreign:
            from stepwell.porting._store import TensorFlowStore

            parts = session.models, session.optimizers
            return TensorFlowStore(folder, *parts, flatten=self._flatten, **self._retention)
        return Store(folder, **self._retention)
