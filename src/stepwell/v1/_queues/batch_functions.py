"""The eight batch functions. Each registers a runner, and returns ops in the form of its input."""

from __future__ import annotations

from typing import Any

from stepwell._arguments import integer
from stepwell.v1._queues.batching import batched
from stepwell.v1._queues.buffer import Buffer
from stepwell.v1._queues.classes import fifo_buffer, shuffle_buffer
from stepwell.v1.queue_runner import add_queue_runner


def batch(
    tensors: Any,
    batch_size: Any,
    num_threads: int = 1,
    capacity: int = 32,
    enqueue_many: bool = False,
    shapes: Any = None,
    dynamic_pad: bool = False,
    allow_smaller_final_batch: bool = False,
    shared_name: str | None = None,
    name: str | None = None,
) -> Any:
    """Batches of a list or dict of ops, which `num_threads` threads evaluate again and again."""
    buffer = fifo_buffer(name or "batch", capacity, shared_name)
    inputs = _repeated(tensors, num_threads)
    return _batch(
        inputs,
        buffer,
        batch_size,
        True,
        enqueue_many,
        shapes,
        dynamic_pad,
        allow_smaller_final_batch,
    )


def maybe_batch(
    tensors: Any,
    keep_input: Any,
    batch_size: Any,
    num_threads: int = 1,
    capacity: int = 32,
    enqueue_many: bool = False,
    shapes: Any = None,
    dynamic_pad: bool = False,
    allow_smaller_final_batch: bool = False,
    shared_name: str | None = None,
    name: str | None = None,
) -> Any:
    """As `batch`, of the elements for which `keep_input` is true."""
    buffer = fifo_buffer(name or "batch", capacity, shared_name)
    inputs = _repeated(tensors, num_threads)
    return _batch(
        inputs,
        buffer,
        batch_size,
        keep_input,
        enqueue_many,
        shapes,
        dynamic_pad,
        allow_smaller_final_batch,
    )


def batch_join(
    tensors_list: Any,
    batch_size: Any,
    capacity: int = 32,
    enqueue_many: bool = False,
    shapes: Any = None,
    dynamic_pad: bool = False,
    allow_smaller_final_batch: bool = False,
    shared_name: str | None = None,
    name: str | None = None,
) -> Any:
    """As `batch`, with a thread for each list or dict in `tensors_list`."""
    buffer = fifo_buffer(name or "batch_join", capacity, shared_name)
    return _batch(
        tensors_list,
        buffer,
        batch_size,
        True,
        enqueue_many,
        shapes,
        dynamic_pad,
        allow_smaller_final_batch,
    )


def maybe_batch_join(
    tensors_list: Any,
    keep_input: Any,
    batch_size: Any,
    capacity: int = 32,
    enqueue_many: bool = False,
    shapes: Any = None,
    dynamic_pad: bool = False,
    allow_smaller_final_batch: bool = False,
    shared_name: str | None = None,
    name: str | None = None,
) -> Any:
    """As `batch_join`, of the elements for which `keep_input` is true."""
    buffer = fifo_buffer(name or "batch_join", capacity, shared_name)
    return _batch(
        tensors_list,
        buffer,
        batch_size,
        keep_input,
        enqueue_many,
        shapes,
        dynamic_pad,
        allow_smaller_final_batch,
    )


def shuffle_batch(
    tensors: Any,
    batch_size: Any,
    capacity: int,
    min_after_dequeue: int,
    num_threads: int = 1,
    seed: int | None = None,
    enqueue_many: bool = False,
    shapes: Any = None,
    allow_smaller_final_batch: bool = False,
    shared_name: str | None = None,
    name: str | None = None,
) -> Any:
    """As `batch`, drawn at random so that at least `min_after_dequeue` elements stay behind."""
    buffer = _shuffling(name or "shuffle_batch", capacity, min_after_dequeue, seed, shared_name)
    inputs = _repeated(tensors, num_threads)
    return _batch(
        inputs, buffer, batch_size, True, enqueue_many, shapes, False, allow_smaller_final_batch
    )


def maybe_shuffle_batch(
    tensors: Any,
    batch_size: Any,
    capacity: int,
    min_after_dequeue: int,
    keep_input: Any,
    num_threads: int = 1,
    seed: int | None = None,
    enqueue_many: bool = False,
    shapes: Any = None,
    allow_smaller_final_batch: bool = False,
    shared_name: str | None = None,
    name: str | None = None,
) -> Any:
    """As `shuffle_batch`, of the elements for which `keep_input` is true."""
    buffer = _shuffling(name or "shuffle_batch", capacity, min_after_dequeue, seed, shared_name)
    inputs = _repeated(tensors, num_threads)
    return _batch(
        inputs,
        buffer,
        batch_size,
        keep_input,
        enqueue_many,
        shapes,
        False,
        allow_smaller_final_batch,
    )


def shuffle_batch_join(
    tensors_list: Any,
    batch_size: Any,
    capacity: int,
    min_after_dequeue: int,
    seed: int | None = None,
    enqueue_many: bool = False,
    shapes: Any = None,
    allow_smaller_final_batch: bool = False,
    shared_name: str | None = None,
    name: str | None = None,
) -> Any:
    """As `shuffle_batch`, with a thread for each list or dict in `tensors_list`."""
    buffer = _shuffling(
        name or "shuffle_batch_join", capacity, min_after_dequeue, seed, shared_name
    )
    return _batch(
        tensors_list,
        buffer,
        batch_size,
        True,
        enqueue_many,
        shapes,
        False,
        allow_smaller_final_batch,
    )


def maybe_shuffle_batch_join(
    tensors_list: Any,
    batch_size: Any,
    capacity: int,
    min_after_dequeue: int,
    keep_input: Any,
    seed: int | None = None,
    enqueue_many: bool = False,
    shapes: Any = None,
    allow_smaller_final_batch: bool = False,
    shared_name: str | None = None,
    name: str | None = None,
) -> Any:
    """As `shuffle_batch_join`, of the elements for which `keep_input` is true."""
    buffer = _shuffling(
        name or "shuffle_batch_join", capacity, min_after_dequeue, seed, shared_name
    )
    return _batch(
        tensors_list,
        buffer,
        batch_size,
        keep_input,
        enqueue_many,
        shapes,
        False,
        allow_smaller_final_batch,
    )


def _repeated(tensors: Any, num_threads: int) -> list[Any]:
    return [tensors] * integer("num_threads", num_threads, at_least=1)


def _shuffling(
    name: str, capacity: int, reserve: int, seed: int | None, shared_name: str | None
) -> Buffer:
    return shuffle_buffer(name, capacity, reserve, seed, shared_name, when_full=seed is not None)


def _batch(
    inputs: Any,
    buffer: Buffer,
    size: Any,
    keep: Any,
    many: bool,
    shapes: Any,
    pad: bool,
    smaller: bool,
) -> Any:
    outputs, runner = batched(
        inputs,
        buffer,
        size,
        keep_input=keep,
        many=many,
        shapes=shapes,
        pad=pad,
        smaller_last=smaller,
    )
    add_queue_runner(runner)
    return outputs
