"""The compiled parser of Example and SequenceExample. It trusts nothing in its input.

It decodes the wanted features onto a tape of int64: an integer takes one place, a float's bits one,
and a string two, its start and size. A row of (kind, start, count) points at each list on the tape.
Each record has a row for each slot, which is a wanted key, and a spare one. A feature list's row
points at further rows, one for each step. So a later value replaces an earlier one by rewriting a
row, which gives protobuf's rules for repeated keys and oneofs.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stepwell._jit import compiled, inlined
from stepwell.data._records._fields import FIXED32, MALFORMED, SIZED, VARINT, field, varint
from stepwell.data._records._intrinsics import load32, load64
from stepwell.data._records._keys import slot_of

BYTES, FLOAT, INT64 = 1, 2, 3  # the field numbers in Feature
KIND, START, COUNT = 0, 1, 2  # the columns of a row
UNEXPECTED, TAPE_FULL, ROWS_FULL = -3, -4, -5  # faults, beside those of `field`
PADDING = 8  # bytes that must follow the last record, since keys are read a word at a time

_FIRST, _SECOND, _THIRD = (number << 3 | SIZED for number in (1, 2, 3))


@compiled
def parse(
    data: Any,
    starts: Any,
    ends: Any,
    keys: Any,
    slots: int,
    wants_lists: bool,
    strict_from: int,
    rows: Any,
    tape: Any,
    top: int,
    groups: Any,
) -> tuple[int, int]:
    """Return 0 or a fault, and the number of records done. `rows` must begin as zeros.

    The tape is free from `top` on. From record `strict_from` on, an unknown key that has values is
    a fault.
    """
    free_row = len(starts) * (slots + 1)
    record = 0
    while record < len(starts):
        at, end, strict = starts[record], ends[record], record >= strict_from
        while at < end:
            section, entry_end, at = field(data, at, end, groups)
            if section < 0:
                return section, record
            listed = section == _SECOND
            if section != _FIRST and not (listed and (wants_lists or strict)):
                continue
            fault = 0
            while entry_end < at and fault == 0:
                if not listed:
                    first_row = record * (slots + 1)
                    entry_end, top = _usual_entries(
                        data, entry_end, at, keys, slots, strict, rows, first_row, tape, top
                    )
                    if entry_end == at:
                        break
                tag, inner, entry_end = field(data, entry_end, at, groups)
                if tag != _FIRST:
                    fault = tag if tag < 0 else 0
                    continue
                # The key may come after the value, so find it first.
                key = key_end = inner
                first_value = entry_end
                while inner < entry_end:
                    before = inner
                    tag, body, inner = field(data, inner, entry_end, groups)
                    if tag == _FIRST:
                        key, key_end = body, inner
                    elif tag == _SECOND and before < first_value:
                        first_value = before
                    elif tag < 0:
                        fault = tag
                slot = slot_of(data, key, key_end, listed, keys, slots)
                if fault == 0 and (slot < slots or strict):
                    row, old_top = record * (slots + 1) + slot, top
                    top, free_row = _value(
                        data, first_value, entry_end, listed, rows, row, free_row, tape, top, groups
                    )
                    if top < 0:
                        fault, top = top, old_top
                    elif slot == slots and top > old_top:
                        fault = UNEXPECTED
            # To an Example, field 2 is unknown and may hold anything.
            if fault != 0 and not (fault == MALFORMED and listed and not wants_lists):
                return fault, record
        record += 1
    return 0, record


@inlined
def _usual_entries(
    data: Any,
    at: int,
    end: int,
    keys: Any,
    slots: int,
    strict: bool,
    rows: Any,
    first_row: int,
    tape: Any,
    top: int,
) -> tuple[int, int]:
    """Decode entries while they are short and as protobuf writes them: a key and one packed list.

    Their four tags and sizes are then checked in two loads. Return where it stopped, and the top.
    """
    while at + 4 <= end and top + 128 <= len(tape):
        head = load32(data, at)
        key_end, stop = at + 4 + (head >> 24), at + 2 + (head >> 8 & 0xFF)
        body = key_end + 6
        if (head & 0x80FF80FF != 0x000A000A) | (body > stop) | (stop > end):
            break
        word, size = load64(data, key_end), stop - body
        kind = word >> 19 & 3
        if (word & 0xFFFFFFE7FFFF != 0x000A02020412 + size * 0x010001000100) | (kind == 0):
            break
        slot = slot_of(data, at + 4, key_end, np.bool_(False), keys, slots)
        if slot < slots:
            to, count = top, 1
            if kind == INT64:
                while body < stop:
                    tape[np.uint64(to)], body = varint(data, body, stop)
                    to += 1
                count = to - top
            elif kind == FLOAT:
                while body < stop:
                    tape[np.uint64(to)] = load32(data, body)
                    to, body = to + 1, body + 4
                count = to - top
            else:
                tape[np.uint64(to)], tape[np.uint64(to + 1)] = body, size
                to, body = to + 2, stop
            if body != stop:
                break
            row = np.uint64(first_row + slot)
            rows[row, KIND], rows[row, START], rows[row, COUNT] = kind, top, count
            top = to
        elif strict:
            break
        at = stop
    return at, top


@inlined
def _value(
    data: Any,
    at: int,
    end: int,
    listed: bool,
    rows: Any,
    row: int,
    free_row: int,
    tape: Any,
    top: int,
    groups: Any,
) -> tuple[int, int]:
    """Decode an entry's Feature or FeatureList. Return the new top, or a fault, and free row."""
    rows[row, KIND], rows[row, START], rows[row, COUNT] = 0, free_row, 0
    while at < end:
        tag, inner, at = field(data, at, end, groups)
        if tag != _SECOND:  # the entry's own fields have been checked
            continue
        while inner < at:
            target, body = row, inner
            if listed:
                tag, body, inner = field(data, inner, at, groups)
                if tag < 0:
                    return tag, free_row
                if tag != _FIRST:
                    continue
                if free_row == len(rows):
                    return ROWS_FULL, free_row
                target, free_row = free_row, free_row + 1
                rows[row, COUNT] += 1
            else:
                inner = at
            top = _feature(data, body, inner, rows, target, tape, top, groups)
            if top < 0:
                return top, free_row
    return top, free_row


