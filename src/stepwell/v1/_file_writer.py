"""TensorFlow's `FileWriter`, on top of `stepwell.summary.EventWriter`."""

from __future__ import annotations

import os
import time
from typing import Any, Self

from torch import Tensor

from stepwell import _filesystem as fs
from stepwell._arguments import integer
from stepwell.errors import StepwellError
from stepwell.formats.protos.event import Event, SessionLog
from stepwell.graph._writing import as_graph_def, is_proto, serialized
from stepwell.summary import EventWriter
from stepwell.v1._saving.graph_export import resolved
from stepwell.v1._summaries import parsed

Step = int | Tensor | None


class FileWriter:
    """Writes events to a new file in `logdir`.

    Each is there to read once its call returns, so `max_queue`, `flush_secs` and `session` are
    accepted and have no effect.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        graph: Any = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        graph_def: Any = None,
        filename_suffix: str | None = None,
        session: object = None,
        *,
        example_inputs: Any = None,
    ) -> None:
        suffix = "" if filename_suffix is None else filename_suffix
        if not isinstance(suffix, str) or os.path.basename(suffix) != suffix:
            raise ValueError(f"filename_suffix must be the end of a file's name, got {suffix!r}")
        self._logdir, self._suffix = fs.redacted(os.fspath(logdir)), suffix
        self._events = self._opened(logdir)
        if graph is not None or graph_def is not None:
            try:
                self.add_graph(graph, graph_def=graph_def, example_inputs=example_inputs)
            except BaseException:
                self.close()
                raise

    def add_summary(self, summary: Any, global_step: Step = None) -> None:
        """Write what a summary op gave, or a `Summary`."""
        self._add(global_step, summary=parsed("summary", summary))

    def add_session_log(self, session_log: Any, global_step: Step = None) -> None:
        log = SessionLog.FromString(_serialized("session_log", session_log, "SessionLog"))
        self._add(global_step, session_log=log)

    def add_graph(
        self,
        graph: Any,
        global_step: Step = None,
        graph_def: Any = None,
        *,
        example_inputs: Any = None,
    ) -> None:
        """Write any graph that `write_graph` takes. With None there is nothing to write."""
        if graph is not None and graph_def is not None:
            raise ValueError("Give either graph or graph_def, not both")
        if (given := resolved(graph_def if graph is None else graph)) is not None:
            self._add(global_step, graph_def=serialized(as_graph_def(given, example_inputs)))

    def add_meta_graph(self, meta_graph_def: Any, global_step: Step = None) -> None:
        data = _serialized("meta_graph_def", meta_graph_def, "MetaGraphDef")
        self._add(global_step, meta_graph_def=data)

    def add_run_metadata(self, run_metadata: Any, tag: str, global_step: Step = None) -> None:
        data = _serialized("run_metadata", run_metadata, "RunMetadata")
        self._add(global_step, tagged_run_metadata=dict(tag=tag, run_metadata=data))

    def add_event(self, event: Any) -> None:
        self._write(Event.FromString(_serialized("event", event, "Event")))

    def get_logdir(self) -> str:
        return self._logdir

    def flush(self) -> None:
        """Make the events so far survive a power cut too."""
        self._events.flush()

    def close(self) -> None:
        self._events.close()

    def reopen(self) -> None:
        """After `close`, go on in a new file."""
        if self._events._closed:
            self._events = self._opened(self._events._directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _opened(self, directory: str | os.PathLike[str]) -> EventWriter:
        events = EventWriter(directory)
        events._suffix = self._suffix
        events._opened()
        return events

    def _add(self, global_step: Step, **content: Any) -> None:
        step = 0 if global_step is None else integer("global_step", global_step)
        self._write(Event(wall_time=time.time(), step=step, **content))

    def _write(self, event: Any) -> None:
        if self._events._closed:
            raise StepwellError(f"The FileWriter for {self._logdir} is closed. Call reopen().")
        self._events._write(event)


def _serialized(argument: str, proto: Any, kind: str) -> bytes:
    if not is_proto(proto, kind):
        raise TypeError(f"{argument} must be a {kind} proto, got {proto!r:.80}")
    return serialized(proto)
