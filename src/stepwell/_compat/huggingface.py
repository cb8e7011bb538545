"""What must be known of Hugging Face's streams and loaders. Neither package is imported."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def is_stream(data: Any) -> bool:
    """Whether it is a `datasets.IterableDataset`."""
    return _is_a(data, "datasets.", "IterableDataset")


def state_leaves_examples_out(stream: Any) -> bool:
    """Whether examples that a stream holds in a buffer are missing from its `state_dict`."""
    return any(
        _is_a(stage, "datasets.", "BufferShuffledExamplesIterable")
        or (
            getattr(stage, "batched", False)
            and getattr(getattr(stage, "formatting", None), "is_table", False)
        )
        for stage in _stages(getattr(stream, "_ex_iterable", None))
    )


def loader_inside(data: Any) -> Any:
    """The torch loader in one that `accelerator.prepare` returned, and None for all else."""
    return data.base_dataloader if _is_a(data, "accelerate.", "DataLoaderAdapter") else None


def _stages(last: Any) -> Iterator[Any]:
    waiting = [last]
    while waiting:
        if (stage := waiting.pop()) is not None:
            yield stage
            waiting += getattr(stage, "ex_iterables", [getattr(stage, "ex_iterable", None)])


def _is_a(value: Any, package: str, name: str) -> bool:
    return any(
        kind.__name__ == name and kind.__module__.startswith(package)
        for kind in type(value).__mro__
    )
