"""Numbers and prunes object-based checkpoints, as TensorFlow's `CheckpointManager` does."""

from __future__ import annotations

import os
import time

from torch import Tensor

from stepwell._arguments import PathLike, as_text, integer, number
from stepwell.checkpoint._tensorflow import exists, newest_first, read_state, write_state
from stepwell.v1._saving.checkpoint import Checkpoint
from stepwell.v1._saving.pruning import prune


class CheckpointManager:
    """Keeps the newest `max_to_keep` checkpoints, and one for good every so many hours.

    A new manager goes on from the folder's state file. Only one at a time may use a folder.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        directory: PathLike,
        max_to_keep: int | None,
        keep_checkpoint_every_n_hours: float | None = None,
        checkpoint_name: str = "ckpt",
    ) -> None:
        if not isinstance(checkpoint, Checkpoint):
            raise TypeError(f"checkpoint must be a v1.Checkpoint, got {checkpoint!r}")
        if max_to_keep is not None:
            max_to_keep = integer("max_to_keep", max_to_keep, at_least=1)
        hours = keep_checkpoint_every_n_hours or 0
        self._checkpoint, self._max_to_keep = checkpoint, max_to_keep
        self._period = 3600 * number("keep_checkpoint_every_n_hours", hours, at_least=0)
        self._directory = as_text("directory", directory)
        self._prefix = os.path.join(self._directory, checkpoint_name)
        self._latest: str | None = None
        self._times: dict[str, float] = {}  # of those that may yet be removed, oldest first
        now = time.time()
        self._last_preserved = now - 1
        if state := read_state(self._directory):
            self._latest = state.model_checkpoint_path
            if not exists(state.model_checkpoint_path):
                self._latest = next(iter(newest_first(self._directory)), self._latest)
            self._last_preserved = min(state.last_preserved_timestamp, now)
            # Those without a time were not a manager's, and so stay for good.
            times = state.all_model_checkpoint_timestamps
            for path, when in zip(state.all_model_checkpoint_paths, times, strict=False):
                if min(when, now) > self._last_preserved:
                    self._times[path] = min(when, now)

    @property
    def latest_checkpoint(self) -> str | None:
        """The prefix of the newest checkpoint, which suits `Checkpoint.restore` even if None."""
        return self._latest

    @property
    def checkpoints(self) -> list[str]:
        """The prefixes, oldest first, without those that are kept for good."""
        return list(self._times)

    def save(self, checkpoint_number: Tensor | int | None = None) -> str:
        """Write a checkpoint, by default numbered by `save_counter`, and return its prefix."""
        with self._checkpoint._counting() as count:
            if checkpoint_number is not None:
                count = integer("checkpoint_number", checkpoint_number)
            prefix = self._checkpoint.write(f"{self._prefix}-{count}")
        self._times.pop(prefix, None)
        self._times[prefix], self._latest = time.time(), prefix
        # Recorded before and after, so that a crash neither hides the new nor orphans the old.
        self._record(prefix)
        if self._max_to_keep and (surplus := self.checkpoints[: -self._max_to_keep]):
            for path in surplus:
                when = self._times.pop(path)
                if self._period and when - self._period >= self._last_preserved:
                    self._last_preserved = when
                else:
                    prune(path)
            self._record(prefix)
        return prefix

    def _record(self, latest: str) -> None:
        write_state(
            self._directory,
            latest,
            self.checkpoints,
            timestamps=list(self._times.values()),
            last_preserved=self._last_preserved,
        )
