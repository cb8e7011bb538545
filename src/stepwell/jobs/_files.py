"""Reads TOML, YAML and JSON as people and their editors save them."""

from __future__ import annotations

import functools
import json
import re
import tomllib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import Node

from stepwell.errors import SettingsError
from stepwell.jobs._problems import shortened

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
# These two count what YAML's aliases stand for.
MAX_VALUES = 100_000
MAX_CHARACTERS = 16 * MAX_BYTES
_MOST_KEYS_OF_A_JOB = 1000
_MOST_BITS = 14_000  # of a number that Python will still print

# A string that is never closed matches too, or each quote in it would begin another search.
_JSON_STRING = r'"(?:\\.|[^"\\\n])*+"?'
_JSON_COMMENT = re.compile(rf"({_JSON_STRING})|//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
_JSON_LAST_COMMA = re.compile(rf"({_JSON_STRING})|,(?=\s*+[]}}])")
_TOML_TEXT = re.compile(  # strings of four kinds, and comments
    r'"""(?:\\.|[^\\"]|"(?!""))*+"*|'
    r"'''(?:[^']|'(?!''))*+'*|"
    rf"{_JSON_STRING}|'[^'\n]*+'?|#[^\n]*",
    re.S,
)
_TOML_DEEP_KEY = re.compile(rf"(?:\.[\w \t-]++){{{MAX_DEPTH + 1}}}")
# No-break spaces, as a web page has them, in the indentation and round a line's first key.
_PASTED_SPACES = re.compile(r"^[ \xa0-]*+(?:[\w.\"]++[ \xa0]*+[=:][ \xa0]*)?", re.M)
_ADVICE = {
    r"\d,\d": "A comma may mark decimals or thousands: write it like 0.001 or 1000.",
    "[\u201c\u201d\u2018\u2019]": "Use straight quotes, not curly ones.",
    r'"[^"]*\\': "Write a path with forward slashes.",
    r"^\s*\t": "In YAML, indent with spaces, not tabs.",
}


class _SyntaxError(Exception):
    def __init__(self, cause: str, line: int | None = None) -> None:
        self.cause, self.line = cause, line


class _Size:
    """Counts what has been read, and stops at the limits."""

    def __init__(self, most_values: int = MAX_VALUES) -> None:
        self._values_left, self._characters_left = most_values, MAX_CHARACTERS

    def add(self, *, values: int = 0, characters: int = 0) -> None:
        self._values_left -= values
        self._characters_left -= characters
        if self._values_left < 0:
            raise _SyntaxError(f"it has more than the {MAX_VALUES:,} values that settings may have")
        if self._characters_left < 0:
            raise _SyntaxError(f"its aliases stand for more than {MAX_CHARACTERS:,} characters")


def read(path: Path, *, is_job: bool = False) -> dict[str, Any]:
    """The file's table. It holds only dicts with string keys, lists, and JSON's kinds of value.

    Without `is_job`, the file may be another program's, with any keys.
    """
    text = ""
    try:
        parse = _parser_for(path, is_job)
        text = re.sub(r"\r\n?", "\n", _decoded(path))
        text = _PASTED_SPACES.sub(lambda found: found[0].replace("\xa0", " "), text)
        table = _checked(parse(text), 0, _Size())
        if not table or not isinstance(table, dict):
            raise _SyntaxError("it must hold keys with values" if table else "it is empty")
    except OSError as error:
        raise SettingsError(shortened(f"{path}: {error.strerror}")) from None
    except RecursionError:
        raise SettingsError(f"{path}: it is nested more than {MAX_DEPTH} deep") from None
    except _SyntaxError as error:
        raise SettingsError(f"{path}: {_located(error, text)}") from None
    return table


def value_of(text: str) -> Any:
    """A value typed on the command line: a number, a flag, null, [a, list], {a: table} or text."""
    try:
        value = _checked(_yaml(text), 0, _Size())
    except (_SyntaxError, RecursionError):
        return text
    is_spelt_out = text.lstrip()[:1] in ("[", "{", '"', "'")
    is_text = isinstance(value, str | list | dict) or "#" in text or not text
    return text if is_text and not is_spelt_out else value


def _parser_for(path: Path, is_job: bool) -> Callable[[str], Any]:
    yaml = functools.partial(_yaml, is_job=is_job)
    parsers: dict[str, Callable[[str], Any]] = {
        ".toml": _toml,
        ".yaml": yaml,
        ".yml": yaml,
        ".json": _json,
        ".jsonc": _json,
    }
    for suffix in reversed(path.suffixes):  # an editor may have added ".txt"
        if suffix.lower() in parsers:
            return parsers[suffix.lower()]
    path.stat()
    raise _SyntaxError("its name must end in .toml, .yaml or .json, to tell its format")


def _decoded(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise _SyntaxError(f"it is larger than the {MAX_BYTES:,} bytes that settings may have")
    # Libraries that weigh one encoding against another misread short files. This does not guess.
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or 0 in data:
            raise _SyntaxError(f"it is not text, or is damaged at byte {error.start}") from None
    warnings.warn(f"{path} is not UTF-8, and is read as Windows-1252.", stacklevel=2)
    return data.decode("cp1252", errors="replace")


def _toml(text: str) -> Any:
    if _TOML_DEEP_KEY.search(_TOML_TEXT.sub("text", text)):  # which would take quadratic time
        raise RecursionError
    try:
        return tomllib.loads(text)
    except ValueError as error:
        cause, _, place = str(error).partition(" (at ")
        if re.match("Cannot (overwrite|declare)|Duplicate", cause):
            cause = "this key is given twice"
        elif cause == "Invalid value":
            cause = "this is no value in TOML, where text needs quotes"
        found = re.match(r"line (\d+)", place)
        raise _SyntaxError(cause, int(found[1]) if found else text.count("\n") + 1) from None


def _yaml(text: str, *, is_job: bool = False) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            reader = YAML(typ="safe", pure=True)  # YAML 1.2, in which 1e-3 is a number
            reader.Composer, reader.Constructor = _BoundedComposer, _BoundedConstructor
            reader.composer.entries_left = _MOST_KEYS_OF_A_JOB if is_job else MAX_VALUES
            return reader.load(text)
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error)
        if isinstance(error, DuplicateKeyError):
            cause = "this key is given twice"
        raise _SyntaxError(cause, mark and mark.line + 1) from None


class _BoundedComposer(Composer):
    """Gives up early on what cannot be settings, since this parser takes 10 s for a megabyte."""

    entries_left, _depth = MAX_VALUES, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self._depth > MAX_DEPTH + 2:  # a merge key's list and table are not levels of the result
            raise RecursionError
        if self._depth == 1 and index is not None:
            self.entries_left -= 1
            if self.entries_left < 0:
                raise _SyntaxError("it has far more entries at its top level than a job has keys")
        self._depth += 1
        try:
            return super().compose_node(parent, index)
        finally:
            self._depth -= 1


class _BoundedConstructor(SafeConstructor):
    """Measures a document before it is built, since merge keys (`<<`) copy what they name."""

    def construct_document(self, node: Node) -> Any:
        # Merged values may be overridden, so `_checked` has the last word on their number.
        size, waiting = _Size(4 * MAX_VALUES), [node]
        while waiting:
            if isinstance(content := waiting.pop().value, str):
                size.add(characters=len(content))
                continue
            size.add(values=len(content))
            for each in content:
                waiting += each if isinstance(each, tuple) else [each]
        return super().construct_document(node)


def _json(text: str) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = {}
        for key, value in pairs:
            if key in result:
                raise _SyntaxError(f"the key {key!r} is given twice")
            result[key] = value
        return result

    for extra in (_JSON_COMMENT, _JSON_LAST_COMMA):
        text = extra.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    try:
        return json.loads(text, object_pairs_hook=table) if text.strip() else None
    except ValueError as error:
        raise _SyntaxError(
            getattr(error, "msg", str(error)), getattr(error, "lineno", None)
        ) from None


def _checked(value: Any, depth: int, size: _Size) -> Any:
    if depth > MAX_DEPTH:
        raise RecursionError
    size.add(values=1)
    if isinstance(value, dict):
        return {str(_plain(key)): _checked(each, depth + 1, size) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_checked(each, depth + 1, size) for each in value]
    return _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise _SyntaxError("it has a number with thousands of digits")
    return value if isinstance(value, int | float | str | None) else str(value)  # such as a date


def _located(error: _SyntaxError, text: str) -> str:
    cause = shortened(error.cause[:1].lower() + error.cause[1:])
    if error.line is None:
        return cause
    line = "".join(text.split("\n")[error.line - 1 : error.line])
    advice = [each for pattern, each in _ADVICE.items() if re.search(pattern, line)]
    return " ".join([f"line {error.line}, {line.strip()[:200]!r}: {cause}.", *advice[:1]])
