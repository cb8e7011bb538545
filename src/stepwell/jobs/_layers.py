"""Lays a job file over the files that it includes, and the command line's overrides over it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from stepwell._urls import redacted
from stepwell.errors import SettingsError
from stepwell.jobs import _files
from stepwell.jobs._dialects import OlderKeys, is_foreign
from stepwell.jobs._problems import Problems, below
from stepwell.jobs._values import is_valid, typed

Table = dict[str, Any]

# The key that a string stands for, in place of these tables.
_SHORT_FOR = {
    "model": "function",
    "loss": "function",
    "data": "function",
    "data.transform": "function",
    "evaluation.data": "function",
    "evaluation.function": "function",
    "optimizer": "name",
    "schedule": "name",
    "warm_start": "path",
    "cluster": "strategy",
}
_MAX_INCLUDES = 32


def combined(
    path: Path, overrides: Iterable[str], problems: Problems, recorded: Table | None = None
) -> Table:
    table: Table = {}
    older = OlderKeys(problems)
    if recorded is None:
        _add_file(table, path, [], older, problems)
    else:
        origin = "the run's settings"
        recorded = _with_secrets(recorded, path)
        _merge(table, older.native_part(copy.deepcopy(recorded), origin), "", origin, problems)
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals or not all(key.split(".")):
            raise SettingsError(
                f"--set {override}: write it as key=value, such as optimizer.lr=0.01"
            )
        for value in older.native_part({key: _files.value_of(text)}, "--set").values():
            _override(table, key, value, problems)
    older.resolve(table)
    return table


def _with_secrets(recorded: Table, path: Path) -> Any:
    """A run records its URLs without passwords and queries, so those are taken from the file."""
    urls: dict[str, str] = {}

    def each_text(value: Any, change: Callable[[str], str]) -> Any:
        if isinstance(value, dict):
            return {key: each_text(each, change) for key, each in value.items()}
        if isinstance(value, list):
            return [each_text(each, change) for each in value]
        return change(value) if isinstance(value, str) and "://" in value else value

    with contextlib.suppress(SettingsError, OSError):  # the run's settings stand without the file
        each_text(
            combined(path, (), Problems(str(path))), lambda url: urls.setdefault(redacted(url), url)
        )
    return each_text(recorded, lambda url: urls.get(url, url))


def _add_file(
    table: Table, path: Path, seen: list[Path], older: OlderKeys, problems: Problems
) -> None:
    if path.resolve() in seen or len(seen) > _MAX_INCLUDES:
        raise SettingsError(f"{path}: it is included twice, or after {_MAX_INCLUDES} other files")
    seen.append(path.resolve())
    own = _files.read(path, is_job=len(seen) == 1)
    if len(seen) > 1 and is_foreign(own):
        older.native_part(own, str(path), foreign=True)
        return
    included = typed(own.pop("include", []), list[Path], "include", problems)
    for name in included if is_valid(included) else ():
        _add_file(table, path.parent / name, seen, older, problems)
    _merge(table, older.native_part(own, str(path)), "", str(path), problems)


def _merge(table: Table, layer: Table, key: str, origin: str, problems: Problems) -> None:
    for name, value in layer.items():
        place = below(key, name)
        if isinstance(value, str) and place in _SHORT_FOR:
            value = None if value.lower() in ("none", "null") else {_SHORT_FOR[place]: value}
        if isinstance(value, dict):
            if not isinstance(table.get(name), dict):
                _note_origin(place, origin, table.get(name), problems)
                table[name] = {}
            _merge(table[name], value, place, origin, problems)
        else:
            _note_origin(place, origin, table.get(name), problems)
            table[name] = value


def _override(table: Table, key: str, value: Any, problems: Problems) -> None:
    """A number in the key picks an item of a list, as in hooks.0.patience."""
    *path, last = key.split(".")
    holder: Any = table
    for depth, name in enumerate([*path, last]):
        place = ".".join(path[:depth])
        if isinstance(holder, list):
            if not name.isdecimal() or int(name) >= len(holder):
                raise SettingsError(
                    f"--set {key}: {place} has {len(holder)} items, numbered from 0"
                )
            if depth == len(path):
                _note_origin(key, "--set", holder[int(name)], problems)
                holder[int(name)] = value
                return
            holder = holder[int(name)]
        elif not isinstance(holder, dict):
            raise SettingsError(f"--set {key}: {place} is {holder!r}, which has no keys")
        elif depth == len(path):
            _merge(holder, {name: value}, place, "--set", problems)
        else:
            if holder.get(name) is None:
                _merge(holder, {name: {}}, place, "--set", problems)
            holder = holder[name]


def _note_origin(key: str, origin: str, replaced: Any, problems: Problems) -> None:
    for earlier in _keys_within(replaced, key):
        problems.origins.pop(earlier, None)
    problems.origins[key] = origin


def _keys_within(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict | list):
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield below(key, name)
            yield from _keys_within(each, below(key, name))
