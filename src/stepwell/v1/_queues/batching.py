"""Gathers single elements, made by any number of threads, into batches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from stepwell._arguments import flag, integer
from stepwell.v1._queues.buffer import Buffer
from stepwell.v1._queues.components import Component, as_shapes
from stepwell.v1._queues.ops import Op, is_constant, value_of
from stepwell.v1._queues.queue import Queue
from stepwell.v1._queues.runner import QueueRunner


def batched(
    inputs: Any,
    buffer: Buffer,
    batch_size: Any,
    *,
    keep_input: Any,
    many: bool,
    shapes: Any,
    pad: bool,
    smaller_last: bool,
) -> tuple[Any, QueueRunner]:
    """The ops of a batch, and a runner with a thread for each list or dict in `inputs`."""
    many, pad = flag("enqueue_many", many), flag("dynamic_pad", pad)
    smaller_last = flag("allow_smaller_final_batch", smaller_last)
    if not callable(batch_size):
        integer("batch_size", batch_size, at_least=1)
    if is_constant(keep_input):
        _as_keep(keep_input, many)
    keys = _keys(inputs)
    components = [
        Component(f"tensors[{key!r}] of {buffer.name!r}", shape=shape, pad=pad, learn=True)
        for key, shape in zip(keys, as_shapes(shapes, len(keys)), strict=True)
    ]
    queue = Queue(buffer, components, keys if isinstance(inputs[0], Mapping) else None)

    def enqueue(sources: list[Any]) -> Op:
        def put() -> None:
            parts = value_of(sources)  # even if dropped, so that a reader moves on
            keep = True if keep_input is True else _as_keep(value_of(keep_input), many)
            if keep is not False:
                queue._put(parts, many=many, keep=None if keep is True else keep)

        return Op(put, f"{buffer.name}/enqueue")

    runner = QueueRunner(queue, [enqueue(queue._in_order(tensors)) for tensors in inputs])
    return (queue.dequeue_up_to if smaller_last else queue.dequeue_many)(batch_size), runner


def _keys(inputs: Any) -> list[Any]:
    """The keys or positions that all inputs share, in the order that `shapes` has them."""
    if not isinstance(inputs, list | tuple) or not inputs:
        raise ValueError(f"tensors_list must be a list of at least one input, got {inputs!r}")
    found = []
    for tensors in inputs:
        if not isinstance(tensors, list | tuple | Mapping):
            raise TypeError(
                f"tensors must be a list or a dict, such as [op] or [op[0], op[1]]; got {tensors!r}"
            )
        named = isinstance(tensors, Mapping)
        found.append(sorted(tensors, key=str) if named else list(range(len(tensors))))
        if found[-1] != found[0]:
            raise ValueError(
                f"All inputs in tensors_list must have the same keys or length, got {found[0]} "
                f"and {found[-1]}"
            )
    if not found[0]:
        raise ValueError("tensors must hold at least one tensor")
    return found[0]


def _as_keep(given: Any, many: bool) -> bool | list[bool]:
    keep = torch.as_tensor(given)
    if keep.dtype != torch.bool and keep.numel():
        raise TypeError(f"keep_input must be boolean, got {given!r}")
    if keep.ndim > many:
        raise ValueError(
            "keep_input must be one boolean or, with enqueue_many=True, a vector of them; "
            f"got the shape {list(keep.shape)}"
        )
    return keep.tolist()
