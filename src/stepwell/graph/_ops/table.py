"""The table of ops, and how a node's attributes reach its op's function."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import typing
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from stepwell._arguments import flag
from stepwell.graph._nodes import Node

_F = TypeVar("_F", bound=Callable[..., Any])


class Op(NamedTuple):
    function: Callable[..., Any]
    random: bool
    check: Callable[[Node], str | None] | None = None
    is_users: bool = False


class Unsupported(Exception):
    """Says which op, or which use of one, cannot be run."""


_OPS: dict[str, Op] = {}
# What makes an op's function, which takes tensors, into one that takes strings.
ON_STRINGS: dict[str, Callable[[Callable[..., Any]], Callable[..., Any]]] = {}
_VALUE_TYPES = ("T", "Tparams", "Tvalues", "dtype")  # the attributes that can name strings


def register_op(*names: str, random: bool = False) -> Callable[[_F], _F]:
    """Decorate a function to have it run one of TensorFlow's ops in imported graphs.

    Its positional parameters get the node's inputs, and its keyword-only ones the attributes of the
    same names; one annotated with `Literal` allows only those values. It returns a tensor, or a
    tuple of them, and changes no input. Strings come and go as NumPy arrays of `bytes` objects.

    Args:
        *names: The ops that it runs, in place of any other function.
        random: Whether its results differ from call to call. Otherwise a call on constants is made
            only once.

    Example:
        >>> @sw.graph.register_op("ScaledTanh")
        ... def scaled_tanh(x, *, scale=1.0):
        ...     return scale * torch.tanh(x)
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"register_op takes the names of ops, as in @register_op('Erf'): {names!r}")
    _load_families()  # first, so that they do not replace this one
    return _entering(names, flag("random", random), None, is_users=True)


def op(
    *names: str, random: bool = False, check: Callable[[Node], str | None] | None = None
) -> Callable[[_F], _F]:
    """`register_op` for the families in this package. `check` names an attribute to refuse."""
    if taken := [name for name in names if name in _OPS]:
        raise ValueError(f"{', '.join(taken)} is in the table already")
    return _entering(names, random, check)


def _entering(
    names: tuple[str, ...],
    random: bool,
    check: Callable[[Node], str | None] | None,
    *,
    is_users: bool = False,
) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        _OPS.update(dict.fromkeys(names, Op(function, random, check, is_users)))
        return function

    return register


def table() -> dict[str, Op]:
    _load_families()
    return _OPS


def bind(node: Node) -> Op:
    """The node's op with its attributes filled in, so that it takes only the inputs."""
    if (found := table().get(node.op)) is None:
        raise Unsupported(node.op)
    keywords = {}
    for name, (required, allowed) in _attributes(found.function).items():
        if node.has(name):
            value = keywords[name] = node.get(name)
            if allowed and value not in allowed:
                raise Unsupported(f"{node.op} with {name}={value!r}")
        elif required:
            raise Unsupported(f"{node.op} without the attribute {name}")
    if found.check and (complaint := found.check(node)):
        raise Unsupported(f"{node.op} with {complaint}")
    function = functools.partial(found.function, **keywords) if keywords else found.function
    if (
        node.op in ON_STRINGS
        and not found.is_users
        and any(node.get(name) == "string" for name in _VALUE_TYPES)
    ):
        function = ON_STRINGS[node.op](function)
    return found._replace(function=function)


@functools.cache
def _attributes(function: Callable[..., Any]) -> dict[str, tuple[bool, tuple[Any, ...]]]:
    """An op's attributes: whether each is required, and the values that it is limited to."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # in an annotation
        signature = inspect.signature(function)
    except ValueError:  # one of torch's built-in functions
        return {}
    return {
        name: (
            each.default is each.empty,
            typing.get_args(each.annotation)
            if typing.get_origin(each.annotation) is Literal
            else (),
        )
        for name, each in signature.parameters.items()
        if each.kind is each.KEYWORD_ONLY
    }


@functools.cache
def _load_families() -> None:
    package = importlib.import_module(__package__)
    for family in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{__package__}.{family.name}")
