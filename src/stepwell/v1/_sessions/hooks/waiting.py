from __future__ import annotations

import logging
import time

from stepwell._arguments import number
from stepwell.v1._sessions.hooks._timer import StepHook
from stepwell.v1._sessions.raw_session import RawSession
from stepwell.v1._sessions.run_hook import SessionRunContext

_POLL_SECONDS = 0.5
_REST_PER_POLL = 20  # since the servers make no step while they answer


class GlobalStepWaiterHook(StepHook):
    """Holds the first run back until others have brought the global step to `wait_until_step`."""

    def __init__(self, wait_until_step: int) -> None:
        self._wait_until_step = number("wait_until_step", wait_until_step)

    def begin(self) -> None:
        super().begin()
        self._worker_is_started = self._wait_until_step <= 0

    def before_run(self, run_context: SessionRunContext) -> None:
        if self._worker_is_started:
            return
        logging.getLogger("stepwell").info(
            "Waiting for global step %d before starting training.", self._wait_until_step
        )
        session = run_context.session
        while True:
            start = time.monotonic()
            if isinstance(session, RawSession) and session._connection is not None:
                session._connection.gather()  # the step, and the weights that go with it
            if self._step_in(session) >= self._wait_until_step:
                break
            time.sleep(max(_POLL_SECONDS, _REST_PER_POLL * (time.monotonic() - start)))
        self._worker_is_started = True
