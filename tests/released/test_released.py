import contextlib
import json
import tarfile
import warnings

import numpy as np
import pytest
import torch.distributed as dist

from tests.distributed import ranks
from tests.released import PICKLES, RUNS, objects, programs


def unpacked(archive, folder):
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return unpacked(RUNS, tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def pickles(tmp_path_factory):
    return unpacked(PICKLES, tmp_path_factory.mktemp("pickles"))


def endings(program, runs, rank=0):
    """What the stored run ends with now, and what it ended with under the release."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .* was .* saved, and is now")  # another machine
        warnings.filterwarnings("ignore", "This (process|DataLoader) ")  # forks, and few cores
        ending = program(runs / program.__name__)
    return ending, json.loads((runs / f"{program.__name__}-{rank}.json").read_text())


@pytest.mark.parametrize("program", programs.ALONE)
def test_a_paused_run_ends_with_the_released_bits(program, runs):
    actual, expected = endings(program, runs)
    assert actual == expected


def on_each_rank(runs):
    return [endings(program, runs, dist.get_rank()) for program in programs.ON_TWO_RANKS]


def test_paused_runs_of_two_ranks_end_with_the_released_bits(runs, tmp_path):
    for of_rank in ranks.results(2, on_each_rank, runs, scratch=tmp_path):
        for program, (actual, expected) in zip(programs.ON_TWO_RANKS, of_rank, strict=True):
            assert actual == expected, program.__name__


def roughly(value):
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [roughly(item) for item in value]
    return pytest.approx(value, rel=1e-5, abs=1e-6) if isinstance(value, float) else value


@pytest.mark.parametrize("name", objects.CASES)
def test_a_pickled_object_loads_and_goes_on(name, pickles):
    if np.__version__ < "2" and b"numpy.random" in (pickles / f"{name}.pickle").read_bytes():
        pytest.skip("NumPy 1 cannot load the generators that NumPy 2 has pickled")
    with contextlib.chdir(pickles), open(f"{name}.pickle", "rb") as file:
        actual = objects.outcome(name, objects.Unpickler(file).load())
    expected = json.loads((pickles / f"{name}.json").read_text())
    assert actual == (expected if objects.CASES[name].exact else roughly(expected))
