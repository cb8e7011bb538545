"""FarmHash's fingerprints, which TensorFlow uses and which never change between platforms.

The bindings on offer hash one Python object a call. These run in compiled loops, over strings
that lie end to end in one buffer. All arithmetic is on uint64, and wraps.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._jit import compiled, inlined

_Bytes = NDArray[np.uint8]
_Word = Any  # a uint64
_Pair = tuple[_Word, _Word]

_K0 = np.uint64(0xC3A5C85C97CB3127)
_K1 = np.uint64(0xB492B66FBE98F273)
_K2 = np.uint64(0x9AE16A3B2F90404F)
_MURMUR = np.uint64(0x9DDFEA08EB382D69)
_CAT = np.uint64(0xC6A4A7935BD1E995)


def fingerprints128(strings: Sequence[bytes]) -> NDArray[np.uint64]:
    """The low and the high word of each string's Fingerprint128."""
    ends = np.fromiter(map(len, strings), np.int64, len(strings)).cumsum()
    words = np.empty((len(strings), 2), np.uint64)
    _hash_each(np.frombuffer(b"".join(strings), np.uint8), ends, words)
    return words


@compiled
def fingerprint64(data: _Bytes, start: Any, length: Any) -> _Word:
    """The Fingerprint64 of `data[start : start + length]`. Meant to be called by compiled code."""
    start = np.int64(start)
    end: Any = start + np.int64(length)
    if length <= 16:
        return _tiny64(data, start, end)
    if length <= 64:
        return _short64(data, start, end)
    return _long64(data, start, end)


@inlined
def concatenate64(first: _Word, second: _Word) -> _Word:
    """TensorFlow's FingerprintCat64: one fingerprint from two, in which their order counts."""
    return _fold(_fold((first ^ _CAT ^ _fold(second * _CAT) * _CAT) * _CAT) * _CAT)


@compiled
def _short64(data: _Bytes, start: int, end: int) -> _Word:
    """The 64-bit hash of 17 to 64 bytes."""
    size = end - start
    factor = _K2 + np.uint64(2 * size)
    a, b = word_at(data, start) * (_K1 if size <= 32 else _K2), word_at(data, start + 8)
    c = word_at(data, end - 8) * factor
    y = _rotate(a + b, 43) + _rotate(c, 30) + word_at(data, end - 16) * _K2
    z = _mix(y, a + _rotate(b + _K2, 18) + c, factor)
    if size <= 32:
        return z
    e, f = word_at(data, start + 16) * factor, word_at(data, start + 24)
    g, h = (y + word_at(data, end - 32)) * factor, (z + word_at(data, end - 24)) * factor
    return _mix(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, factor)


@compiled
def _long64(data: _Bytes, start: int, end: int) -> _Word:
    x: _Word = np.uint64(81) * _K2 + word_at(data, start)
    y: _Word = np.uint64(81) * _K1 + np.uint64(113)
    z = _fold(y * _K2 + np.uint64(113)) * _K2
    v0: _Word = np.uint64(0)
    v1 = w0 = w1 = v0
    factor, weight = _K1, np.uint64(1)
    for block in range(start, end, 64):
        at = min(block, end - 64)
        if block + 64 >= end:  # the last round overlaps the one before, and has its own constants
            factor, weight = _K1 + np.uint64(2) * (z & np.uint64(255)), np.uint64(9)
            w0 += np.uint64(end - block - 1)
            v0 += w0
            w0 += v0
        mixed = (_rotate(x + y + v0 + word_at(data, at + 8), 37) * factor) ^ (w1 * weight)
        y = _rotate(y + v1 + word_at(data, at + 48), 42) * factor
        y += v0 * weight + word_at(data, at + 40)
        x, z = _rotate(z + w0, 33) * factor, mixed
        v0, v1 = _absorb32(data, at, v1 * factor, z + w0)
        w0, w1 = _absorb32(data, at + 32, x + w1, y + word_at(data, at + 16))
    return _mix(_mix(v0, w0, factor) + _fold(y) * _K0 + z, _mix(v1, w1, factor) + x, factor)


@compiled
def _hash_each(data: _Bytes, ends: NDArray[np.int64], words: NDArray[np.uint64]) -> None:
    start = np.int64(0)
    for i in range(len(ends)):
        words[i, 0], words[i, 1] = _fingerprint128(data, start, ends[i])
        start = ends[i]


@compiled
def _fingerprint128(data: _Bytes, start: Any, end: Any) -> _Pair:
    low, high = _K0, _K1
    if end - start >= 16:  # the first 16 bytes seed the hash of the rest
        low, high = word_at(data, start), word_at(data, start + 8) + _K0
        start += 16
    if end - start < 128:
        return _short128(data, start, end, low, high)
    return _long128(data, start, end, low, high)


