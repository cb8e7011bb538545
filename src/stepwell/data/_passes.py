"""Tells data that can be read again from an iterator that lasts for one pass."""

from __future__ import annotations

import dis
import weakref
from collections.abc import Iterable, Iterator
from typing import Any


def is_one_shot(data: Any) -> bool:
    """Whether a second loop over the data only goes on where the first one stopped."""
    return isinstance(data, Iterator) and not _starts_over(data)


def begin_pass(data: Iterable[Any]) -> Iterator[Any]:
    """Like `iter`, but `islice` and `yield from`, which call `iter` again, cannot restart it."""
    iterator = iter(data)
    return _rest_of(iterator) if _starts_over(iterator) else iterator


class Tally:
    """The batches that sessions have drawn from one iterator."""

    drawn = 0


def tally_of(iterator: Any) -> Tally:
    """The same for each session of this process that is given this iterator."""
    global _latest
    if (key := id(iterator)) in _tallies:
        return _tallies[key]
    try:
        weakref.finalize(iterator, _tallies.pop, key)
    except TypeError:  # such as itertools.cycle. Only one is kept alive, to be known again.
        if _latest is None or _latest[0] is not iterator:
            _latest = iterator, Tally()
        return _latest[1]
    return _tallies.setdefault(key, Tally())


_tallies: dict[int, Tally] = {}
_latest: tuple[Any, Tally] | None = None


def _starts_over(iterator: Any) -> bool:
    """Whether its `__iter__` sets or calls something, as DALI's and CombinedLoader's do.

    Trying it out would cost an iterator that does not start over its batches.
    """
    code = getattr(getattr(type(iterator), "__iter__", None), "__code__", None)
    return code is not None and any(
        each.opname.startswith(("STORE_ATTR", "CALL")) for each in dis.get_instructions(code)
    )


def _rest_of(iterator: Iterator[Any]) -> Iterator[Any]:
    end = object()
    while (batch := next(iterator, end)) is not end:
        yield batch
