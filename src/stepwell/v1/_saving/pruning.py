"""Keeps the last checkpoints and removes older ones, but never one of another folder."""

from __future__ import annotations

import os
import time
import warnings
from typing import Any

from stepwell import _filesystem as fs
from stepwell.checkpoint._tensorflow import exists, remove_checkpoint, write_state
from stepwell.errors import StepwellError


def identity(prefix: str) -> tuple[str, str]:
    """The same for every spelling of one prefix."""
    folder, name = os.path.split(prefix)
    return fs.canonical(folder), name


def prune(prefix: str, meta_suffix: str = "meta") -> None:
    """The new checkpoint is safe by now, so a failure here must not look like a failed save."""
    try:
        remove_checkpoint(prefix, meta_suffix=meta_suffix)
    except (OSError, StepwellError) as error:
        warnings.warn(f"The old checkpoint {prefix} could not be removed: {error}", stacklevel=4)


class Retention:
    """A saver's last checkpoints. Its SaverDef, which users may alter, is read at each save."""

    def __init__(self) -> None:
        self.last: list[tuple[str, float]] = []  # with their times, oldest first
        self.written: set[tuple[str, str]] = set()
        self._period_start = time.time()

    def record(
        self, prefix: str, saver_def: Any, *, state_name: str, meta_suffix: str, relative: bool
    ) -> None:
        """List a new checkpoint in the state file, and only then remove one that is too many."""
        folder = os.path.dirname(prefix)
        kept: dict[tuple[str, str], tuple[str, float]] = {}
        if limit := saver_def.max_to_keep:
            for path, when in [*self.last, (prefix, time.time())]:
                if own := self._own(path, folder):
                    kept.pop(identity(own), None)
                    kept[identity(own)] = own, when
        last = list(kept.values())
        surplus = last.pop(0) if len(last) > limit else None
        write_state(folder, prefix, [path for path, _ in last], name=state_name, relative=relative)
        self.last = last
        period_end = self._period_start + saver_def.keep_checkpoint_every_n_hours * 3600
        if surplus and surplus[1] > period_end:
            self._period_start = period_end
        elif surplus:
            prune(surplus[0], meta_suffix)
            self.written.discard(identity(surplus[0]))

    def _own(self, path: str, folder: str) -> str | None:
        """A checkpoint that was only listed, in another folder, stands for its copy in this one."""
        here = os.path.join(folder, os.path.basename(path))
        if identity(path) in self.written or identity(path) == identity(here):
            return path
        return here if exists(here) else None
