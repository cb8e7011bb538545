"""The two parts of a `Store` that vary: how a checkpoint is laid out, and who writes it."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from stepwell._filesystem import Location
from stepwell.checkpoint import _writer
from stepwell.checkpoint._manifest import Manifest
from stepwell.checkpoint._retention import Retention
from stepwell.checkpoint._snapshot import Snapshot

_T = TypeVar("_T")

# What the writing thread calls. It returns the checkpoint's path.
Commit: TypeAlias = Callable[[Manifest], Location]


@dataclasses.dataclass(frozen=True)
class Saved:
    """A checkpoint that was loaded."""

    step: int
    state: Any
    metrics: dict[str, float]
    path: Location
    ranks: int = 1  # how many wrote it


class Share(NamedTuple):
    """The place of one rank among several."""

    rank: int
    size: int


class Writers(Protocol):
    """The processes that save a run together: `OneWriter`, or `RankWriters`."""

    @property
    def share(self) -> Share | None:
        """This rank's share of a checkpoint, or None for a process that is alone."""

    @property
    def longest_wait(self) -> float | None:
        """The seconds for which one writer may keep the others waiting, if there is a limit."""

    def on_chief(self, task: str, function: Callable[[], _T]) -> _T:
        """Call `function` on the chief alone, and give all its result, which is JSON."""

    def on_all(self, task: str, function: Callable[[], _T]) -> list[_T]:
        """Each writer's result, which is JSON. If it fails on any, it raises on all."""

    def meet(self, directory: Location) -> None:
        """Make sure that all see the folder which the chief has claimed."""

    def stage(self, directory: Location, step: int, copy: Callable[[], Snapshot]) -> Commit:
        """Take this writer's snapshot with `copy`, for a checkpoint in stepwell's format."""

    def wait(self, done: threading.Event) -> None:
        """Wait for the writing thread. ClusterError means that it may never end."""

    def closing(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the wait for the last save."""


class Format(Protocol):
    """The files of a run's checkpoints: `NativeFormat`, or `TensorFlowFormat`."""

    def check_writers(self, writers: Writers) -> None:
        """Refuse writers whose state the format has no place for."""

    def check_folder(self, directory: Location) -> None:
        """Refuse a folder that holds a run which this format would not see."""

    def newest(self, directory: Location) -> tuple[int, str] | None:
        """The step and the name of the newest checkpoint, which may be damaged."""

    def load(self, path: Location, step: int, share: Share | None) -> Saved:
        """Read and verify a checkpoint, or a rank's share of it. Raises DamagedFileError."""

    def quarantine(self, path: Location) -> str:
        """Set a damaged checkpoint aside. Returns the words for where, such as "as NAME"."""

    def stage(
        self,
        directory: Location,
        step: int,
        state: Any,
        copy: Callable[[], Snapshot],
        writers: Writers,
        retention: Retention,
    ) -> Commit:
        """Call `copy`, which is training's pause, and leave the rest to the result."""

    def prune(self, directory: Location, retention: Retention, spare: Location) -> None:
        """Remove what `retention` does not keep, now that `spare` has been saved."""

    def clear_temporaries(self, directory: Location) -> None:
        """Remove what a writer that was killed has left."""


class OneWriter:
    share = longest_wait = None

    def on_chief(self, task: str, function: Callable[[], _T]) -> _T:
        return function()

    def on_all(self, task: str, function: Callable[[], _T]) -> list[_T]:
        return [function()]

    def meet(self, directory: Location) -> None:
        pass

    def stage(self, directory: Location, step: int, copy: Callable[[], Snapshot]) -> Commit:
        snapshot = copy()
        return lambda manifest: _writer.commit(
            directory, manifest, lambda folder: _writer.write_files(folder, snapshot)
        )

    def wait(self, done: threading.Event) -> None:
        done.wait()

    def closing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
