import threading
import time

import pytest

from stepwell.distributed._control_group import control_group
from stepwell.errors import ClusterError
from tests.distributed import ranks


def rounds():
    us = control_group()
    sums, notes = us.start("sums", [us.rank, 0.5], "hello" if us.rank == 1 else None)()
    gathered = us.gather("names", {"rank": us.rank})
    with pytest.raises(ClusterError, match="waiting for a save, but another rank is elsewhere"):
        us.start("a save", mark=us.rank == 2)()
    return sums, notes, gathered


def test_rounds_add_numbers_pass_notes_and_notice_ranks_that_are_out_of_step(tmp_path):
    expected = [3, 1.5], {1: "hello"}, [{"rank": 0}, {"rank": 1}, {"rank": 2}]
    assert ranks.results(3, rounds, scratch=tmp_path) == [expected] * 3


class SlowStore:
    """As on a busy machine: `append` returns before the store has the value."""

    def __init__(self, store, *, append=0, get=0):
        self._store, self._append, self._get = store, append, get
        self.delete_key = store.delete_key

    def append(self, *args):
        threading.Timer(self._append, self._store.append, args).start()

    def get(self, key):
        time.sleep(self._get)
        return self._store.get(key)


def slow_notes():
    us = control_group()
    store = us.store
    us.store = SlowStore(store, append=0.3 * us.is_chief)
    late = us.gather("a late note", us.rank)

    # Two sessions have rounds open together, and finish them in another order.
    us.store = SlowStore(store, get=0.3 * us.rank)
    first, second = (us.start(name, note=name) for name in ("first", "second"))
    overlapping = [second().notes, first().notes]
    us.start("no notes")()
    return late, overlapping, us.is_chief and any(store.check([f"notes/{n}"]) for n in range(3))


def test_every_rank_reads_every_note_before_it_is_deleted(tmp_path):
    expected = [0, 1], [{0: "second", 1: "second"}, {0: "first", 1: "first"}], False
    assert ranks.results(2, slow_notes, scratch=tmp_path, timeout=20) == [expected] * 2
