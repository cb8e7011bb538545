"""A feed gives the batches and draws of a bare loop, however it is stopped and resumed."""

import collections
import contextlib
import traceback
import warnings

import pytest
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from stepwell.data._iterator import ResumableIterator
from tests.data import toys
from tests.data.toys import bare, fresh, generator, load, loader, resumed, save, take
from tests.session.processes import CONTEXT

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")  # in torchdata

STOCK = {
    "shuffled": lambda **o: loader(shuffle=True, **o),
    "short last batch": lambda **o: loader(shuffle=True, batch_size=3, generator=generator(), **o),
    "unbatched": lambda **o: loader(toys.Noisy(4), batch_size=None, shuffle=True, **o),
    "batch sampler": lambda **o: loader(
        batch_sampler=BatchSampler(SubsetRandomSampler(range(10)), 3, True), **o
    ),
    "weighted": lambda **o: loader(sampler=WeightedRandomSampler(range(1, 11), 7), **o),
    "replacement": lambda **o: loader(
        sampler=RandomSampler(range(10), True, 200, generator()), batch_size=25, **o
    ),
    "eager sampler": lambda **o: loader(sampler=toys.Eager(), **o),
    "distributed": lambda **o: loader(
        toys.Epochal(), sampler=DistributedSampler(range(10), 2, 1), **o
    ),
    "getitems": lambda **o: loader(
        toys.Bulk(), collate_fn=toys.noisy_collate, worker_init_fn=toys.reseed, **o
    ),
    "private generators": lambda **o: loader(toys.Private(), shuffle=True, **o),
    "stream": lambda **o: loader(toys.Stream(), **o),
    "torchdata": lambda **o: loader(kind=StatefulDataLoader, shuffle=True, **o),
}
IN_PROCESS = STOCK | {
    "list": lambda: [1, 2, 3],
    "sequence": lambda: collections.UserList("abc"),
    "iterable": toys.Stream,
    "wrapper": lambda: toys.Wrapper(loader(range(7), shuffle=True, generator=generator())),
    "subclass": lambda: loader(range(7), kind=toys.Doubling, shuffle=True),
    "own state": toys.KeptStream,
    "stream with state": lambda: loader(toys.KeptStream()),
    "stream with state, full last batch": lambda: loader(toys.KeptStream(), batch_size=1),
    "torchdata stream": lambda: loader(toys.KeptStream(), kind=StatefulDataLoader),
    "map with state": lambda: loader(toys.Counting(), shuffle=True),
    "torchdata map with state": lambda: loader(
        toys.Counting(), kind=StatefulDataLoader, shuffle=True
    ),
}
WITH_WORKERS = {
    f"{name}, persistent={persistent}": lambda make=make, p=persistent: make(
        workers=2, persistent=p
    )
    for name, make in STOCK.items()
    for persistent in (False, True)
}


@pytest.fixture(autouse=True)
def _quick_seeding(monkeypatch):
    """`torch.manual_seed`, here and in each worker, formats the stack for each kind of GPU."""
    monkeypatch.setattr(traceback, "format_stack", list)


def cases(table):
    return pytest.mark.parametrize("make", table.values(), ids=table)


def in_legs(make, epochs, legs):
    """Stop after each of these numbers of steps, and go on with new data."""
    steps, feed = [], fresh(make, epochs)
    for count in legs:
        with contextlib.closing(feed):
            steps += take(feed, count)
            saved = save(feed)
        feed = resumed(make, epochs, saved)
    with contextlib.closing(feed):
        return steps + take(feed)


@cases(IN_PROCESS)
def test_resumed_at_any_batch(make):
    expected = bare(make, 3)
    for count in range(len(expected) + 2):
        assert in_legs(make, 3, [count]) == expected, count
    assert in_legs(make, 3, [1, 0] * len(expected)) == expected


@cases(IN_PROCESS)
def test_saving_and_marking_change_nothing(make):
    expected, feed, steps = bare(make, 2), fresh(make, 2), []
    for _ in expected:
        save(feed)
        feed.mark()
        steps += take(feed, 1)
        feed.marked_state()
    assert steps == expected
    toys.seed(0)
    assert take(ResumableIterator(make(), 2)) == expected


@cases(IN_PROCESS)
def test_back_to_a_mark(make):
    if isinstance(getattr(make(), "dataset", None), toys.Counting):
        # It is replayed from its last state, and nobody can tell that its draws do not matter.
        warnings.filterwarnings("ignore", ".*draws from the global")
    expected = bare(make, 3)
    for count in range(len(expected) - 2):
        feed = fresh(make, 3)
        take(feed, count // 2)
        if count % 3 == 1:
            save(feed)
        take(feed, count - count // 2)
        feed.mark()
        take(feed, 2)
        marked = toys.plain(feed.marked_state())
        assert take(resumed(make, 3, marked)) == expected[count:], count
        assert take(load(feed, marked)) == expected[count:], count


@cases(IN_PROCESS)
@pytest.mark.parametrize("saw_the_end", [False, True])
def test_more_epochs_than_before(make, saw_the_end):
    expected, feed = bare(make, 3), fresh(make, 2)
    steps = take(feed, len(expected) * 2 // 3 + saw_the_end)
    assert steps + take(resumed(make, 3, save(feed))) == expected


@cases(WITH_WORKERS)
def test_resumed_with_workers(make):
    expected = bare(make, 3)
    length = len(expected) // 3
    # Before the second worker has delivered, at an epoch's last batch, and in a later epoch.
    assert in_legs(make, 3, [1, length - 1, 1]) == expected


@pytest.mark.parametrize("name", ["shuffled", "stream"])
@pytest.mark.parametrize("persistent", [False, True])
def test_marks_rollbacks_and_more_epochs_with_three_workers(name, persistent):
    def make():
        return STOCK[name](workers=3, persistent=persistent)

    expected = bare(make, 3)
    count = len(expected) // 3 + 2
    with contextlib.closing(fresh(make, 2)) as feed:
        assert take(feed, count) == expected[:count]
        feed.mark()
        first = take(feed)
        assert take(load(feed, feed.marked_state())) == first
        saved = save(feed)
    with contextlib.closing(resumed(make, 3, saved)) as feed:
        assert first + take(feed) == expected[count:]


@pytest.mark.parametrize("persistent", [False, True])
def test_torchdata_is_asked_for_its_workers_datasets(persistent):
    def make():
        return loader(toys.KeptStream(), 2, persistent, StatefulDataLoader, batch_size=3)

    expected = bare(make, 3)
    assert in_legs(make, 3, [1, 5, 1]) == expected
    with contextlib.closing(fresh(make, 1)) as feed:
        steps, saved = take(feed), save(feed)
    with contextlib.closing(resumed(make, 3, saved)) as feed:
        assert steps + take(feed) == expected


def test_workers_that_are_not_forked_from_this_process():
    def make(context=CONTEXT):  # as with "spawn", they inherit nothing and are sent pickles
        return loader(workers=2, persistent=True, shuffle=True, multiprocessing_context=context)

    with contextlib.closing(fresh(lambda: make(None), 2)) as feed:
        steps, saved = take(feed, 6), save(feed)
    with contextlib.closing(resumed(make, 2, saved)) as feed:
        assert steps + take(feed) == bare(lambda: make(None), 2)


def test_an_iterator_is_wound_forwards():
    def make():
        return iter(toys.Stream())

    assert in_legs(make, 1, [0, 2, 0, 3]) == bare(make, 1)
