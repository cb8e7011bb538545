"""The dataset: its options, its passes and its state."""

from __future__ import annotations

import contextlib
import os
import warnings
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.utils.data import IterableDataset, get_worker_info

from stepwell import _arguments
from stepwell.data._records import _inference
from stepwell.data._records._files import Files, find_files, sizes_of
from stepwell.data._records._order import Order, Position, Turn
from stepwell.data._records._passes import Passes
from stepwell.data._records._prefetch import prefetched
from stepwell.data._records._reading import Damage, OnDamage
from stepwell.data._records._specs import Spec
from stepwell.formats.record_runs import MAX_RECORD_BYTES

if TYPE_CHECKING:  # these import Numba
    from stepwell.data._records._batching import Job
    from stepwell.data._records._parser import Parser

Batch = dict[str, Any]

_MOST_THREADS = 4  # beyond which the one that reads cannot keep up


class Cursor:
    """How far one pass has been consumed."""

    def __init__(self, epoch: int, position: Position, first_batch: int) -> None:
        self.epoch, self.position = epoch, position
        self.first_batch = first_batch  # which worker 0 takes


class TFRecordDataset(IterableDataset[Batch]):
    """Reads TFRecord files of Examples or SequenceExamples into batches, which are dicts.

    It parses in compiled code on threads, splits itself among ranks and workers, and resumes
    exactly. In a DataLoader, give it `batch_size=None`.

    Args:
        files: A path, a folder, a pattern, or a list of them. Any may be a URL.
        batch_size: The number of records in a batch, on each rank.
        features: A `FixedLen` or a `VarLen` for each name, or just the names to keep. By default
            all are read, in forms that are inferred.
        infer_records: How many records, of up to four files, those forms are inferred from.
        drop_last: Whether to leave out a last, partial batch.
        shuffle: Whether to shuffle the files, and the records within a buffer.
        shuffle_buffer: How many records are shuffled at a time.
        seed: Decides the shuffled order, together with the epoch.
        rank: Which share of the data to read. By default it is `torch.distributed`'s rank.
        world_size: The number of shares. By default it is `torch.distributed`'s.
        shard_by: Whether ranks take "records" in turn, or whole "files".
        threads: How many threads read and parse ahead. With 0 the caller does. By default it is the
            number of cores, up to 4, and 0 in a loader's worker.
        prefetch: How many jobs may be ahead. A job is a batch, or several if they are small.
        on_damage: "raise", or "skip" to log damaged records and count them in `skipped`.
        max_record_bytes: The limit on a record's size.
        max_nesting: The limit on nested groups in a record's unknown fields.

    Raises:
        DataError: While reading, if a record is damaged or does not fit `features`.

    Example:
        >>> dataset = sw.data.TFRecordDataset("clicks-*.tfrecord", batch_size=2)
        >>> next(iter(dataset))["hour"]
        tensor([7, 9])
    """

    def __init__(
        self,
        files: Files,
        *,
        batch_size: int,
        features: Mapping[str, Spec | None] | Iterable[str] | None = None,
        infer_records: int = _inference.SAMPLE,
        drop_last: bool = False,
        shuffle: bool = False,
        shuffle_buffer: int = 10_000,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        shard_by: Literal["records", "files"] = "records",
        threads: int | None = None,
        prefetch: int = 8,
        on_damage: OnDamage = "raise",
        max_record_bytes: int = MAX_RECORD_BYTES,
        max_nesting: int = 100,
    ) -> None:
        integer = _arguments.integer
        buffer = integer("shuffle_buffer", shuffle_buffer, at_least=1)
        self._order = Order(
            integer("batch_size", batch_size, at_least=1),
            _arguments.flag("drop_last", drop_last),
            buffer if _arguments.flag("shuffle", shuffle) else 0,
            integer("seed", seed),
            _arguments.choice("shard_by", shard_by, ("records", "files")),
            *_given_ranks(rank, world_size),
        )
        self._asks_for_rank = rank is None
        self._threads = None if threads is None else integer("threads", threads)
        self._prefetch = integer("prefetch", prefetch, at_least=1)
        self._on_damage = _arguments.choice("on_damage", on_damage, ("raise", "skip"))
        self._longest = integer("max_record_bytes", max_record_bytes)
        nesting = integer("max_nesting", max_nesting)
        sample = integer("infer_records", infer_records, at_least=1)

        self._paths = tuple(find_files(files))
        self._fingerprint = _fingerprint(self._paths)
        self._current_order()
        self._specs, inferred = _inference.choose(
            features, list(self._paths), sample, on_damage=on_damage, max_record_bytes=self._longest
        )
        self._schema = self._specs, inferred, features is None, nesting
        self._passes = Passes()
        self._cursor: Cursor | None = None  # of the pass under way in this process
        self._loaded_in_worker: Cursor | None = None
        self._parser()  # compiles now, so that forked workers need not

    @property
    def files(self) -> list[str]:
        """The paths of the files that are read."""
        return list(self._paths)

    @property
    def features(self) -> dict[str, Spec]:
        """How each feature is read, whether given or inferred."""
        return dict(self._specs)

    @property
    def skipped(self) -> int:
        """How many damaged records, or stretches of them, the latest pass has left out."""
        return self._passes.skipped

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of passes from now on. Until this is called, each has a new one.

        Args:
            epoch: The epoch's number. A session passes its own.
        """
        epoch = _arguments.integer("epoch", epoch)
        if get_worker_info() is not None:  # a wrapper's call, which each worker makes for itself
            if self._loaded_in_worker is None or self._loaded_in_worker.epoch != epoch:
                self._loaded_in_worker = Cursor(epoch, Position(), 0)
            return
        self._passes.pin(epoch)
        self._cursor = None

    def __iter__(self) -> Iterator[Batch]:
        return self._batches(self._begin())

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was taken from this dataset."""
        cursor = self._loaded_in_worker or self._cursor
        if get_worker_info() is None and self._passes.unfinished_in_workers:
            cursor = None
            warnings.warn(
                "A DataLoader's workers were reading this dataset, and only the loader knows how "
                "far: this state is for the start of the next pass. To resume within a pass, give "
                "the loader to a Session, or use num_workers=0 or a StatefulDataLoader.",
                stacklevel=2,
            )
        if cursor is None:
            epoch, start = self._passes.upcoming(self._current_order().rank)
            cursor = Cursor(epoch, start, start.batches)
        return {
            "epoch": cursor.epoch,
            "position": cursor.position._asdict(),
            "first_batch": cursor.first_batch if get_worker_info() else 0,
            "settings": self._settings(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position.

        Args:
            state: What `state_dict` returned.

        Raises:
            ValueError: If the files, the batch size, the shuffling or the ranks have changed.
        """
        try:
            epoch, position, then = state["epoch"], Position(**state["position"]), state["settings"]
        except (KeyError, TypeError):
            raise ValueError(f"This is not a TFRecordDataset's state: {state!r:.200}") from None
        if changes := [
            f"the {name} was {then.get(name)} and is now {now}"
            for name, now in self._settings().items()
            if then.get(name) != now
        ]:
            raise ValueError(f"The saved position does not apply: {', and '.join(changes)}")
        self._cursor = None
        if (worker := get_worker_info()) is None:
            self._passes.go_to(epoch, position)
            return
        self._loaded_in_worker = Cursor(epoch, position, state["first_batch"])
        if worker.id == 0:
            self._count_epochs_from(epoch + 1)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return vars(self) | {"_order": self._current_order()}

    def _count_epochs_from(self, epoch: int) -> None:
        if not self._passes.pinned:
            self._passes.go_to(epoch, Position())

    def _settings(self) -> dict[str, Any]:
        """What must stay the same for a position to mean the same."""
        order = self._current_order()
        return {
            "set of files": self._fingerprint,
            "batch size": order.batch_size,
            "shuffle buffer": order.shuffle_buffer,
            "seed": order.seed if order.shuffle_buffer else None,
            "world size": order.world_size,
            "share": f"the files of rank {order.rank}" if order.shard_by == "files" else "records",
        }

    def _current_order(self) -> Order:
        order, group = self._order, torch.distributed
        if self._asks_for_rank and group.is_available() and group.is_initialized():
            order = order._replace(rank=group.get_rank(), world_size=group.get_world_size())
        if order.shard_by == "files" and len(self._paths) < order.world_size:
            raise ValueError(
                f'shard_by="files" needs a file for each of {order.world_size} ranks, but there '
                f'are {len(self._paths)}. Use shard_by="records"'
            )
        return order

    def _parser(self) -> Parser:
        from stepwell.data._records._batching import no_records
        from stepwell.data._records._parser import Parser, Schema

        parser = Parser(Schema(*self._schema), self._paths)
        parser.batches(no_records(), 1)  # no thread may be compiling when the process forks
        return parser

    def _begin(self) -> Cursor:
        cursor, self._loaded_in_worker = self._loaded_in_worker, None
        if cursor is None:
            epoch, start = self._passes.begin(self._current_order().rank)
            cursor = Cursor(epoch, start, start.batches)
        self._cursor = cursor
        return cursor

    def _batches(self, cursor: Cursor) -> Generator[Batch, None, None]:
        from stepwell.data._records._batching import RecordBatcher
        from stepwell.data._records._cutting import in_few_storages

        worker = get_worker_info()
        turn = Turn(cursor.first_batch + worker.id, worker.num_workers) if worker else Turn()
        reports = worker is None or worker.id == 0  # all workers meet the same damage
        order, parser, start = self._current_order(), self._parser(), cursor.position
        damage = Damage(self._on_damage, start.skipped, quiet=not reports)
        batcher = RecordBatcher(
            self._paths, order, cursor.epoch, start, turn, damage, self._longest
        )
        threads = self._threads
        if threads is None:  # a loader's workers are ahead already
            threads = 0 if worker else min(_MOST_THREADS, _cores())

        def work(job: Job) -> tuple[list[Position], list[Batch], Exception | None]:
            return job.positions, *parser.batches(job.records, order.batch_size)

        def report(skipped: int, unfinished: bool) -> None:
            if reports:
                self._passes.report(skipped, unfinished and worker is not None)

        report(start.skipped, True)
        with contextlib.closing(
            prefetched(batcher.jobs(), work, threads, self._prefetch)
        ) as results:
            for positions, batches, error in results:
                for position, batch in zip(positions, batches, strict=False):
                    if position.skipped != cursor.position.skipped:
                        report(position.skipped, True)
                    cursor.position = position
                    yield in_few_storages(batch) if worker else batch
                if error:
                    raise error
        report(damage.count, False)
        if worker is None and self._cursor is cursor:  # other workers may still be in this pass
            self._cursor = None


def _given_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        return 0, 1
    if rank is None or world_size is None:
        raise ValueError(f"Give both rank and world_size or neither, got {rank} and {world_size}")
    rank = _arguments.integer("rank", rank)
    return rank, _arguments.integer("world_size", world_size, at_least=rank + 1)


def _fingerprint(paths: tuple[str, ...]) -> str:
    """A digest of the files' names and sizes, which stays the same if they are moved."""
    sizes = list(zip(map(os.path.basename, paths), sizes_of(paths), strict=True))
    total, digest = sum(size for _, size in sizes), zlib.crc32(ascii(sizes).encode())
    return f"{len(paths)} of {total} bytes ({digest:08x})"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
