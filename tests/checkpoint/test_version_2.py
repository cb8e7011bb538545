"""A checkpoint that four ranks wrote, on a mesh of 2 by 2. It is never to be recorded again."""

import shutil
from pathlib import Path

import google_crc32c
import pytest
import torch

import stepwell as sw
from stepwell.checkpoint._checkpoint_reader import CheckpointReader
from stepwell.errors import CheckpointError
from tests.checkpoint.runs import described, edited_manifest, flip, load

RECORDED = Path(__file__).parent / "version-2"
WEIGHTS = {
    "rows": torch.arange(6.0).view(3, 2),  # split unevenly, and replicated
    "tied": torch.arange(6.0).view(3, 2),
    "tiles": torch.arange(15, dtype=torch.bfloat16).view(3, 5),  # split in both dimensions
    "single": torch.tensor([7]),  # with empty shards
    "whole": torch.tensor([1.5, 2.5]),
}


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RECORDED, tmp_path / "run")


def test_it_opens(run):
    saved = load(run)
    assert (saved.step, saved.ranks, saved.metrics) == (7, 4, {"loss": 0.25})
    expected = {"models": {"model": WEIGHTS}, "state": {"own": torch.tensor([0])}}
    assert described(saved.state) == described(expected)
    assert saved.state["models"]["model"]["tied"] is saved.state["models"]["model"]["rows"]
    assert described(dict(sw.load_checkpoint(run))) == described(WEIGHTS)
    folder = CheckpointReader(saved.path)
    assert described(folder.decode(folder.tree("state-3"))) == described(
        {"state": {"own": torch.tensor([3])}}
    )


def test_a_changed_shard_is_found_when_it_is_read(run):
    flip(run / "step-00000007" / "shards-3.safetensors")
    checkpoint = sw.load_checkpoint(run / "step-00000007")
    assert torch.equal(checkpoint["rows"], WEIGHTS["rows"])
    with pytest.raises(CheckpointError, match=r"shards-3\.safetensors does not match"):
        checkpoint["tiles"]


def test_shards_that_leave_a_gap_are_refused(run):
    with edited_manifest(run / "step-00000007") as fields:
        text = b'{"models/model/rows":[[0,[0,0],[2,2]]]}'
        (run / "step-00000007" / "shards.json").write_bytes(text)
        fields["files"]["shards.json"]["parts"] = [[len(text), google_crc32c.value(text)]]
    with pytest.raises(CheckpointError, match="do not cover it"):
        sw.load_variable(run, "rows")
