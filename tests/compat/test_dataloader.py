"""Needs a loader's `_iterator`, `_get_iterator`, `_index_sampler` and `_auto_collation`; its
iterator's attributes below; and `_utils.signal_handling`."""

import signal

import pytest
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import signal_handling

from stepwell._compat import dataloader
from tests.session import processes


class Three(IterableDataset):
    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize("name", ["__iter__", "_get_iterator", "_index_sampler", "_auto_collation"])
def test_a_subclass_that_decides_the_batches_is_not_stock(name):
    assert hasattr(DataLoader, name)
    assert dataloader.has_stock_loop(type("Plain", (DataLoader,), {})([1]))
    own = type("Own", (DataLoader,), {name: lambda self: None})
    assert not dataloader.has_stock_loop(own([1]))


def test_the_end_of_a_stream_shows_at_its_short_last_batch():
    batches = iter(DataLoader(Three(), 2))
    assert [dataloader.stream_has_ended(batches) for _ in batches] == [False, True]


def start_and_end_a_worker():
    dataloader.watch_for_dead_workers()
    assert callable(signal.getsignal(signal.SIGCHLD))
    assert callable(signal_handling._remove_worker_pids)
    loader = DataLoader([1], num_workers=1, persistent_workers=True)
    batches = iter(loader)
    assert vars(loader)[dataloader.ITERATOR] is batches
    assert {"_shutdown", "_worker_pids_set", "_index_queues"} <= vars(batches).keys()
    assert vars(dataloader.changed_copy(loader))[dataloader.ITERATOR] is None
    (worker,) = batches._workers
    dataloader.end_persistent_workers(loader)
    assert not worker.is_alive()
    return list(map(int, loader))


def test_workers_are_ended_and_start_again(tmp_path):
    assert processes.finished(start_and_end_a_worker, result=tmp_path / "result") == [1]
