"""A job's remarks, which of several processes only the chief makes."""

from __future__ import annotations

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

from stepwell import _logging

_MUTED = contextvars.ContextVar("muted", default=False)


def log_line(line: str) -> None:
    if not _MUTED.get():
        _logging.log_line(line)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    token = _MUTED.set(True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            yield
    finally:
        _MUTED.reset(token)
