"""Adds up a small tensor over a few ranks in one hop.

gloo's ring takes many messages however small the tensor, and each costs more than the bytes do.
Here every rank sends its tensor straight to all others, and all add them up in rank order.
"""

from __future__ import annotations

import datetime
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

_MOST_RANKS = 8
_MOST_BYTES_SENT = 2**19
_WHILE = datetime.timedelta(seconds=0.1)


def suits_one_shot(nbytes: int, device: torch.device) -> bool:
    ranks = dist.get_world_size()
    return (
        device.type == "cpu"
        and 1 < ranks <= _MOST_RANKS
        and nbytes * (ranks - 1) <= _MOST_BYTES_SENT
    )


class PiggybackScalars:
    """A few numbers that wait to join the next one-shot reduction, which saves a message."""

    waiting: ClassVar[PiggybackScalars | None] = None

    def __init__(self, numbers: list[float]) -> None:
        self.numbers = numbers
        self.sums: list[float] | None = None

    @classmethod
    def clear(cls) -> None:
        """Drop numbers that an exception left waiting: they would resize the next message."""
        cls.waiting = None


class OneShotAllReduce:
    """Adds up flat tensors like `example`, in buffers that it keeps from step to step."""

    count: ClassVar[int] = 0  # of reductions in this process

    def __init__(self, example: Tensor, group: Any) -> None:
        self._group, self._dtype, self._nbytes = group, example.dtype, example.nbytes
        self._allocate(scalar_count=0)

    def add_up(self, tensor: Tensor) -> None:
        scalars, PiggybackScalars.waiting = PiggybackScalars.waiting, None
        OneShotAllReduce.count += 1
        if (scalar_count := len(scalars.numbers) if scalars else 0) != self._scalar_count:
            self._allocate(scalar_count)
        self._sent.copy_(tensor)
        if scalars:
            self._sent_scalars[:] = scalars.numbers
        self._group.alltoall_base(*self._bytes, [], []).wait()
        torch.add(self._first, self._second, out=tensor)
        for other in self._others:
            tensor.add_(other)
        if scalars:
            scalars.sums = _column_sums(self._received_scalars)

    @torch.inference_mode(False)
    def _allocate(self, scalar_count: int) -> None:
        self._scalar_count, start = scalar_count, self._nbytes + -self._nbytes % 16
        shape = self._group.size(), start + 16 * math.ceil(scalar_count / 2)
        self._bytes = [torch.zeros(shape, dtype=torch.uint8, device="cpu") for _ in range(2)]
        received, self._sent = (each[:, : self._nbytes].view(self._dtype) for each in self._bytes)
        self._first, self._second, *self._others = received
        self._received_scalars, self._sent_scalars = (
            each.numpy()[:, start : start + 8 * scalar_count].view(np.float64)
            for each in self._bytes
        )


def start_adding(
    numbers: list[float], group: Any, meanwhile: Callable[[], object]
) -> Callable[[], list[float]]:
    """Begin to add up `numbers` over the ranks. The result waits, calling `meanwhile` at times."""
    own = np.array([numbers], np.float64)
    if suits_one_shot(own.nbytes, torch.device("cpu")):
        sent = own.repeat(group.size(), 0)
        rows = np.empty_like(sent)
        work = group.alltoall_base(torch.from_numpy(rows), torch.from_numpy(sent), [], [])
    else:
        work = group.allreduce([torch.from_numpy(rows := own)])

    def sums() -> list[float]:
        while not work.is_completed():
            try:
                work.wait(_WHILE)
            except RuntimeError:  # if the work itself has failed, that is raised again below
                if not work.is_completed():
                    meanwhile()
        work.wait()
        return _column_sums(rows)

    return sums


def _column_sums(rows: np.ndarray) -> list[float]:
    return list(map(sum, rows.T.tolist()))  # NumPy would warn of infinities of both signs
