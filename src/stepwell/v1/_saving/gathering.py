"""Slots and whole tables live on the parameter servers, so they are fetched for each save."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from stepwell.v1._sessions.connection import Connection

connections: list[Connection] = []  # those that are open


def gather(sess: object, variables: Iterable[Tensor] = ()) -> None:
    """Through the session's connection. A save needs no session, so else through the variables'."""
    if (own := getattr(sess, "_connection", None)) in connections:
        own.gather()
    elif connections:
        saved = set(variables)
        for connection in list(connections):
            if not saved.isdisjoint(connection._variables):
                connection.gather()
