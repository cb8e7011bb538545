"""The compiled loops. Strings lie end to end in `data`, and `ends` says where each stops."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._farmhash import concatenate64, fingerprint64, word_at
from stepwell._jit import compiled, inlined

_Bytes = NDArray[np.uint8]
_Ints = NDArray[np.int64]
_Words = NDArray[np.uint64]
_Word = Any  # a uint64


@compiled
def write_decimals(numbers: _Ints, data: _Bytes, ends: _Ints) -> None:
    """Write each number as text. `data` needs 20 bytes for each."""
    ten, end = np.uint64(10), 0
    for i in range(len(numbers)):
        rest: _Word = np.uint64(numbers[i])
        if numbers[i] < 0:
            rest = ~rest + np.uint64(1)
            data[end] = ord("-")
            end += 1
        digits, bound = 1, ten
        while rest >= bound:  # never past 10**19, which still fits
            digits, bound = digits + 1, bound * ten
        end += digits
        for at in range(end - 1, end - 1 - digits, -1):
            data[at] = np.uint64(ord("0")) + rest % ten
            rest //= ten
        ends[i] = end


@compiled
def farm_hashes(data: _Bytes, ends: _Ints, hashes: _Words) -> None:
    start = np.int64(0)
    for i in range(len(ends)):
        hashes[i] = fingerprint64(data, start, ends[i] - start)
        start = ends[i]


@compiled
def sip_hashes(data: _Bytes, ends: _Ints, key: _Words, hashes: _Words) -> None:
    """SipHash-2-4."""
    start = np.int64(0)
    for i in range(len(ends)):
        end = ends[i]
        a, b = key[0] ^ np.uint64(0x736F6D6570736575), key[1] ^ np.uint64(0x646F72616E646F6D)
        c, d = key[0] ^ np.uint64(0x6C7967656E657261), key[1] ^ np.uint64(0x7465646279746573)
        for at in range(start, end + 1, 8):
            if at + 8 <= end:
                word = word_at(data, at)
            else:  # what is left, under the low byte of the length
                word = np.uint64(end - start) << np.uint64(56)
                for byte in range(end - at):
                    word |= np.uint64(data[at + byte]) << np.uint64(8 * byte)
            a, b, c, d = _sip_rounds(a, b, c, d ^ word, 2)
            a ^= word
        a, b, c, d = _sip_rounds(a, b, c ^ np.uint64(0xFF), d, 4)
        hashes[i] = a ^ b ^ c ^ d
        start = end


@compiled
def extend_cross(
    crosses: _Words, cross_counts: _Ints, words: _Words, word_counts: _Ints
) -> tuple[_Words, _Ints]:
    """In each row, join every cross so far to every word of one more feature, and count them."""
    counts = cross_counts * word_counts
    extended = np.empty(counts.sum(), np.uint64)
    first_cross = first_word = at = 0
    for row in range(len(cross_counts)):
        for i in range(first_cross, first_cross + cross_counts[row]):
            for j in range(first_word, first_word + word_counts[row]):
                extended[at] = concatenate64(crosses[i], words[j])
                at += 1
        first_cross += cross_counts[row]
        first_word += word_counts[row]
    return extended, counts


@inlined
def _sip_rounds(a: _Word, b: _Word, c: _Word, d: _Word, count: int) -> tuple[_Word, ...]:
    for _ in range(count):
        a, c = a + b, c + d
        a, b, d = _rotate_left(a, 32), _rotate_left(b, 13) ^ a, _rotate_left(d, 16) ^ c
        c, a = c + b, a + d
        c, b, d = _rotate_left(c, 32), _rotate_left(b, 17) ^ c, _rotate_left(d, 21) ^ a
    return a, b, c, d


@inlined
def _rotate_left(word: _Word, bits: int) -> _Word:
    return (word << np.uint64(bits)) | (word >> np.uint64(64 - bits))
