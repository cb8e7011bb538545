"""Writes a run's weights as plain safetensors."""

from __future__ import annotations

from typing import NamedTuple

from stepwell.checkpoint import _conversion, _plain
from stepwell.errors import CheckpointError
from stepwell.jobs import _record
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
    source: Source, target: str, *, best: bool, averaged: bool | None, in_full: bool, replace: bool
) -> Exported:
    """Write a run's weights to `target`: with `averaged=None`, the kind that it evaluated."""
    if not target.endswith(_plain.SUFFIX) and not _conversion._is_folder(target):
        raise CheckpointError(f"{target} must end in {_plain.SUFFIX}, or in / to be a folder.")
    path = source.checkpoint(best=best)
    saved = _record.read(source.folder) if averaged is None else None
    evaluation = (saved and saved.settings.get("evaluation")) or {}
    weights = read_weights(
        path, averaged=averaged, prefer_averaged=bool(evaluation.get("averaged")), in_full=in_full
    )
    if weights.values is None:
        raise CheckpointError(
            f"{weights.path} is not of a stepwell run, so only a model can tell its torch names "
            "and layouts: see stepwell.porting.load. `stepwell convert` copies it as it is."
        )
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
