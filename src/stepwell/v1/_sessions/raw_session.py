"""The session that creators return and hooks are given: `run`, with no hooks and no recovery."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from stepwell.errors import StepwellError
from stepwell.v1._default_graph import Graph, default_graph
from stepwell.v1._queues.ops import Op, evaluate

if TYPE_CHECKING:
    from stepwell.v1._saving.saver import Saver
    from stepwell.v1._sessions.connection import Connection


class RawSession:
    """Evaluates ops. `options` and `run_metadata` are accepted, and change no result."""

    def __init__(self, target: str = "", saver: Saver | None = None) -> None:
        self._target, self._graph, self._saver = target, default_graph(), saver
        self._connection: Connection | None = None
        self._around_run: Callable[[], contextlib.AbstractContextManager[object]]
        self._around_run = contextlib.nullcontext
        self._cleanup = contextlib.ExitStack()
        self._closed = False

    @property
    def graph(self) -> Graph:
        return self._graph

    @property
    def sess_str(self) -> str:
        return self._target

    def run(
        self,
        fetches: Any,
        feed_dict: Mapping[Op, Any] | None = None,
        options: object = None,
        run_metadata: object = None,
    ) -> Any:
        """The values of an op, a callable or a tensor, or of lists and dicts of them, in order."""
        if self._closed:
            raise StepwellError("Attempted to use a closed Session.")
        with self._around_run():
            return evaluate(fetches, feed_dict)

    @contextlib.contextmanager
    def as_default(self) -> Iterator[Self]:
        """Ops need no default session, so this does nothing."""
        yield self

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        """After an error a worker keeps its place among the others, to be restarted."""
        self._closed = True
        self._cleanup.__exit__(*error)

    def _connect(self, connection: Connection) -> None:
        self._connection = self._cleanup.enter_context(connection)


def close_after(session: Any, error: BaseException | None) -> None:
    """Close what a creator returned, which may be the user's own kind of session."""
    if isinstance(session, RawSession) and error is not None:
        session.__exit__(type(error), error, error.__traceback__)
    else:
        session.close()
