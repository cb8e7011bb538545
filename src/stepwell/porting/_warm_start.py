"""`stepwell.init_from_checkpoint`, for either format."""

from __future__ import annotations

from collections.abc import Mapping

from stepwell._arguments import flag
from stepwell.checkpoint import _pretrained
from stepwell.checkpoint._finding import PathLike
from stepwell.checkpoint._reader import open_reader
from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.checkpoint._warm_start import WarmStart, load_by_name
from stepwell.porting._catalogue import Catalogue
from stepwell.porting._flatten import Stated
from stepwell.porting._loading import Port
from stepwell.porting._variables import Model, Variables


def init_from_checkpoint(
    ckpt_dir_or_file: PathLike,
    model: Model,
    assignment_map: Mapping[str, str] | None = None,
    *,
    partial: bool = False,
    averaged: bool = False,
    example: object = None,
    flatten: Stated | None = None,
) -> WarmStart:
    """Copy a checkpoint's weights and buffers into `model`. On an error nothing is changed.

    `model` is a module, or a dict from the checkpoint's names to tensors and from its scopes to
    modules. `assignment_map` takes names or scopes in the checkpoint to those in the model, and
    then only these are loaded. A variable that is missing or does not fit is an error; with
    `partial` it is left as it is. With `averaged`, moving averages take their weights' place.

    The checkpoint may also be a safetensors file, or a folder that `save_pretrained` wrote, with
    shards or a peft adapter.

    From TensorFlow's format, modules are filled as by `stepwell.porting.load`, which explains
    `example` and `flatten`. Bare tensors are copied unchanged.
    """
    partial = flag("partial", partial)
    if isinstance(assignment_map, Mapping) and not assignment_map:
        raise ValueError("assignment_map is empty. To load everything, leave it out.")
    reader = open_reader(ckpt_dir_or_file, averaged=averaged)
    if isinstance(reader, _pretrained.PretrainedReader) and assignment_map is None:
        if reader.is_adapter:
            assignment_map = _pretrained.adapter_names(model, reader.shapes)
        else:
            reader = _pretrained.as_transformers_reads(model, reader.path, reader.shapes) or reader
    if not isinstance(reader, TensorFlowReader):
        return load_by_name(reader, model, assignment_map, partial=partial)
    catalogue = Catalogue(reader)
    variables = Variables(model, example=example, flatten=flatten, keras=catalogue.keras)
    port = Port(catalogue, variables)
    port.read_weights(assignment_map, partial=partial, only_mapped=assignment_map is not None)
    report = port.assign()
    skipped = {
        key: report.missing.get(key, f"{key} is not in assignment_map")
        for variable in variables.all
        for key in variable.tensors
        if key not in report.matched and not port.is_neutral(variable)
    }
    return WarmStart(
        report.path, report.step, report.matched, skipped, report.left_over, report.notes
    )
