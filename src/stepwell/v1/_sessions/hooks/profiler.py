from __future__ import annotations

import logging
import os
from typing import Any

from stepwell import _filesystem as fs
from stepwell._arguments import flag
from stepwell._trace import Trace
from stepwell.v1._sessions.hooks._timer import SecondOrStepTimer, StepHook
from stepwell.v1._sessions.raw_session import RawSession
from stepwell.v1._sessions.run_hook import SessionRunArgs, SessionRunContext, SessionRunValues


class ProfilerHook(StepHook):
    """Traces one run every `save_steps` or `save_secs`, to `timeline-<step>.json`.

    The trace opens in chrome://tracing or Perfetto. `show_dataflow` has no effect.
    """

    def __init__(
        self,
        save_steps: int | None = None,
        save_secs: float | None = None,
        output_dir: str | os.PathLike[str] = "",
        show_dataflow: bool = True,
        show_memory: bool = False,
    ) -> None:
        self._timer = SecondOrStepTimer(save_secs, save_steps)
        self._folder = fs.location("output_dir", output_dir or ".")
        self._show_memory = flag("show_memory", show_memory)
        self._profile: Trace | None = None

    def begin(self) -> None:
        super().begin()
        fs.of(self._folder).ensure_folder(self._folder)
        self._next_step: int | None = None

    def after_create_session(self, session: Any, coord: Any) -> None:
        if isinstance(session, RawSession):  # since `end` is not called after an error
            session._cleanup.callback(self._stop)

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs:
        self._stop()  # that of a run that raised
        upcoming = self._next_step
        self._due = upcoming is not None and self._timer.should_trigger_for_step(upcoming)
        if self._due:
            warning = "ProfilerHook leaves out a step, because another profiler is running."
            self._profile = Trace.start(memory=self._show_memory, if_busy=warning)
        return SessionRunArgs({"global_step": self._read_before_run()})

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        profile, step = self._stop(), self._expected_step
        if self._next_step is None:
            self._timer.update_last_triggered_step(step - 1)
        elif self._due:
            step = self._step_in(run_context.session)
            self._timer.update_last_triggered_step(step)
        self._next_step = step + 1
        if profile is not None:
            path = self._folder / f"timeline-{step}.json"
            logging.getLogger("stepwell").info("Saving timeline for %d into '%s'.", step, path)
            profile.write(path)

    def end(self, session: Any) -> None:
        self._stop()

    def _stop(self) -> Trace | None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
        return profile
