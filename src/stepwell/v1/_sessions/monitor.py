"""Puts tf.train's creators and hooks into a `stepwell.Session`.

That session makes the steps, bounds the retries, catches the signals and closes in order. The
`Monitor` is its one hook, and stands for all of tf.train's: they ask for fetches, so they act
inside the step, where a fault of theirs is retried too.
"""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Mapping
from typing import Any, NoReturn

from stepwell.data._coordinator import Coordinator
from stepwell.errors import StepwellError
from stepwell.hook import Hook
from stepwell.session import Session
from stepwell.session._faults import RECOVERABLE
from stepwell.session._loop import Loop
from stepwell.session._roles import Role
from stepwell.v1._default_graph import default_graph
from stepwell.v1._global_step import get_global_step
from stepwell.v1._saving.saver import Saver
from stepwell.v1._sessions.coverage import Coverage
from stepwell.v1._sessions.hooks.checkpointing import CheckpointSaverHook
from stepwell.v1._sessions.raw_session import RawSession, close_after
from stepwell.v1._sessions.run_folder import locked
from stepwell.v1._sessions.run_hook import SessionRunArgs, SessionRunContext, SessionRunValues
from stepwell.v1.queue_runner import start_queue_runners

_log = logging.getLogger("stepwell")


class Monitor(Hook):
    def __init__(self, creator: Any, hooks: list[Any], grace: float, *, recovers: bool) -> None:
        self._creator, self._hooks, self._grace, self.recovers = creator, hooks, grace, recovers
        self._saving = [hook for hook in hooks if isinstance(hook, CheckpointSaverHook)]
        self._coverage: Coverage | None = None
        self.raw: Any = None  # None between a fault and the recovery, and once closed
        self.coord = Coordinator([])
        self.stop_requested = False
        self.error: BaseException | None = None  # that is closing the session

    def begin(self, session: Session) -> None:
        for folder in dict.fromkeys(os.path.realpath(h._checkpoint_dir) for h in self._saving):
            session._entered().enter_context(locked(folder))
        session.on_close(lambda: self.drop(self.error))
        for hook in self._hooks:
            hook.begin()

    def after_restore(self, session: Session) -> None:
        while True:
            try:
                self._create()
                break
            except RECOVERABLE as error:
                if not self.may_retry(session._loop, error):
                    raise
        self.after_step(session)
        if self._saving and not session._loop.signals._previous:
            session._loop.signals.install()

    def after_step(self, session: Session) -> None:
        """Retries are counted until the global step gets past the fault."""
        if (step := get_global_step()) is not None:
            session._loop.step = int(step)

    def end(self, session: Session) -> None:
        for hook in self._hooks if self.raw is not None else ():
            hook.end(self.raw)

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        """One run, with what the hooks add to it. Their fetches come after the caller's."""
        if self.stop_requested:
            raise StepwellError("Run called even after should_stop requested.")
        if (raw := self.raw) is None:
            raise StepwellError("The session is closed, or is being made anew after a fault.")
        coord = self.coord
        context = SessionRunContext(SessionRunArgs(fetches, feed_dict), raw)
        requests = [_request(hook, context) for hook in self._hooks]
        feeds = _merged(feed_dict, [each.feed_dict for each in requests if each.feed_dict])
        try:
            with self.watching():
                wanted = [fetches, *(each.fetches for each in requests)]
                result, *results = raw.run(
                    wanted, feed_dict=feeds, options=options, run_metadata=run_metadata
                )
        except Exception as error:
            if not isinstance(error, RECOVERABLE) and (cause := _recoverable_in(coord)):
                raise cause from error
            raise
        for hook, own in zip(self._hooks, results, strict=True):
            hook.after_run(context, SessionRunValues(own, options, run_metadata))
        self.stop_requested |= context.stop_requested
        return result

    def watching(self) -> contextlib.AbstractContextManager[object]:
        return self._coverage.watching() if self._coverage else contextlib.nullcontext()

    @property
    def half_made(self) -> bool:
        return self._coverage is None or self._coverage.half_made

    def may_retry(self, loop: Loop, error: Exception) -> bool:
        """If so, the raw session is closed, and a new one is due."""
        if not self.recovers:
            return False
        if loop.signals.received is not None:  # which has as a rule reached the servers too
            raise loop.signals.exit() from error
        if not loop.faults.may_retry(loop.step):
            error.add_note(f"Giving up after {loop.faults.count} faults in a row.")
            return False
        loop.tell(f"The session failed after step {loop.step} with {error!r}. Making a new one.")
        self.drop(error)
        loop.faults.pause()
        return True

    def save_now(self) -> int:
        step = 0
        for hook in self._saving:
            if (step := hook._step_in(self.raw)) != hook._timer.last_triggered_step():
                hook._save(self.raw, step)
        return step

    def drop(self, error: BaseException | None) -> None:
        """Stop the threads, close the raw session, and raise a thread's error."""
        raw, self.raw = self.raw, None
        if raw is None:
            return
        self.coord.request_stop()
        try:
            try:
                self.coord.join(stop_grace_period_secs=self._grace, ignore_live_threads=True)
            finally:
                close_after(raw, error)
        except RECOVERABLE as late:
            if not self.recovers:
                raise
            if late is not error:
                _log.warning("Closing the session failed with %r.", late)

    def _create(self) -> None:
        self.raw, self.coord = self._creator.create_session(), Coordinator([])
        self.stop_requested = False
        own = self.raw._saver if isinstance(self.raw, RawSession) else None
        for hook in self._saving:
            if hook._saver is None and hook._scaffold is None:
                hook._saver = own or default_graph().session_saver
        savers = [hook._get_saver() for hook in self._saving]
        if savers and all(isinstance(each, Saver) for each in savers):
            self._coverage = Coverage(savers)
        if default_graph().queue_runners.get("queue_runners"):
            start_queue_runners(self.raw, self.coord)
        for hook in self._hooks:
            hook.after_create_session(self.raw, self.coord)


