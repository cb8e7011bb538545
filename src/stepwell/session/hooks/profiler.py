"""Traces some of a session's steps."""

from __future__ import annotations

import contextlib
import os
import warnings
from typing import TYPE_CHECKING

import torch

from stepwell import _filesystem as fs
from stepwell._arguments import flag, integer
from stepwell._trace import Trace
from stepwell.errors import StepwellError
from stepwell.hook import Hook

if TYPE_CHECKING:
    from stepwell.hook import Session


class Profiler(Hook):
    """Traces a few steps with torch's profiler, for Perfetto or chrome://tracing.

    A trace is called `trace-<first>-<last>.json`. A run that ends among its steps leaves a shorter
    one.

    Args:
        first_step: The first step to trace.
        steps: How many steps a trace covers.
        every_steps: The interval at which to trace again. By default there is one trace.
        directory: Where to write. By default it is the session's folder.
        memory: Whether to record allocations too.

    Raises:
        StepwellError: On entering the session, if there is no folder to write to.

    Example:
        >>> hook = sw.hooks.Profiler(first_step=100, steps=5)
    """

    def __init__(
        self,
        *,
        first_step: int = 10,
        steps: int = 3,
        every_steps: int | None = None,
        directory: str | os.PathLike[str] | None = None,
        memory: bool = False,
    ) -> None:
        self._first = integer("first_step", first_step, at_least=1)
        self._steps = integer("steps", steps, at_least=1)
        self._every = None
        if every_steps is not None:
            self._every = integer("every_steps", every_steps, at_least=self._steps)
        self._directory = None if directory is None else fs.location("directory", directory)
        self._memory = flag("memory", memory)
        self._profile: Trace | None = None
        self._label = contextlib.ExitStack()
        self._from = self._to = 0

    def begin(self, session: Session) -> None:
        folder = self._directory or session.directory
        if folder is None:
            raise StepwellError(
                "Profiler has nowhere to write. Give the Session a folder, or the hook directory=."
            )
        fs.of(folder).ensure_folder(folder)
        self._folder = folder
        session.on_close(self._stop)

    def after_restore(self, session: Session) -> None:
        self._stop()

    def before_step(self, session: Session) -> None:
        step = session.step + 1
        if not 0 <= self._position(step) < self._steps:
            return
        if self._profile is None:
            warning = "Profiler leaves out steps, because another profiler is running."
            self._profile, self._from = Trace.start(memory=self._memory, if_busy=warning), step
            if self._profile is None:
                return
        self._to = step
        self._label.close()  # of a step that was abandoned
        self._label.enter_context(torch.profiler.record_function(f"step {step}"))

    def after_step(self, session: Session) -> None:
        if self._profile is not None:
            self._label.close()
            if self._position(session.step) == self._steps - 1:
                self._stop()

    def _position(self, step: int) -> int:
        since = step - self._first
        return since % self._every if self._every is not None and since > 0 else since

    def _stop(self) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        self._label.close()
        profile.stop()
        path = self._folder / f"trace-{self._from}-{self._to}.json"
        try:
            profile.write(path)
        except (OSError, RuntimeError) as error:
            warnings.warn(f"Profiler could not write {path}: {error}", RuntimeWarning, stacklevel=2)
