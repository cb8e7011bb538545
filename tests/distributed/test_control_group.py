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
