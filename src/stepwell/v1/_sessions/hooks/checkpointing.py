from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from typing import Any

from stepwell import _filesystem as fs
from stepwell._arguments import PathLike, as_text
from stepwell.formats.protos.event import SessionLog
from stepwell.v1._file_writer import FileWriter
from stepwell.v1._saving.gathering import gather
from stepwell.v1._saving.graph_export import write_graph
from stepwell.v1._saving.saver import Saver
from stepwell.v1._sessions.hooks._timer import SecondOrStepTimer, StepHook
from stepwell.v1._sessions.hooks._writers import shared_writer
from stepwell.v1._sessions.run_folder import saving_under
from stepwell.v1._sessions.run_hook import SessionRunContext, SessionRunValues

_log = logging.getLogger("stepwell")


class CheckpointSaverListener:
    """Is told of each save by a `CheckpointSaverHook`. Override any of the four methods."""

    def begin(self) -> None:
        """Called before the session is made."""

    def before_save(self, session: Any, global_step_value: int) -> None:
        """Called before a checkpoint is written."""

    def after_save(self, session: Any, global_step_value: int) -> bool | None:
        """Called once the checkpoint is on disk. Return True to stop training."""
        return None

    def end(self, session: Any, global_step_value: int) -> None:
        """Called as the session closes, after the last save."""


class CheckpointSaverHook(StepHook):
    """Saves when the session is made, every `save_secs` or `save_steps`, and at the end.

    It uses `saver`, or `scaffold`'s, or else the session's.
    """

    _claim: fs.Claim | None = None  # on the folder, while a monitored session holds it

    def __init__(
        self,
        checkpoint_dir: PathLike,
        save_secs: float | None = None,
        save_steps: int | None = None,
        saver: Saver | None = None,
        checkpoint_basename: str = "model.ckpt",
        scaffold: Any = None,
        listeners: Iterable[CheckpointSaverListener] | None = None,
    ) -> None:
        if saver is not None and scaffold is not None:
            raise ValueError("You cannot provide both saver and scaffold.")
        self._checkpoint_dir = as_text("checkpoint_dir", checkpoint_dir)
        self._save_path = os.path.join(self._checkpoint_dir, checkpoint_basename)
        self._saver, self._scaffold = saver, scaffold
        self._timer = SecondOrStepTimer(save_secs, save_steps)
        self._listeners = list(listeners or [])
        self._summary_writer: FileWriter | None = None

    def begin(self) -> None:
        super().begin()
        self._summary_writer = shared_writer(self._checkpoint_dir)
        for listener in self._listeners:
            listener.begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        if (meta := getattr(self._get_saver(), "_meta", None)) is not None:  # it was imported
            write_graph(meta.graph_def, self._checkpoint_dir, "graph.pbtxt")
            if self._summary_writer is not None:
                self._summary_writer.add_graph(meta.graph_def)
        step = self._step_in(session)
        self._save(session, step)
        self._timer.update_last_triggered_step(step)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if (step := self._due_step(self._timer, run_context.session)) is not None:
            self._timer.update_last_triggered_step(step)
            if self._save(run_context.session, step):
                run_context.request_stop()

    def end(self, session: Any) -> None:
        step = self._step_in(session)
        if step != self._timer.last_triggered_step():
            self._save(session, step)
        for listener in self._listeners:
            listener.end(session, step)
        self._summary_writer = None

    def _save(self, session: Any, step: int) -> bool:
        """Returns whether a listener wants training to stop."""
        saver = self._get_saver()
        _log.info("Saving checkpoints for %d into %s.", step, self._save_path)
        for listener in self._listeners:
            listener.before_save(session, step)
        if not isinstance(saver, Saver):  # which gathers for itself
            gather(session)
        with saving_under(self._claim):
            saver.save(session, self._save_path, global_step=step)
        if self._summary_writer is not None:
            note = SessionLog(status=SessionLog.CHECKPOINT, checkpoint_path=self._save_path)
            self._summary_writer.add_session_log(note, step)
        stoppers = [each for each in self._listeners if each.after_save(session, step)]
        for listener in stoppers:
            _log.info("%r asked for training to stop.", listener)
        return bool(stoppers)

    def _get_saver(self) -> Saver:
        saver = self._saver or getattr(self._scaffold, "saver", None)
        if saver is None:
            raise RuntimeError(
                "CheckpointSaverHook has nothing to save with. Give it saver=Saver(model), or give "
                "the session a Scaffold that has one."
            )
        return saver
