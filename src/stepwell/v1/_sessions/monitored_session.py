"""tf.train's monitored sessions."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, Self, TypeVar

from stepwell._arguments import PathLike, number
from stepwell.errors import OutOfRangeError, StepwellError
from stepwell.hook import Hook
from stepwell.session._retries import RECOVERABLE
from stepwell.v1._queues.ops import Op
from stepwell.v1._sessions.hooks.checkpointing import CheckpointSaverHook
from stepwell.v1._sessions.hooks.summaries import StepCounterHook, SummarySaverHook
from stepwell.v1._sessions.monitor import Monitor
from stepwell.v1._sessions.run_hook import SessionRunHook
from stepwell.v1._sessions.scaffold import Scaffold, unnamed_variables
from stepwell.v1._sessions.session_manager import (
    ChiefSessionCreator,
    SessionCreator,
    WorkerSessionCreator,
)

_T = TypeVar("_T")
_MOMENTS = ("begin", "after_create_session", "before_run", "after_run", "end")


class _Default:
    def __repr__(self) -> str:
        return "USE_DEFAULT"


USE_DEFAULT: Any = _Default()


class _MonitoredSession:
    class StepContext:
        """What `run_step_fn` gives its function."""

        def __init__(self, session: Any, run_with_hooks_fn: Callable[..., Any]) -> None:
            self._session, self._run = session, run_with_hooks_fn

        @property
        def session(self) -> Any:
            """A session whose `run` calls no hooks."""
            return self._session

        def run_with_hooks(self, *args: Any, **kwargs: Any) -> Any:
            return self._run(*args, **kwargs)

        def request_stop(self) -> NoReturn:
            """Leave the session's `with` block, by raising `StopIteration`."""
            raise StopIteration("step_fn has requested the iterations to stop.")

    def __init__(self, creator: Any, hooks: Any, grace: float, *, recovers: bool) -> None:
        if not hasattr(creator, "create_session"):
            raise TypeError(f"session_creator must be a SessionCreator, got {creator!r}")
        grace = number("stop_grace_period_secs", grace, at_least=0, finite=False)
        self._monitor = Monitor(creator, _checked("hooks", hooks), grace, recovers=recovers)
        self._owner, self._closed = threading.current_thread(), False
        self._monitor.open()

    @property
    def graph(self) -> Any:
        """The default graph's registry, or None once the session is closed."""
        return None if self._monitor.raw is None else self._monitor.raw.graph

    def run(
        self,
        fetches: Any,
        feed_dict: Mapping[Op, Any] | None = None,
        options: object = None,
        run_metadata: object = None,
    ) -> Any:
        """The values of `fetches`, evaluated in one run with those of the hooks."""
        return self._step(self._monitor.run, fetches, feed_dict, options, run_metadata)

    def run_step_fn(self, step_fn: Callable[[StepContext], _T]) -> _T:
        """Call `step_fn(step_context)`. After a recovery the whole function is called again."""
        if (names := list(inspect.signature(step_fn).parameters)) != ["step_context"]:
            raise ValueError(f"step_fn must have the one argument `step_context`, got {names}")
        monitor = self._monitor

        def step() -> _T:
            with monitor.watching():
                return step_fn(self.StepContext(monitor.raw, monitor.run))

        return self._step(step)

    def should_stop(self) -> bool:
        """Whether a hook or a thread has asked for a stop, or the session is closed."""
        monitor = self._monitor
        if monitor.raw is None:
            return True
        if self._is_between_steps():
            monitor.exit_if_signalled()
        elif monitor.signals.received is not None and threading.current_thread() is not self._owner:
            return True
        try:
            monitor.coord.raise_requested_exception()
        except Exception as error:
            if not monitor.recovers:
                raise
            if not (isinstance(error, RECOVERABLE) and self._is_between_steps()):
                return True  # and closing raises it
            if not monitor.recover(error):
                raise
        return monitor.stop_requested or monitor.coord.should_stop()

    def close(self) -> None:
        """End the hooks, stop the threads, and raise the first error that a thread had."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, *_: object) -> bool:
        """The end of the input is a clean stop."""
        if isinstance(error, OutOfRangeError | StopIteration):
            error = None
        if error is None or not self._closed:
            self._close(error)
        return error is None

    def _is_between_steps(self) -> bool:
        return threading.current_thread() is self._owner and not self._monitor.in_step

    def _step(self, function: Callable[..., _T], *args: Any) -> _T:
        if self._closed:
            raise StepwellError("Attempted to use a closed Session.")
        if not self._is_between_steps():  # only the owner's steps are retried, or ended by signals
            return function(*args)
        if self._monitor.raw is None:  # the last recovery failed
            self._monitor.connect()
        self._monitor.exit_if_signalled()
        try:
            return self._monitor.step(function, *args)
        except Exception:
            if not self._monitor.unsafe_to_save:  # a signal may have killed a loader's workers
                self._monitor.exit_if_signalled()
            raise

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            raise StepwellError("Session is already closed.")
        self._closed = True
        self._monitor.close(error)


class MonitoredSession(_MonitoredSession):
    """A session with hooks and queue runners, which is made anew after a recoverable fault.

    Those are `RecoverableError`, `ConnectionError` and `TimeoutError`. The call is then repeated.
    """

    def __init__(
        self,
        session_creator: SessionCreator | None = None,
        hooks: Iterable[SessionRunHook] | None = None,
        stop_grace_period_secs: float = 120,
    ) -> None:
        creator = ChiefSessionCreator() if session_creator is None else session_creator
        super().__init__(creator, hooks, stop_grace_period_secs, recovers=True)


class SingularMonitoredSession(_MonitoredSession):
    """A chief's monitored session that does not recover, and whose raw session may be used."""

    def __init__(
        self,
        hooks: Iterable[SessionRunHook] | None = None,
        scaffold: Scaffold | None = None,
        master: str = "",
        config: object = None,
        checkpoint_dir: PathLike | None = None,
        stop_grace_period_secs: float = 120,
        checkpoint_filename_with_path: PathLike | None = None,
    ) -> None:
        creator = ChiefSessionCreator(
            scaffold, master, config, checkpoint_dir, checkpoint_filename_with_path
        )
        super().__init__(creator, hooks, stop_grace_period_secs, recovers=False)

    def raw_session(self) -> Any:
        """A session whose `run` calls no hooks; None once this one is closed."""
        return self._monitor.raw


