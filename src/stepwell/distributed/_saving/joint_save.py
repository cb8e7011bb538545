"""One save by all ranks, as their writing threads carry it out.

The chief begins a transaction and names its folder. Each rank writes and syncs its files there, and
reports them. The chief commits once it has every report, and tells the outcome. The folder and the
keys are new for each attempt, so nothing that a dead one left can be taken for a part of this one.
"""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from stepwell import _filesystem as fs
from stepwell import _messages
from stepwell._filesystem import Location
from stepwell.checkpoint import _manifest, _writer
from stepwell.checkpoint._manifest import File, Manifest
from stepwell.checkpoint._snapshot import Snapshot
from stepwell.distributed._control_group import ControlGroup
from stepwell.distributed._health import failure_detection
from stepwell.distributed._health.heartbeat import has_ended, listed
from stepwell.errors import CheckpointError, ClusterError

_FAREWELL_SECONDS = 5.0
_PROMPT_SECONDS = 0.25  # after which a wait asks whether the others are still there


class JointSave:
    def __init__(self, group: ControlGroup, store: Any, name: str, step: int) -> None:
        """`name` is the same on all ranks. `store` is a clone of the default, for this alone."""
        self._group = group
        self._store = dist.PrefixStore(f"{group.prefix}/{name}", store)  # type: ignore[attr-defined]
        self._reports = store
        self._ended: dict[int, str] = {}  # words on the ranks that are known to have gone
        self._what = f"the save of step {step}"
        self._listeners: list[int] = []  # the ranks that wait for the outcome
        self._deadline = math.inf
        self._asked_at: float | None = None  # while a call to the store is under way

    def hurry(self, seconds: float) -> None:
        """From another thread: wait only this much longer for other ranks."""
        self._deadline = time.monotonic() + seconds

    def check_for_silence(self) -> None:
        """From another thread: raise if the store is cut off, which blocks its caller for good."""
        asked_at, now = self._asked_at, time.monotonic()
        patience = _FAREWELL_SECONDS if now > self._deadline else self._group.timeout
        if asked_at is not None and now > asked_at + patience:
            raise ClusterError(
                f"Rank {self._group.rank} gave up {self._what}: the store does not answer. Its "
                "machine, usually that of rank 0, is dead or cut off from this one."
            )

    def withdraw(self, error: BaseException) -> None:
        """Spare the others their wait for a rank that cannot take part."""
        with contextlib.suppress(RuntimeError):  # the caller has a better error to raise
            if self._group.is_chief:
                self._tell_outcome(self._failure(error))
            else:
                self._set(f"report/{self._group.rank}", self._failure(error))

    def lead(self, directory: Location, snapshot: Snapshot, manifest: Manifest) -> Location:
        try:
            path = _writer.commit(directory, manifest, lambda folder: self._fill(folder, snapshot))
        except BaseException as error:
            self.withdraw(error)
            self._see_off()
            raise
        with contextlib.suppress(RuntimeError):  # it is saved, even if nobody can be told
            self._tell_outcome({"name": path.name})
        self._see_off()
        return path

    def follow(self, directory: Location, snapshot: Snapshot) -> Location:
        begun = self._from_chief("begun", self._group.timeout)
        if "error" in begun:
            raise _error_of([begun])
        try:
            report = _write(folder := directory / begun["name"], snapshot)
            fs.of(folder).sync_folder(folder)  # the chief may be on another machine
        except BaseException as error:
            if not self._has("outcome"):  # else the chief has given up, and removed the folder
                self.withdraw(error)
                raise
        else:
            self._set(f"report/{self._group.rank}", report)
        # The chief has its own files to write, and may then wait for another rank.
        outcome = self._from_chief("outcome", 2 * self._group.timeout)
        with contextlib.suppress(RuntimeError):
            self._set(f"heard/{self._group.rank}", True)
        if "error" in outcome:
            raise _error_of([outcome])
        return directory / str(outcome["name"])

    def _fill(self, folder: Location, snapshot: Snapshot) -> dict[str, File]:
        self._set("begun", {"name": folder.name})
        others = range(1, self._group.size)
        try:
            reports = [_write(folder, snapshot)]
        finally:  # the folder is not to be removed while others write in it
            missing = self._await({rank: f"report/{rank}" for rank in others}, self._group.timeout)
            arrived = {rank: self._get(f"report/{rank}") for rank in others if rank not in missing}
            self._listeners = [rank for rank, report in arrived.items() if "error" not in report]
        problems = [report for report in arrived.values() if "error" in report]
        if problems := problems + ([{"error": self._absence(missing)}] if missing else []):
            raise _error_of(problems)
        reports += arrived.values()
        files = {name: File(*file) for each in reports for name, file in each["files"].items()}
        if shards := _shard_index([report["shards"] for report in reports]):
            files |= _writer.write_tree(folder, _manifest.SHARDS, shards)
        return files

    def _tell_outcome(self, outcome: dict[str, str]) -> None:
        self._set("outcome", outcome)
        if "error" in outcome:
            self._set("begun", outcome)

    def _see_off(self) -> None:
        """The store may end with the chief's process, so the others must have read it by then."""
        with contextlib.suppress(RuntimeError):
            heard = {rank: f"heard/{rank}" for rank in self._listeners}
            late = self._await(heard, min(_FAREWELL_SECONDS, self._group.timeout))
            if not late and len(heard) == self._group.size - 1:
                for key in ["begun", "outcome", *heard.values(), *(f"report/{r}" for r in heard)]:
                    with self._explained():
                        self._store.delete_key(key)

    def _from_chief(self, key: str, patience: float) -> Any:
        if self._await({0: key}, patience):
            raise ClusterError(self._absence([0]))
        return self._get(key)

    def _await(self, keys: dict[int, str], patience: float) -> list[int]:
        """The ranks whose key did not come. It polls, as the store's own wait cannot be ended."""
        start = time.monotonic()
        while keys and not self._has(*keys.values()):
            now = time.monotonic()
            is_late = now > min(start + patience, self._deadline)
            if is_late or (now > start + _PROMPT_SECONDS and self._waits_in_vain(keys)):
                return [rank for rank, key in keys.items() if not self._has(key)]
            time.sleep(min(0.5, 0.001 + (now - start) / 10))
        return []

    def _waits_in_vain(self, keys: dict[int, str]) -> bool:
        """Whether all the ranks whose keys are missing have ended."""
        for rank, key in keys.items():
            if not self._has(key):
                with self._explained():
                    if (words := has_ended(self._reports, rank)) is None:
                        return False
                self._ended[rank] = words
        return True

    def _absence(self, ranks: Sequence[int]) -> str:
        if gone := [self._ended[rank] for rank in ranks if rank in self._ended]:
            return f"Gave up {self._what}. Missing: {listed(gone, '; ')}."
        return f"{named(ranks).capitalize()} did not finish {self._what} in time."

    def _failure(self, error: BaseException) -> dict[str, str]:
        if isinstance(error, ClusterError):
            return {"error": str(error)}
        if isinstance(fs.outage_behind(error), fs.OutageError):
            return {"error": str(error), "outage": "yes"}
        cause = f"{type(error).__name__}: {error}".rstrip(".")
        return {"error": f"Rank {self._group.rank} failed in {self._what}: {cause}."}

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Name the missing ranks if the store fails. `waiting_for` is for the training thread."""
        self._asked_at = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            self._asked_at = None
            if clearer := failure_detection.explain(error, self._what):
                raise clearer from error
            raise
        finally:
            self._asked_at = None

    def _has(self, *keys: str) -> bool:
        with self._explained():
            return self._store.check(list(keys))

    def _get(self, key: str) -> Any:
        with self._explained():
            return json.loads(self._store.get(key))

    def _set(self, key: str, value: object) -> None:
        with self._explained():
            self._store.set(key, json.dumps(value))


def named(ranks: Iterable[int]) -> str:
    numbers = list(map(str, ranks))
    return f"rank{'s' * (len(numbers) > 1)} {_messages.listed(numbers, 10)}"


def _error_of(failures: list[dict[str, str]]) -> Exception:
    """An outage is one on all ranks, so that all go on or none does."""
    kind = fs.OutageError if all("outage" in each for each in failures) else ClusterError
    return kind(" ".join(each["error"] for each in failures))


def _write(folder: Location, snapshot: Snapshot) -> dict[str, Any]:
    files = _writer.write_files(folder, snapshot)
    described = {name: (file.format, file.parts) for name, file in files.items()}
    return {"files": described, "shards": snapshot.shards}


def _shard_index(by_rank: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each split tensor's pieces. One that they do not make up could never be loaded."""
    kinds: dict[str, tuple[str, list[int]]] = {}
    pieces: dict[str, dict[tuple[int, ...], Any]] = {}
    for rank, shards in enumerate(by_rank):
        for name, (dtype, shape, box) in shards.items():
            if kinds.setdefault(name, (dtype, shape)) != (dtype, shape):
                raise CheckpointError(
                    f"{name} is {dtype} {shape} on rank {rank}, but {kinds[name][0]} "
                    f"{kinds[name][1]} on another. All ranks need the same model."
                )
            found = pieces.setdefault(name, {})
            if box is not None:
                found.setdefault(tuple(box[0]), [rank, *box])
    for name, found in pieces.items():
        if sum(math.prod(shape) for _, _, shape in found.values()) != math.prod(kinds[name][1]):
            lacking = [rank for rank, shards in enumerate(by_rank) if name not in shards]
            raise CheckpointError(
                f"The ranks' shards of {name} do not make up the whole tensor"
                + (f": it is not in the state of {named(lacking)}." if lacking else ".")
            )
    return {name: list(found.values()) for name, found in pieces.items()}
