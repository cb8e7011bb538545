"""Slots and whole tables live on the parameter servers, so they are fetched for each save."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor


class Served(Protocol):
    """Variables that live on parameter servers, as those of a `Connection` do."""

    _variables: list[Tensor]

    def gather(self) -> None: ...


connections: list[Served] = []  # those that are open


def gather(sess: object, variables: Iterable[Tensor] = ()) -> None:
    """Fetch through the session's connection; for a save without one, through the variables'."""
    own = getattr(sess, "_connection", None)
    if own is not None and own in connections:
        own.gather()
    elif connections:
        saved = set(variables)
        for connection in list(connections):
            if not saved.isdisjoint(connection._variables):
                connection.gather()