@compiled
def _short128(data: _Bytes, start: int, end: int, a: _Word, b: _Word) -> _Pair:
    size = end - start
    if size <= 16:
        a = _fold(a * _K1) * _K1
        c = b * _K1 + _tiny64(data, start, end)
        d = _fold(a + (word_at(data, start) if size >= 8 else c))
    else:
        c = _mix(word_at(data, end - 8) + _K1, a, _MURMUR)
        d = _mix(b + np.uint64(size), c + word_at(data, end - 16), _MURMUR)
        a += d
        for at in range(start, end - 16, 16):
            a = (a ^ _fold(word_at(data, at) * _K1) * _K1) * _K1
            c = (c ^ _fold(word_at(data, at + 8) * _K1) * _K1) * _K1
            b, d = b ^ a, d ^ c
    a, b = _mix(a, c, _MURMUR), _mix(d, b, _MURMUR)
    return a ^ b, _mix(b, a, _MURMUR)


@compiled
def _long128(data: _Bytes, start: int, end: int, x: _Word, y: _Word) -> _Pair:
    z: _Word = np.uint64(end - start) * _K1
    v0 = _rotate(y ^ _K1, 49) * _K1 + word_at(data, start)
    v1 = _rotate(v0, 42) * _K1 + word_at(data, start + 8)
    w0 = _rotate(y + z, 35) * _K1 + x
    w1 = _rotate(x + word_at(data, start + 88), 53) * _K1

    tail = end - (end - start) % 128
    for at in range(start, tail, 64):
        mixed = (_rotate(x + y + v0 + word_at(data, at + 8), 37) * _K1) ^ w1
        y = _rotate(y + v1 + word_at(data, at + 48), 42) * _K1 + v0 + word_at(data, at + 40)
        x, z = _rotate(z + w0, 33) * _K1, mixed
        v0, v1 = _absorb32(data, at, v1 * _K1, z + w0)
        w0, w1 = _absorb32(data, at + 32, x + w1, y + word_at(data, at + 16))

    x += _rotate(v0 + z, 49) * _K0
    y = y * _K0 + _rotate(w1, 37)
    z = z * _K0 + _rotate(w0, 27)
    w0, v0 = w0 * np.uint64(9), v0 * _K0
    for at in range(end - 32, tail - 32, -32):
        y = _rotate(x + y, 42) * _K0 + v1
        w0 += word_at(data, at + 16)
        x = x * _K0 + w0
        z += w1 + word_at(data, at)
        w1 += v0
        v0, v1 = _absorb32(data, at, v0 + z, v1)
        v0 *= _K0

    x, y = _mix(x, v0, _MURMUR), _mix(y + z, w0, _MURMUR)
    return _mix(x + v1, w1, _MURMUR) + y, _mix(x + w1, y + v1, _MURMUR)


@compiled
def _tiny64(data: _Bytes, start: int, end: int) -> _Word:
    """The 64-bit hash of at most 16 bytes."""
    size = end - start
    factor = _K2 + np.uint64(2 * size)
    if size >= 8:
        head, tail = word_at(data, start) + _K2, word_at(data, end - 8)
        return _mix(_rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor, factor)
    if size >= 4:
        head = np.uint64(size) + _half_word(data, start) * np.uint64(8)
        return _mix(head, _half_word(data, end - 4), factor)
    if size > 0:
        head = np.uint64(np.int64(data[start]) + 256 * np.int64(data[start + size // 2]))
        tail = np.uint64(size + 4 * np.int64(data[end - 1]))
        return _fold(head * _K2 ^ tail * _K0) * _K2
    return _K2


@inlined
def _absorb32(data: _Bytes, at: int, a: _Word, b: _Word) -> _Pair:
    first, last = a + word_at(data, at), word_at(data, at + 24)
    total = first + word_at(data, at + 8) + word_at(data, at + 16)
    return total + last, _rotate(b + first + last, 21) + _rotate(total, 44) + first


@inlined
def _mix(u: _Word, v: _Word, factor: _Word) -> _Word:
    return _fold((v ^ _fold((u ^ v) * factor)) * factor) * factor


@inlined
def _fold(word: _Word) -> _Word:
    return word ^ (word >> np.uint64(47))


@inlined
def _rotate(word: _Word, bits: int) -> _Word:
    return (word >> np.uint64(bits)) | (word << np.uint64(64 - bits))


@inlined
def word_at(data: _Bytes, at: int) -> _Word:
    return _half_word(data, at) | _half_word(data, at + 4) << np.uint64(32)


@inlined
def _half_word(data: _Bytes, at: int) -> _Word:
    """Four bytes, little-endian. An unsigned index lets LLVM make one load of them."""
    word = np.uint64(0)
    for byte in range(4):
        word |= np.uint64(data[np.uint64(at + byte)]) << np.uint64(8 * byte)
    return word
