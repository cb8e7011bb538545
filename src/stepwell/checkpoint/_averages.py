"""Finds which of a checkpoint's model entries each of an optimizer's averages stands for."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from stepwell.errors import CheckpointError


def averaged_entries(
    weights: Mapping[int, Any],
    buffers: Mapping[str, Any],
    owners: Sequence[Sequence[str] | None],
    models: Mapping[str, Collection[str]],
) -> Iterator[tuple[str, str, Any]]:
    """The model, the key in its state, and the average, for each average that has an entry.

    `weights` go by a number in `owners`, which has each parameter's model and key. `buffers` go by
    their names in the module given to `average_buffers`: a model, a part of one, or all of them.
    """
    for number, average in weights.items():
        if owner := owners[number]:
            yield owner[0], owner[1], average
    trained = {owner[0] for owner in owners if owner}
    entries = [(model, key) for model, keys in models.items() for key in keys]
    for name, average in buffers.items():
        found = [(m, key) for m, key in entries if f".{m}.{key}".endswith(f".{name}")]
        found = [entry for entry in found if entry[0] in trained] or found
        found = [entry for entry in found if entry[1] == name] or found
        if len(found) > 1:
            raise CheckpointError(
                f"The averaged buffer {name} could be any of {[key for _, key in found]}. Give "
                "average_buffers() the whole model, and not a part of it."
            )
        if found:  # a buffer that is not persistent has no entry
            yield *found[0], average
