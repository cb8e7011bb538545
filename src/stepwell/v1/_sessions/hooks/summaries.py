from __future__ import annotations

import logging
import os
from typing import Any

from stepwell.formats.protos.event import SessionLog
from stepwell.v1._file_writer import FileWriter
from stepwell.v1._sessions.hooks._timer import SecondOrStepTimer, StepHook
from stepwell.v1._sessions.hooks._writers import shared_writer
from stepwell.v1._sessions.run_hook import SessionRunArgs, SessionRunContext, SessionRunValues
from stepwell.v1._summaries import scalars

_log = logging.getLogger("stepwell")
_RATE = "global_step/sec"
_MOST_WARNINGS = 5


class _WritingHook(StepHook):
    """Writes to the writer that it is given, or else to the shared one of `output_dir`."""

    def __init__(
        self, output_dir: str | os.PathLike[str] | None, summary_writer: FileWriter | None
    ) -> None:
        self._output_dir = output_dir
        self._summary_writer = self._given_writer = summary_writer

    def begin(self) -> None:
        super().begin()
        if self._summary_writer is None and self._output_dir:
            self._summary_writer = shared_writer(self._output_dir)

    def end(self, session: Any) -> None:
        if self._summary_writer is not None:
            self._summary_writer.flush()
        self._summary_writer = self._given_writer


class StepCounterHook(_WritingHook):
    """Logs and records `global_step/sec`, every `every_n_steps` or `every_n_secs`."""

    def __init__(
        self,
        every_n_steps: int | None = 100,
        every_n_secs: float | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        summary_writer: FileWriter | None = None,
    ) -> None:
        if (every_n_steps is None) == (every_n_secs is None):
            raise ValueError(
                "exactly one of every_n_steps and every_n_secs should be provided. With "
                "every_n_secs, pass every_n_steps=None."
            )
        super().__init__(output_dir, summary_writer)
        self._timer = SecondOrStepTimer(every_n_secs, every_n_steps)
        self._expected_before: int | None = None
        self._warnings = 0

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if (step := self._due_step(self._timer, run_context.session)) is not None:
            seconds, steps = self._timer.update_last_triggered_step(step)
            if seconds and steps is not None:  # a coarse clock may not have moved
                self._log_and_record(steps, seconds, step)
        if self._expected_step == self._expected_before and self._warnings < _MOST_WARNINGS:
            self._warnings += 1
            _log.warning(
                "The global step stayed at %d during a run. If it should advance, pass it to "
                "minimize or apply_gradients.",
                self._expected_step - 1,
            )
        self._expected_before = self._expected_step

    def _log_and_record(self, elapsed_steps: int, elapsed_time: float, global_step: int) -> None:
        rate = elapsed_steps / elapsed_time
        if self._summary_writer is not None:
            self._summary_writer.add_summary(scalars({_RATE: rate}), global_step)
        _log.info("%s: %g", _RATE, rate)


class SummarySaverHook(_WritingHook):
    """Fetches and records summaries in the first run, and every `save_steps` or `save_secs`."""

    def __init__(
        self,
        save_steps: int | None = None,
        save_secs: float | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        summary_writer: FileWriter | None = None,
        scaffold: Any = None,
        summary_op: Any = None,
    ) -> None:
        if (scaffold is None) == (summary_op is None):
            raise ValueError("Exactly one of scaffold or summary_op must be provided.")
        super().__init__(output_dir, summary_writer)
        self._scaffold, self._summary_op = scaffold, summary_op
        self._timer = SecondOrStepTimer(save_secs, save_steps)

    def begin(self) -> None:
        super().begin()
        self._next_step: int | None = None

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs:
        fetches: dict[str, Any] = {"global_step": self._read_before_run()}
        self._due = self._next_step is None or self._timer.should_trigger_for_step(self._next_step)
        if self._due:
            fetches["summary"] = self._summary_ops()
        return SessionRunArgs(fetches)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if self._summary_writer is None:
            return
        step = self._expected_step
        if self._due:
            step = self._step_in(run_context.session)
            if self._next_step is None:
                self._summary_writer.add_session_log(SessionLog(status=SessionLog.START), step)
            self._timer.update_last_triggered_step(step)
            for summary in run_values.results["summary"]:
                self._summary_writer.add_summary(summary, step)
        self._next_step = step + 1

    def end(self, session: Any = None) -> None:
        super().end(session)

    def _summary_ops(self) -> list[Any]:
        ops = self._scaffold.summary_op if self._summary_op is None else self._summary_op
        if ops is None:
            return []
        return list(ops) if isinstance(ops, list | tuple) else [ops]
