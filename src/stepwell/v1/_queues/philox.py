"""TensorFlow's random stream, Philox 4x32-10, so that a seed shuffles as it did there."""

from __future__ import annotations

import threading

import numpy as np

_BLOCKS_AHEAD = 256
_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)


class Philox:
    """A private stream of 32-bit numbers, named by TensorFlow's graph seed and op seed."""

    def __init__(self, graph_seed: int, op_seed: int) -> None:
        self._seeds = graph_seed, op_seed
        self._lock = threading.Lock()
        self.rewind()

    def rewind(self) -> None:
        self._next_block = 0
        self._ahead: list[int] = []

    def draw(self, count: int) -> list[int]:
        with self._lock:
            if count > len(self._ahead):
                self._ahead += self._blocks(count // 4 + _BLOCKS_AHEAD)
            drawn = self._ahead[:count]
            del self._ahead[:count]
        return drawn

    def permutation(self, size: int) -> list[int]:
        """The order that `tf.random_shuffle` gives. It uses up whole blocks of four numbers."""
        order = list(range(size))
        swaps = max(size - 1, 0)
        for i, drawn in enumerate(self.draw(swaps + -swaps % 4)[:swaps]):
            j = i + drawn % (size - i)
            order[i], order[j] = order[j], order[i]
        return order

    def _blocks(self, count: int) -> list[int]:
        key, stream = self._seeds
        block = np.arange(self._next_block, self._next_block + count, dtype=np.uint64)
        self._next_block += count
        upper = np.full(count, stream, np.uint64)
        a, b, c, d = block & _LOW, block >> _HALF, upper & _LOW, upper >> _HALF
        for turn in range(10):
            low_key = np.uint64((key + turn * 0x9E3779B9) % 2**32)
            high_key = np.uint64(((key >> 32) + turn * 0xBB67AE85) % 2**32)
            p, q = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
            a, b, c, d = (q >> _HALF) ^ b ^ low_key, q & _LOW, (p >> _HALF) ^ d ^ high_key, p & _LOW
        numbers: list[int] = np.stack([a, b, c, d], axis=1).ravel().tolist()
        return numbers
