"""What makes a module that was made at run time look like a written one to torch's tracers."""

from __future__ import annotations

import functools
import inspect
import keyword
import secrets
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from stepwell._compat.modules import SelfConverting

BY_TOKEN: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class NamedInputs(SelfConverting):
    """A module whose `forward` shows `inputs` as its parameters, as `dynamic_shapes` needs."""

    inputs: tuple[str, ...]
    _optional: frozenset[str]
    _written_class: type | None = None

    def _take(self, inputs: Sequence[str], optional: Collection[str]) -> None:
        self.inputs, self._optional = tuple(inputs), frozenset(optional)
        self.__class__ = _taking(self._written_class or type(self), self.inputs)
        # Compiled code finds the module by this, and may outlive it in a cache.
        self._token = secrets.randbits(62)
        BY_TOKEN[self._token] = self

    def _in_order(self, values: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
        """A value for each input. It is None for an optional one that was left out."""
        if len(values) > len(self.inputs):
            raise TypeError(f"The module takes {list(self.inputs)}, but got {len(values)} inputs")
        rest = self.inputs[len(values) :]
        if wrong := [name for name in named if name not in rest]:
            raise TypeError(
                f"The input {min(wrong)!r} is unknown or given twice: the module takes "
                f"{list(self.inputs)}"
            )
        given = [*values, *map(named.get, rest)]
        for name, value in zip(self.inputs, given, strict=True):
            if value is None and name not in self._optional:
                raise TypeError(f"The input {name!r} is missing, of {list(self.inputs)}")
        return given

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (self._written_class,), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.lru_cache(1024)
def _taking(written: Any, inputs: tuple[str, ...]) -> Any:
    def forward(self: Any, /, *values: Any, **named: Any) -> Any:
        return written.forward(self, *values, **named)

    kinds = inspect.Parameter
    words = {name for name in inputs if name.isidentifier() and not keyword.iskeyword(name)}
    is_plain = len(words - {"self", "named"}) == len(inputs)
    names = inputs if is_plain else [f"input_{place}" for place in range(len(inputs))]
    kind = kinds.POSITIONAL_OR_KEYWORD if is_plain else kinds.POSITIONAL_ONLY
    parameters = [kinds(name, kind, default=None) for name in names]
    parameters = [
        kinds("self", kinds.POSITIONAL_ONLY),
        *parameters,
        kinds("named", kinds.VAR_KEYWORD),
    ]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    members = {"forward": forward, "_written_class": written, "__module__": written.__module__}
    return type(written.__name__, (written,), members)
