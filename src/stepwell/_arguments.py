"""Argument checks whose messages give the name, the value and what is allowed."""

import math
import numbers
import os
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from stepwell import _urls

PathLike: TypeAlias = str | os.PathLike[str]
_T = TypeVar("_T")


def number(
    name: str,
    value: object,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    finite: bool = True,
) -> float:
    """Return `value` as a float. One-element tensors and arrays count as numbers."""
    result = _as_float(value)
    if (
        result is not None
        and (math.isfinite(result) if finite else not math.isnan(result))
        and (at_least is None or result >= at_least)
        and (above is None or result > above)
        and (at_most is None or result <= at_most)
        and (below is None or result < below)
    ):
        return result
    limits = {">=": at_least, ">": above, "<=": at_most, "<": below}
    bounds = " and ".join(
        f"{sign} {limit:g}" for sign, limit in limits.items() if limit is not None
    )
    allowed = f"a {'finite ' if finite else ''}number {bounds}".rstrip()
    raise (TypeError if result is None else ValueError)(f"{name} must be {allowed}, got {value!r}")


def as_text(name: str, value: object) -> str:
    """A path as it was typed: a Path would drop the "/" that a prefix may end in.

    A URL comes without its secrets.
    """
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a path, got {value!r}")
    return os.path.expanduser(_urls.parse(os.fsdecode(value)))


def integer(name: str, value: object, *, at_least: int = 0) -> int:
    """Return `value` as an int. Whole floats such as 1e5 are accepted."""
    result = _as_float(value)
    if result is not None and result.is_integer() and result >= at_least:
        return int(value if isinstance(value, numbers.Integral) else result)
    raise (TypeError if result is None else ValueError)(
        f"{name} must be a whole number >= {at_least}, got {value!r}"
    )


def flag(name: str, value: object) -> bool:
    """Return `value` as a bool. Strings are refused, since "false" would be true."""
    if isinstance(value, str) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: _T, allowed: Sequence[object]) -> _T:
    """Return `value` if it is one of `allowed`."""
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")
    return value


def _as_float(value: Any) -> float | None:
    try:
        value = value.item() if hasattr(value, "item") else value
    except (ValueError, RuntimeError):  # more than one element
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return float(value)
