"""`import_meta_graph`, and the savers that it returns."""

from __future__ import annotations

import json
import os
from typing import Any

from torch import Tensor

from stepwell import _filesystem as fs
from stepwell._arguments import flag
from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.errors import CheckpointError, GraphError
from stepwell.formats.protos.graph import MetaGraphDef
from stepwell.formats.protos.saver import SaverDef
from stepwell.graph import _files, _from_torch, _trimming
from stepwell.graph._resaving import RestorableRun
from stepwell.graph._run import imported_graph
from stepwell.graph._writing import own_copy
from stepwell.optim._named_slots import owners_within
from stepwell.porting._layouts import Layout
from stepwell.v1._default_graph import default_graph
from stepwell.v1._global_step import step_to_save
from stepwell.v1._saving.by_name import STEP
from stepwell.v1._saving.graph_export import LAYOUTS, checked_path, imported
from stepwell.v1._saving.saveables import Saveable
from stepwell.v1._saving.saver import Saver


def import_meta_graph(
    meta_graph_or_file: Any,
    clear_devices: bool = False,
    import_scope: str | None = None,
    *,
    trusted: bool = False,
    **kwargs: Any,
) -> ImportedSaver | None:
    """Read a MetaGraphDef, and return its saver; None if the graph has no variables.

    `saver.run` is a TensorFlow graph's `Run`, and `saver.module` a torch model. Reading the latter
    unpickles, and needs `trusted=True`. No two graphs share names, so `import_scope` has no effect.
    """
    if kwargs:
        advice = " Any tensor can be an input of saver.run.module()." * ("input_map" in kwargs)
        raise TypeError(f"import_meta_graph has no argument {next(iter(kwargs))!r}.{advice}")
    if isinstance(meta_graph_or_file, str | bytes | os.PathLike):
        path = checked_path("meta_graph_or_file", os.fsdecode(meta_graph_or_file))
        if not fs.is_file(path):
            raise FileNotFoundError(f"There is no file {path}. A graph's is named like model.meta.")
        meta = _files.read_meta_graph(str(path))
    else:
        meta = own_copy("meta_graph_or_file", meta_graph_or_file, MetaGraphDef)
    if flag("clear_devices", clear_devices):
        _trimming.clear_devices(meta)
    trusted = flag("trusted", trusted)
    if _from_torch.holds_program(meta):
        if not trusted:
            raise GraphError(
                "This graph holds a torch program. torch.export.load unpickles it, which can run "
                "any code: if you trust the file, pass trusted=True."
            )
        imported[default_graph()] = meta
        return _ProgramSaver(meta)
    run = imported[default_graph()] = RestorableRun(meta)
    return _RunSaver(run) if imported_graph(run).roles.variables else None


class ImportedSaver(Saver):
    """A saver that has a graph, which it writes beside each checkpoint."""

    run: Any = None
    module: Any = None

    def __init__(self, meta: Any) -> None:
        super().__init__(defer_build=True, allow_empty=True)
        self._meta = meta
        if meta.HasField("saver_def"):
            self.saver_def = own_copy("saver_def", meta.saver_def, SaverDef)


class _RunSaver(ImportedSaver):
    """Slots are the recovered optimizer's, or those of a `v1` optimizer as for any saver."""

    def __init__(self, run: RestorableRun) -> None:
        super().__init__(imported_graph(run).meta)
        self.run = run
        self._name_variables()
        step, registry = run.variables.get(STEP), default_graph()
        is_counter = step is not None and not step.ndim and not step.is_floating_point()
        if is_counter and registry.global_step is None:
            registry.global_step = step

    def _name_variables(self) -> None:
        self._parts = {**self.run._by_key()}

    def _values(self, saveables: dict[str, Saveable]) -> dict[str, Any]:
        tensors = {each.tensor for each in saveables.values()}
        own = super()._values(saveables) if owners_within(tensors.__contains__) else {}
        step = {} if (found := step_to_save()) is None else {STEP: found}
        return {**step, **self.run._values(own)}

    def _load(self, saveables: dict[str, Saveable], reader: TensorFlowReader) -> None:
        commit = self.run._restoring(reader)
        super()._load({k: each for k, each in saveables.items() if k in reader.shapes}, reader)
        commit()
        self._name_variables()

    def _is_empty(self, saveables: dict[str, Saveable]) -> bool:
        return False  # a variable whose initializer cannot run has no tensor until it is restored

    def _uncovered(self, tensors: Any) -> list[Tensor]:
        own = set(self.run.variables.values())
        return [tensor for tensor in super()._uncovered(tensors) if tensor not in own]


class _ProgramSaver(ImportedSaver):
    def __init__(self, meta: Any) -> None:
        super().__init__(meta)
        self.module = _from_torch.load_program(meta).module()
        self._layouts: dict[str, Any] | None = None
        if LAYOUTS in meta.collection_def:
            self._layouts = json.loads(meta.collection_def[LAYOUTS].bytes_list.value[0])

    def _saveables(self) -> dict[str, Saveable]:
        state = self.module.state_dict(keep_vars=True)
        if self._layouts is None and state:
            raise CheckpointError(
                "The graph does not say how checkpoints lay out its tensors, as a program has no "
                "layers. Export it with Saver(model).export_meta_graph(graph=program)."
            )
        return {
            name: Saveable(state[key], Layout(**{k: _frozen(v) for k, v in layout.items()}))
            for name, (key, layout) in (self._layouts or {}).items()
        }


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
