"""stepwell's own format: a folder for each checkpoint, sealed by its manifest."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

from stepwell import _filesystem as fs
from stepwell._filesystem import Location
from stepwell.checkpoint import _manifest, _run, _tensorflow, _tree
from stepwell.checkpoint._checkpoint_reader import CheckpointReader
from stepwell.checkpoint._parts import Commit, Saved, Share, Writers
from stepwell.checkpoint._retention import SESSION_MANIFEST, Retention, readable_manifests
from stepwell.checkpoint._snapshot import COMMON, Snapshot
from stepwell.errors import CheckpointError


class NativeFormat:
    def __init__(self) -> None:
        self._finished: set[Location] = set()  # so that no prune asks about one a second time

    def check_writers(self, writers: Writers) -> None:
        pass

    def check_folder(self, directory: Location) -> None:
        if not _run.entries(directory) and (prefix := _tensorflow.find_prefix(str(directory))):
            if SESSION_MANIFEST in _tensorflow.TensorFlowReader(prefix).shapes:
                raise CheckpointError(
                    f"{directory} holds a run in TensorFlow's format. To resume it, give the "
                    'Checkpointer format="tensorflow", or no format. Several ranks cannot be saved '
                    "in TensorFlow's format: give them another folder, and stepwell.porting.load "
                    "in init=."
                )
            raise foreign_run(directory, prefix)

    def newest(self, directory: Location) -> tuple[int, str] | None:
        for entry in reversed(_run.entries(directory)):
            if not _run.is_unfinished(entry.path):
                return entry.step, entry.path.name
        return None

    def load(self, path: Location, step: int, share: Share | None) -> Saved:
        if share is not None:
            return _load_share(path, step, share)
        with contextlib.closing(CheckpointReader(path, step)) as reader:
            state = reader.decode(reader.tree())
            reader.verify()
            return Saved(step, state, reader.manifest.metrics, path, reader.manifest.ranks)

    def quarantine(self, path: Location) -> str:
        aside = _run.quarantine_path(path)
        fs.of(path).move(path, aside, seal=_manifest.NAME)
        return f"as {aside.name}"

    def stage(
        self,
        directory: Location,
        step: int,
        state: Any,
        copy: Callable[[], Snapshot],
        writers: Writers,
        retention: Retention,
    ) -> Commit:
        return writers.stage(directory, step, copy)

    def prune(self, directory: Location, retention: Retention, spare: Location) -> None:
        filesystem, entries = fs.of(directory), _run.entries(directory)
        self._finished.add(spare)
        unfinished = [
            entry
            for entry in entries
            if entry.path not in self._finished and _run.is_unfinished(entry.path)
        ]
        entries = [entry for entry in entries if entry not in unfinished]
        self._finished = {entry.path for entry in entries}
        for entry in unfinished:
            # Its name must not come up again, since its writer may still be uploading.
            is_ahead = not entries or entry > entries[-1]
            filesystem.discard(entry.path, _manifest.NAME, keep_name=is_ahead)
        if retention.newest is None:  # only replaced ones go, so few manifests matter
            repeated = {entry.step for entry in entries if entry.revision}
            entries = [entry for entry in entries if entry.step in repeated]
        for path in retention.surplus(readable_manifests(entries)):
            if path != spare:
                filesystem.discard(path, _manifest.NAME)
        filesystem.clear_temporaries(directory)

    def clear_temporaries(self, directory: Location) -> None:
        fs.of(directory).clear_temporaries(directory)


def foreign_run(folder: Location, prefix: str) -> CheckpointError:
    return CheckpointError(
        f"{folder} holds {os.path.basename(prefix)}, a TensorFlow checkpoint without a Session's "
        "state. It is left as it is. To go on from it, give the Session another folder, and "
        f"init=lambda: stepwell.porting.load({str(folder)!r}, model, optimizer)."
    )


def _load_share(path: Location, step: int, share: Share) -> Saved:
    """A rank's state. Split tensors, and those of models and optimizers, are left `Unread`."""
    reader = CheckpointReader(path, step, hold=fs.is_url(path))  # which takes no descriptor
    manifest, tree = reader.manifest, reader.tree()
    with reader.explained():
        common = {part: node for part, node in _tree.children(tree).items() if part in COMMON}
        if 0 < share.rank < manifest.ranks:
            tree = reader.tree(_manifest.tree_of(share.rank))
        elif common:
            tree = {"dict": [[*p] for p in _tree.children(tree).items() if p[0] not in COMMON]}
    state = reader.decode(tree, leave=lambda reference: "file" not in reference)
    if common:
        state = reader.decode({"dict": [[*p] for p in common.items()]}, leave=bool) | state
    reader.verify_share(*share)
    reader.is_verified = True  # the result is used only if all ranks get this far
    return Saved(step, state, manifest.metrics, path, manifest.ranks)
