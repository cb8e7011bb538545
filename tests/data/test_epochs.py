"""Each epoch reads the data anew, and whatever has `set_epoch` hears of it."""

import contextlib
import itertools
import random

import numpy as np
import pytest
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DistributedSampler,
    IterableDataset,
    StackDataset,
    Subset,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell as sw
from stepwell.data._iterator import ResumableIterator
from stepwell.distributed._data.splitting import part_of
from tests.data import toys
from tests.data.test_exact import in_legs
from tests.data.toys import bare, fresh, load, loader, save, take

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")  # in torchdata


class Told(toys.Noisy):
    epoch = -1

    def __init__(self):
        super().__init__(1)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


class ToldStream(IterableDataset):
    epoch, set_epoch = -1, Told.set_epoch

    def __iter__(self):
        yield self.epoch


class Transformed(toys.Noisy):
    def __init__(self, inner):
        super().__init__(1)
        self.inner = inner

    def __getitem__(self, index):
        return self.inner[index]


def batches(data, epochs, resumable=True):
    with contextlib.closing(ResumableIterator(data, epochs, resumable=resumable)) as feed:
        return [batch for batch, _ in take(feed)]


TOLD = {
    "Subset": lambda: loader(Subset(Told(), [0])),
    "ConcatDataset": lambda: loader(Subset(ConcatDataset([Told() for _ in range(99)]), [98])),
    "after a list": lambda: loader(Subset(ConcatDataset([[7], Told()]), [1])),
    "ChainDataset": lambda: loader(ChainDataset([ToldStream()])),
    "StackDataset": lambda: loader(StackDataset(Told()), collate_fn=lambda rows: [*rows[0]]),
    "own wrapper": lambda: loader(Transformed(Subset(Told(), [0]))),
    "persistent": lambda: loader(Subset(Told(), [0]), 1, True),
    "persistent stream": lambda: loader(ToldStream(), 1, True),
    "persistent, wrapped": lambda: toys.Wrapper(loader(Told(), 1, True)),
    "a rank's part": lambda: part_of(loader(ConcatDataset([Told(), Told()])), 1, 2),
}


@pytest.mark.parametrize("make", TOLD.values(), ids=TOLD)
def test_set_epoch_reaches_the_dataset(make):
    assert batches(make(), 3, resumable=False) == [[0], [1], [2]]
    assert [batch for batch, _ in in_legs(make, 3, [2])] == [[0], [1], [2]]


def test_set_epoch_reaches_a_sampler_inside_another():
    sampler, expected = DistributedSampler(range(8), 1, 0), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        expected.append(list(sampler))
    nested = BatchSampler(sampler, 8, False)
    assert batches(loader(np.arange(8), batch_size=None, sampler=nested), 3) == expected


def test_workers_that_cannot_be_told_are_named():
    data = loader(ToldStream(), 1, True, StatefulDataLoader)
    with pytest.warns(UserWarning, match="set_epoch does not reach") as caught:
        batches(data, 3)
    assert sum("set_epoch" in str(each.message) for each in caught) == 1


class Reshuffled(toys.Noisy):
    def set_epoch(self, epoch):
        self.order = random.sample(range(10), 10)
        self.noise = np.random.default_rng(epoch)

    def __getitem__(self, index):
        return self.order[index], self.noise.random()


def test_persistent_workers_shuffle_alike_and_resume_exactly():
    def make():
        return loader(Reshuffled(), 2, True)

    expected = in_legs(make, 3, [])
    orders = [[i for batch, _ in expected[at : at + 5] for i, _ in batch] for at in (0, 5, 10)]
    assert [sorted(order) for order in orders] == [list(range(10))] * 3
    assert len(set(map(tuple, orders))) == 3
    assert in_legs(make, 3, [6, 2]) == expected


class Prefetcher(IterableDataset):
    def __iter__(self):
        self.rest = iter(random.sample(range(4), 4))
        return self

    def __next__(self):
        return next(self.rest)


def test_an_iterator_that_starts_over_is_read_in_each_epoch():
    expected = bare(Prefetcher, 3)
    assert in_legs(Prefetcher, 3, [1] * 12) == expected
    feed = fresh(Prefetcher, None)
    take(feed, 6)
    saved = save(feed)
    take(feed, 3)
    assert take(load(feed, saved), 6) == expected[6:]
    assert len(batches(part_of(Prefetcher(), 1, 2), 3)) == 6
    assert len(batches(loader(Prefetcher(), 1, True), 3)) == 6


def test_an_iterator_that_only_seems_to_start_over_has_one_epoch():
    class Once:
        def __init__(self):
            self.rest = iter(range(4))

        def __iter__(self):
            self.begun = True
            return self

        def __next__(self):
            return next(self.rest)

    with sw.Session(data=Once(), max_steps=10, progress=False) as session:
        assert list(session) == [0, 1, 2, 3]


def train(folder, data, steps):
    with sw.Session(folder, data=data, max_steps=steps, progress=False) as session:
        return list(session)


@pytest.mark.parametrize("make", [itertools.count, lambda: (each for each in range(99))])
def test_one_iterator_for_two_sessions(tmp_path, make):
    data = make()
    assert train(tmp_path / "a", data, 2) == [0, 1]
    assert train(tmp_path / "a", data, 4) == [2, 3]  # the same run goes on
    with pytest.warns(UserWarning, match="already fed another session.*data of its own"):
        assert train(tmp_path / "b", data, 2) == [4, 5]
    assert train(None, data, 2) == [6, 7]  # which is never resumed
    assert train(tmp_path / "c", make(), 2) == [0, 1]


def test_one_iterator_for_two_sessions_that_were_made_together(tmp_path):
    data = itertools.count()
    first, second = (
        sw.Session(tmp_path / name, data=data, max_steps=2, progress=False) for name in "ab"
    )
    with first:
        assert list(first) == [0, 1]
    with pytest.warns(UserWarning, match="already fed another session"), second:
        assert list(second) == [2, 3]
