"""Gives a value from a file the type that a signature asks for.

The sections of a job are dataclasses, so one mechanism serves them, our optimizers, schedules and
hooks, and the user's own functions.
"""

from __future__ import annotations

import collections.abc
import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from stepwell import _filesystem as fs
from stepwell._arguments import as_text
from stepwell.jobs import _schema
from stepwell.jobs._problems import Problems, below, key_hint, plain

INVALID: Any = object()  # stands for a value whose mistake has been noted

_NUMBER = re.compile(
    r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d{1,3})?|[-+]?\.?inf(inity)?", re.I | re.A
)
_MOST_DIGITS = 1000  # more would be slow to match and to convert
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LISTS = (list, tuple, collections.abc.Sequence, collections.abc.Iterable)
_TABLES = (dict, collections.abc.Mapping)


@dataclasses.dataclass(frozen=True)
class Parameter:
    hint: Any
    required: bool = False


def parameters_of(function: Callable[..., Any], skip: int = 0) -> dict[str, Parameter] | None:
    """What can be passed by name, after `skip` positions. "**" is there if anything can."""
    try:
        listed = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # a built-in that does not say
        return None
    found = {}
    for position, each in enumerate(listed):
        if each.kind is each.VAR_KEYWORD:
            found["**"] = Parameter(Any)
        elif each.kind is each.KEYWORD_ONLY or (
            each.kind is each.POSITIONAL_OR_KEYWORD and position >= skip
        ):
            found[each.name] = Parameter(_hint_of(function, each), each.default is each.empty)
    return found


def bound(
    parameters: Mapping[str, Parameter] | None,
    given: Mapping[str, Any],
    key: str,
    problems: Problems,
    *,
    others: Collection[str] = (),
) -> dict[str, Any]:
    """`given` with its values typed. `others` are the same table's keys that were taken out."""
    parameters = {"**": Parameter(Any)} if parameters is None else parameters
    known = [name for name in parameters if name != "**"]
    values = {}
    for name, value in given.items():
        if parameter := parameters.get(name, parameters.get("**")):
            values[name] = typed(value, parameter.hint, below(key, name), problems)
        else:
            problems.add(below(key, name), f"no such key. {key_hint(key, name, [*known, *others])}")
    for name in known:
        if parameters[name].required and name not in given:
            problems.add(below(key, name), "this is required, but missing")
            values[name] = INVALID
    return values


def fields_of(instance: Any) -> dict[str, Any]:
    """The fields of a dataclass that a file can set."""
    return {f.name: getattr(instance, f.name) for f in dataclasses.fields(instance) if f.init}


def is_valid(value: Any) -> bool:
    if _is_section(type(value)):
        value = fields_of(value)
    if isinstance(value, dict | list | tuple):
        return all(map(is_valid, value.values() if isinstance(value, dict) else value))
    return value is not INVALID


def typed(value: Any, wanted: Any, key: str, problems: Problems) -> Any:
    try:
        return _typed(value, wanted, key, problems)
    except _MisfitError as error:
        problems.add(key, error)
        return INVALID


class _WholeIfItCanBe:
    """What a default such as 64 suggests: 1e2 is then 100, but 0.5 is allowed."""


class _MisfitError(Exception):
    def __init__(self, wanted: str, value: object, advice: str = "") -> None:
        super().__init__(f"must be {wanted}, got {value!r}{advice}")


def _typed(value: Any, wanted: Any, key: str, problems: Problems) -> Any:
    origin, arguments = typing.get_origin(wanted) or wanted, typing.get_args(wanted)
    if origin in (typing.Union, types.UnionType):
        return _one_of(value, arguments, key, problems)
    if origin is Literal:
        for allowed in arguments:
            if value == allowed or plain(str(value)) == plain(str(allowed)):
                return allowed
        raise _MisfitError(f"one of {', '.join(map(repr, arguments))}", value)
    if isinstance(origin, enum.EnumMeta):
        members: Mapping[str, Any] = origin.__members__
        for name, member in members.items():
            if value == member.value or plain(str(value)) == plain(name):
                return member
        raise _MisfitError(f"one of {', '.join(map(repr, members))}", value)
    if origin is _WholeIfItCanBe:
        number = _decimal(value, "a number")
        return int(number) if math.isfinite(number) and number == int(number) else float(number)
    if origin in _SCALARS:
        return _SCALARS[origin](value)
    if origin in _LISTS:
        return _list(value, origin, arguments, key, problems)
    if origin in _TABLES:
        each = arguments[1] if arguments else Any
        return bound({"**": Parameter(each)}, _table(value), key, problems)
    if _is_section(origin):
        if isinstance(value, str) and hasattr(origin, "SHORT_FOR"):
            value = {origin.SHORT_FOR: value}
        return _section(origin, _table(value), key, problems)
    return os.path.expanduser(value) if isinstance(value, str) and value[:2] == "~/" else value