class _MonitoredLoop(Loop):
    """Goes back and saves through the monitor, since a `Saver` keeps the checkpoints."""

    @property
    def _monitor(self) -> Monitor:
        monitor = self.hooks[0]
        assert isinstance(monitor, Monitor)
        return monitor

    def _recover(self, error: Exception) -> bool:
        self.batches = 0
        if not self._monitor.may_retry(self, error):
            return False
        self.announce_restore()
        return True

    def _save_and_exit(self) -> NoReturn:
        assert self.signals.received is not None
        try:
            self.tell(f"{self.signals.received.name}: saved step {self._monitor.save_now()}.")
        except RECOVERABLE as error:
            self.tell(f"{self.signals.received.name}: saving failed with {error!r}.")
        raise self.signals.exit()


class MonitoredEngine(Session):
    def __init__(self, monitor: Monitor) -> None:
        super().__init__(hooks=[monitor], progress=False)

    def _role(self, distributed: bool) -> Role:
        return Role(loop=_MonitoredLoop)


def _request(hook: Any, context: SessionRunContext) -> SessionRunArgs:
    request = hook.before_run(context)
    if request is not None and not isinstance(request, SessionRunArgs):
        raise TypeError(
            f"{type(hook).__name__}.before_run must return SessionRunArgs or None, got {request!r}"
        )
    return request or SessionRunArgs(None)


def _merged(own: Any, asked: list[Mapping[Any, Any]]) -> Any:
    if not asked:
        return own
    feeds: dict[Any, Any] = {}
    sources = [(each, "two hooks") for each in asked] + [(own or {}, "a SessionRunHook and user")]
    for feed, feeders in sources:
        if twice := [key for key in feed if key in feeds]:
            raise StepwellError(f"Same tensor is fed by {feeders}. Conflict(s): {twice}")
        feeds.update(feed)
    return feeds


def _recoverable_in(coord: Coordinator) -> Exception | None:
    try:
        coord.raise_requested_exception()
    except Exception as error:
        return error if isinstance(error, RECOVERABLE) else None
    return None
