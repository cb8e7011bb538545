"""Finds the run and the checkpoint that a path stands for: a job, a run, or one checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from stepwell import _filesystem as fs
from stepwell.checkpoint import _run as _checkpoints
from stepwell.checkpoint import best_checkpoint
from stepwell.errors import CheckpointError
from stepwell.jobs import _record
from stepwell.jobs._job import _NAMES, opened

_JOB_SUFFIXES = {".toml", ".yaml", ".yml", ".json", ".jsonc"}


@dataclasses.dataclass(frozen=True)
class Source:
    path: str  # a run's folder or one checkpoint; absolute
    job: Path | None = None  # the job that was given in its place

    @property
    def folder(self) -> fs.Location:
        """The run's, which has its settings."""
        folder = fs.at(self.path) if fs.is_dir(self.path) else fs.at(self.path).parent
        return folder.parent if _checkpoints.is_checkpoint(folder) else folder

    def checkpoint(self, *, best: bool) -> str:
        """A path that the readers take. Of a run's folder, they take the newest checkpoint."""
        if self.job is not None and not fs.exists(self.path):
            raise CheckpointError(
                f"{self.job} has no run in {self.path}. Train it first, or give the run's folder."
            )
        try:
            return (best and best_checkpoint(self.path)) or self.path
        except ValueError:
            raise CheckpointError(
                f"The run in {self.path} has no best checkpoint. A job names the metric to judge "
                "by in checkpoints.keep_best."
            ) from None


def is_job(path: fs.Location) -> bool:
    if not isinstance(path, Path):
        return False  # a job's code has to be at hand
    if path.is_dir():
        is_run = (path / _record.NAME).exists() and fs.was_claimed(path)
        return not is_run and any((path / name).is_file() for name in _NAMES)
    suffixes = {each.lower() for each in path.suffixes[-2:]}  # an editor may have added ".txt"
    return bool(suffixes & _JOB_SUFFIXES) and not _checkpoints.is_checkpoint(path.parent)


def located(path: fs.Location, overrides: Iterable[str] = ()) -> Source:
    if not is_job(path):
        return Source(str(path))
    with opened(path, overrides) as job:
        if job.directory is None:
            raise CheckpointError("The built-in job has no folder of its own. Give the run's.")
        return Source(str(job.directory), job.path)
