"""Data from Hugging Face and Lightning gives every example, however it is stopped."""

import contextlib

import datasets
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell as sw
from stepwell.data import _sources
from stepwell.data._iterator import ResumableIterator
from stepwell.distributed._data.splitting import part_of
from tests.data import toys
from tests.data.test_exact import in_legs
from tests.data.toys import bare, fresh, loader, resumed, save, take

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")  # in torchdata
ROWS = datasets.Dataset.from_dict({"id": list(range(14))})


def stream():
    return ROWS.to_iterable_dataset(num_shards=2)


def shuffled():
    return stream().shuffle(seed=0, buffer_size=6)


class Packing(IterableDataset):
    """Hands on the stream's state, as the datasets of language-model trainers do."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (row["id"] for row in self.inner)

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


STREAMS = {
    "plain": lambda: loader(stream(), batch_size=4),
    "shuffled": lambda: loader(shuffled(), batch_size=4),
    "mapped": lambda: loader(shuffled().map(dict).filter(bool), batch_size=4),
    "tables": lambda: loader(
        stream().with_format("arrow").map(lambda x: x, batched=True, batch_size=3).with_format(None)
    ),
    "interleaved": lambda: loader(
        datasets.interleave_datasets([stream(), shuffled()]), batch_size=5
    ),
    "wrapped": lambda: loader(Packing(shuffled()), batch_size=4),
    "torchdata": lambda: loader(shuffled(), kind=StatefulDataLoader, batch_size=4),
}


@pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)
def test_a_stream_resumes_at_any_batch(make):
    expected = bare(make, 2)
    assert in_legs(make, 2, [1] * len(expected)) == expected


@pytest.mark.parametrize(
    ("kind", "persistent"), [(torch.utils.data.DataLoader, True), (StatefulDataLoader, False)]
)
def test_a_shuffled_stream_in_workers(kind, persistent):
    def make():
        return loader(shuffled(), 1, persistent, kind, batch_size=4)

    assert in_legs(make, 2, [1, 4]) == bare(make, 2)


def test_the_quick_way_is_offered_and_skips_the_buffer(monkeypatch, capsys):
    def ids(make):
        return [row["id"] for batch, _ in in_legs(make, 1, [3]) for row in batch]

    monkeypatch.setattr(_sources, "_SLOW_REPLAY_S", -1)
    assert sorted(ids(lambda: loader(shuffled()))) == list(range(14))
    assert "3 batches of this epoch are being read again" in (said := capsys.readouterr().err)
    assert "resume_from_state" in said
    quick = ids(lambda: loader(sw.data.resume_from_state(shuffled())))
    assert 0 < len(set(quick)) < 14
    assert "read again" not in capsys.readouterr().err
    with pytest.raises(TypeError, match="Pass the stream itself"):
        sw.data.resume_from_state(loader(shuffled()))


@pytest.fixture
def prepare():
    def prepared(data, **options):
        config = DataLoaderConfiguration(dispatch_batches=False, **options)
        return Accelerator(cpu=True, dataloader_config=config).prepare(data)

    yield prepared
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: loader(range(7), shuffle=True),
        lambda: loader(toys.KeptStream()),
        lambda: loader(shuffled(), batch_size=4),
    ],
    ids=["map", "stream with state", "shuffled stream"],
)
def test_a_loader_from_accelerate(prepare, make, stateful):
    def prepared():
        return prepare(make(), use_stateful_dataloader=stateful)

    toys.seed(0)
    expected = take(ResumableIterator(prepared(), 3))
    if not stateful:
        assert expected == bare(prepared, 3)
    assert in_legs(prepared, 3, [1] * len(expected)) == expected
    for count in range(len(expected)):
        assert in_legs(prepared, 3, [count]) == expected, count


def test_a_loader_from_accelerate_hears_of_epochs_and_is_not_split_again(prepare):
    data = prepare(loader(Subset(toys.Epochal(), [0])))
    assert [batch[0][0] for batch, _ in take(ResumableIterator(data, 3))] == [0, 1, 2]
    assert part_of(data, 0, 2) is data


@pytest.mark.parametrize("mode", ["min_size", "max_size"])
@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # in Lightning
def test_a_combined_loader(mode):
    def make():
        parts = {"a": loader(range(6), shuffle=True), "b": loader(range(4), shuffle=True)}
        return CombinedLoader(parts, mode)

    expected = bare(make, 3)
    assert in_legs(make, 3, [1] * len(expected)) == expected
    feed = fresh(make, None)
    assert take(feed, len(expected)) == expected
    with contextlib.closing(resumed(make, None, save(feed))) as feed:
        assert len(take(feed, 20)) == 20
