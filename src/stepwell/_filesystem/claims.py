"""The right to be the one writer of a run's folder."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol

from stepwell.errors import CheckpointError


class ClaimLostError(CheckpointError):
    """Another run has the folder now, so this one must leave it alone."""

    @classmethod
    def replaced(cls, folder: object) -> ClaimLostError:
        return cls(
            f"{folder} was removed, moved or replaced while this run was using it, and may now be "
            "another run's. This run stops, and leaves the folder as it is."
        )


class Claim(Protocol):
    """A lock on a disk, or a generation in an object store."""

    warning: str | None  # set if the filesystem cannot keep a second writer out

    def check(self) -> None:
        """Raise `ClaimLostError` unless this is still the folder's writer."""

    def release(self) -> None: ...


_guard: ContextVar[Claim | None] = ContextVar("claim", default=None)


@contextlib.contextmanager
def guarded(claim: Claim | None) -> Iterator[None]:
    """In this block and thread, a filesystem checks `claim` before it commits or removes."""
    token = _guard.set(claim)
    try:
        yield
    finally:
        _guard.reset(token)


def is_guarded() -> bool:
    return _guard.get() is not None


def check_guard() -> None:
    if (claim := _guard.get()) is not None:
        claim.check()
