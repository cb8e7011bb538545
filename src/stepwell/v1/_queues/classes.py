"""TensorFlow's queue classes. `shared_name` shares nothing, so a second use of one is refused."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from stepwell._arguments import integer
from stepwell.data._coordinator import Coordinator
from stepwell.errors import OutOfRangeError
from stepwell.v1._default_graph import default_graph
from stepwell.v1._queues.buffer import Buffer, ShuffleBuffer
from stepwell.v1._queues.components import Component, as_shapes
from stepwell.v1._queues.ops import evaluate
from stepwell.v1._queues.philox import Philox
from stepwell.v1._queues.queue import Queue
from stepwell.v1._queues.values import as_dtype
from stepwell.v1.queue_runner import start_queue_runners

_DEFAULT_GRAPH_SEED = 87654321
_SEED_RANGE = 2**31 - 1


class FIFOQueue(Queue):
    """Gives elements in the order they came. A capacity of -1 has no bound."""

    def __init__(
        self,
        capacity: int,
        dtypes: Any,
        shapes: Any = None,
        names: Any = None,
        shared_name: str | None = None,
        name: str = "fifo_queue",
    ) -> None:
        layout = _layout(name, dtypes, shapes, names)
        super().__init__(fifo_buffer(name, capacity, shared_name), *layout)


class PaddingFIFOQueue(Queue):
    """A `FIFOQueue` whose sizes given as None may vary; a batch is padded to its longest."""

    def __init__(
        self,
        capacity: int,
        dtypes: Any,
        shapes: Any,
        names: Any = None,
        shared_name: str | None = None,
        name: str = "padding_fifo_queue",
    ) -> None:
        if shapes is None:
            raise ValueError("A PaddingFIFOQueue needs shapes, with None for each size that varies")
        layout = _layout(name, dtypes, shapes, names, pad=True)
        super().__init__(fifo_buffer(name, capacity, shared_name), *layout)


class RandomShuffleQueue(Queue):
    """Gives elements at random, and keeps `min_after_dequeue` back until it is closed."""

    def __init__(
        self,
        capacity: int,
        min_after_dequeue: int,
        dtypes: Any,
        shapes: Any = None,
        names: Any = None,
        seed: int | None = None,
        shared_name: str | None = None,
        name: str = "random_shuffle_queue",
    ) -> None:
        layout = _layout(name, dtypes, shapes, names)
        buffer = shuffle_buffer(name, capacity, min_after_dequeue, seed, shared_name)
        super().__init__(buffer, *layout)


@contextlib.contextmanager
def open_batches(fetches: Any) -> Iterator[Iterator[Any]]:
    """Start the queue runners, and give an iterator of the values of `fetches`, a run for each.

    Leaving the block stops the threads, waits for them, and raises the first error among them.
    """
    coord = Coordinator()

    def batches() -> Iterator[Any]:
        with contextlib.suppress(OutOfRangeError):
            while True:
                yield evaluate(fetches)

    try:
        start_queue_runners(coord=coord)
        yield batches()
    except BaseException:
        coord.request_stop()
        with contextlib.suppress(Exception):  # the block's own error comes first
            coord.join(stop_grace_period_secs=5)
        raise
    coord.request_stop()
    coord.join()


def fifo_buffer(name: str, capacity: int, shared_name: str | None) -> Buffer:
    buffer = Buffer(name, _capacity(capacity))
    _claim(shared_name)
    return buffer


def shuffle_buffer(
    name: str,
    capacity: int,
    min_after_dequeue: int,
    seed: int | None,
    shared_name: str | None,
    *,
    when_full: bool = False,
) -> Buffer:
    limit, reserve = _capacity(capacity), integer("min_after_dequeue", min_after_dequeue)
    if limit <= reserve:
        raise ValueError(f"capacity {limit} must be bigger than min_after_dequeue {reserve}")
    when_full = when_full and limit < sys.maxsize
    buffer = ShuffleBuffer(name, limit, reserve, stream(seed), when_full=when_full)
    _claim(shared_name)
    return buffer


def stream(seed: int | None) -> Philox:
    """A queue's random stream. Without a seed, torch's stands in for the graph's."""
    if seed is not None:
        return Philox(_DEFAULT_GRAPH_SEED, integer("seed", seed, at_least=-(2**63)) % _SEED_RANGE)
    graph = default_graph()
    with graph.lock:
        graph.unseeded_shuffles += 1
        return Philox(torch.initial_seed(), graph.unseeded_shuffles)


def _capacity(capacity: int) -> int:
    return sys.maxsize if capacity == -1 else integer("capacity", capacity, at_least=1)


def _claim(shared_name: str | None) -> None:
    graph = default_graph()
    with graph.lock:
        if shared_name in graph.shared_names:
            raise ValueError(
                f"shared_name={shared_name!r} is in use. To share a queue, pass the queue itself."
            )
        if shared_name:
            graph.shared_names.add(shared_name)


def _layout(
    name: str, dtypes: Any, shapes: Any, names: Any, *, pad: bool = False
) -> tuple[list[Component], list[Any] | None]:
    dtypes = _listed(dtypes)
    keys = list(range(len(dtypes))) if names is None else _listed(names)
    if not dtypes:
        raise ValueError("dtypes must hold at least one dtype")
    if not len(dtypes) == len(keys) == len(set(keys)):
        raise ValueError(f"names must hold {len(dtypes)} different names, got {names!r}")
    components = [
        Component(f"component {key!r} of {name!r}", as_dtype(dtype), shape, pad=pad)
        for key, dtype, shape in zip(keys, dtypes, as_shapes(shapes, len(dtypes)), strict=True)
    ]
    return components, None if names is None else keys


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