def _one_of(value: Any, members: tuple[Any, ...], key: str, problems: Problems) -> Any:
    if types.NoneType in members and (
        value is None or (isinstance(value, str) and value.lower() in ("none", "null"))
    ):
        return None
    kinds = [(typing.get_origin(each) or each, each) for each in members]
    known = [
        (origin, each)
        for origin, each in kinds
        if origin in (*_SCALARS, *_LISTS, *_TABLES, Literal, _WholeIfItCanBe)
        or _is_section(origin)
        or isinstance(origin, enum.EnumMeta)
    ]
    # The member that the value already is goes first, so that "1" stays a string where it may.
    forms = _LISTS if isinstance(value, list) else _TABLES if isinstance(value, dict) else ()
    known.sort(key=lambda pair: pair[0] is not type(value) and pair[0] not in forms)
    errors = []
    for _, member in known:
        try:
            return _typed(value, member, key, problems)
        except _MisfitError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return value


def _list(value: Any, origin: Any, members: tuple[Any, ...], key: str, problems: Problems) -> Any:
    if origin is tuple and members and members[-1] is not ...:
        if not isinstance(value, list) or len(value) != len(members):
            raise _MisfitError(f"a list of {len(members)} values", value)
    elif value is None:
        raise _MisfitError("a list", value)
    else:
        value = value if isinstance(value, list) else [value]
        members = (members[:1] or (Any,)) * len(value)
    pairs = enumerate(zip(value, members, strict=True))
    items = [typed(item, member, below(key, at), problems) for at, (item, member) in pairs]
    return tuple(items) if origin is tuple else items


def _section(kind: Any, given: dict[str, Any], key: str, problems: Problems) -> Any:
    parameters = dict(_fields_of_section(kind))
    rest = {}
    is_ours = kind.__module__ == _schema.__name__
    if is_ours and parameters.pop("rest", None):  # which what `name` names will check
        rest = {"rest": {name: each for name, each in given.items() if name not in parameters}}
        given = {name: each for name, each in given.items() if name in parameters}
    values = bound(parameters, given, key, problems)
    return kind(**values, **rest) if is_ours or is_valid(values) else INVALID


@functools.lru_cache(maxsize=64)  # a list may hold thousands of one kind
def _fields_of_section(kind: Any) -> dict[str, Parameter]:
    return parameters_of(kind) or {}


def _is_section(kind: object) -> bool:
    return isinstance(kind, type) and dataclasses.is_dataclass(kind)


def _table(value: object) -> dict[str, Any]:
    if value is None:  # a YAML heading with nothing below it
        return {}
    if not isinstance(value, dict):
        raise _MisfitError("a table of keys and values", value)
    return value


def _decimal(value: object, wanted: str) -> Decimal:
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return Decimal(value)
    text = value.strip().replace("\N{MINUS SIGN}", "-") if isinstance(value, str) else ""
    text = text if len(text) <= _MOST_DIGITS else ""
    if _NUMBER.fullmatch(text):
        return Decimal(text.lower().replace(".inf", "inf"))
    advice = ""
    if re.fullmatch(r"[-+]?[\d.]*\d(,[\d.]+)+([eE][-+]?\d+)?", text):
        advice = ". A comma may mark decimals or thousands: write it like 0.001 or 1000"
    raise _MisfitError(wanted, value, advice)


def _whole(value: object) -> int:
    number = _decimal(value, "a whole number")
    if not math.isfinite(number) or number != int(number):
        raise _MisfitError("a whole number", value)
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.000", value.strip()):
        raise _MisfitError("a whole number", value, ". The point may mark decimals or thousands")
    return int(number)


def _flag(value: object) -> bool:
    if (flag := {**_FLAGS, "1": True, "0": False}.get(str(value).strip().lower())) is None:
        raise _MisfitError("true or false", value)
    return flag


def _text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise _MisfitError("a string", value, ". Put it in quotes" * isinstance(value, float))
    return os.path.expanduser(value) if str(value)[:2] == "~/" else str(value)  # type: ignore[type-var,return-value]


_SCALARS: dict[Any, Callable[[Any], Any]] = {
    bool: _flag,
    int: _whole,
    float: lambda value: float(_decimal(value, "a number")),
    str: _text,
    Path: lambda value: fs.at(as_text("A path", _text(value))),
}


def _hint_of(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """The annotation, or else what the default suggests."""
    annotation, default = parameter.annotation, parameter.default
    if isinstance(annotation, str):
        # One by one, since a name that only a type checker knows must not cost the others.
        definer = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
        home = sys.modules.get(getattr(definer, "__module__", ""))
        holder = types.SimpleNamespace(__annotations__={"it": annotation})
        annotation = parameter.empty
        with contextlib.suppress(Exception):
            annotation = typing.get_type_hints(holder, vars(home) if home else {})["it"]
    if annotation is not parameter.empty:
        return annotation | None if default is None and isinstance(annotation, type) else annotation
    if type(default) is int:
        return _WholeIfItCanBe | None
    return type(default) | None if type(default) in (bool, float, str) else Any
