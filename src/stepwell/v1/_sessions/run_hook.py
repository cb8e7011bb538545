"""What a monitored session and its hooks say to each other."""

from __future__ import annotations

from typing import Any, NamedTuple

__all__ = ["SessionRunArgs", "SessionRunContext", "SessionRunHook", "SessionRunValues"]


class SessionRunArgs(NamedTuple):
    """What a hook adds to a call of `run`: a nest of fetches, and values for placeholders."""

    fetches: Any
    feed_dict: Any = None
    options: Any = None


class SessionRunValues(NamedTuple):
    """What a call of `run` gave a hook. `results` has the shape of the hook's own fetches."""

    results: Any
    options: Any
    run_metadata: Any


class SessionRunContext:
    """One call of `run`, as its hooks see it."""

    def __init__(self, original_args: SessionRunArgs, session: Any) -> None:
        self._original_args = original_args
        self._session = session
        self._stop_requested = False

    @property
    def original_args(self) -> SessionRunArgs:
        """The fetches and feeds that the caller of `run` gave."""
        return self._original_args

    @property
    def session(self) -> Any:
        """A session whose `run` calls no hooks."""
        return self._session

    @property
    def stop_requested(self) -> bool:
        """Whether a hook has called `request_stop`."""
        return self._stop_requested

    def request_stop(self) -> None:
        """Make the session's `should_stop()` true once this call of `run` is over."""
        self._stop_requested = True


class SessionRunHook:
    """Extends a monitored session. Override any of the five methods."""

    def begin(self) -> None:
        """Called once, before the session is made and anything is restored."""

    def after_create_session(self, session: Any, coord: Any) -> None:
        """Called when the variables are ready, and again after each recovery from a fault."""

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        """Called before each `run`. Returns what to fetch and feed with it, or None."""
        return None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        """Called after each `run` that did not raise."""

    def end(self, session: Any) -> None:
        """Called as the session closes, unless an error other than the input's end closes it."""
