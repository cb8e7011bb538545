"""Which checkpoints a run keeps. It is decided from manifests alone, so it needs no memory."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Mapping

from stepwell import _filesystem as fs
from stepwell._filesystem import Location
from stepwell.checkpoint import _manifest, _run, _tensorflow
from stepwell.checkpoint._manifest import Manifest
from stepwell.errors import CheckpointError
from stepwell.formats.checkpoints.files import DamagedFileError

# What a session's checkpoint in TensorFlow's format has in the place of manifest.json.
SESSION_MANIFEST = f"{_tensorflow.RESERVED}manifest"
SESSION_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Retention:
    newest: int | None
    every_hours: float | None
    best: tuple[str, str] | None  # a metric, and "min" or "max"
    best_count: int = 1

    def surplus(self, manifests: Mapping[Location, Manifest]) -> list[Location]:
        """The checkpoints that can go, of those that are given oldest first."""
        by_step = {manifest.step: path for path, manifest in manifests.items()}
        current = {path: manifests[path] for path in by_step.values()}
        kept = set(current if self.newest is None else list(current)[-self.newest :])
        if self.every_hours is not None:
            due = -math.inf
            for path, manifest in current.items():
                if manifest.time >= due:
                    kept.add(path)
                    due = manifest.time + self.every_hours * 3600
        if self.best is not None:
            kept.update(ranked(current, *self.best)[: self.best_count])
        return [path for path in manifests if path not in kept]


def ranked(
    manifests: Mapping[Location, Manifest],
    metric: str,
    best_is: str,
    newest: Location | None = None,
) -> list[Location]:
    """The checkpoints with a number for `metric`, best first. Of equals, the earlier wins.

    A provisional number counts only for `newest`, where the run may have ended.
    """
    values = {
        path: manifest.metrics.get(metric, math.nan)
        for path, manifest in manifests.items()
        if path == newest or metric not in manifest.provisional
    }
    numbers = [path for path, value in values.items() if not math.isnan(value)]
    return sorted(numbers, key=values.__getitem__, reverse=best_is == "max")


def readable_manifests(entries: list[_run.Entry]) -> dict[Location, Manifest]:
    """The entries' manifests. One that cannot be read is left out: not counted, nor removed."""
    manifests = {}
    for entry in entries:
        with contextlib.suppress(CheckpointError, OSError):
            if (manifest := _manifest.read(entry.path)).step == entry.step:
                manifests[entry.path] = manifest
    return manifests


def session_manifest(reader: _tensorflow.TensorFlowReader) -> Manifest:
    try:
        fields = json.loads(reader.read(SESSION_MANIFEST))
        if fields["version"] != SESSION_VERSION:
            raise CheckpointError(
                f"{reader.path} has version {fields['version']!s:.20} of a session's state, and "
                f"this stepwell reads version {SESSION_VERSION}. Upgrade stepwell."
            )
        return _manifest.from_summary(fields)
    except _manifest.MALFORMED as error:
        raise DamagedFileError(
            f"{SESSION_MANIFEST} in {reader.path} is malformed ({error!r:.200})."
        ) from None


def session_manifests(folder: Location) -> dict[Location, Manifest]:
    """As `readable_manifests`, for what a session saved in TensorFlow's format."""
    manifests = {}
    for step, prefix in _tensorflow.prefixes_in(str(folder)):
        with contextlib.suppress(CheckpointError, OSError):
            manifest = session_manifest(_tensorflow.TensorFlowReader(prefix))
            if (manifest.step, fs.at(prefix).name) == (step, f"model.ckpt-{step}"):
                manifests[fs.at(prefix)] = manifest
    return manifests
