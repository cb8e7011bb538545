"""A run's folder, as the ranks that write it together see it."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepwell import storage
from stepwell.checkpoint import _manifest, _run, _tree, _writer
from stepwell.checkpoint._folder import Folder
from stepwell.checkpoint._manifest import DamageError
from stepwell.checkpoint._snapshot import COMMON, size_of, take_snapshot
from stepwell.checkpoint._store import Commit, Saved, Store
from stepwell.distributed._control_group import Team
from stepwell.distributed._health import failure_detection
from stepwell.distributed._saving.joint_save import JointSave, named
from stepwell.errors import CheckpointError, ClusterError

_VISIBLE_SECONDS = 10.0  # a network filesystem may take a while to show another machine's file
_GRACE_SECONDS = 15.0  # for a save to end once a rank is lost; torchrun kills the rest after 30


class SharedStore(Store):
    """All ranks call `open`, `load_newest` and `save` at the same points; only the first two wait.

    The chief holds the lock, commits, prunes and sets aside. The tensors of a loaded state's
    models and optimizers, and all split ones, are left for `_shards.placed` to read.
    """

    def __init__(self, directory: str | os.PathLike[str], team: Team, **retention: Any) -> None:
        super().__init__(directory, **retention)
        self._team = team
        self._saves: collections.Counter[int] = collections.Counter()  # by step
        self._joint: JointSave | None = None  # the newest

    def open(self) -> None:
        try:
            probe = self._from_chief("open the run's folder", self._open_with_probe)
            self._attempt = f"checkpoint/{probe}"
            self._saves.clear()
            shared: Any = self._team.store.underlying_store
            self._messages = shared.clone()  # for the writing threads, one at a time
            seen = self._on_all("find the run's folder", lambda: self._sees(probe))
            self._from_chief(
                "open the run's folder", lambda: storage.remove(self.directory / probe)
            )
            if blind := [rank for rank, sees in enumerate(seen) if not sees]:
                raise CheckpointError(
                    f"{self.directory} is not the same folder on {named(blind)} as on rank 0. "
                    "Give all ranks one folder, on a filesystem that they share."
                )
        except BaseException:
            self.close()
            raise
        self._is_open = True

    def close(self, *, wait: bool = True) -> None:
        error = sys.exc_info()[1]
        is_lost = isinstance(error, ClusterError) or (
            error and failure_detection._is_a_failed_wait(error)
        )
        if is_lost and self._joint is not None:
            # The chief gives up first, or the others would blame it for the lost rank's delay.
            self._joint.hurry(_GRACE_SECONDS * (1 if self._team.is_chief else 1.4))
        try:
            super().close(wait=wait)
        except ClusterError as consequence:
            if not isinstance(error, Exception):
                raise
            error.add_note(str(consequence))  # which must not take the place of the cause

    def load_newest(self) -> Saved | None:
        self._require_open()
        self._on_all("finish its save", self._finish)
        while found := self._from_chief("find the newest checkpoint", self._newest):
            if saved := self._load(found[0], self.directory / found[1]):
                return saved
        return None

    def reserve(self, state: object) -> None:
        self._require_open()
        self._finish()
        self._staging.reserve(size_of(state, self._team.rank))

    def _finish(self) -> None:
        while self._pending and self._joint and not self._pending.done.wait(0.25):
            try:
                self._joint.check_for_silence()
            except ClusterError:
                self._pending = None
                self._staging.release()  # the thread may yet come back, and go on writing
                raise
        super()._finish()

    def _open_with_probe(self) -> str:
        super().open()
        probe = self.directory / f"{storage.TEMPORARY}{_writer.KIND}-{uuid.uuid4().hex}"
        storage.write_file(probe, [])
        return probe.name

    def _sees(self, probe: str) -> bool:
        deadline = time.monotonic() + min(_VISIBLE_SECONDS, self._team.timeout / 2)
        while not (self.directory / probe).exists():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def _newest(self) -> tuple[int, str] | None:
        if entries := _run.entries(self.directory):
            return entries[-1].step, entries[-1].path.name
        self._refuse_if_damaged()
        return None

    def _load(self, step: int, path: Path) -> Saved | None:
        """None if it was damaged, and has been set aside."""
        read: list[Saved] = []

        def try_to_read() -> str | None:
            try:
                read.append(self._read(step, path, self._team.rank))
            except DamageError as damage:
                return damage.reason
            return None

        reasons = self._on_all(f"read {path.name}", try_to_read)
        if damaged := [(rank, reason) for rank, reason in enumerate(reasons) if reason]:
            confirm = functools.partial(self._confirm_damage, step, path, *damaged[0])
            self._from_chief(f"set {path.name} aside", confirm)
            return None
        return read[0]

    def _read(self, step: int, path: Path, rank: int) -> Saved:
        folder = Folder(path, step, hold=False)
        manifest, tree = folder.manifest, folder.tree()
        with folder.explained():
            common = {part: node for part, node in _tree.children(tree).items() if part in COMMON}
            if 0 < rank < manifest.ranks:
                tree = folder.tree(_manifest.tree_of(rank))
            elif common:
                tree = {"dict": [[*p] for p in _tree.children(tree).items() if p[0] not in COMMON]}
        state = folder.decode(tree, leave=lambda reference: "file" not in reference)
        if common:
            state = folder.decode({"dict": [[*p] for p in common.items()]}, leave=bool) | state
        folder.verify_share(rank, self._team.size)
        folder.is_verified = True  # the result is used only if all ranks get this far
        return Saved(step, state, manifest.metrics, path, manifest.ranks)

    def _confirm_damage(self, step: int, path: Path, rank: int, reason: str) -> None:
        """A sound checkpoint must not be given up because one machine's view of it is stale."""
        try:
            self._read(step, path, rank)
        except DamageError as damage:
            self._put_aside(damage)
        else:
            raise CheckpointError(
                f"Rank {rank} finds that in {path}, {reason}; rank 0 does not. The checkpoint is "
                "left as it is. Check the filesystem on that rank's machine."
            )

    def _prepare(self, step: int, state: Any) -> tuple[Path, Commit]:
        # By step and not by count alone, so that one save that a rank missed spoils no later one.
        self._saves[step] += 1
        name = f"{self._attempt}/{step}/{self._saves[step]}"
        save = self._joint = JointSave(self._team, self._messages, name, step)
        try:
            snapshot = take_snapshot(state, self._staging, self._team.rank)
            if not self._team.is_chief:
                return self.directory, lambda _: save.follow(self.directory, snapshot)
            path = _run.new_path(self.directory, step)
        except BaseException as error:
            save.withdraw(error)
            raise

        return path, lambda manifest: save.lead(path, snapshot, manifest)

    def _prune(self, spare: Path) -> None:
        if self._team.is_chief:
            super()._prune(spare)

    def _from_chief(self, task: str, function: Callable[[], Any]) -> Any:
        return self._on_all(task, function if self._team.is_chief else lambda: None)[0]

    def _on_all(self, task: str, function: Callable[[], Any]) -> list[Any]:
        """Each rank's result, which is JSON. If it fails on any rank, it raises on all."""
        what = f"each rank to {task}"
        try:
            result = function()
        except Exception as error:
            cause = str(error) if isinstance(error, CheckpointError) else repr(error)
            with contextlib.suppress(RuntimeError):  # this rank's own error says more
                self._team.gather(what, {"error": cause})
            raise
        answers = self._team.gather(what, None if result is None else {"result": result})
        for rank, answer in enumerate(answers):
            if answer and "error" in answer:
                raise CheckpointError(f"Rank {rank} could not {task}: {answer['error']}")
        return [answer and answer["result"] for answer in answers]


def store_for(
    directory: Path, team: Team, *, in_tensorflows_format: bool, **retention: Any
) -> SharedStore:
    """The store of a run with several ranks."""
    if in_tensorflows_format:
        raise CheckpointError(
            f"A run with {team.size} ranks cannot be saved in TensorFlow's format, which has no "
            "place for each rank's own state. Use stepwell's own format, in a folder other than "
            "one that holds TensorFlow's files. `stepwell convert` turns a checkpoint into "
            "TensorFlow's, and stepwell.porting.load in init= goes on from one."
        )
    return SharedStore(directory, team, **retention)
