"""A set of typed hyperparameters, like `tf.contrib.training.HParams`."""

from __future__ import annotations

import contextlib
import json
import numbers
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from stepwell import _messages

_ASSIGNMENT = re.compile(
    r"\s*(?P<name>[^\W\d][\w.]*)\s*=\s*(?:\[(?P<items>[^\]]*)\]\s*|(?P<item>[^,\[]*))(?:,\s*|$)"
)
_TRUTHS = {"true": True, "True": True, "false": False, "False": False}


class _Type(NamedTuple):
    item: type | None  # None where the first value said nothing about it
    is_list: bool


class _UnknownName(KeyError, ValueError):
    """TensorFlow raises the one from `set_hparam`, and the other from `parse`."""

    __str__ = ValueError.__str__  # without KeyError's quotes


class HParams:
    """Hyperparameters as attributes. Each keeps the type of its first value.

    One that starts as None takes any value. An override with a bad entry changes nothing.
    """

    def __init__(self, /, **values: Any) -> None:
        self._types: dict[str, _Type] = {}
        for name, value in values.items():
            self.add_hparam(name, value)

    def add_hparam(self, name: str, value: Any) -> None:
        """Add a hyperparameter: a single value, or a list of values of one type."""
        if getattr(self, name, None) is not None:
            raise ValueError(f"the name {name!r} is taken; set_hparam changes a hyperparameter")
        is_list = isinstance(value, list | tuple)
        types = {type(item) for item in (value if is_list else [value])} - {type(None)}
        types = {float} if types == {int, float} else types
        self._types[name] = _Type(types.pop() if len(types) == 1 else None, is_list)
        setattr(self, name, value)

    def set_hparam(self, name: str, value: Any) -> None:
        """Change a hyperparameter that exists."""
        self.override_from_dict({name: value})

    def del_hparam(self, name: str) -> None:
        """Remove a hyperparameter, if it exists."""
        if self._types.pop(name, None):
            delattr(self, name)

    def override_from_dict(self, values_dict: Mapping[str, Any]) -> Self:
        """Change the hyperparameters that `values_dict` names."""
        if not isinstance(values_dict, Mapping):
            raise TypeError(f"overrides must be a mapping of names to values, got {values_dict!r}")
        vars(self).update({name: self._fitted(name, value) for name, value in values_dict.items()})
        return self

    def parse(self, values: str) -> Self:
        """Override from text such as `"a=1,b=[2,3],c=relu"`."""
        found: dict[str, Any] = {}
        rest = values.strip()
        while rest:
            if not (match := _ASSIGNMENT.match(rest)):
                raise ValueError(f"expected name=value or name=[value,...] at {rest!r}")
            name, rest = match["name"], rest[match.end() :]
            if name in found:
                raise ValueError(f"{name} is assigned twice in {values!r}")
            kind = self._type_of(name).item
            if match["items"] is None:
                found[name] = _read(match["item"].strip(), kind)
            else:
                found[name] = [_read(text, kind) for text in re.findall(r"[^\s,]+", match["items"])]
        return self.override_from_dict(found)

    def parse_json(self, values_json: str) -> Self:
        """Override from a JSON object."""
        return self.override_from_dict(json.loads(values_json))

    def to_json(
        self,
        indent: int | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        """The values as a JSON object. The arguments are those of `json.dumps`."""
        return json.dumps(self.values(), indent=indent, separators=separators, sort_keys=sort_keys)

    def values(self) -> dict[str, Any]:
        """The values by name."""
        return {name: getattr(self, name) for name in self._types}

    def get(self, key: str, default: Any = None) -> Any:
        """The value of `key`, or `default` if there is no such hyperparameter."""
        return getattr(self, key) if key in self else default

    def __contains__(self, key: object) -> bool:
        return key in self._types

    def __str__(self) -> str:
        """The values in the form that `parse` reads."""
        return ",".join(
            f"{name}=[{', '.join(map(str, value))}]"
            if isinstance(value, list | tuple)
            else f"{name}={value}"
            for name, value in self.values().items()
        )

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self.values().items())
        return f"{type(self).__name__}({values})"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _type_of(self, name: str) -> _Type:
        if name not in self._types:
            nearest = _messages.nearest(name, self._types)
            hint = f"did you mean {nearest!r}?" if nearest else f"known: {list(self._types)}"
            raise _UnknownName(f"unknown hyperparameter {name!r}; {hint}")
        return self._types[name]

    def _fitted(self, name: str, value: Any) -> Any:
        kind, is_list = self._type_of(name)
        if kind is None and not is_list:
            return value
        if isinstance(value, list | tuple) == is_list:
            with contextlib.suppress(TypeError, ValueError):
                return [_cast(item, kind) for item in value] if is_list else _cast(value, kind)
        allowed = f"{'a list of' if is_list else 'one'} {kind.__name__ if kind else 'values'}"
        raise ValueError(f"{name} must be {allowed}, got {value!r}")


def _read(text: str, kind: Any) -> Any:
    """What `text` most likely means. `_cast` decides whether that fits."""
    is_flag = kind is bool
    if kind is not None and not issubclass(kind, numbers.Number):
        return text
    if text in _TRUTHS:
        return _TRUTHS[text]
    with contextlib.suppress(ValueError):
        return bool(int(text)) if is_flag else int(text)
    with contextlib.suppress(ValueError):
        return float(text)
    return None if text == "None" else text


def _cast(value: Any, kind: Any) -> Any:
    """`value` as a `kind`, unless that would change its meaning."""
    if kind is None or type(value) is kind:
        return value
    if kind is bool or isinstance(value, bool):
        fits = False
    elif issubclass(kind, numbers.Number):
        fits = isinstance(value, numbers.Real)
        fits = fits and (value % 1 == 0 or not issubclass(kind, numbers.Integral))
    else:
        fits = isinstance(value, str) or not issubclass(kind, str)
    if not fits:
        raise ValueError(value)
    return value if isinstance(value, kind) else kind(value)
