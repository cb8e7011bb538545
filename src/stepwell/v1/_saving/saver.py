"""TensorFlow's name-based `Saver`."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from stepwell import _filesystem as fs
from stepwell._arguments import PathLike, as_text, flag, integer, number
from stepwell.checkpoint._tensorflow import (
    RESERVED,
    TensorFlowReader,
    find_prefix,
    index_files,
    write_checkpoint,
)
from stepwell.formats.protos.saver import SaverDef
from stepwell.formats.protos.trackable import OBJECT_GRAPH_KEY
from stepwell.graph._from_torch import is_torch_diagram
from stepwell.v1._global_step import get_global_step
from stepwell.v1._saving.by_name import NOTES, restore_values, values_to_save
from stepwell.v1._saving.gathering import gather
from stepwell.v1._saving.graph_export import export_meta_graph, only_module, with_layouts
from stepwell.v1._saving.object_restore import read_graph
from stepwell.v1._saving.pruning import Retention, identity
from stepwell.v1._saving.saveables import Saveable, VarList, parts_of, saveables_of

_OP_NAMES = dict(
    filename_tensor_name="Const:0",
    save_tensor_name="control_dependency:0",
    restore_op_name="restore_all",
)


class Saver:
    """Saves variables in TensorFlow's format, with their slots and averages and the global step.

    `var_list` is a module, a dict of tensors and modules by name, or a list of named tensors.
    `sharded`, `restore_sequentially`, `name` and `filename` are accepted, and change no tensor
    that is written. `sess` may be None. Only a saver from `import_meta_graph` has a graph for
    `save` to write.
    """

    _meta: Any = None

    def __init__(
        self,
        var_list: VarList | None = None,
        reshape: bool = False,
        sharded: bool = False,
        max_to_keep: int | None = 5,
        keep_checkpoint_every_n_hours: float = 10000.0,
        name: str | None = None,
        restore_sequentially: bool = False,
        saver_def: Any = None,
        builder: None = None,
        defer_build: bool = False,
        allow_empty: bool = False,
        write_version: int = SaverDef.V2,
        pad_step_number: bool = False,
        save_relative_paths: bool = False,
        filename: str | None = None,
    ) -> None:
        if builder is not None:
            raise ValueError(f"builder must be None, as no graph is built; got {builder!r}")
        if write_version != SaverDef.V2:
            raise ValueError(
                f"write_version must be SaverDef.V2, got {write_version!r}. V1 can only be read."
            )
        if saver_def is not None and not isinstance(saver_def, SaverDef):
            raise ValueError(f"saver_def must be a SaverDef, got {saver_def!r}")
        self._parts = {} if var_list is None else parts_of(var_list)
        self._reshape = flag("reshape", reshape)
        self._allow_empty = flag("allow_empty", allow_empty)
        self._pad_step_number = flag("pad_step_number", pad_step_number)
        self._save_relative_paths = flag("save_relative_paths", save_relative_paths)
        hours = keep_checkpoint_every_n_hours
        self.saver_def = saver_def or SaverDef(
            **{field: f"{name or 'save'}/{op}" for field, op in _OP_NAMES.items()},
            max_to_keep=integer("max_to_keep", max_to_keep or 0),
            sharded=flag("sharded", sharded),
            keep_checkpoint_every_n_hours=number(
                "keep_checkpoint_every_n_hours", hours, at_least=0, finite=False
            ),
            version=write_version,
        )
        self._kept = Retention()
        self._lock = threading.RLock()
        if not (flag("defer_build", defer_build) or saver_def):
            self.build()

    def build(self) -> None:
        """Check the variables. Nothing needs building."""
        self._saveables()

    def save(
        self,
        sess: object,
        save_path: PathLike,
        global_step: Tensor | int | None = None,
        latest_filename: str | None = None,
        meta_graph_suffix: str = "meta",
        write_meta_graph: bool = True,
        write_state: bool = True,
        strip_default_attrs: bool = False,
        save_debug_info: bool = False,
    ) -> str | None:
        """Write a checkpoint, and return its prefix; None if there is nothing to save."""
        prefix = as_text("save_path", save_path)
        name = os.path.basename(prefix)
        state_name = "checkpoint" if latest_filename is None else latest_filename
        if not state_name or os.path.dirname(state_name):
            raise ValueError(f"latest_filename must be a name without a folder, got {state_name!r}")
        # First, since the step that names the checkpoint may move on.
        gather(sess, (each.tensor for each in self._saveables().values()))
        if global_step is not None:
            step = integer("global_step", global_step)
            prefix += f"-{step:08d}" if self._pad_step_number else f"-{step}"
        elif name == state_name:
            raise ValueError(
                f"latest_filename {state_name!r} collides with save_path {prefix!r}. Rename one."
            )
        with self._lock:
            if self._is_empty(saveables := self._saveables()):
                return None
            write_checkpoint(prefix, self._values(saveables))
            if write_meta_graph and self._meta is not None:
                file = f"{prefix}.{meta_graph_suffix}"
                self.export_meta_graph(file, strip_default_attrs=strip_default_attrs)
            self._kept.written.add(identity(prefix))
            if write_state:
                self._kept.record(
                    prefix,
                    self.saver_def,
                    state_name=state_name,
                    meta_suffix=meta_graph_suffix,
                    relative=self._save_relative_paths,
                )
        return prefix

    def restore(self, sess: object, save_path: PathLike | None) -> None:
        """Restore everything, or change nothing and raise an error that names each mismatch."""
        with self._lock:
            if self._is_empty(saveables := self._saveables()):
                return
            if save_path is None:
                raise ValueError("Can't load save_path when it is None. Is the folder empty?")
            if (prefix := find_prefix(as_text("save_path", save_path))) is None:
                raise ValueError(f"The passed save_path is not a valid checkpoint: {save_path}")
            self._load(saveables, TensorFlowReader(prefix))

    def export_meta_graph(
        self,
        filename: PathLike | None = None,
        collection_list: Iterable[str] | None = None,
        as_text: bool = False,
        export_scope: str | None = None,
        clear_devices: bool = False,
        clear_extraneous_savers: bool = False,
        strip_default_attrs: bool = False,
        save_debug_info: bool = False,
        *,
        graph: Any = None,
        example_inputs: Any = None,
    ) -> Any:
        """As `v1.export_meta_graph`, with this saver. By default the graph is its one module."""
        if graph is None and (graph := self._meta) is None:
            graph = only_module(self._parts)
        meta = with_layouts(graph, example_inputs, self._parts)
        # A TensorFlow graph keeps its own saver, which names ops that are in it.
        saver_def = self.saver_def if is_torch_diagram(meta) else None
        return export_meta_graph(
            filename,
            saver_def=saver_def,
            collection_list=collection_list,
            as_text=as_text,
            graph=meta,
            export_scope=export_scope,
            clear_devices=clear_devices,
            clear_extraneous_savers=clear_extraneous_savers,
            strip_default_attrs=strip_default_attrs,
        )

    @property
    def last_checkpoints(self) -> list[str]:
        """The checkpoints that may yet be removed, oldest first."""
        return [path for path, _ in self._kept.last]

    def set_last_checkpoints(self, last_checkpoints: Iterable[PathLike]) -> None:
        """As in TensorFlow, these count towards `max_to_keep` but are never removed."""
        paths = _paths("last_checkpoints", last_checkpoints)
        self.set_last_checkpoints_with_time([(path, math.inf) for path in paths])

    def set_last_checkpoints_with_time(
        self, last_checkpoints_with_time: Iterable[tuple[PathLike, float]]
    ) -> None:
        self._kept.last = [
            (as_text("A checkpoint", path), number("A checkpoint's time", when, finite=False))
            for path, when in last_checkpoints_with_time
        ]

    def recover_last_checkpoints(self, checkpoint_paths: Iterable[PathLike]) -> None:
        """After a restart, take over those of these checkpoints that still exist."""
        found = []
        for path in _paths("checkpoint_paths", checkpoint_paths):
            with contextlib.suppress(FileNotFoundError):
                found += [(path, fs.info_of(file).modified) for file in index_files(path)[:1]]
        self.set_last_checkpoints_with_time(found)

    def as_saver_def(self) -> Any:
        return self.saver_def

    def to_proto(self, export_scope: str | None = None) -> Any:
        """The SaverDef, without `export_scope` in its names; None if it lies outside that."""
        if export_scope is None:
            return self.saver_def
        proto = SaverDef.FromString(self.saver_def.SerializeToString())
        for field in _OP_NAMES:
            if not (name := getattr(proto, field)).startswith(export_scope):
                return None
            setattr(proto, field, name.removeprefix(export_scope.rstrip("/") + "/"))
        return proto

    @staticmethod
    def from_proto(saver_def: Any, import_scope: str | None = None) -> Saver:
        """A saver with these settings. To give it variables, use `Saver(model, saver_def=...)`."""
        return Saver(saver_def=saver_def, name=import_scope)

    def _uncovered(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """The tensors that a save would leave out."""
        covered = {get_global_step(), *(each.tensor for each in self._saveables().values())}
        return [tensor for tensor in tensors if tensor not in covered]

    def _covers(self, tensor: Tensor) -> bool:
        return not self._uncovered([tensor])

    def _saveables(self) -> dict[str, Any]:
        if not (found := saveables_of(self._parts)) and not self._allow_empty:
            raise ValueError(
                "No variables to save. There is no graph that lists them: pass a module, or a dict "
                "of tensors and modules, as in Saver(model)."
            )
        return found

    def _is_empty(self, saveables: dict[str, Saveable]) -> bool:
        return not saveables

    def _values(self, saveables: dict[str, Saveable]) -> dict[str, Any]:
        return values_to_save(saveables)

    def _load(self, saveables: dict[str, Saveable], reader: TensorFlowReader) -> None:
        keys, reshape = _keys_by_name(reader), self._reshape
        restore_values(
            saveables, keys, lambda name: reader.read(keys[name]), path=reader.path, reshape=reshape
        )


def _keys_by_name(reader: TensorFlowReader) -> dict[str, str]:
    """An object-based checkpoint also knows the names that its variables had."""
    keys = {key.removeprefix(NOTES): key for key in reader.shapes}
    if OBJECT_GRAPH_KEY in keys:
        for node in read_graph(reader):
            for each in node.attributes:
                if each.full_name and each.checkpoint_key in reader.shapes:
                    keys.setdefault(each.full_name, each.checkpoint_key)
    return {name: key for name, key in keys.items() if not name.startswith(RESERVED)}


def _paths(argument: str, given: Iterable[PathLike]) -> list[str]:
    if isinstance(given, str | bytes | os.PathLike):
        raise TypeError(f"{argument} must be a list of paths, got {given!r}")
    return [as_text(argument, path) for path in given]
