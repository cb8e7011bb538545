"""What resuming costs, what it does after a fault, and what it says where it is not exact."""

import contextlib
import multiprocessing
import os
import random
import signal
import time

import pytest
import torch
from torch.utils.data import DataLoader, Sampler
from torch.utils.data._utils.pin_memory import pin_memory

from stepwell.data._iterator import END, ResumableIterator
from stepwell.data._workers import Report
from tests.data import toys
from tests.data.toys import bare, fresh, load, loader, resumed, save, take


class NotBefore(toys.Noisy):
    first = 0

    def __getitem__(self, index):
        assert index >= self.first, "a skipped sample was loaded"
        return index


@pytest.mark.parametrize("workers", [None, 0, 3])
def test_resuming_at_batch_40_000_loads_no_skipped_sample(workers):
    dataset = NotBefore(100_000)
    data = dataset if workers is None else loader(dataset, workers)
    with contextlib.closing(ResumableIterator(data, 1, resumable=True)) as feed:
        feed.next()
        feed.load_state_dict(feed.state_dict() | {"position": 40_000})
        dataset.first = 40_000 if workers is None else 80_000
        assert feed.next() == (40_000 if workers is None else [80_000, 80_001])


def test_a_dataset_with_state_is_not_replayed():
    feed = fresh(lambda: loader(toys.KeptStream()), 1)
    take(feed, 2)
    dataset = toys.KeptStream()
    assert resumed(lambda: loader(dataset), 1, save(feed)).next() == [(0, 5), (0, 6)]
    assert dataset.loaded == 2


@pytest.mark.parametrize("count", [3, 4])
def test_a_finished_run_reads_nothing(count):
    class Unreadable(toys.Wrapper):
        def __len__(self):
            return 3

    feed = ResumableIterator(Unreadable("abc"), 1, resumable=True)
    take(feed, count)
    again = resumed(lambda: Unreadable(None), 1, save(feed))
    assert (again.next(), again.finished_epochs) == (END, 1)


def test_saving_after_loading_gives_the_same_state():
    def make():
        return loader(workers=2, persistent=True, shuffle=True, generator=toys.generator())

    with contextlib.closing(fresh(make, 2)) as feed:
        take(feed, 7)
        saved = save(feed)
    assert save(resumed(make, 2, saved)) == saved


def test_the_loader_is_left_as_it_was():
    data = loader(workers=2, persistent=True, shuffle=True, worker_init_fn=toys.reseed)
    parts = data, data.dataset, data.sampler, data.batch_sampler
    before = [dict(vars(part)) for part in parts]
    with contextlib.closing(ResumableIterator(data, 2, resumable=True)) as feed:
        take(feed, 7)
        take(load(feed, save(feed)))
    assert [vars(part) for part in parts] == before


def test_workers_that_draw_nothing_send_no_state():
    with contextlib.closing(fresh(lambda: loader(range(10), 2), 1)) as feed:
        take(feed, 3)
        assert feed.state_dict()["memo"]["workers"] == [{}, {}]


def test_pinning_reaches_the_batch():
    class Batch:
        def pin_memory(self):
            return "pinned"

    state = {"python": (b"words", None)}
    assert pin_memory(Report(1, state, (Batch(),))) == Report(1, state, ("pinned",))
    if not torch.accelerator.is_available():
        with pytest.warns(UserWarning, match="pin_memory"):
            assert len(take(fresh(lambda: loader(workers=1, pin_memory=True), 1))) == 5


def test_a_length_that_draws_changes_nothing():
    class Counted(toys.Eager):
        def __len__(self):
            return len(list(iter(self)))

    def make():
        return loader(sampler=Counted())

    assert take(fresh(make, 2)) == bare(make, 2)


def kill_workers(how, count):
    """Without torch's SIGCHLD handler, which would raise here."""
    pids = [child.pid for child in multiprocessing.active_children() if child.daemon]
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        for pid in pids[:count]:
            os.kill(pid, how)
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    finally:
        signal.signal(signal.SIGCHLD, handler)


class Fatal(toys.Noisy):
    """Kills the first worker at one of its loads."""

    def __init__(self, at):
        super().__init__()
        self.left = multiprocessing.Value("i", at, lock=False)

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info().id == 0:
            self.left.value -= 1
            if self.left.value == 0:
                time.sleep(0.05)  # so that earlier batches are sent whole
                os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("at", [1, 7, 9])  # in the first batch, a later epoch's first, its third
