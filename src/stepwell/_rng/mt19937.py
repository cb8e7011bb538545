"""Reads the state of Python's and NumPy's global Mersenne twisters as bytes, quickly.

`random.getstate()` and `np.random.get_state()` cost more than all else that a session does in a
step, so the bytes are copied from the generators' memory. That memory is only ever read, and only
after a scratch generator has shown that it holds what the public calls return.
"""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_PYTHON = struct.Struct("<625I")  # the position, then the words
_NUMPY = struct.Struct("<624Ii")  # the words, then the position
_GAUSSIAN = struct.Struct("<i4xd")  # whether one is cached, and its value


def python_state(generator: random.Random) -> tuple[bytes, float | None]:
    _, words, gaussian = generator.getstate()
    return _PYTHON.pack(words[-1], *words[:-1]), gaussian


def set_python_state(generator: random.Random, state: Any) -> None:
    position, *words = _PYTHON.unpack(state[0])
    generator.setstate((random.Random.VERSION, (*words, position), state[1]))


def numpy_state(generator: np.random.RandomState) -> Any:
    """Bytes for a twister, and NumPy's own dict for any other bit generator."""
    state: Any = generator.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return state
    words = _NUMPY.pack(*state["state"]["key"].tolist(), state["state"]["pos"])
    return words, _GAUSSIAN.pack(state["has_gauss"], state["gauss"])


def set_numpy_state(generator: np.random.RandomState, state: Any) -> None:
    if not isinstance(state, dict):
        *words, position = _NUMPY.unpack(state[0])
        state = ("MT19937", words, position, *_GAUSSIAN.unpack(state[1]))
    generator.set_state(state)


def python_reader(generator: random.Random) -> Callable[[], Any]:
    """A quick stand-in for `python_state(generator)`."""
    scratch = random.Random(1)
    scratch.random()
    offset = _offset(python_state(scratch)[0], scratch)
    if offset < 0 or type(generator) is not random.Random:
        return lambda: python_state(generator)
    words = _reader(id(generator) + offset, _PYTHON.size)
    return lambda: (words(), generator.gauss_next)  # type: ignore[attr-defined]


def numpy_reader(generator: Any) -> Callable[[], Any]:
    """A quick stand-in for `numpy_state(generator)`."""
    scratch: Any = np.random.RandomState(1)
    scratch.standard_normal()
    scratch_words, scratch_gaussian = numpy_state(scratch)
    offset = _offset(scratch_gaussian, scratch)
    bits = getattr(generator, "_bit_generator", None)
    if (
        offset < 0
        or type(generator) is not np.random.RandomState
        or type(bits) is not np.random.MT19937
        or ctypes.string_at(scratch._bit_generator.ctypes.state_address, _NUMPY.size)
        != scratch_words
    ):
        return lambda: numpy_state(generator)
    words = _reader(bits.ctypes.state_address, _NUMPY.size)
    gaussian = _reader(id(generator) + offset, _GAUSSIAN.size)

    def read() -> Any:
        if generator._bit_generator is bits:  # unless np.random.set_bit_generator was called
            return words(), gaussian()
        return numpy_state(generator)

    return read


def _offset(content: bytes, holder: object) -> int:
    """Where in the object's own memory the content lies, or -1."""
    if sys.implementation.name != "cpython":
        return -1
    return ctypes.string_at(id(holder), type(holder).__basicsize__).find(content)


def _reader(address: int, size: int) -> Callable[[], bytes]:
    return memoryview((ctypes.c_char * size).from_address(address)).tobytes