def MonitoredTrainingSession(
    master: str = "",
    is_chief: bool = True,
    checkpoint_dir: PathLike | None = None,
    scaffold: Scaffold | None = None,
    hooks: Iterable[SessionRunHook] | None = None,
    chief_only_hooks: Iterable[SessionRunHook] | None = None,
    save_checkpoint_secs: float | None = USE_DEFAULT,
    save_summaries_steps: int | None = USE_DEFAULT,
    save_summaries_secs: float | None = USE_DEFAULT,
    config: object = None,
    stop_grace_period_secs: float = 120,
    log_step_count_steps: int | None = 100,
    max_wait_secs: float | None = 7200,
    save_checkpoint_steps: int | None = USE_DEFAULT,
    summary_dir: PathLike | None = None,
) -> MonitoredSession:
    """A session for training. The chief restores, saves and writes summaries; others wait for it.

    By default a checkpoint is saved every 600 seconds, and summaries every 100 steps. With
    `checkpoint_dir` or parameter servers, name the variables: `scaffold=Scaffold(saver=model)`.
    """
    scaffold, own = Scaffold() if scaffold is None else scaffold, _checked("hooks", hooks)
    if not is_chief:
        worker = WorkerSessionCreator(scaffold, master, config, max_wait_secs)
        return MonitoredSession(worker, own, stop_grace_period_secs)
    chief = ChiefSessionCreator(scaffold, master, config, checkpoint_dir)
    if checkpoint_dir and scaffold.saver is None:  # before a hook makes the folder
        raise unnamed_variables("A session with checkpoints", "scaffold=Scaffold(saver=model)")
    first = _checked("chief_only_hooks", chief_only_hooks)
    if folder := summary_dir or checkpoint_dir:
        if log_step_count_steps and log_step_count_steps > 0:
            first.append(StepCounterHook(every_n_steps=log_step_count_steps, output_dir=folder))
        if period := _period(save_summaries_steps, save_summaries_secs, save_steps=100):
            first.append(SummarySaverHook(scaffold=scaffold, output_dir=folder, **period))
    period = _period(save_checkpoint_steps, save_checkpoint_secs, save_secs=600)
    if checkpoint_dir and period:
        first.append(CheckpointSaverHook(checkpoint_dir, scaffold=scaffold, **period))
    return MonitoredSession(chief, first + own, stop_grace_period_secs)


def _period(steps: Any, seconds: Any, **default: int) -> dict[str, Any]:
    """A hook's arguments; none if it is switched off."""
    given = dict(save_steps=steps, save_secs=seconds)
    given = {name: value for name, value in given.items() if value is not USE_DEFAULT}
    return {name: value for name, value in (given or default).items() if value and value > 0}


def _checked(argument: str, hooks: Any) -> list[Any]:
    if not isinstance(hooks, Iterable | None):
        raise TypeError(f"{argument} must be a list of SessionRunHooks, got {hooks!r}")
    found = list(hooks or ())
    for hook in found:
        if isinstance(hook, type) or not all(hasattr(hook, name) for name in _MOMENTS):
            advice = ", which is for stepwell.Session" if isinstance(hook, Hook) else ""
            raise TypeError(f"{argument} must hold SessionRunHook objects, got {hook!r}{advice}")
    return found