@inlined
def _feature(
    data: Any, at: int, end: int, rows: Any, row: int, tape: Any, top: int, groups: Any
) -> int:
    """Merge a Feature into `row`. Return the new top of the tape, or a fault."""
    while at < end:
        tag, inner, at = field(data, at, end, groups)
        if tag < 0:
            return tag
        if tag != _FIRST and tag != _SECOND and tag != _THIRD:
            continue
        kind = tag >> 3
        if rows[row, KIND] != kind:
            rows[row, KIND], rows[row, START] = kind, top
        while inner < at:
            tag, body, inner = field(data, inner, at, groups)
            if tag < 0:
                return tag
            if top + 2 > len(tape):
                return TAPE_FULL
            if kind == INT64 and (tag == _FIRST or tag == 1 << 3 | VARINT):
                while body < inner:
                    if top == len(tape):
                        return TAPE_FULL
                    tape[np.uint64(top)], body = varint(data, body, inner)
                    top += 1
                if body > inner:
                    return MALFORMED
            elif kind == FLOAT and (tag == _FIRST or tag == 1 << 3 | FIXED32):
                if (inner - body) & 3:
                    return MALFORMED
                if top + (inner - body >> 2) > len(tape):
                    return TAPE_FULL
                while body < inner:
                    tape[np.uint64(top)] = load32(data, body)
                    top, body = top + 1, body + 4
            elif kind == BYTES and tag == _FIRST:
                tape[top], tape[top + 1] = body, inner - body
                top += 2
        rows[row, COUNT] = top - rows[row, START] >> (1 if kind == BYTES else 0)
    return top
