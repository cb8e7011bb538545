"""Ops and runs, which stand in for TensorFlow's graph and its session."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stepwell.v1._queues.ops import Op, evaluate, next_of
from stepwell.v1._queues.placeholder import Placeholder


def op(fn: Callable[[], Any] | Iterator[Any], *, name: str | None = None) -> Op:
    """An op: `fn` is called at most once in a run, whoever asks for its value.

    An iterator gives its next item in each run, and `OutOfRangeError` at its end.
    """
    name = name or getattr(fn, "__name__", type(fn).__name__)
    if isinstance(fn, Iterator):
        return Op(next_of(fn), str(name))
    if not callable(fn):
        raise TypeError(f"fn must be a function without arguments, or an iterator; got {fn!r}")
    return Op(fn, str(name))


def placeholder(dtype: Any = None, shape: Any = None, name: str | None = None) -> Op:
    """An op whose value comes from `feed_dict`.

    With a `dtype` or a `shape`, what is fed is made a tensor and checked.
    """
    return Placeholder(dtype, shape, name or "Placeholder")


def run(fetches: Any, feed_dict: Mapping[Op, Any] | None = None) -> Any:
    """`sess.run`: the values of an op, a callable or a tensor, or of lists and dicts of them."""
    return evaluate(fetches, feed_dict)
