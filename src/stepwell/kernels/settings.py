"""Hyperparameters during a trace.

Numbers reach a kernel as data, so that a new learning rate compiles nothing. A rule may still
branch on a setting: each such decision is recorded, and the trace holds while they all come out
the same.
"""

from __future__ import annotations

import array
import math
import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from stepwell.kernels.values import Operand, Value

Source = Mapping[str, Any]
_MISSING = object()


def _is_number(value: object) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, bool)


class Reads:
    """What one trace read from its sources of settings, and what it assumed about them."""

    def __init__(self, sources: Sequence[Source], *, in_float32: Container[int] = ()) -> None:
        """Numbers from the sources at `in_float32` are first rounded to that precision."""
        self._sources = sources
        self._in_float32 = in_float32
        self._numbers: list[tuple[int, str, int | None]] = []
        self._fixed: list[tuple[int, str, object]] = []
        self._decisions: list[tuple[int, Callable[[float, float], bool], float, bool]] = []

    def read(self, source: int, name: str) -> Any:
        value = self._sources[source].get(name, _MISSING)
        if getattr(value, "ndim", 0) and math.prod(value.shape) != 1:
            raise TypeError(f"The setting {name!r} must be one number, got shape {value.shape}")
        if _is_number(value):
            return self._number(source, name, None)
        if isinstance(value, tuple | list) and all(map(_is_number, value)):
            return tuple(self._number(source, name, item) for item in range(len(value)))
        self._fixed.append((source, name, value))
        return value

    def decide(self, position: int, op: str, limit: float) -> bool:
        compare = getattr(operator, op)
        outcome: bool = compare(self._current_numbers()[position], limit)
        self._decisions.append((position, compare, limit, outcome))
        return outcome

    def numbers(self) -> list[float] | None:
        """The kernel's data as the sources now stand, or None if the rule needs a new trace."""
        try:
            for source, name, value in self._fixed:
                if self._sources[source].get(name, _MISSING) != value:
                    return None
            numbers = self._current_numbers()
        except (LookupError, TypeError, ValueError):
            return None
        for position, compare, limit, outcome in self._decisions:
            if compare(numbers[position], limit) != outcome:
                return None
        if self._in_float32:
            for position, rounded in enumerate(array.array("f", numbers)):
                if self._numbers[position][0] in self._in_float32:
                    numbers[position] = rounded
        return numbers

    def names(self, source: int) -> dict[int, str]:
        """The settings of this source that are among the numbers, by their positions."""
        return {at: name for at, (found, name, _) in enumerate(self._numbers) if found == source}

    def _current_numbers(self) -> list[float]:
        sources, numbers = self._sources, []
        for source, name, item in self._numbers:
            value = sources[source][name]
            numbers.append(float(value if item is None else value[item]))
        return numbers

    def _number(self, source: int, name: str, item: int | None) -> Value:
        if (source, name, item) not in self._numbers:
            self._numbers.append((source, name, item))
        return Setting(self, self._numbers.index((source, name, item)))


class Settings:
    """One source of settings as a rule sees it: `h.lr` is symbolic, `h.nesterov` a plain bool."""

    def __init__(self, reads: Reads, source: int, overrides: Source | None = None) -> None:
        self._reads = reads
        self._source = source
        self._overrides = overrides or {}

    def __getattr__(self, name: str) -> Setting:
        overrides = self._overrides
        value = overrides[name] if name in overrides else self._reads.read(self._source, name)
        if value is _MISSING:
            raise AttributeError(
                f"The rule reads the setting {name!r}, which its parameter group does not have"
            )
        return cast(Setting, value)


class Setting(Value):
    __slots__ = ("_reads",)

    def __init__(self, reads: Reads, position: int) -> None:
        super().__init__("setting", data=position)
        self._reads = reads

    if TYPE_CHECKING:  # a setting such as `betas` is a tuple of these

        def __iter__(self) -> Iterator[Setting]: ...

    def decide(self, op: str, limit: float) -> bool:
        return self._reads.decide(cast(int, self.data), op, limit)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def _compare(self, op: str, other: Operand) -> Value:
        return Value(op, self, other) if isinstance(other, Value) else _Decision(op, self, other)


class _Decision(Value):
    """A setting compared with a fixed number: usable in where(), and in `if`."""

    __slots__ = ("_outcome",)

    def __init__(self, op: str, setting: Setting, limit: float) -> None:
        super().__init__(op, setting, limit)
        self._outcome: Callable[[], bool] = lambda: setting.decide(op, limit)

    def __bool__(self) -> bool:
        return self._outcome()
