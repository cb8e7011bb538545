"""A run's folder in TensorFlow's format: `model.ckpt-N`, and the `checkpoint` file."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stepwell import _filesystem as fs
from stepwell import storage
from stepwell._filesystem import Location
from stepwell.checkpoint import _run, _tensorflow
from stepwell.checkpoint._checkpoint_reader import unreadable
from stepwell.checkpoint._manifest import MALFORMED, Manifest
from stepwell.checkpoint._native import foreign_run
from stepwell.checkpoint._parts import Commit, Saved, Share, Writers
from stepwell.checkpoint._retention import (
    SESSION_MANIFEST,
    Retention,
    session_manifest,
    session_manifests,
)
from stepwell.checkpoint._snapshot import Snapshot
from stepwell.checkpoint._tensorflow import STATE_FILE, TensorFlowReader
from stepwell.checkpoint._tensorflow.session_state import read_state
from stepwell.errors import CheckpointError
from stepwell.formats.checkpoints.files import DamagedFileError
from stepwell.porting import _slots, _view
from stepwell.porting._flatten import Stated
from stepwell.porting._saving import Export, optimizer_exports
from stepwell.porting._variables import Variables

_FILE = re.compile(r"(model\.ckpt-(0|[1-9][0-9]*))\.(index|data-[0-9]+-of-[0-9]+)")


class TensorFlowFormat:
    """A `Store`'s format. Only a checkpoint that has a session's state in it is ever pruned."""

    def __init__(
        self,
        models: Mapping[str, Module],
        optimizers: Mapping[str, Optimizer],
        *,
        flatten: Stated | None = None,
    ) -> None:
        self._models, self._optimizers, self._flatten = models, optimizers, flatten
        self._variables: tuple[object, Variables] | None = None
        self._manifests: dict[Location, Manifest] = {}

    def check_writers(self, writers: Writers) -> None:
        if writers.share is not None:
            raise CheckpointError(
                f"A run with {writers.share.size} ranks cannot be saved in TensorFlow's format, "
                "which has no place for each rank's own state. Use stepwell's own format, in a "
                "folder other than one that holds TensorFlow's files. `stepwell convert` turns a "
                "checkpoint into TensorFlow's, and stepwell.porting.load in init= goes on from one."
            )

    def check_folder(self, folder: Location) -> None:
        names = _run.names_in(folder)
        if _run.entries(folder) or any(name.startswith("damaged-step-") for name in names):
            raise CheckpointError(
                f"{folder} holds a run in stepwell's own format. To resume it, leave out "
                'format="tensorflow"; stepwell.porting.save writes one checkpoint for TensorFlow.'
            )
        own: list[str] = []
        foreign: list[str] = []
        unopened: list[str] = []
        for _, prefix in _tensorflow.prefixes_in(str(folder)):
            named_as_ours = _FILE.fullmatch(f"{os.path.basename(prefix)}.index")
            try:
                is_own = named_as_ours and SESSION_MANIFEST in TensorFlowReader(prefix).shapes
                (own if is_own else foreign).append(prefix)
            except CheckpointError:
                if _tensorflow.exists(prefix):  # else its writer has just pruned it
                    (unopened if named_as_ours else foreign).append(prefix)
        # Beside our own, an export under another name is in nobody's way.
        foreign = [p for p in foreign if not own or _FILE.fullmatch(f"{os.path.basename(p)}.index")]
        if foreign:
            raise foreign_run(folder, foreign[-1])
        # Where nothing shows that these files are ours, they are not even set aside.
        ever_ours = fs.was_claimed(folder)
        if not own and (unopened or fs.is_file(folder / STATE_FILE) or not ever_ours):
            traces = [name for name in names if _FILE.fullmatch(name)]
            traces += [STATE_FILE] * fs.is_file(folder / STATE_FILE)
            _run.refuse_if_damaged(folder, traces)

    def newest(self, directory: Location) -> tuple[int, str] | None:
        found = reversed(_prefixes(directory).items())
        return next(((step, path.name) for step, path in found), None)

    def load(self, path: Location, step: int, share: Share | None) -> Saved:
        if not _tensorflow.exists(str(path)):
            raise DamagedFileError(f"{path}.index is missing.")
        (reader := TensorFlowReader(str(path))).verify()
        manifest = session_manifest(reader)
        if manifest.step != step:
            raise DamagedFileError(f"Despite its name, {path} holds step {manifest.step}.")
        try:
            saved = Saved(step, read_state(reader), manifest.metrics, path)
        except MALFORMED as error:
            raise unreadable(path, error) from None
        if _latest_named(path.parent) != path:  # its writer was killed just before naming it
            _write_state_file(list(session_manifests(path.parent)))
        return saved

    def quarantine(self, path: Location) -> str:
        """The data goes first: left without its index, it would be taken for litter."""
        filesystem, aside = fs.of(path), _run.quarantine_path(path)
        filesystem.ensure_folder(aside)
        for name in _run.names_in(path.parent):
            if (match := _FILE.fullmatch(name)) and match[1] == path.name:
                filesystem.move(path.parent / name, aside / name)
        return f"in {aside.name}"

    def stage(
        self,
        directory: Location,
        step: int,
        state: Any,
        copy: Callable[[], Snapshot],
        writers: Writers,
        retention: Retention,
    ) -> Commit:
        path = directory / f"model.ckpt-{step}"
        exports, scalars = self._exports(state)
        scalars["global_step"] = torch.tensor(step, device="cpu")
        view = _view.TensorFlowView(copy(), exports, scalars)

        def commit(manifest: Manifest) -> Location:
            # Read once: with keep=None each save would otherwise parse every earlier index.
            known = self._manifests or session_manifests(directory)
            self._manifests = {}  # until this save is known to have succeeded
            if old := known.get(path):
                manifest = manifest.replacing(old)
            view.describe(manifest)
            _tensorflow.write_checkpoint(str(path), view)
            known[path] = manifest
            self._manifests = {p: known[p] for p in _prefixes(directory).values() if p in known}
            surplus = set(retention.surplus(self._manifests)) - {path}
            _write_state_file([each for each in self._manifests if each not in surplus])
            return path

        return commit

    def prune(self, directory: Location, retention: Retention, spare: Location) -> None:
        for path in retention.surplus(self._manifests):
            if path != spare:
                _tensorflow.remove_checkpoint(str(path))
        self.clear_temporaries(directory)

    def clear_temporaries(self, directory: Location) -> None:
        """Remove temporary files, and the data without an index that a killed writer has left."""
        names = _run.names_in(directory)
        kept = {path.name for path in _prefixes(directory).values()}
        litter = [m[0] for m in map(_FILE.fullmatch, names) if m and m[1] not in kept]
        if litter := litter + [name for name in names if name.startswith(storage.TEMPORARY)]:
            filesystem = fs.of(directory)
            filesystem.sync_folder(directory)  # or a power cut could bring an index back
            for name in litter:
                filesystem.remove(directory / name)

    def _exports(self, state: Any) -> tuple[list[Export], dict[str, Any]]:
        several = len(self._models) > 1
        tensors = {
            f"{name}.{key}" if several else key: value
            for name in self._models
            for key, value in state["models"][name].items()
            if isinstance(value, torch.Tensor)
        }
        if not tensors or any(map(is_lazy, tensors.values())):
            return [], {}
        params = [id(param) for model in self._models.values() for param in model.parameters()]
        structure = params, {key: tensor.shape for key, tensor in tensors.items()}
        if self._variables is None or self._variables[0] != structure:
            models = {name if several else "": model for name, model in self._models.items()}
            self._variables = structure, Variables(models, flatten=self._flatten)
            for doubt in dict.fromkeys(v.doubt for v in self._variables[1].all if v.doubt):
                advice = "They are saved in torch's order; Checkpointer's flatten= settles it."
                warnings.warn(f"{doubt} {advice}", stacklevel=2)
        names = {variable: variable.name for variable in self._variables[1].all}
        weights = [Export(n, v, [tensors[key] for key in v.tensors]) for v, n in names.items()]
        known = [each for each in self._optimizers.values() if _slots.kind_of(each)]
        companions, powers = optimizer_exports(known, names, complete=False)
        return weights + companions, powers


def _prefixes(directory: Location) -> dict[int, Location]:
    """The prefixes that have an index, or that the state file says should have; oldest first."""
    latest = _latest_named(directory)
    paths = {
        int(match[2]): directory / match[1]
        for match in map(_FILE.fullmatch, _run.names_in(directory))
        if match and (match[3] == "index" or directory / match[1] == latest)
    }
    return dict(sorted(paths.items()))


def _latest_named(directory: Location) -> Location | None:
    with contextlib.suppress(DamagedFileError):  # it only repeats what the files' names say
        if state := _tensorflow.read_state(str(directory)):
            return fs.at(state.model_checkpoint_path)
    return None


def _write_state_file(paths: list[Location]) -> None:
    _tensorflow.write_state(str(paths[-1].parent), str(paths[-1]), list(map(str, paths)))
