"""Phrases that many error messages share."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable


def nearest(
    name: object, known: Iterable[str], *, form: Callable[[str], str] = str, cutoff: float = 0.6
) -> str | None:
    """The known name that `name` most resembles, if any is near. Names are compared in `form`."""
    by_form = {form(each): each for each in known}
    found = difflib.get_close_matches(form(str(name)), by_form, n=1, cutoff=cutoff)
    return by_form[found[0]] if found else None


def did_you_mean(name: object, known: Iterable[str], otherwise: str) -> str:
    """A sentence that offers the nearest known name, or `otherwise` if none is near."""
    return otherwise if (near := nearest(name, known)) is None else f"Did you mean {near!r}?"


def listed(names: Iterable[object], most: int, *, separator: str = ", ", last: str = " ") -> str:
    """The first `most` names and a count of the rest, as in "a, b and 3 more"."""
    texts = list(map(str, names))
    rest = len(texts) - most
    return separator.join(texts[:most]) + (f"{last}and {rest} more" if rest > 0 else "")
