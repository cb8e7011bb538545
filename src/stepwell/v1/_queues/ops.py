"""Ops: values that are computed when asked for, and at most once in a run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from torch import Tensor

from stepwell.data._waiting import wait
from stepwell.errors import OutOfRangeError, StepwellError


class _Run:
    def __init__(self, fed: Mapping[Op, Any]) -> None:
        self.values = {op: op._accept(value) for op, value in fed.items()}
        self.errors: dict[Op, Exception] = {}
        self.begun: set[Op] = set()


class _Current(threading.local):
    run: _Run | None = None


_current = _Current()


class Op:
    """Call it for its value in this thread's run. Outside a run, the call is a run of its own."""

    def __init__(self, function: Callable[[], Any], name: str) -> None:
        self._function = function
        self.name = name

    def __call__(self) -> Any:
        run = _current.run
        if run is None:
            return _in_new_run(self, {})
        if self in run.values:
            return run.values[self]
        if self in run.errors:
            raise run.errors[self]
        if self in run.begun:
            raise StepwellError(f"{self!r} needs its own value")
        run.begun.add(self)
        try:
            value = run.values[self] = _call(self._function)
        except Exception as error:
            run.errors[self] = error
            raise
        return value

    def __getitem__(self, key: Any) -> Op:
        """An op for one part of this op's value."""
        return Op(lambda: self()[key], f"{self.name}[{key!r}]")

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no value yet. Call it, or take its parts as op[0], op[1].")

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self!r} is neither true nor false. Call it for its value.")

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def _accept(self, fed: Any) -> Any:
        """The value that this op has when it is fed `fed`."""
        return fed


def next_of(iterator: Iterator[Any]) -> Callable[[], Any]:
    """A function that several threads may call, although a generator admits only one."""
    lock = threading.Lock()

    def advance() -> Any:
        wait(lambda seconds: lock.acquire(timeout=seconds))
        try:
            return next(iterator)
        finally:
            lock.release()

    return advance


def evaluate(fetches: Any, feed_dict: Mapping[Op, Any] | None = None) -> Any:
    """The values of a nest of ops, callables and tensors, taken in order, in one run.

    A tensor is copied, so that its value stays as it was. Inside a run this joins that run,
    unless it is given a `feed_dict`.
    """
    if feed_dict is None and _current.run is not None:
        return _map(_fetch, fetches)
    if not isinstance(feed_dict, Mapping | None):
        raise TypeError(f"feed_dict must be a dict from ops to values, got {feed_dict!r}")
    for key in feed_dict or {}:
        if not isinstance(key, Op):
            raise TypeError(f"The keys of feed_dict must be placeholders or other ops, got {key!r}")
    return _in_new_run(lambda: _map(_fetch, fetches), feed_dict or {})


def value_of(source: Any) -> Any:
    """`source`, with each op or callable in it replaced by its value. All else is a constant."""
    return _map(lambda leaf: _call(leaf) if callable(leaf) else leaf, source)


def is_constant(source: Any) -> bool:
    leaves: list[Any] = []
    _map(leaves.append, source)
    return not any(map(callable, leaves))


def _in_new_run(function: Callable[[], Any], fed: Mapping[Op, Any]) -> Any:
    outer = _current.run
    try:
        _current.run = _Run(fed)
        return function()
    finally:
        _current.run = outer


def _call(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except StopIteration as error:  # as in tf.py_func
        raise OutOfRangeError("An op's iterator has ended") from error


def _fetch(leaf: Any) -> Any:
    if callable(leaf):
        return _call(leaf)
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    if leaf is None:  # what `minimize` returns, having acted at once
        return None
    raise TypeError(
        f"Cannot fetch {leaf!r}: give an op, a callable, a tensor, or a list or dict of them"
    )


def _map(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, Mapping):
        return {key: _map(function, part) for key, part in nest.items()}
    if not isinstance(nest, list | tuple):
        return function(nest)
    parts = [_map(function, part) for part in nest]
    if isinstance(nest, list):
        return parts
    return type(nest)(*parts) if hasattr(nest, "_fields") else tuple(parts)
