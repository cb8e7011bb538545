"""A hash table from the keys of features to their slots, for compiled code."""

from __future__ import annotations

from typing import Any

import numpy as np

from stepwell._jit import inlined
from stepwell.data._records._intrinsics import load64

_MIXER = 0x2545F4914F6CDD1D


@inlined
def slot_of(data: Any, key: int, end: int, listed: Any, keys: Any, slots: int) -> int:
    """Look a key up in the table that `key_table` made. An unknown one gets the spare slot."""
    label = 2 * (end - key) + (1 if listed else 0)
    digest, at = label, key
    while at < end:
        digest = (digest ^ _word(data, at, end)) * _MIXER
        at += 8
    bucket = digest >> 40
    while True:
        entry = keys[np.uint64(1 + (bucket & keys[0]))]
        if entry == 0:
            return slots
        if keys[np.uint64(entry)] == label:
            at, word = key, entry + 2
            while at < end and keys[np.uint64(word)] == _word(data, at, end):
                at, word = at + 8, word + 1
            if at >= end:
                return keys[np.uint64(entry + 1)]  # type: ignore[no-any-return]
        bucket += 1


def key_table(keys: list[tuple[bytes, bool]]) -> Any:
    """A mask, that many buckets and one, and for each key its label, its slot and its words."""
    mask = (4 << len(keys).bit_length()) - 1
    table = [mask] + [0] * (mask + 1)
    for slot, (key, listed) in enumerate(keys):
        words = np.frombuffer(key + bytes(-len(key) % 8), np.int64).tolist()
        digest = label = 2 * len(key) + listed
        for word in words:
            digest = (digest ^ word) * _MIXER % 2**64
        bucket = digest - (digest >> 63 << 64) >> 40
        while table[1 + (bucket & mask)]:
            bucket += 1
        table[1 + (bucket & mask)] = len(table)
        table += [label, slot, *words]
    return np.array(table, np.int64)


@inlined
def _word(data: Any, at: int, end: int) -> int:
    word = load64(data, at)
    return word if end - at >= 8 else word & (1 << 8 * (end - at)) - 1
