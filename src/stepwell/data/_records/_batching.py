"""Deals the records of a pass into batches, without parsing them.

Ranks take records in turn, and a rank's workers take its batches in turn, so the batches are the
same for any number of workers. Shuffling fills a buffer, permutes it and empties it. The state is
then one offset and a count, where a buffer that is topped up would need a place for each record.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepwell.data._records import _framing
from stepwell.data._records._order import Order, Position, Turn
from stepwell.data._records._reading import Damage
from stepwell.data._records._wire import PADDING
from stepwell.formats.compression import PIECE_BYTES
from stepwell.formats.record_runs import Run, read_runs
from stepwell.formats.records import FOOTER_BYTES, HEADER_BYTES

_MOST_BATCHES_IN_A_JOB = 64


class Records(NamedTuple):
    """Payloads within `data`, and the file and offset that each came from."""

    data: Any
    starts: Any
    ends: Any
    files: Any
    offsets: Any

    def select(self, index: Any) -> Records:
        return Records(self.data, *(column[index] for column in self[1:]))

    def payload(self, record: int) -> bytes:
        return bytes(self.data[self.starts[record] : self.ends[record]])


class Job(NamedTuple):
    """The records of a few batches, and the position after each batch."""

    records: Records
    positions: list[Position]


def joined(pieces: Sequence[Records]) -> Records:
    """Copy the payloads into one new buffer, which the parser can read."""
    sizes = np.concatenate([piece.ends - piece.starts for piece in pieces])
    ends = sizes.cumsum()
    starts = ends - sizes
    data = np.empty((ends[-1] if len(ends) else 0) + PADDING, np.uint8)
    done = 0
    for piece in pieces:
        to = int(starts[done]) if done < len(starts) else 0
        _framing.pack(_frozen(piece.data), piece.starts.copy(), piece.ends.copy(), data, to)
        done += len(piece.starts)
    files = np.concatenate([piece.files for piece in pieces])
    return Records(data, starts, ends, files, np.concatenate([piece.offsets for piece in pieces]))


def no_records() -> Records:
    """Empty records, on which Numba can compile the parser."""
    none = _framing.scan(b"", 0, 0)[:0]
    return joined([Records(np.empty(0, np.uint8), none, none, none, none)])


def _frozen(data: Any) -> Any:
    """Arrays over `bytes` are read-only, and Numba would compile again for one that is not."""
    view = data.view()
    view.flags.writeable = False
    return view


class RecordBatcher:
    """Groups the records of one pass, from `start` on, into jobs of whole batches."""

    def __init__(
        self,
        paths: Sequence[str],
        order: Order,
        epoch: int,
        start: Position,
        turn: Turn,
        damage: Damage,
        max_record_bytes: int,
    ) -> None:
        self._paths, self._order, self._epoch, self._start = paths, order, epoch, start
        self._turn, self._damage, self._longest = turn, damage, max_record_bytes
        by_record = order.shard_by == "records"
        self._rank, self._ranks = (order.rank, order.world_size) if by_record else (0, 1)
        # A round is what is read in one piece: a buffer's worth of batches, or a single one.
        self._round_batches = max(1, -(-order.shuffle_buffer // order.batch_size))
        self._round_records = self._round_batches * order.batch_size * self._ranks

    def jobs(self) -> Generator[Job, None, None]:
        size, batches = self._order.batch_size, self._round_batches
        points = [self._start]  # where the pending records start, and each whole round ends
        pending: list[Records] = []
        seen = 0  # records, of all ranks
        last = self._start
        with contextlib.closing(self._runs()) as runs:
            for place, file, run in runs:
                count, skipped = len(run.bounds) - 1, self._damage.count
                first_end = self._round_records - seen % self._round_records
                for end in run.bounds[first_end :: self._round_records].tolist():
                    done = points[-1].batches_before + batches
                    points.append(Position(done, place, run.offset + end, done, skipped))
                pending.append(self._share(run, file, seen))
                seen += count
                last = Position(0, place, run.offset + int(run.bounds[-1]), 0, skipped)
                if len(points) > 1:
                    whole = (len(points) - 1) * batches * size
                    records, pending = joined(pending), []
                    yield from self._deal(records.select(slice(whole)), points)
                    points, pending = points[-1:], [records.select(slice(whole, None))]
        if left := seen % self._round_records:
            records = joined(pending)
            whole = left // (size * self._ranks) * size  # the same on every rank
            kept = whole if self._order.drop_last else len(records.starts)
            done = points[0].batches_before + -(-kept // size)
            yield from self._deal(
                records, [points[0], last._replace(batches=done, batches_before=done)], kept
            )

    def _runs(self) -> Generator[tuple[int, int, Run], None, None]:
        files, start = self._order.files(len(self._paths), self._epoch), self._start
        for place in range(start.file, len(files)):
            items = read_runs(
                self._paths[files[place]],
                offset=start.offset if place == start.file else 0,
                max_record_bytes=self._longest,
                scan=_framing.scan,
            )
            with contextlib.closing(items):
                for item in items:
                    if isinstance(item, Run):
                        yield place, files[place], item
                    else:
                        self._damage.meet(item)

    def _share(self, run: Run, file: int, seen: int) -> Records:
        mine = slice((self._rank - seen) % self._ranks, None, self._ranks)
        starts, ends = run.bounds[:-1][mine], run.bounds[1:][mine]
        data, files = np.frombuffer(run.data, np.uint8), np.full(len(starts), file)
        share = Records(
            data, starts + HEADER_BYTES, ends - FOOTER_BYTES, files, starts + run.offset
        )
        mostly_others = 2 * (ends - starts).sum() <= len(data)
        return joined([share]) if mostly_others else share

    def _deal(
        self, records: Records, points: list[Position], kept: int | None = None
    ) -> Iterator[Job]:
        """Make jobs of this worker's batches, in the rounds that lie between `points`."""
        size, count, base = self._order.batch_size, len(records.starts), points[0].batches_before
        index = self._permutation(count, base)[:kept]
        first = max(base, self._start.batches)
        first += (self._turn.first - first) % self._turn.workers
        mine = range(first, points[-1].batches_before, self._turn.workers)
        in_a_piece = PIECE_BYTES * count // (size * len(records.data))
        together = min(max(1, 2 * in_a_piece), _MOST_BATCHES_IN_A_JOB)
        for at in range(0, len(mine), together):
            group = mine[at : at + together]
            chosen = [index[(batch - base) * size :][:size] for batch in group]
            positions = [self._after(batch, points) for batch in group]
            yield Job(records.select(np.concatenate(chosen)), positions)

    def _permutation(self, count: int, base: int) -> Any:
        if not self._order.shuffle_buffer:
            return np.arange(count)
        step, rank = self._round_batches * self._order.batch_size, self._order.rank
        rounds = [np.arange(0)]
        for number, at in enumerate(range(0, count, step), base // self._round_batches):
            size = min(step, count - at)
            rounds.append(at + self._order.permutation(size, self._epoch, rank, number))
        return np.concatenate(rounds)

    def _after(self, batch: int, points: list[Position]) -> Position:
        if batch + 1 == points[-1].batches_before:
            return points[-1]
        point = points[(batch + 1 - points[0].batches_before) // self._round_batches]
        return Position(batch + 1, *point[1:])
