"""Writes a run's weights as plain safetensors, or as its model's `save_pretrained` does."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from torch.nn import Module

from stepwell import _filesystem as fs
from stepwell.checkpoint import _conversion, _modules, _plain
from stepwell.checkpoint._omitted import Omitted
from stepwell.errors import CheckpointError
from stepwell.jobs import _record
from stepwell.jobs._evaluation import job_of
from stepwell.jobs._pretrained_export import write_pretrained
from stepwell.jobs._run import build_model
from stepwell.jobs._source import Source
from stepwell.jobs._weights import read_weights


class Exported(NamedTuple):
    checkpoint: str
    target: str
    step: int | None
    averaged: bool
    variables: int
    left_out: dict[str, str]  # each name, with the reason


def export(
    source: Source,
    target: str,
    *,
    best: bool,
    averaged: bool | None,
    in_full: bool,
    replace: bool,
    job: Path | None = None,
) -> Exported:
    """Write a run's weights to `target`: with `averaged=None`, the kind that it evaluated."""
    is_file = target.endswith(_plain.SUFFIX)
    saved = _record.read(source.folder) if averaged is None or not is_file else None
    builds = not is_file and bool(job or (saved and saved.has_save_pretrained))
    if not (is_file or builds or _conversion._is_folder(target)):
        raise CheckpointError(f"{target} must end in {_plain.SUFFIX}, or in / to be a folder.")
    path = source.checkpoint(best=best)
    evaluation = (saved and saved.settings.get("evaluation")) or {}
    weights = read_weights(
        path, averaged=averaged, prefer_averaged=bool(evaluation.get("averaged")), in_full=in_full
    )
    if weights.values is None:
        raise CheckpointError(
            f"{weights.path} is not of a stepwell run, so only a model can tell its torch names "
            "and layouts: see stepwell.porting.load. `stepwell convert` copies it as it is."
        )
    if builds:
        with job_of(source, job, ()) as checked:
            model = build_model(checked)
            if hasattr(model, "save_pretrained"):
                _fill(model, weights.values, in_full=in_full)
                write_pretrained(model, fs.at(target), replace=replace)
                stored = sum(not isinstance(each, Omitted) for each in weights.values.values())
                return Exported(
                    weights.path, str(fs.at(target)), weights.step, weights.averaged, stored, {}
                )
        target = os.path.join(target, "")
    left_out = {
        name: reason
        for name, value in weights.values.items()
        if (reason := _conversion._misfit(name, value, "safetensors"))
    }
    values = {name: value for name, value in weights.values.items() if name not in left_out}
    if not values:
        raise CheckpointError(f"{weights.path} has no weights.")
    written = _conversion._to_plain(target, values, weights.step, replace)
    return Exported(weights.path, written, weights.step, weights.averaged, len(values), left_out)


def _fill(model: Module, values: dict[str, Any], *, in_full: bool) -> None:
    if in_full:  # the base is checked first, in the type that its checksums are of
        omitted = {name: value for name, value in values.items() if isinstance(value, Omitted)}
        _modules.load_module(model, _modules.module_state(model) | omitted)
        widened = _modules.module_state(model.float())
        values = values | {name: widened[name] for name in omitted}
    _modules.load_module(model, values)
