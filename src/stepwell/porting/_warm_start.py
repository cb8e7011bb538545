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
    """Copy a checkpoint's weights and buffers into a model, without optimizer state or step.

    Call it in a session's `init=`, so that it runs only when there is nothing to resume. From
    TensorFlow's format, layers are converted as by `stepwell.porting.load`.

    Args:
        ckpt_dir_or_file: A run's folder, which stands for its newest checkpoint that verifies; one
            checkpoint; or a file in one. TensorFlow's checkpoints and SavedModels will do too, and
            so will a safetensors file or a folder from `save_pretrained`.
        model: A module, or a dict from the checkpoint's scopes to modules and from its names to
            tensors. Such bare tensors are copied unchanged.
        assignment_map: Takes names or scopes in the checkpoint to those in the model, and then only
            these are loaded. The narrowest entry decides, and "" is the whole model.
        partial: Whether to leave a variable as it is if it is missing or does not fit.
        averaged: Whether to take the moving average of each weight that has one.
        example: For TensorFlow's format: an input for the model, as for `stepwell.porting.load`.
        flatten: For TensorFlow's format: the layers that take a flattened feature map, likewise.

    Returns:
        A report of what was loaded and what was not.

    Raises:
        CheckpointError: If a variable is missing or does not fit, or nothing is loaded. The model
            is then unchanged.

    Example:
        >>> report = sw.init_from_checkpoint("runs/first", model, partial=True)
        >>> report.skipped
        {}
    """
    partial = flag("partial", partial)
    if isinstance(assignment_map, Mapping) and not assignment_map:
        raise ValueError("assignment_map is empty. To load everything, leave it out.")
    reader = open_reader(ckpt_dir_or_file, averaged=averaged)
    if isinstance(reader, _pretrained.PretrainedReader) and assignment_map is None:
        if reader.is_adapter:
            assignment_map = _pretrained.adapter_names(model, reader.shapes)
        else:
            reader = _pretrained.as_transformers_reads(model, reader) or reader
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
