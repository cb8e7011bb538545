"""Runs the steps of a monitored session: its hooks, its recovery from faults, and its signals.

tf.train's hooks ask for fetches, so they act inside the step, where a fault of theirs is retried
too. A `Saver` keeps the checkpoints. So this shares only the retries and signals of a `Session`.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from stepwell import _filesystem as fs
from stepwell._logging import log_line
from stepwell.data._coordinator import Coordinator
from stepwell.errors import StepwellError
from stepwell.session._retries import RECOVERABLE, Retries
from stepwell.session._signals import Signals
from stepwell.v1._default_graph import default_graph
from stepwell.v1._global_step import get_global_step
from stepwell.v1._saving.saver import Saver
from stepwell.v1._sessions.coverage import Coverage
from stepwell.v1._sessions.hooks.checkpointing import CheckpointSaverHook
from stepwell.v1._sessions.raw_session import RawSession, close_after
from stepwell.v1._sessions.run_folder import locked
from stepwell.v1._sessions.run_hook import SessionRunArgs, SessionRunContext, SessionRunValues
from stepwell.v1.queue_runner import start_queue_runners

_T = TypeVar("_T")
_log = logging.getLogger("stepwell")


class Monitor:
    """Holds the raw session, and makes a new one after a recoverable fault."""

    def __init__(self, creator: Any, hooks: list[Any], grace: float, *, recovers: bool) -> None:
        self._creator, self._hooks, self._grace, self.recovers = creator, hooks, grace, recovers
        self._saving = [hook for hook in hooks if isinstance(hook, CheckpointSaverHook)]
        self._coverage: Coverage | None = None
        self.raw: Any = None  # None between a fault and the recovery, and once closed
        self.coord = Coordinator([])
        self.stop_requested = False
        self.signals = Signals()
        self.in_step = False
        self._retries, self._cleanup = Retries(), contextlib.ExitStack()
        self._step = 0  # the global step; without one, the number of runs
        self._step_failed = False

    def open(self) -> None:
        """Lock the hooks' folders, begin the hooks, and make the first raw session."""
        self._cleanup.callback(self.signals.uninstall)
        try:
            claims: dict[str, fs.Claim] = {}
            for saving in self._saving:
                if (folder := fs.canonical(saving._checkpoint_dir)) not in claims:
                    claims[folder] = self._cleanup.enter_context(locked(saving._checkpoint_dir))
                saving._claim = claims[folder]
                self._cleanup.callback(setattr, saving, "_claim", None)
            for hook in self._hooks:
                hook.begin()
            self.connect()
            if self._saving:
                self.signals.install()
        except BaseException:
            self._release(None)
            raise

    def close(self, error: BaseException | None) -> None:
        """End the hooks, unless `error` is closing the session, and let go of all."""
        try:
            if error is None:
                self.exit_if_signalled()
                for hook in self._hooks if self.raw is not None else ():
                    hook.end(self.raw)
            # A signal may have killed the workers of the program's own loader.
            if error is None or (isinstance(error, Exception) and not self._step_failed):
                self.exit_if_signalled()
        finally:
            self._release(error)
        if error is None and self.signals.received is not None:  # it came while closing
            raise self.signals.exit()

    def connect(self) -> None:
        """Make a raw session, trying again after each recoverable fault."""
        while True:
            try:
                self._create()
                break
            except RECOVERABLE as error:
                if not self._may_retry(error):
                    raise
        self._read_step()

    def step(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call `function`, and again on a new raw session after each recoverable fault."""
        while True:
            self.in_step = self._step_failed = True
            try:
                with _blaming_threads(self.coord):
                    result = function(*args)
                break
            except RECOVERABLE as error:
                self.in_step = False
                if not self.recover(error):
                    raise
            finally:
                self.in_step = False
        self._step, self._step_failed = self._step + 1, False
        self._retries.note_progress(self._step)
        self._read_step()
        self.exit_if_signalled()
        return result

    def recover(self, error: Exception) -> bool:
        """Replace the raw session after a fault, unless there have been too many."""
        if may_retry := self._may_retry(error):
            self.connect()
        return may_retry

    def exit_if_signalled(self) -> None:
        """After a signal, have the hooks save, and raise `SystemExit`."""
        if (received := self.signals.received) is None:
            return
        try:
            log_line(f"{received.name}: saved step {self._save_now()}.")
        except RECOVERABLE as error:
            log_line(f"{received.name}: saving failed with {error!r}.")
        raise self.signals.exit()

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        """One run, with what the hooks add to it. Their fetches come after the caller's."""
        if self.stop_requested:
            raise StepwellError("Run called even after should_stop requested.")
        if (raw := self.raw) is None:
            raise StepwellError("The session is closed, or is being made anew after a fault.")
        context = SessionRunContext(SessionRunArgs(fetches, feed_dict), raw)
        with _blaming_threads(self.coord):
            requests = [_request(hook, context) for hook in self._hooks]
            feeds = _merged(feed_dict, [each.feed_dict for each in requests if each.feed_dict])
            with self.watching():
                wanted = [fetches, *(each.fetches for each in requests)]
                result, *results = raw.run(
                    wanted, feed_dict=feeds, options=options, run_metadata=run_metadata
                )
            for hook, own in zip(self._hooks, results, strict=True):
                hook.after_run(context, SessionRunValues(own, options, run_metadata))
        self.stop_requested |= context.stop_requested
        return result

    def watching(self) -> contextlib.AbstractContextManager[object]:
        return self._coverage.watching() if self._coverage else contextlib.nullcontext()

    @property
    def unsafe_to_save(self) -> bool:
        """Whether the last run may have changed some of the saved variables and not others."""
        return self._coverage is None or self._coverage.unsafe_to_save

    def _may_retry(self, error: Exception) -> bool:
        """Whether a new raw session is due after this fault. If so, the old one is closed."""
        if not self.recovers:
            return False
        if self.signals.received is not None:  # which has as a rule reached the servers too
            raise self.signals.exit() from error
        if not self._retries.may_retry(self._step):
            error.add_note(f"Giving up after {self._retries.count} faults in a row.")
            return False
        log_line(f"The session failed after step {self._step} with {error!r}. Making a new one.")
        self._drop(error)
        self._retries.pause()
        return True

    def _save_now(self) -> int:
        step = 0
        for hook in self._saving:
            if (step := hook._step_in(self.raw)) != hook._timer.last_triggered_step():
                hook._save(self.raw, step)
        return step

    def _drop(self, error: BaseException | None) -> None:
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

    def _release(self, error: BaseException | None) -> None:
        self._cleanup.callback(self._drop, error)
        # Told of no error, the stack would cut the one being handled out of a later one's chain.
        self._cleanup.__exit__(*sys.exc_info())

    def _read_step(self) -> None:
        """Retries are counted until the global step gets past the fault."""
        if (step := get_global_step()) is not None:
            self._step = int(step)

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
        with _blaming_threads(self.coord):
            for hook in self._hooks:
                hook.after_create_session(self.raw, self.coord)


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


@contextlib.contextmanager
def _blaming_threads(coord: Coordinator) -> Iterator[None]:
    """A thread's recoverable fault closes the queues. Raise it in the place of what that causes."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, (*RECOVERABLE, StopIteration)) and (
            cause := _recoverable_in(coord)
        ):
            raise cause from error
        raise


def _recoverable_in(coord: Coordinator) -> Exception | None:
    try:
        coord.raise_requested_exception()
    except Exception as error:
        return error if isinstance(error, RECOVERABLE) else None
    return None
