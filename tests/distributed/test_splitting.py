import collections
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
)

from stepwell._rng import state as rng
from stepwell.data import TFRecordDataset, TFRecordWriter
from stepwell.data._iterator import END, ResumableIterator
from stepwell.distributed import split, total
from stepwell.distributed._data.splitting import part_of
from stepwell.errors import ClusterError
from tests.distributed import ranks

SIZE = 23


class Numbers(Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


class Stream(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(SIZE), SIZE))


class Buckets:
    """A batch sampler that draws as it goes, and uses one list again and again."""

    def __iter__(self):
        left, batch = list(range(SIZE)), []
        while left:
            batch[:] = [left.pop(np.random.randint(len(left))) for _ in left[: 1 + len(left) % 3]]
            yield batch


class OwnSampler:
    def __init__(self, seed):
        self.generator = np.random.Generator(np.random.MT19937(seed))

    def __iter__(self):
        return iter(self.generator.permutation(SIZE).tolist())


class Counter:
    """Keeps its own position."""

    at = 0

    def __iter__(self):
        while self.at < SIZE:
            self.at += 1
            yield [self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def seeded(seed):
    return torch.Generator().manual_seed(seed)


# Ranks take examples in turn, so each of these takes a batch size.
BY_EXAMPLE = {
    "in order": lambda size, seed: DataLoader(Numbers(), size),
    "shuffled": lambda size, seed: DataLoader(Numbers(), size, shuffle=True),
    "drop_last": lambda size, seed: DataLoader(Numbers(), size, shuffle=True, drop_last=True),
    "generator": lambda size, seed: DataLoader(Numbers(), size, True, generator=seeded(seed)),
    "workers": lambda size, seed: DataLoader(Numbers(), size, shuffle=True, num_workers=1),
    "sampler": lambda size, seed: DataLoader(Numbers(), size, sampler=OwnSampler(seed)),
    "weighted": lambda size, seed: DataLoader(
        Numbers(), batch_sampler=BatchSampler(WeightedRandomSampler([1] * SIZE, 30), size, False)
    ),
}
BY_BATCH = {
    "batch sampler": lambda size, seed: DataLoader(Numbers(), batch_sampler=Buckets()),
    "unbatched": lambda size, seed: DataLoader(Numbers(), None, shuffle=True),
    "stream": lambda size, seed: DataLoader(Stream(), 3),
    "list": lambda size, seed: list(torch.arange(SIZE).split(2)),
    "with state": lambda size, seed: Counter(),
    "iterator": lambda size, seed: ([each] for stream in [Stream()] for each in stream),
}
KINDS = BY_EXAMPLE | BY_BATCH


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def listed(batches):
    return [torch.as_tensor(batch).flatten().tolist() for batch in batches]


def joined(lists):
    return [item for each in lists for item in each]


def made(kind, size, seed):
    seed_all(seed)
    return split(KINDS[kind](size, seed))


def fed(data, epochs, state=None, most=None):
    feed, batches = ResumableIterator(data, epochs, resumable=True), []
    if state is not None:
        feed.load_state_dict(state[0])
        rng.restore(state[1])
    while len(batches) != most and (batch := feed.next()) is not END:
        batches.append(batch)
        torch.rand(1 + dist.get_rank())  # as dropout would
    state = feed.state_dict(), rng.to_state(rng.capture())
    feed.close()
    return listed(batches), state


def totals(rank):
    with pytest.raises(ClusterError, match=r"values\['a'\] in different shapes"):
        total({"a": torch.zeros(1 + rank)})
    return total(
        {
            "whole": 2**60 + rank,
            "real": 0.25 * (rank + 1),
            "half": torch.full((2,), 60_000, dtype=torch.float16),
            "hits": torch.tensor([[True, bool(rank)]]),
            "from zero": torch.tensor([0.1, 0.2], dtype=torch.float64) if rank else 0,
            "classes": collections.Counter({rank: 1, 7: 2}),
        }
    )


def on_a_rank(file):
    rank, found = dist.get_rank(), {}
    for kind in KINDS:
        data, epochs = made(kind, 3, rank), 1 if kind == "iterator" else 2
        assert split(data) is data
        found[kind] = [listed(data) for _ in range(epochs)]
        whole, _ = fed(made(kind, 3, rank), epochs)
        assert whole == joined(found[kind]), kind
        for stop in (2, len(whole) - 2):
            first, state = fed(made(kind, 3, rank), epochs, most=stop)
            data = made(kind, 3, 10 + rank)
            rest, _ = fed(data, epochs, state)
            assert first + rest == whole, kind
            if isinstance(getattr(data, "dataset", None), Numbers) and not data.num_workers:
                assert data.dataset.loaded == joined(rest), kind

    data = made("shuffled", 3, rank)
    assert (type(data), data.batch_size, len(data)) == (DataLoader, 3, 4)
    if rank == 0:
        next(iter(data))
    assert fed(data, 1)[0] == found["shuffled"][0]

    sampled = DataLoader(Numbers(), sampler=DistributedSampler(Numbers()))
    assert split(sampled) is sampled
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DataLoader, "check_worker_number_rationality", lambda _: None)
        records = DataLoader(TFRecordDataset(file, batch_size=2, shuffle=True), None, num_workers=4)
        assert split(records) is records
        found["records"] = [listed(batch["id"] for batch in records) for _ in range(2)]
    return found | {"totals": totals(rank)}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    with TFRecordWriter(folder / "one.tfrecord") as writer:
        for number in range(SIZE):
            writer.write({"id": number})
    list(TFRecordDataset(folder / "one.tfrecord", batch_size=2, shuffle=True))  # compiles for all
    return ranks.results(2, on_a_rank, folder / "one.tfrecord", scratch=folder)


