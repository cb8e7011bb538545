"""Random tensors that are a function of their seed, and so have to be TensorFlow's own numbers.

The generator is Philox 4x32-10 (Salmon et al., 2011), which turns a counter into four words.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell.graph._nodes import Node
from stepwell.graph._ops._checks import sizes_of
from stepwell.graph._ops.table import op

_Words = NDArray[np.uint64]  # of 32 bits each
_State = tuple[Tensor, Tensor]  # the key and the counter
_Draw = Callable[..., Tensor]
_PHILOX, _ANY_ALGORITHM = 1, 3
_LOW, _HALF = np.uint64(2**32 - 1), np.uint64(32)
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_SEEDING_KEY = 0x3EC8F720, 0x02461E29
# Each small group of truncated normals has its own blocks, to draw from until enough fit.
# The first few are enough: that 29 of 32 draws should fail has a chance below 1e-30.
_BLOCKS_RESERVED, _DRAWS = 256, 32


def _philox(counter: list[_Words], key: tuple[int, ...]) -> _Words:
    a, b, c, d = counter
    for turn in range(10):
        k = [np.uint64((e + turn * step) % 2**32) for e, step in zip(key, _KEY_STEPS, strict=True)]
        x, y = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (y >> _HALF) ^ b ^ k[0], y & _LOW, (x >> _HALF) ^ d ^ k[1], x & _LOW
    return np.stack([a, b, c, d], -1).reshape(-1)


@op("StatelessRandomGetKeyCounter")
def key_and_counter(seed: Tensor) -> tuple[Tensor, Tensor]:
    """The generator's state for a seed, in words of 64 bits."""
    if seed.shape != (2,):
        raise ValueError(f"a seed has the shape [2], not {list(seed.shape)}")
    halves = [each >> shift & 2**32 - 1 for each in seed.tolist() for shift in (0, 32)]
    mixed = _philox([np.array([each], np.uint64) for each in halves], _SEEDING_KEY)
    key, upper = mixed[::2] | mixed[1::2] << _HALF
    return torch.from_numpy(np.array([key])), torch.from_numpy(np.array([0, upper], np.uint64))


def _words(state: _State, blocks: NDArray[np.integer]) -> _Words:
    (key,), (lower, upper) = state[0].tolist(), state[1].tolist()[:2]
    low = blocks.astype(np.uint64).reshape(-1) + np.uint64(lower)
    high = np.uint64(upper) + (low < np.uint64(lower))  # with the carry
    counter = [low & _LOW, low >> _HALF, high & _LOW, high >> _HALF]
    return _philox(counter, (key % 2**32, key >> 32))


def _stream(state: _State, count: int, dtype: torch.dtype) -> _Words:
    """Enough random bits for this many values."""
    return _words(state, np.arange(math.ceil(count * max(dtype.itemsize, 4) / 16)))


def _fractions(words: _Words, dtype: torch.dtype) -> Tensor:
    """Numbers in [0, 1), from as many of the low bits as the dtype's mantissa has."""
    if dtype == torch.float64:
        words = words[::2] << _HALF | words[1::2]
    step = torch.finfo(dtype).eps
    return torch.from_numpy((words % np.uint64(1 / step)) * step).to(dtype)


def _normals(words: _Words, dtype: torch.dtype) -> Tensor:
    """Normal numbers, by the Box-Muller transform."""
    u, v = _fractions(words, torch.promote_types(dtype, torch.float32)).view(-1, 2).unbind(1)
    radius, angle = (-2 * u.clamp_min(1e-7).log()).sqrt(), (math.tau * v.double()).to(v.dtype)
    return torch.stack([radius * angle.sin(), radius * angle.cos()], 1).view(-1)


def _shaped(values: Tensor, shape: Tensor, dtype: torch.dtype) -> Tensor:
    return values[: _count(shape)].view(sizes_of(shape)).to(shape.device, dtype)


def _count(shape: Tensor) -> int:
    return math.prod(sizes_of(shape))


def _check(node: Node) -> str | None:
    return "dtype=bfloat16" if node.get("dtype") == torch.bfloat16 else None


def _drawing(name: str) -> Callable[[_Draw], _Draw]:
    """Enter an op that takes a seed, and its second version, which takes the generator's state."""

    def enter(draw: _Draw) -> _Draw:
        @op(name, check=_check)
        def from_seed(
            shape: Tensor, seed: Tensor, *bounds: Tensor, dtype: torch.dtype = torch.float32
        ) -> Tensor:
            return draw(shape, key_and_counter(seed), *bounds, dtype=dtype)

        @op(f"{name}V2", check=_check)
        def from_state(
            shape: Tensor,
            key: Tensor,
            counter: Tensor,
            algorithm: Tensor,
            *bounds: Tensor,
            dtype: torch.dtype = torch.float32,
        ) -> Tensor:
            if int(algorithm) not in (_PHILOX, _ANY_ALGORITHM):
                raise ValueError(f"the generator {int(algorithm)} is not Philox")
            return draw(shape, (key, counter), *bounds, dtype=dtype)

        return draw

    return enter


@op("StatelessRandomGetKeyCounterAlg")
def state_and_algorithm(seed: Tensor) -> tuple[Tensor, ...]:
    return *key_and_counter(seed), algorithm()


@op("StatelessRandomGetAlg")
def algorithm() -> Tensor:
    return torch.tensor(_PHILOX, dtype=torch.int32, device="cpu")


@_drawing("StatelessRandomUniform")
def uniform(shape: Tensor, state: _State, *, dtype: torch.dtype) -> Tensor:
    return _shaped(_fractions(_stream(state, _count(shape), dtype), dtype), shape, dtype)


@_drawing("StatelessRandomNormal")
def normal(shape: Tensor, state: _State, *, dtype: torch.dtype) -> Tensor:
    return _shaped(_normals(_stream(state, _count(shape), dtype), dtype), shape, dtype)


@_drawing("StatelessTruncatedNormal")
def truncated_normal(shape: Tensor, state: _State, *, dtype: torch.dtype) -> Tensor:
    group = 2 if dtype == torch.float64 else 4
    starts = np.arange(math.ceil(_count(shape) / group)) * (_BLOCKS_RESERVED * group // 4)
    words = _words(state, starts[:, None] + np.arange(_DRAWS // group))
    draws = _normals(words, dtype).view(-1, _DRAWS)
    fits = draws.abs() < 2
    return _shaped(draws[fits & (fits.cumsum(1) <= group)], shape, dtype)


@_drawing("StatelessRandomUniformInt")
def uniform_integers(
    shape: Tensor, state: _State, low: Tensor, high: Tensor, *, dtype: torch.dtype
) -> Tensor:
    if _count(shape) and not low < high:
        raise ValueError(f"there are no integers in [{int(low)}, {int(high)})")
    words = _stream(state, _count(shape), low.dtype)
    if low.dtype == torch.int64:
        words = words[::2] | words[1::2] << _HALF
    offsets = (words % np.uint64(max(int(high) - int(low), 1))).astype(np.int64)
    return _shaped(torch.from_numpy(offsets) + int(low), shape, low.dtype)
