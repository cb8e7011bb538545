"""The input producers. Each registers a runner, and takes constants or ops."""

from __future__ import annotations

import functools
from typing import Any

from stepwell._arguments import flag
from stepwell.v1._queues import producers
from stepwell.v1._queues.classes import fifo_buffer, stream
from stepwell.v1._queues.components import as_shapes
from stepwell.v1._queues.ops import Op, is_constant, value_of
from stepwell.v1._queues.queue import Queue
from stepwell.v1.queue_runner import add_queue_runner


def match_filenames_once(pattern: Any, name: str | None = None) -> Op:
    """An op for the sorted paths, as bytes, that match one glob or several at its first run."""
    paths = functools.cache(lambda: producers.matching_files(value_of(pattern)))
    return Op(lambda: list(paths()), name or "matching_filenames")


def limit_epochs(tensor: Any, num_epochs: int | None = None, name: str | None = None) -> Any:
    """An op that gives `tensor` in `num_epochs` runs, and then raises `OutOfRangeError`."""
    if num_epochs is None:
        return tensor
    return producers.limited(tensor, producers.Epochs(num_epochs), name or "limit_epochs")


def input_producer(
    input_tensor: Any,
    element_shape: Any = None,
    num_epochs: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    capacity: int = 32,
    shared_name: str | None = None,
    summary_name: str | None = None,
    name: str | None = None,
    cancel_op: Any = None,
) -> Queue:
    """A queue of the rows of `input_tensor`, each once in an epoch."""
    rows = producers.table(input_tensor, "input_tensor")
    shape = None if element_shape is None else as_shapes([element_shape], 1)[0]
    epochs = producers.Epochs(num_epochs)
    random = stream(seed) if flag("shuffle", shuffle) else None
    buffer = fifo_buffer(name or "input_producer", capacity, shared_name)
    runner = producers.producer(rows, buffer, shape, epochs, random, cancel_op)
    if is_constant(input_tensor):
        runner.queue._components[0].check(rows(), many=True)
    add_queue_runner(runner)
    return runner.queue


def string_input_producer(
    string_tensor: Any,
    num_epochs: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    capacity: int = 32,
    shared_name: str | None = None,
    name: str | None = None,
    cancel_op: Any = None,
) -> Queue:
    """A queue of strings, such as file names, as bytes."""
    strings = producers.table(string_tensor, "string_tensor", producers.check_strings)
    return input_producer(
        strings, [], num_epochs, shuffle, seed, capacity, shared_name, None, name, cancel_op
    )


def range_input_producer(
    limit: Any,
    num_epochs: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    capacity: int = 32,
    shared_name: str | None = None,
    name: str | None = None,
) -> Queue:
    """A queue of the numbers from 0 to `limit` - 1."""
    numbers = producers.indices(limit)
    return input_producer(numbers, [], num_epochs, shuffle, seed, capacity, shared_name, None, name)


def slice_input_producer(
    tensor_list: Any,
    num_epochs: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    capacity: int = 32,
    shared_name: str | None = None,
    name: str | None = None,
) -> list[Op]:
    """An op for each tensor. In one run, all give the same row."""
    if not isinstance(tensor_list, list | tuple):
        raise TypeError(f"tensor_list must be a list of tensors, got {type(tensor_list).__name__}")
    if not tensor_list:
        raise ValueError("tensor_list must hold at least one tensor")
    tables = [producers.table(each, f"tensor_list[{i}]") for i, each in enumerate(tensor_list)]
    length = functools.partial(producers.common_length, tables)
    limit = length() if is_constant(tensor_list) else length
    queue = range_input_producer(limit, num_epochs, shuffle, seed, capacity, shared_name, name)
    index = queue.dequeue()
    return [producers.row_of(rows, index) for rows in tables]