@pytest.mark.parametrize("kind", KINDS)
def test_the_ranks_together_get_what_one_process_would(found, kind):
    alone = made(kind, 6, 0)
    for zero, one in zip(found[0][kind], found[1][kind], strict=True):
        expected = listed(alone)
        if kind in BY_EXAMPLE:
            assert (zero, one) == tuple([batch[rank::2] for batch in expected] for rank in (0, 1))
        else:
            assert (zero, one) == (expected[0::2], expected[1::2])


def test_one_file_with_four_workers_on_two_ranks_gives_each_record_once_an_epoch(found):
    for zero, one in zip(found[0]["records"], found[1]["records"], strict=True):
        assert sorted(joined(zero + one)) == list(range(SIZE))


def test_totals(found):
    for each in (found[0]["totals"], found[1]["totals"]):
        assert (each["whole"], each["real"]) == (2**61 + 1, 0.75)
        assert each["half"].tolist() == [120_000, 120_000]
        assert each["hits"].tolist() == [[2, 1]]
        assert each["from zero"].tolist() == [0.1, 0.2]
        assert each["classes"] == {0: 1, 1: 1, 7: 4}


def test_one_process_gets_what_it_gave():
    data, values = DataLoader(Numbers()), {"a": torch.ones(2)}
    assert split(data) is data
    assert total(values) is values
    with pytest.raises(TypeError, match="data must be"):
        split(3)
    with pytest.raises(TypeError, match="values must be"):
        total({"a": "3"})


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("count", [2, 3, 5, 30])
def test_lengths_are_right_and_nothing_is_padded(count, drop_last):
    loader = DataLoader(Numbers(), 2, drop_last=drop_last)
    parts = [part_of(loader, rank, count) for rank in range(count)]
    assert [len(part) for part in parts] == [len(list(part)) for part in parts]
    kept = SIZE - SIZE % (2 * count) * drop_last
    assert sorted(index for part in parts for batch in listed(part) for index in batch) == [
        *range(kept)
    ]
