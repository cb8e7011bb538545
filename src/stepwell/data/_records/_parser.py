"""Turns records into batches with the compiled loops, and explains what they refuse."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stepwell.data._records import _columns, _wire
from stepwell.data._records._batching import Records
from stepwell.data._records._cutting import Outputs, cut
from stepwell.data._records._fields import TOO_DEEP
from stepwell.data._records._inference import NOT_EXAMPLES, Seen, parsed
from stepwell.data._records._keys import key_table
from stepwell.data._records._specs import (
    DTYPES,
    FixedLen,
    Spec,
    VarLen,
    default_of,
    is_raw,
    kind_of,
)
from stepwell.formats.records import RecordError

Batch = dict[str, Any]

_NUMBERS = {"bytes": _wire.BYTES, "float": _wire.FLOAT, "int64": _wire.INT64}
_KINDS = {number: kind for kind, number in _NUMBERS.items()}
_MOST_PLACES = 2**31 - 1  # rows hold int32


class Schema(NamedTuple):
    specs: dict[str, Spec]
    inferred: set[str]
    complete: bool  # whether a feature that it lacks is an error
    max_nesting: int


class _RefusedError(Exception):
    def __init__(self, record: int, problem: str) -> None:
        self.record, self.problem = record, problem


class Parser:
    """Several threads may use it at once."""

    def __init__(self, schema: Schema, paths: Sequence[str]) -> None:
        self._schema, self._paths = schema, paths
        self._slots: dict[tuple[str, bool], int] = {}
        tape: list[int] = []
        text = bytearray()
        plan = []
        for name, spec in schema.specs.items():
            key = name if spec.key is None else spec.key
            slot = self._slots.setdefault((key, spec.sequence), len(self._slots))
            length = math.prod(spec.shape) if isinstance(spec, FixedLen) else -1
            length, raw = (1, length * spec.dtype.itemsize) if is_raw(spec) else (length, -1)
            kind, default = _NUMBERS[kind_of(spec)], _add_default(spec, tape, text)
            plan.append([slot, kind, spec.sequence, length, default, raw, spec.hash_buckets or 0])
        self._plan = np.array(plan, np.int64).reshape(-1, 7)
        self._default_tape, self._default_text = np.array(tape, np.int64), np.array(text, np.uint8)
        self._keys = key_table(
            [(key.encode(errors="surrogateescape"), listed) for key, listed in self._slots]
        )
        self._wants_lists = any(listed for _, listed in self._slots)
        self._hashes = any(spec.hash_buckets for spec in schema.specs.values())
        self._room = {_wire.TAPE_FULL: 0, _wire.ROWS_FULL: 0}  # what the last records needed

    def batches(self, records: Records, size: int) -> tuple[list[Batch], RecordError | None]:
        """The batches before the first record that is refused, and its error."""
        try:
            return self._batches(records, size), None
        except _RefusedError as refusal:
            record, problem = refusal.record, refusal.problem
        batches, earlier = self.batches(records.select(slice(record)), size)
        path, offset = self._paths[records.files[record]], int(records.offsets[record])
        error = RecordError(f"{path}: the record at offset {offset} {problem}.", path, offset)
        return batches[: record // size], earlier or error

    def parse(self, payloads: Sequence[bytes]) -> Batch:
        """One batch of records, at least one, that come from no file."""
        sizes = np.fromiter(map(len, payloads), np.int64, len(payloads))
        data, ends = bytearray().join([*payloads, bytes(_wire.PADDING)]), sizes.cumsum()
        records = Records(np.frombuffer(data, np.uint8), ends - sizes, ends, ends, ends)
        try:
            batches = self._batches(records, len(payloads))
        except _RefusedError as refusal:  # less its advice, which is about datasets
            raise ValueError(
                f"record {refusal.record} {refusal.problem.partition('. ')[0]}"
            ) from None
        return batches[0]

    def _batches(self, records: Records, size: int) -> list[Batch]:
        count, slots, plan = len(records.starts), len(self._slots), self._plan
        rows, tape = self._parse(records)
        totals = np.zeros_like(plan)
        record, feature, row = _columns.measure(rows, tape, count, slots, plan, totals)
        if record < count:
            raise _RefusedError(record, self._misfit(records, record, feature, rows[row], tape))
        layout, (ints, floats, text) = self._lay_out(totals.tolist(), count)
        table = np.array(layout, np.int64).reshape(plan.shape)
        sources = records.data, self._default_text, rows, tape
        _columns.gather(*sources, count, slots, plan, table, ints, floats, text)
        if self._hashes:
            _columns.hash_strings(plan, table, ints, text)
        outputs = Outputs(ints, floats.view(np.float32), text)
        cuts = [*range(0, count, size), count]
        batches: list[Batch] = [{} for _ in cuts[1:]]
        for (name, spec), places in zip(self._schema.specs.items(), layout, strict=True):
            for batch, part in zip(batches, cut(spec, places, outputs, cuts), strict=True):
                batch[name] = part
        return batches

    def _parse(self, records: Records) -> tuple[Any, Any]:
        data, starts, ends = records.data, records.starts.copy(), records.ends.copy()
        cells, top = len(starts) * (len(self._slots) + 1), len(self._default_tape)
        groups = np.empty(min(self._schema.max_nesting, len(data)), np.int64)
        wanted = self._keys, len(self._slots), self._wants_lists
        strict_from = 0 if self._schema.complete else len(starts)
        room = dict(self._room)
        while True:
            rows = np.zeros((cells + room[_wire.ROWS_FULL], 3), np.int32)
            tape = np.empty(top + 2 * cells + 128 + room[_wire.TAPE_FULL], np.int64)
            if max(len(rows), len(tape)) > _MOST_PLACES:
                raise MemoryError("A batch has over 2**30 values. Lower batch_size")
            tape[:top] = self._default_tape
            fault, record = _wire.parse(
                data, starts, ends, *wanted, strict_from, rows, tape, top, groups
            )
            if not fault:
                self._room = room
                return rows, tape
            if fault in room:
                room[fault] = 2 * room[fault] + cells + 1024
            elif problem := self._fault(fault, records.payload(record)):
                raise _RefusedError(record, problem)
            else:
                strict_from = record + 1

    def _lay_out(self, totals: list[list[int]], records: int) -> tuple[list[list[int]], Outputs]:
        ints = floats = text = 0
        layout = []
        for plan, total in zip(self._plan.tolist(), totals, strict=True):
            lists, values, size = total[:3]
            steps_at = ints
            lists_at = steps_at + (records + 1 if plan[_columns.LISTED] else 0)
            values_at = ints = lists_at + (lists + 1 if plan[_columns.LENGTH] < 0 else 0)
            if plan[_columns.WANTED_KIND] == _wire.FLOAT:
                values_at, floats = floats, floats + values
            else:
                ints += values + 1
            layout.append([lists, values, size, steps_at, lists_at, values_at, text])
            text += size
        sizes = zip((ints, floats, text), (np.int64, np.uint32, np.uint8), strict=True)
        return layout, Outputs(*itertools.starmap(np.empty, sizes))

    def _fault(self, fault: int, payload: bytes) -> str | None:
        """What is wrong with a record, or None if the unexpected values are overwritten later."""
        if fault == TOO_DEEP:
            return f"nests groups deeper than max_nesting={self._schema.max_nesting}"
        lists = parsed(payload) if fault == _wire.UNEXPECTED else None
        if lists is None:
            return f"is not a valid Example or SequenceExample. {NOT_EXAMPLES}"
        for (key, listed), features in lists.items():
            seen = Seen(key, listed)
            for feature in features:
                seen.add(feature)
            if (key, listed) not in self._slots and any(seen.lengths):
                spec = VarLen(seen.dtype, sequence=listed)
                return (
                    f"has the feature {key!r}, which the first records lack. To read it, "
                    f"{_fix(key, spec)}. To leave it out, pass features=dataset.features"
                )
        return None

    def _misfit(self, records: Records, record: int, feature: int, row: Any, tape: Any) -> str:
        name, spec = list(self._schema.specs.items())[feature]
        number, start, count = row.tolist()
        what = f"a step of the feature list {name!r}" if spec.sequence else f"the feature {name!r}"
        origin = (
            "the first records suggested" if name in self._schema.inferred else "features gives"
        )
        needs = f"for {what}, but {origin} {spec}"
        loose = VarLen(
            DTYPES[kind_of(spec)],
            hash_buckets=spec.hash_buckets,
            sequence=spec.sequence,
            key=spec.key,
        )
        if count and _KINDS[number] != kind_of(spec):
            other = dataclasses.replace(loose, dtype=DTYPES[_KINDS[number]], hash_buckets=None)
            return (
                f"has {_KINDS[number]} values {needs}. If all records do, {_fix(name, other)}. If "
                "they differ, leave it out of features, or write them again with one type"
            )
        if count == 1 and is_raw(spec):
            size = self._plan[feature, _columns.RAW_BYTES]
            return f"has {tape[start + 1]} bytes {needs}, which takes {size}"
        if count:
            return f"has {count} values {needs}. If their number varies, {_fix(name, loose)}"
        lists = parsed(records.payload(record))
        if lists is None:
            return f"is not a valid Example or SequenceExample. {NOT_EXAMPLES}"
        if not spec.sequence and (spec.key or name, True) in lists:
            return f"has a feature list {needs}. Add sequence=True"
        filled = dataclasses.replace(spec, default=b"" if spec.dtype is bytes else 0)  # type: ignore[call-arg]
        return f"has no values {needs}. If it may be missing, {_fix(name, filled)}, or use {loose}"


def _fix(name: str, spec: Spec) -> str:
    return f"pass features={{**dataset.features, {name!r}: {spec}}}"


def _add_default(spec: Spec, tape: list[int], text: bytearray) -> int:
    """Put the default where the compiled loops expect a record's values, and return its place."""
    values, place = default_of(spec), len(tape)
    if values is None:
        return -1
    if kind_of(spec) == "bytes":
        for value in values:
            tape += [len(text), len(value)]
            text += value
    elif kind_of(spec) == "float":
        tape += np.array(values, np.float32).view(np.uint32).tolist()
    else:
        tape += values
    return place
