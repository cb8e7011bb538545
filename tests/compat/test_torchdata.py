"""Needs the keys of a `StatefulDataLoader`'s state that the module reads and writes."""

import warnings

from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from stepwell._compat import torchdata
from tests.compat.test_dataloader import Three
from tests.session import processes


def read_to_the_end():
    warnings.simplefilter("ignore")  # torchdata calls functions that torch has deprecated
    loader = StatefulDataLoader(Three(), 2, num_workers=1)
    assert torchdata.is_stateful_loader(loader)
    ended = [torchdata.a_worker_has_ended(loader.state_dict()) for _ in loader]
    state = loader.state_dict()
    keys = set(state), set(state["_snapshot"])
    torchdata.begin_again(loader, state)
    assert keys == (set(state), set(state["_snapshot"]))
    return ended, state["_iterator_finished"], state["_snapshot"]["_snapshot_step"]


def test_the_end_of_a_stream_is_read_and_taken_back(tmp_path):
    assert not torchdata.is_stateful_loader(DataLoader([1]))
    assert processes.finished(read_to_the_end, result=tmp_path / "x") == ([False, True], False, 0)
