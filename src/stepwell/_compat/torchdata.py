"""The layout of the state that torchdata's `StatefulDataLoader` returns."""

from __future__ import annotations

from typing import Any

from torch.utils.data import IterableDataset


def is_stateful_loader(loader: Any) -> bool:
    """Whether it is a `StatefulDataLoader`. This does not import torchdata."""
    return any(
        kind.__name__ == "StatefulDataLoader" and kind.__module__.startswith("torchdata.")
        for kind in type(loader).__mro__
    )


def begin_again(loader: Any, state: dict[str, Any]) -> None:
    """Make a stream's finished state the start of its next epoch.

    Otherwise torchdata prefetches for the finished epoch, and throws those batches away.
    """
    snapshot = state.get("_snapshot")
    if snapshot and isinstance(loader.dataset, IterableDataset):
        state.update(_iterator_finished=False, _steps_since_snapshot=0)
        snapshot.update(_snapshot_step=0, _last_yielded_worker_id=loader.num_workers - 1)


def a_worker_has_ended(state: Any) -> bool:
    """Whether, in a loader's state, some worker has read its share of a stream to the end."""
    workers = state.get("_snapshot", {}).get("_worker_snapshots", {}).values()
    return any(((each or {}).get("fetcher_state") or {}).get("fetcher_ended") for each in workers)
