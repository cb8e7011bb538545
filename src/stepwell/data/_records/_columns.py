"""Compiled loops that check parsed records against their specs, and lay them out by feature.

All features share three outputs: `ints`, `floats` and `text`. In `ints` a feature has the bounds of
each record's steps (for a feature list), the bounds of each list's values (if their number varies),
and then its integers, or the bounds of its strings in `text`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stepwell import _farmhash as farmhash
from stepwell._jit import compiled, inlined
from stepwell.data._records._intrinsics import copy
from stepwell.data._records._wire import BYTES, COUNT, FLOAT, KIND, START

# A row of `plan` for each feature. LENGTH, DEFAULT (a place on the tape) and RAW_BYTES may be -1.
SLOT, WANTED_KIND, LISTED, LENGTH, DEFAULT, RAW_BYTES, BUCKETS = range(7)
# A row of `layout`: three totals, and where the feature's parts begin in the outputs.
LISTS, VALUES, TEXT_BYTES, STEPS_AT, LISTS_AT, VALUES_AT, TEXT_AT = range(7)
SEPARATOR = 0xFF  # follows each string that is not raw. UTF-8 never has it.


@compiled
def measure(
    rows: Any, tape: Any, records: int, slots: int, plan: Any, layout: Any
) -> tuple[int, int, int]:
    """Add up the totals. Return the first record that does not fit, with its feature and row."""
    for record in range(records):
        for feature in range(len(plan)):
            row = record * (slots + 1) + plan[feature, SLOT]
            last = row + 1
            if plan[feature, LISTED]:
                row, last = rows[row, START], rows[row, START] + rows[row, COUNT]
            layout[feature, LISTS] += last - row
            length, raw = plan[feature, LENGTH], plan[feature, RAW_BYTES]
            kind = plan[feature, WANTED_KIND]
            while row < last:
                at, count = rows[row, START], rows[row, COUNT]
                if count == 0 and plan[feature, DEFAULT] >= 0:
                    at, count = plan[feature, DEFAULT], length
                elif (count > 0 and rows[row, KIND] != kind) or (length >= 0 and count != length):
                    return record, feature, row
                layout[feature, VALUES] += count
                while kind == BYTES and count > 0:
                    if raw >= 0 and tape[at + 1] != raw:
                        return record, feature, row
                    layout[feature, TEXT_BYTES] += tape[at + 1] + (1 if raw < 0 else 0)
                    at, count = at + 2, count - 1
                row += 1
    return records, 0, 0


@compiled
def gather(
    data: Any,
    default_text: Any,
    rows: Any,
    tape: Any,
    records: int,
    slots: int,
    plan: Any,
    layout: Any,
    ints: Any,
    floats: Any,
    text: Any,
) -> None:
    for feature in range(len(plan)):
        kind, listed, length = (
            plan[feature, WANTED_KIND],
            plan[feature, LISTED],
            plan[feature, LENGTH],
        )
        slot, default = plan[feature, SLOT], plan[feature, DEFAULT]
        lists_at, values_at = layout[feature, LISTS_AT], layout[feature, VALUES_AT]
        to, text_to, lists = values_at, layout[feature, TEXT_AT], 0
        if length == 1 and kind != BYTES and not listed:
            _gather_scalars(rows, tape, records, slot, slots + 1, default, kind, ints, floats, to)
            continue
        if listed:
            ints[layout[feature, STEPS_AT]] = 0
        if length < 0:
            ints[lists_at] = 0
        if kind == BYTES:
            ints[values_at] = text_to
        for record in range(records):
            row = record * (slots + 1) + slot
            last = row + 1
            if listed:
                row, last = rows[row, START], rows[row, START] + rows[row, COUNT]
                ints[layout[feature, STEPS_AT] + record + 1] = lists + last - row
            while row < last:
                at, count = rows[row, START], rows[row, COUNT]
                missing = count == 0 and default >= 0
                if missing:
                    at, count = default, length
                end = to + count
                while to < end:
                    if kind == FLOAT:
                        floats[to] = tape[at]
                    elif kind != BYTES:
                        ints[to] = tape[at]
                    else:
                        if missing:
                            copy(text, text_to, default_text, tape[at], tape[at + 1])
                        else:
                            copy(text, text_to, data, tape[at], tape[at + 1])
                        at += 1
                        text_to += tape[at]
                        if plan[feature, RAW_BYTES] < 0:
                            text[text_to] = SEPARATOR
                            text_to += 1
                        ints[to + 1] = text_to
                    at, to = at + 1, to + 1
                row, lists = row + 1, lists + 1
                if length < 0:
                    ints[lists_at + lists] = to - values_at


@inlined
def _gather_scalars(
    rows: Any,
    tape: Any,
    records: int,
    row: int,
    stride: int,
    default: int,
    kind: int,
    ints: Any,
    floats: Any,
    to: int,
) -> None:
    """Most features are single numbers, and without a branch on the data they are far quicker."""
    end = to + records
    while to < end:
        at = default + rows[np.uint64(row), COUNT] * (rows[np.uint64(row), START] - default)
        if kind == FLOAT:
            floats[np.uint64(to)] = tape[np.uint64(at)]
        else:
            ints[np.uint64(to)] = tape[np.uint64(at)]
        row, to = row + stride, to + 1


@compiled
def hash_strings(plan: Any, layout: Any, ints: Any, text: Any) -> None:
    """Replace the bounds of strings by their buckets. Apart, so that only its users compile it."""
    for feature in range(len(plan)):
        if plan[feature, BUCKETS] > 0:
            first = layout[feature, VALUES_AT]
            for at in range(first, first + layout[feature, VALUES]):
                digest = farmhash.fingerprint64(text, ints[at], ints[at + 1] - ints[at] - 1)
                ints[at] = digest % np.uint64(plan[feature, BUCKETS])
