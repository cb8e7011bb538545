"""What a dialect's keys come to, under the names that a job file has for the same things."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from stepwell._arguments import integer, number
from stepwell._messages import listed, nearest

Check = Callable[[str, Any], Any]  # takes a key and its value, and returns the value to use

_TENSORFLOW = {"convention": "tensorflow"}
# Each of TensorFlow's optimizers as one of `stepwell.optim`, with the arguments that make it so.
_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "sgd": ("SGD", _TENSORFLOW),
    "momentum": ("SGD", _TENSORFLOW),
    "adam": ("Adam", _TENSORFLOW),
    "lazyadam": ("SparseAdam", _TENSORFLOW),
    "adagrad": ("Adagrad", _TENSORFLOW),
    "rmsprop": ("RMSprop", _TENSORFLOW),
    "ftrl": ("Ftrl", {}),
}

_MOST_SHOWN = 200  # ignored keys


class Mistake(NamedTuple):
    place: str  # the setting that it leaves without a value
    key: str
    cause: str
    is_missing: bool = False

    def __str__(self) -> str:
        return self.cause if self.is_missing else f"{self.key} {self.cause}"


class Reading:
    """Gathers settings and mistakes alike, since the caller may have another value for either."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = {key: value for key, value in given.items() if not _is_unset(value)}
        self.values: dict[str, Any] = {}  # by place, such as "optimizer.lr"
        self.sources: dict[str, str] = {}  # the key that each place was read from
        self.mistakes: list[Mistake] = []
        self.optimizer: str | None = None  # as `optimizer_named` gives it
        self.remark = ""  # on the optimizer, for the user to read once

    def put(self, place: str, key: str, value: Any) -> None:
        self.values[place], self.sources[place] = value, key

    def take(self, place: str, key: str, check: Check, *, needed_by: str = "") -> None:
        if key in self.given:
            try:
                self.put(place, key, check(key, self.given[key]))
            except (TypeError, ValueError) as error:
                self.refuse(place, key, str(error).removeprefix(f"{key} "))
            except OverflowError:
                self.refuse(place, key, f"must be below 1e308, got {self.given[key]!r:.40}...")
        elif needed_by:
            self.mistakes.append(Mistake(place, key, f"{needed_by} needs a value for {key}", True))

    def refuse(self, place: str, key: str, cause: str) -> None:
        self.sources[place] = key
        self.mistakes.append(Mistake(place, key, cause))

    def take_optimizer(self, names: Collection[str]) -> None:
        def check(key: str, name: Any) -> str:
            if (found := optimizer_named(name, names)) is None:
                raise ValueError(f"must be one of {', '.join(map(repr, names))}, got {name!r}")
            self.optimizer = found
            for argument, value in _OPTIMIZERS[found][1].items():
                self.put(f"optimizer.{argument}", key, value)
            return _OPTIMIZERS[found][0]

        self.take("optimizer.name", "optimizer", check, needed_by="training")

    def section(self, name: str) -> dict[str, Any]:
        split = ((*place.partition("."), value) for place, value in self.values.items())
        return {key: value for section, _, key, value in split if section == name}

    def raise_mistakes(self, wanted: Callable[[Mistake], bool] = lambda _: True) -> None:
        if lines := dict.fromkeys(str(each) for each in self.mistakes if wanted(each)):
            raise ValueError("\n".join(lines))


def optimizer_named(name: object, names: Iterable[str]) -> str | None:
    """One form for adam, Adam and AdamOptimizer; None if `names` has no such optimizer."""

    def form(text: str) -> str:
        plain = "".join(filter(str.isalnum, text.lower())).removesuffix("optimizer")
        return "sgd" if plain == "gradientdescent" else plain

    return form(name) if isinstance(name, str) and form(name) in map(form, names) else None


def real(**limits: Any) -> Check:
    return lambda key, value: number(key, unquoted(key, value), **limits)


def count(key: str, value: Any) -> int:
    return integer(key, unquoted(key, value, steps=True), at_least=1)


def unquoted(key: str, value: Any, *, steps: bool = False) -> Any:
    """The number that a string spells. Anything else is left for a check to refuse."""
    if not isinstance(value, str):
        return value
    text = value.strip().replace("\N{MINUS SIGN}", "-")
    if re.search(r"\d,\d", text) or (steps and re.fullmatch(r"[1-9]\d{0,2}\.000", text)):
        raise ValueError(
            f"{key} must be a number, got {value!r}, where the separator may mark decimals or "
            "thousands: write it like 0.001 or 1000"
        )
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return value


def numbers(key: str, value: Any) -> list[Any]:
    """A list of numbers, from a list, from comma-separated text, or from one number."""
    if isinstance(value, str):
        value = value.strip("[]() ").split(",")
    elif isinstance(value, Mapping) or not isinstance(value, Iterable):
        value = [value]
    return [unquoted(key, item) for item in value]


def ignored_note(ignored: Iterable[str], absent: Collection[str]) -> str:
    """Lists the keys, and says where one is nearly a known key that is `absent`."""

    def shown(key: str) -> str:
        near = nearest(key, absent, form=lambda name: name.lower().replace("_", ""), cutoff=0.87)
        return f"{key} (did you mean {near}?)" if near else key

    keys = list(ignored)
    keys[:_MOST_SHOWN] = map(shown, keys[:_MOST_SHOWN])
    return f"these keys are ignored: {listed(keys, _MOST_SHOWN)}"


def _is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))
