"""Data of every kind, and the loops that the tests compare."""

import os
import pickle
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info

from stepwell._rng import state as rng
from stepwell.data._iterator import END, ResumableIterator


def seed(value):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def draws():
    return torch.rand(()).item(), float(np.random.randn()), random.gauss(0, 1)


def generator(value=5):
    return torch.Generator().manual_seed(value)


class Noisy(Dataset):
    def __init__(self, size=10):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        info = get_worker_info()
        assert info is None or info.dataset is self
        return (int(index), *draws(), info and (info.id, info.seed))


class Bulk(Noisy):
    def __getitems__(self, indices):
        return [(list(indices), draws())]


class Private(Noisy):
    def __init__(self):
        super().__init__()
        self.transforms = [{"a": np.random.default_rng(1), "b": random.Random(2)}]

    def __getitem__(self, index):
        return index, *(float(each.random()) for each in self.transforms[0].values())


class Epochal(Noisy):
    """Its epoch is in shared memory, so that it reaches a bare loop's persistent workers too."""

    def __init__(self):
        super().__init__()
        self.epoch = torch.tensor(-1).share_memory_()

    def set_epoch(self, epoch):
        self.epoch.fill_(epoch)

    def __getitem__(self, index):
        return int(self.epoch), super().__getitem__(index)


class Counting(Noisy):
    """Map-style, with a state that every sample changes."""

    count = 0

    def __getitem__(self, index):
        self.count += 1
        return self.count, super().__getitem__(index)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Stream(IterableDataset):
    """Shuffles as it starts. In workers it also augments, and their shares are uneven."""

    def __iter__(self):
        info = get_worker_info()
        values = list(range(7 if info is None else 3 + 4 * info.id))
        random.shuffle(values)
        for value in values:
            yield value, info and draws()


class KeptStream(IterableDataset):
    def __init__(self):
        self.epoch = self.place = self.loaded = 0

    def __iter__(self):
        while self.place < 7:
            self.place += 1
            self.loaded += 1
            yield self.epoch, self.place
        self.epoch, self.place = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "place": self.place}

    def load_state_dict(self, state):
        self.epoch, self.place = state["epoch"], state["place"]


class Eager(Sampler):
    """Draws in `iter`, which torch calls twice when it starts workers."""

    def __iter__(self):
        return iter(torch.randperm(10).tolist())

    def __len__(self):
        return 10


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


class Doubling(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch * 2


def noisy_collate(samples):
    return samples, draws()


def reseed(worker):
    np.random.seed((torch.initial_seed() + 3 * worker) % 2**32)
    get_worker_info().dataset.extra = np.random.default_rng(worker)


def loader(dataset=None, workers=0, persistent=False, kind=DataLoader, **options):
    if "batch_sampler" not in options:
        options.setdefault("batch_size", 2)
    options.setdefault("collate_fn", list)
    dataset = Noisy() if dataset is None else dataset
    return kind(dataset, num_workers=workers, persistent_workers=persistent, **options)


def bare(make, epochs):
    """Each batch of a plain loop, with what a training step would draw after it."""
    seed(0)
    data, steps = make(), []
    for epoch in range(epochs):
        for part in (getattr(data, "sampler", None), getattr(data, "dataset", None)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        steps += [(batch, draws()) for batch in data]
    if hasattr(getattr(data, "_iterator", None), "_shutdown_workers"):
        data._iterator._shutdown_workers()
    return steps


def take(feed, count=10_000):
    steps = []
    while len(steps) < count and (batch := feed.next()) is not END:
        steps.append((batch, draws()))
    return steps


def plain(tree):
    """As a checkpoint might hand it back, refusing what one could not hold."""
    if isinstance(tree, dict):
        assert all(isinstance(key, str) for key in tree)
        return {key: plain(value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(plain, tree))
    assert isinstance(tree, int | float | str | bytes | torch.Tensor | np.ndarray | None), tree
    return pickle.loads(pickle.dumps(tree))


def save(feed):
    return plain((feed.state_dict(), rng.to_state(rng.capture())))


def load(feed, saved):
    feed.load_state_dict(saved[0])
    rng.restore(saved[1])
    return feed


def fresh(make, epochs):
    seed(0)
    return ResumableIterator(make(), epochs, resumable=True)


def resumed(make, epochs, saved):
    seed(os.getpid())  # nothing may depend on how the new process was seeded
    return load(ResumableIterator(make(), epochs, resumable=True), saved)
