from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

from stepwell.errors import OutOfRangeError
from stepwell.v1._sessions.run_hook import SessionRunArgs, SessionRunContext, SessionRunHook


class FeedFnHook(SessionRunHook):
    """Adds what `feed_fn()` returns to the `feed_dict` of each run."""

    def __init__(self, feed_fn: Callable[[], Mapping[Any, Any]]) -> None:
        if not callable(feed_fn):
            raise TypeError(f"feed_fn must be a function that returns a dict, got {feed_fn!r:.80}")
        self.feed_fn = feed_fn

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs:
        return SessionRunArgs(None, self.feed_fn())


class FinalOpsHook(SessionRunHook):
    """Fetches `final_ops` as the session closes."""

    def __init__(
        self, final_ops: Any, final_ops_feed_dict: Mapping[Any, Any] | None = None
    ) -> None:
        self._final_ops, self._final_ops_feed_dict = final_ops, final_ops_feed_dict
        self._final_ops_values: Any = None

    @property
    def final_ops_values(self) -> Any:
        """The values of the final ops, or None until the session has closed."""
        return self._final_ops_values

    def end(self, session: Any) -> None:
        if self._final_ops is None:
            return
        try:
            self._final_ops_values = session.run(
                self._final_ops, feed_dict=self._final_ops_feed_dict
            )
        except (OutOfRangeError, StopIteration):
            # The session may take this error for a normal end, which would hide it.
            logging.getLogger("stepwell").warning(
                "FinalOpsHook has no values, because its ops read from an input that has ended."
            )
            raise
