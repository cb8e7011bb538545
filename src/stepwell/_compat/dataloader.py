"""A DataLoader's iterator and workers. Where torch lacks a name, that part is left undone."""

from __future__ import annotations

import contextlib
import copy
import sys
from typing import Any

from torch.utils.data import DataLoader

_PATIENCE_S = 5
_SIGNAL_HANDLING = "torch.utils.data._utils.signal_handling"
_DECIDES_BATCHES = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")
# Where a loader keeps the iterator that owns its persistent workers.
ITERATOR = "_iterator"


def has_stock_loop(loader: DataLoader[Any]) -> bool:
    """Whether its class leaves the choice of batches to `DataLoader`."""
    return all(
        getattr(type(loader), name, None) is getattr(DataLoader, name, None)
        for name in _DECIDES_BATCHES
    )


def changed_copy(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A loader like this one, with workers of its own. `DataLoader` would refuse the changes."""
    other = copy.copy(loader)  # which keeps a subclass, and options that torch has yet to add
    vars(other).update(changes, _iterator=None)
    return other


def stream_has_ended(iterator: Any) -> bool:
    """Whether a loader without workers has read its stream to the end, for a short last batch."""
    return bool(getattr(getattr(iterator, "_dataset_fetcher", None), "ended", False))


def watch_for_dead_workers() -> None:
    """Install now the SIGCHLD handler that torch would install with its first loader."""
    getattr(sys.modules.get(_SIGNAL_HANDLING), "_set_SIGCHLD_handler", lambda: None)()


def end_workers(iterator: Any) -> None:
    """End the workers of a loader's iterator, alive or not. Any other iterator is left alone."""
    if not hasattr(iterator, "_shutdown_workers"):
        return
    # torch's SIGCHLD handler raises at any line when a worker dies, but once for each iterator.
    for _ in range(2):
        with contextlib.suppress(RuntimeError, AssertionError, OSError, ValueError):
            _end(iterator)
            return


def end_persistent_workers(loader: DataLoader[Any]) -> None:
    """End the workers that a loader keeps between its loops."""
    iterator = getattr(loader, "_iterator", None)
    if hasattr(iterator, "_shutdown_workers"):
        end_workers(iterator)
        loader._iterator = None  # so that its next loop starts new ones


def _end(iterator: Any) -> None:
    workers = getattr(iterator, "_workers", [])
    if all(worker.is_alive() for worker in workers):
        iterator._shutdown_workers()
    # A dead worker may hold a lock or have left half a message, and torch would wait for ever.
    iterator._shutdown = True
    unwatch = getattr(sys.modules.get(_SIGNAL_HANDLING), "_remove_worker_pids", None)
    watched = getattr(iterator, "_worker_pids_set", False)
    if watched and unwatch is not None:
        iterator._worker_pids_set = False
        unwatch(id(iterator))
    if hasattr(iterator, "_pin_memory_thread_done_event"):
        iterator._pin_memory_thread_done_event.set()
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.join(_PATIENCE_S)
    for queue in getattr(iterator, "_index_queues", []):
        queue.close()
