"""The ranks of a run, as the writers of its checkpoints."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from stepwell import _filesystem as fs
from stepwell._filesystem import Location
from stepwell.checkpoint._parts import Commit, Share
from stepwell.checkpoint._snapshot import Snapshot
from stepwell.distributed._control_group import ControlGroup
from stepwell.distributed._health import failure_detection
from stepwell.distributed._saving.joint_save import JointSave, named
from stepwell.errors import CheckpointError, ClusterError

_T = TypeVar("_T")

_VISIBLE_SECONDS = 10.0  # a network filesystem may take a while to show another machine's file
_GRACE_SECONDS = 15.0  # for a save to end once a rank is lost; torchrun kills the rest after 30


class RankWriters:
    """Each rank writes its own files, and rank 0, the chief, commits them."""

    def __init__(self, group: ControlGroup) -> None:
        self._group = group
        self.share = Share(group.rank, group.size)
        self.longest_wait = group.timeout / 2
        self._saves: collections.Counter[int] = collections.Counter()  # by step
        self._joint: JointSave | None = None  # the newest

    def on_chief(self, task: str, function: Callable[[], _T]) -> _T:
        return cast(_T, self.on_all(task, lambda: function() if self._group.is_chief else None)[0])

    def on_all(self, task: str, function: Callable[[], _T]) -> list[_T]:
        what = f"each rank to {task}"
        try:
            result = function()
        except Exception as error:
            cause = str(error) if isinstance(error, CheckpointError) else repr(error)
            with contextlib.suppress(RuntimeError):  # this rank's own error says more
                self._group.gather(what, {"error": cause})
            raise
        answers = self._group.gather(what, None if result is None else {"result": result})
        for rank, answer in enumerate(answers):
            if answer and "error" in answer:
                raise CheckpointError(f"Rank {rank} could not {task}: {answer['error']}")
        return [answer and answer["result"] for answer in answers]

    def meet(self, directory: Location) -> None:
        filesystem, task = fs.of(directory), "open the run's folder"

        def write_probe() -> str:
            name = f"{fs.TRANSACTION}-{uuid.uuid4().hex}"  # so the next start clears one left over
            filesystem.write_file(directory / name, [])
            return name

        probe = directory / self.on_chief(task, write_probe)
        self._attempt = f"checkpoint/{probe.name}"
        self._saves.clear()
        shared: Any = self._group.store.underlying_store
        self._messages = shared.clone()  # for the writing threads, one at a time
        seen = self.on_all("find the run's folder", lambda: self._sees(probe))
        self.on_chief(task, lambda: filesystem.remove(probe))
        if blind := [rank for rank, sees in enumerate(seen) if not sees]:
            raise CheckpointError(
                f"{directory} is not the same folder on {named(blind)} as on rank 0. "
                "Give all ranks one folder, on a filesystem that they share."
            )

    def stage(self, directory: Location, step: int, copy: Callable[[], Snapshot]) -> Commit:
        # By step and not by count alone, so that one save that a rank missed spoils no later one.
        self._saves[step] += 1
        name = f"{self._attempt}/{step}/{self._saves[step]}"
        save = self._joint = JointSave(self._group, self._messages, name, step)
        try:
            snapshot = copy()
        except BaseException as error:
            save.withdraw(error)
            raise
        if self._group.is_chief:
            return lambda manifest: save.lead(directory, snapshot, manifest)
        return lambda _: save.follow(directory, snapshot)

    def wait(self, done: threading.Event) -> None:
        while not done.wait(0.25):
            if self._joint is not None:
                self._joint.check_for_silence()

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        error = sys.exc_info()[1]
        is_lost = isinstance(error, ClusterError) or (
            error and failure_detection.is_failed_wait(error)
        )
        if is_lost and self._joint is not None:
            # The chief gives up first, or the others would blame it for the lost rank's delay.
            self._joint.hurry(_GRACE_SECONDS * (1 if self._group.is_chief else 1.4))
        try:
            yield
        except ClusterError as consequence:
            if not isinstance(error, Exception):
                raise
            error.add_note(str(consequence))  # which must not take the place of the cause

    def _sees(self, probe: Location) -> bool:
        deadline = time.monotonic() + min(_VISIBLE_SECONDS, self._group.timeout / 2)
        # By a listing, since NFS remembers for a minute that a name was not found.
        while probe.name not in fs.names_in(probe.parent):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True
