"""A sharded session loses a rank in the middle of a save."""

import os
import signal

import pytest
import torch.distributed as dist

from stepwell import storage
from stepwell.distributed._saving import writers
from stepwell.errors import ClusterError
from tests.checkpoint import runs
from tests.checkpoint.disks import Watched
from tests.distributed import ranks
from tests.distributed.sharded_runs import assert_same, train


class Killing(Watched):
    """Kills the process at an operation of the second save."""

    def __init__(self, folder, operation):
        self._folder, self._operation = folder, operation

    def perform(self, index, name, real, *args):
        if name == self._operation and runs.steps(self._folder) == [2]:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args)


def train_and_be_killed(folder, victim, operation):
    writers._GRACE_SECONDS = 0
    if dist.get_rank() == victim:
        with Killing(folder, operation):
            train(folder)
    with pytest.raises(ClusterError, match=f"[Rr]ank {victim}"):
        train(folder)


def train_in_each(folders):
    return [train(folder) for folder in folders]


def test_a_rank_killed_in_mid_save_changes_no_bit(tmp_path):
    kills = {tmp_path / "chief": (0, "rename"), tmp_path / "other": (1, "sync_file")}
    cases = [(folder, *kill) for folder, kill in kills.items()]
    found = ranks.side_by_side(2, train_and_be_killed, cases, scratch=tmp_path, timeout=8)
    for (folder, victim, _), outcomes in found.items():
        codes = [each.code for each in outcomes]
        assert codes == [-signal.SIGKILL * (rank == victim) for rank in range(2)]
        assert runs.steps(folder) == [2]
    by_rank = ranks.results(2, train_in_each, [tmp_path / "calm", *kills], scratch=tmp_path)
    for (_, calm), *resumed in by_rank:
        for first_step, state in resumed:
            assert first_step == 2
            assert_same(state, calm)
    for folder in kills:
        assert runs.steps(folder) == [2, 4, 6]
        assert not list(folder.glob(f"{storage.TEMPORARY}*"))