def test_restart_after_a_worker_dies(persistent, at):
    def make(at):
        return loader(Fatal(at), 2, persistent, shuffle=True)

    expected, steps, failures = bare(lambda: make(-1), 2), [], 0
    with contextlib.closing(fresh(lambda: make(at), 2)) as feed:
        while len(steps) < len(expected):
            feed.mark()
            before = save(feed)
            try:
                steps += take(feed, 1)
            except RuntimeError:
                failures += 1
                assert toys.plain(feed.marked_state()) == before
                feed.restart()
    assert (steps, failures) == (expected, 1)


@pytest.mark.parametrize("resumable", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dead", [0, 1, 2])
def test_close_ends_workers(resumable, persistent, dead):
    feed = ResumableIterator(loader(workers=2, persistent=persistent), None, resumable=resumable)
    take(feed, 2)
    assert len(multiprocessing.active_children()) == 2
    kill_workers(signal.SIGKILL, dead)
    feed.close()
    feed.close()
    assert multiprocessing.active_children() == []


def says(reason):
    @contextlib.contextmanager
    def once():
        with pytest.warns(UserWarning, match=reason) as caught:
            yield
        assert len([each for each in caught if "use of fork()" not in str(each.message)]) == 1

    return once()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: loader(workers=2, in_order=False), "in_order=False"),
        (lambda: toys.Wrapper([random.SystemRandom()]), r"data\.inner\.0 is a random.SystemRandom"),
        (lambda: loader(toys.Counting(), 2), "copies in the workers"),
    ],
)
def test_said_at_the_start(make, reason):
    with says(reason):
        feed = fresh(make, 1)
    ResumableIterator(make(), 1)
    with contextlib.closing(feed):
        take(feed, 1)
        take(load(feed, save(feed)))
    assert feed.finished_epochs == 1


class Lazy(Sampler):
    def __iter__(self):
        return (random.randrange(10) for _ in range(20))


class SelfCounting(Sampler):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(range(self.epoch, self.epoch + 4))


@pytest.mark.parametrize(
    ("make", "count", "total", "reason"),
    [
        (lambda: loader(workers=2, sampler=Lazy()), 3, 20, "global python generator"),
        (lambda: loader(sampler=SelfCounting()), 3, 4, "another order"),
        (lambda: toys.Wrapper(loader(None, 1, True)), 7, 10, "persistent workers"),
    ],
)
def test_said_on_resuming(make, count, total, reason):
    with contextlib.closing(fresh(make, 2)) as feed:
        take(feed, count)
        saved = save(feed)
    with contextlib.closing(resumed(make, 2, saved)) as feed, says(reason):
        assert len(take(load(feed, saved), 1) + take(load(feed, saved))) == 1 + total - count


@pytest.mark.parametrize(
    ("changed", "reason", "rest"),
    [
        (lambda: loader(range(10), 2), "worker count was 0 and is now 2", [[4, 5], [6, 7], [8, 9]]),
        (lambda: loader(range(10), batch_size=4), "batch size was 2", [[4, 5, 6, 7], [8, 9]]),
        (lambda: loader(range(6)), "samples was 10 and is now 6", [[4, 5]]),
        (lambda: loader(range(2)), "samples was 10 and is now 2", []),
        (lambda: loader(range(10), sampler=range(6)), "had 5 batches", [[4, 5]]),
        (lambda: list(range(10)), "kind of data was a map-style", list(range(2, 10))),
    ],
)
def test_changed_data(changed, reason, rest):
    feed = fresh(lambda: loader(range(10)), 1)
    take(feed, 2)
    with says(reason), contextlib.closing(resumed(changed, 1, save(feed))) as feed:
        assert [batch for batch, _ in take(feed)] == rest


def test_an_iterator_cannot_go_back():
    feed = ResumableIterator(iter("abcd"), None, resumable=True)
    feed.next()
    saved = save(feed)
    feed.next()
    with says("cannot go back"):
        assert load(feed, saved).next() == "c"


def test_a_subclass_that_only_configures_is_not_replayed():
    class Configured(DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset, batch_size=None)

    dataset = NotBefore()
    feed = ResumableIterator(Configured(dataset), 1, resumable=True)
    take(feed, 4)
    dataset.first = 4
    assert load(feed, save(feed)).next() == 4
