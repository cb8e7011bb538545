"""`Supervisor`, which came before monitored sessions."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from stepwell import _filesystem as fs
from stepwell._arguments import PathLike, as_text, number
from stepwell.data._coordinator import Coordinator, LooperThread
from stepwell.data._waiting import wait
from stepwell.errors import StepwellError
from stepwell.formats.protos.event import SessionLog
from stepwell.v1._default_graph import default_graph
from stepwell.v1._file_writer import FileWriter
from stepwell.v1._global_step import assert_global_step, get_global_step
from stepwell.v1._saving.gathering import gather
from stepwell.v1._saving.saver import Saver
from stepwell.v1._sessions.coverage import Coverage
from stepwell.v1._sessions.raw_session import RawSession, close_after
from stepwell.v1._sessions.run_folder import locked, saving_under
from stepwell.v1._sessions.scaffold import as_saver, idle_op, unnamed_variables
from stepwell.v1._sessions.services import Services, step_rate_writer
from stepwell.v1._sessions.session_manager import SessionManager
from stepwell.v1._summaries import merge_all

_log = logging.getLogger("stepwell")


class Supervisor:
    """Prepares a session, and on the chief runs threads that save and write summaries by the clock.

    With `logdir`, `saver` names the variables: a `Saver`, or the module or dict to make one from.
    `saver=None` saves nothing. `config` and `local_init_run_options` change no result.
    """

    USE_DEFAULT: Any = 0

    def __init__(
        self,
        graph: None = None,
        ready_op: Any = USE_DEFAULT,
        ready_for_local_init_op: Any = USE_DEFAULT,
        is_chief: bool = True,
        init_op: Any = USE_DEFAULT,
        init_feed_dict: Any = None,
        local_init_op: Any = USE_DEFAULT,
        logdir: PathLike | None = None,
        summary_op: Any = USE_DEFAULT,
        saver: Any = USE_DEFAULT,
        global_step: Any = USE_DEFAULT,
        save_summaries_secs: float | None = 120,
        save_model_secs: float | None = 600,
        recovery_wait_secs: float = 30,
        stop_grace_secs: float = 120,
        checkpoint_basename: str = "model.ckpt",
        session_manager: SessionManager | None = None,
        summary_writer: Any = USE_DEFAULT,
        init_fn: Callable[[Any], object] | None = None,
        local_init_run_options: object = None,
    ) -> None:
        self._graph, self._coord, self._is_chief = default_graph(graph), Coordinator(), is_chief
        self._logdir = as_text("logdir", logdir) if is_chief and logdir else None
        if self._logdir and _is_default(saver):
            raise unnamed_variables("A Supervisor with a logdir", "saver=model")
        self._saver = as_saver(_or(saver, None))
        self._graph.session_saver = self._saver or self._graph.session_saver
        self._init_op, self._init_fn = _or(init_op, idle_op("init_op")), init_fn
        self._init_feed_dict, self._summary_op = init_feed_dict, _or(summary_op, merge_all())
        self._ready_op = _or(ready_op, idle_op("ready_op"))
        self._ready_for_local_init_op = _or(ready_for_local_init_op, None)
        self._global_step = _or(global_step, get_global_step())
        if self._global_step is not None:
            assert_global_step(self._global_step)
        periods = dict(save_summaries_secs=save_summaries_secs, save_model_secs=save_model_secs)
        for name, seconds in periods.items():
            number(name, seconds or 0, at_least=0)
        self._save_summaries_secs = save_summaries_secs if is_chief else None
        self._save_model_secs = save_model_secs if is_chief else None
        self._grace = number("stop_grace_secs", stop_grace_secs, at_least=0, finite=False)
        self._save_path = self._logdir and os.path.join(self._logdir, checkpoint_basename)
        self._session_manager = session_manager or SessionManager(
            _or(local_init_op, idle_op("local_init_op")),
            self._ready_op,
            self._ready_for_local_init_op,
            recovery_wait_secs=recovery_wait_secs,
        )
        self._summary_writer = _or(summary_writer, None) if is_chief else None
        if self._logdir and _is_default(summary_writer):
            self._summary_writer = FileWriter(self._logdir)
        self._services = Services(self._coord)
        self._lock: contextlib.ExitStack | None = None
        self._claim: fs.Claim | None = None

    is_chief = property(lambda self: self._is_chief)
    session_manager = property(lambda self: self._session_manager)
    coord = property(lambda self: self._coord)
    init_op = property(lambda self: self._init_op)
    init_feed_dict = property(lambda self: self._init_feed_dict)
    ready_op = property(lambda self: self._ready_op)
    ready_for_local_init_op = property(lambda self: self._ready_for_local_init_op)
    summary_writer = property(lambda self: self._summary_writer)
    summary_op = property(lambda self: self._summary_op)
    save_summaries_secs = property(lambda self: self._save_summaries_secs)
    global_step = property(lambda self: self._global_step)
    saver = property(lambda self: self._saver)
    save_model_secs = property(lambda self: self._save_model_secs)
    save_path = property(lambda self: self._save_path)

    def prepare_or_wait_for_session(
        self,
        master: str = "",
        config: object = None,
        wait_for_checkpoint: bool = False,
        max_wait_secs: float = 7200,
        start_standard_services: bool = True,
    ) -> RawSession:
        """As the chief, restore or initialise. Otherwise wait for that. Then start the threads."""
        self._coord.clear_stop()
        self._services.release()
        self._services = Services(self._coord)
        if self._summary_writer:
            self._summary_writer.reopen()
        try:
            if start_standard_services:
                self._lock_folder()
            if self._is_chief:
                sess = self._session_manager.prepare_session(
                    master,
                    init_op=self._init_op,
                    saver=self._saver,
                    checkpoint_dir=self._logdir,
                    wait_for_checkpoint=wait_for_checkpoint,
                    max_wait_secs=max_wait_secs,
                    init_feed_dict=self._init_feed_dict,
                    init_fn=self._init_fn,
                )
            else:
                sess = self._session_manager.wait_for_session(master, max_wait_secs=max_wait_secs)
            if start_standard_services:
                self.start_queue_runners(sess)  # first, since a summary may need a batch
                if self._is_chief and self._logdir:
                    self.start_standard_services(sess)
        except BaseException:
            self._coord.request_stop()
            self._release()
            raise
        return sess

    @contextlib.contextmanager
    def managed_session(
        self,
        master: str = "",
        config: object = None,
        start_standard_services: bool = True,
        close_summary_writer: bool = True,
    ) -> Iterator[RawSession]:
        """A prepared session. Leaving the block stops the threads, and raises the first error.

        `OutOfRangeError` is a clean stop. As in TensorFlow, no last checkpoint is saved.
        """
        with contextlib.ExitStack() as stack:
            opened: list[RawSession] = []
            stack.push(lambda _, error, __: close_after(opened[0], error) if opened else None)
            stack.callback(self.stop, close_summary_writer=close_summary_writer)
            services = start_standard_services
            opened.append(
                self.prepare_or_wait_for_session(master, start_standard_services=services)
            )
            try:
                yield opened[0]
            except Exception as error:
                self.request_stop(error)

    def start_standard_services(self, sess: Any) -> list[LooperThread] | None:
        """Save a checkpoint, and start the threads for checkpoints, summaries and the step rate."""
        if not self._is_chief:
            raise StepwellError("Only the chief's supervisor can start the standard services.")
        if not self._logdir:
            _log.warning("The standard services need a Supervisor with a logdir.")
            return None
        services, threads = self._services, []
        self._lock_folder()
        if isinstance(sess, RawSession):
            sess._around_run = services.step
        self._note(status=SessionLog.START)
        if (seconds := self._save_summaries_secs) and self._summary_writer:
            if self._summary_op is not None:
                threads.append(services.thread(seconds, lambda: self._summarise(sess)))
            if self._global_step is not None:
                write = step_rate_writer(self._global_step, self._summary_writer)
                threads.append(services.thread(seconds, write))
        if (seconds := self._save_model_secs) and self._saver:
            self._save(sess)  # here, so that it is of the step before training
            coverage = Coverage([self._saver]) if isinstance(self._saver, Saver) else None
            services.guard(lambda: self._save(sess), coverage)
            threads.append(services.thread(seconds, lambda: self._save(sess), skip_first=True))
        for thread in threads:
            thread.start()
        return threads

    def start_queue_runners(
        self, sess: object, queue_runners: Iterable[Any] | None = None
    ) -> list[threading.Thread]:
        """Start these runners, or else all that are registered."""
        registered = self._graph.queue_runners.get("queue_runners", ())
        threads = [
            thread
            for runner in list(registered if queue_runners is None else queue_runners)
            for thread in runner.create_threads(sess, coord=self._coord, daemon=True, start=False)
        ]
        for thread in threads:  # only now, so that none reads a queue that is yet to be reopened
            thread.start()
        return threads

    def loop(
        self,
        timer_interval_secs: float | None,
        target: Callable[..., object],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> LooperThread:
        """Start a thread that calls `target` at each interval, until the stop."""
        return LooperThread.loop(self._coord, timer_interval_secs, target, args, kwargs)

    def stop(
        self,
        threads: Iterable[threading.Thread] | None = None,
        close_summary_writer: bool = True,
        ignore_live_threads: bool = False,
    ) -> None:
        """Stop and join the threads, and raise the first error. The session stays open."""
        self._coord.request_stop()
        try:
            self._coord.join(threads, self._grace, ignore_live_threads)
            self._services.pause()
        finally:
            self._release()
            if close_summary_writer and (writer := self._summary_writer):
                with contextlib.suppress(StepwellError):  # a second stop finds it closed
                    writer.add_session_log(SessionLog(status=SessionLog.STOP))
                writer.close()

    def request_stop(self, ex: BaseException | tuple[Any, ...] | None = None) -> None:
        self._coord.request_stop(ex)

    def should_stop(self) -> bool:
        self._services.pause()
        return self._coord.should_stop()

    def stop_on_exception(self) -> contextlib.AbstractContextManager[None]:
        return self._coord.stop_on_exception()

    def wait_for_stop(self) -> None:
        wait(lambda seconds: self.should_stop() or self._coord.wait_for_stop(seconds))

    def summary_computed(self, sess: object, summary: Any, global_step: Any = None) -> None:
        """Write a summary, by default at the global step."""
        if not self._summary_writer:
            raise StepwellError("Writing a summary requires a summary writer.")
        step = self._step() if global_step is None else global_step
        self._summary_writer.add_summary(summary, step)

    PrepareSession, StartQueueRunners = prepare_or_wait_for_session, start_queue_runners
    StartStandardServices, SummaryComputed = start_standard_services, summary_computed
    Stop, RequestStop, ShouldStop, Loop = stop, request_stop, should_stop, loop
    StopOnException, WaitForStop = stop_on_exception, wait_for_stop

    def _step(self) -> int | None:
        return None if self._global_step is None else int(self._global_step)

    def _lock_folder(self) -> None:
        if self._lock is None and self._logdir and self._saver and self._save_model_secs:
            lock = contextlib.ExitStack()
            self._claim = lock.enter_context(locked(self._logdir))
            self._lock = lock

    def _release(self) -> None:
        lock, self._lock, self._claim = self._lock, None, None
        with lock or contextlib.nullcontext():
            self._services.release()

    def _note(self, **fields: Any) -> None:
        if self._summary_writer and self._global_step is not None:
            self._summary_writer.add_session_log(SessionLog(**fields), self._step())

    def _save(self, sess: Any) -> object:
        if not isinstance(self._saver, Saver):  # which gathers for itself
            gather(sess)
        with saving_under(self._claim):
            prefix = self._saver.save(sess, self._save_path, global_step=self._global_step)
        self._note(status=SessionLog.CHECKPOINT, checkpoint_path=self._save_path)
        return prefix

    def _summarise(self, sess: Any) -> None:
        self.summary_computed(sess, sess.run(self._summary_op))


def _is_default(given: object) -> bool:
    return type(given) is int and given == Supervisor.USE_DEFAULT


def _or(given: Any, default: Any) -> Any:
    return default if _is_default(given) else given
