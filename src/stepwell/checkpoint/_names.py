"""What is said of a name that a checkpoint does not have."""

from __future__ import annotations

from collections.abc import Iterable

from stepwell._messages import nearest
from stepwell.errors import CheckpointError


class _NoSuchVariableError(CheckpointError, KeyError):
    __str__ = CheckpointError.__str__  # KeyError's would put the message in quotes


def no_such_variable(path: str, name: object, known: Iterable[str]) -> CheckpointError:
    return _NoSuchVariableError(f"{path} has no variable {name!r}{suggestion(name, known)}.")


def omitted_variable(path: str, name: str, reason: str) -> CheckpointError:
    return _NoSuchVariableError(f"{path} does not hold {name!r}: {reason}.")


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of a sentence that says that `name` is unknown."""
    names = list(known)
    if near := nearest(name, names):
        return f"; the nearest is {near!r}"
    return f"; it has {', '.join(names[:5]) or 'none'}{', ...' * (len(names) > 5)}"
