"""Hooks that call a function of the program's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from stepwell.hook import Hook
from stepwell.session._hook_context import context_of

if TYPE_CHECKING:
    from stepwell.hook import Session


class Feed(Hook):
    """Supplies values before each step. `session.run` passes them on as keywords.

    Args:
        supply: A function that takes the session and returns a dict, which joins `session.feed`.

    Raises:
        ValueError: While training, if two hooks supply the same name.

    Example:
        >>> hook = sw.hooks.Feed(lambda session: {"temperature": 1 / (1 + session.step)})
    """

    def __init__(self, supply: Callable[[Session], Mapping[str, Any]]) -> None:
        if not callable(supply):
            raise TypeError(f"supply must be a function that takes the session, got {supply!r}")
        self._supply = supply

    def before_step(self, session: Session) -> None:
        with context_of(session).guard:
            values = self._supply(session)
        if not isinstance(values, Mapping):
            raise TypeError(f"supply must return a dict of values by name, got {values!r}")
        if repeated := sorted(values.keys() & session.feed.keys()):
            raise ValueError(f"Two hooks feed {repeated[0]!r}")
        session.feed.update(values)


class Final(Hook):
    """Calls a function when the session is left without an exception or a signal.

    Args:
        finish: A function that takes the session. What it returns is kept as the hook's `result`.

    Example:
        >>> hook = sw.hooks.Final(lambda session: session.metrics["loss"])
    """

    def __init__(self, finish: Callable[[Session], Any]) -> None:
        if not callable(finish):
            raise TypeError(f"finish must be a function that takes the session, got {finish!r}")
        self._finish = finish
        self.result: Any = None

    def end(self, session: Session) -> None:
        with context_of(session).guard:
            self.result = self._finish(session)
