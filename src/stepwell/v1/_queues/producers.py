"""Queues that are filled with the rows of a tensor, epoch after epoch."""

from __future__ import annotations

import glob
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from stepwell import _filesystem as fs
from stepwell import _urls
from stepwell._arguments import integer
from stepwell.errors import OutOfRangeError
from stepwell.v1._queues.buffer import Buffer
from stepwell.v1._queues.components import Component, Shape
from stepwell.v1._queues.ops import Op, is_constant, value_of
from stepwell.v1._queues.philox import Philox
from stepwell.v1._queues.queue import Queue
from stepwell.v1._queues.runner import QueueRunner, on_restart
from stepwell.v1._queues.values import Value, as_result, as_value, dtype_of, select


class Epochs:
    """Counts calls, and is out of range after `limit` of them."""

    def __init__(self, limit: int | None) -> None:
        self.limit = None if limit is None else integer("num_epochs", limit, at_least=1)
        self._begun = 0
        self._lock = threading.Lock()

    def begin(self) -> None:
        on_restart(self._rewind)
        with self._lock:
            if self._begun == self.limit:
                raise OutOfRangeError(f"Reached the limit of {self.limit} epochs")
            self._begun += 1

    def _rewind(self) -> None:
        self._begun = 0


def limited(source: Any, epochs: Epochs, name: str) -> Op:
    def value() -> Any:
        epochs.begin()
        return value_of(source)

    return Op(value, name)


def table(source: Any, name: str, check: Callable[[Value], None] | None = None) -> Op:
    """An op for `source` as an array of rows. A constant is converted and checked once, now."""

    def convert() -> Value:
        value = as_value(value_of(source))
        if value.ndim == 0:
            raise ValueError(f"{name} must have an axis of elements, got {as_result(value)!r}")
        if check is not None:
            check(value)
        return value

    if not is_constant(source):
        return Op(convert, name)
    constant = convert()
    return Op(lambda: constant, name)


def check_strings(value: Value) -> None:
    if len(value) == 0:
        raise ValueError(
            "string_input_producer requires a non-null input tensor. Did a pattern match no file?"
        )
    if dtype_of(value) is not bytes or value.ndim != 1:
        raise TypeError(f"string_tensor must be a list of strings, got {as_result(value)!r}")


def producer(
    rows: Op,
    buffer: Buffer,
    shape: Shape | None,
    epochs: Epochs,
    random: Philox | None,
    cancel_op: Any = None,
) -> QueueRunner:
    """A runner that enqueues all of `rows` in each epoch, shuffled if `random` is given."""
    queue = Queue(buffer, [Component(f"the input of {buffer.name!r}", shape=shape, learn=True)])

    def epoch() -> Value:
        epochs.begin()
        value: Value = rows()
        if len(value) == 0 and epochs.limit is None:
            raise ValueError(f"The input of {buffer.name!r} is empty, so no element would come")
        if random is None:
            return value
        on_restart(random.rewind)
        return select(value, random.permutation(len(value)))

    return QueueRunner(queue, [queue.enqueue_many([epoch])], cancel_op=cancel_op)


def indices(limit: Any) -> Any:
    def count() -> torch.Tensor:
        return torch.arange(integer("limit", value_of(limit)), device="cpu")

    return count if callable(limit) else count()


def common_length(tables: list[Op]) -> int:
    lengths = [len(each()) for each in tables]
    if len(set(lengths)) > 1:
        raise ValueError(f"The tensors in tensor_list must be equally long, got {lengths}")
    return lengths[0]


def row_of(rows: Op, index: Op) -> Op:
    def row() -> Any:
        value = rows()[int(index())]
        return value.clone() if isinstance(value, torch.Tensor) else as_result(value)

    return Op(row, rows.name)


def matching_files(pattern: Any) -> list[bytes]:
    one = isinstance(pattern, str | bytes | os.PathLike) or not isinstance(pattern, Iterable)
    patterns = [_urls.parse(os.fsdecode(each)) for each in ([pattern] if one else pattern)]
    found = (
        fs.glob(each) if fs.is_url(each) else glob.glob(each, include_hidden=True)
        for each in patterns
    )
    return sorted(os.fsencode(path) for paths in found for path in paths)
