import json
import re

import pytest
import torch

import stepwell as sw
from examples.gpt import __main__ as script
from examples.gpt import text
from tests.examples import fake_fortunes
from tests.helpers import ROOT, assert_same_bits
from tests.jobs.projects import train


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fake_fortunes.write(tmp_path_factory.mktemp("gpt") / "texts", ["art", "law"], 300)


@pytest.mark.parametrize("flags", [[], ["--lean"]])
def test_the_script_learns_and_resumes_with_the_same_bits(folder, flags, tmp_path, capsys):
    torch.set_num_threads(1)
    args = [str(folder), *flags, "--width", "16", "--steps", "12", "--lr", "0.05", "--dir"]
    script.main([*args, str(tmp_path / "whole")])
    assert float(re.search(r"loss: ([\d.]+) nats", capsys.readouterr().out)[1]) < 3.5

    class Pause(sw.Hook):
        def after_step(self, session):
            if session.step == 5:
                session.request_stop()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sw.hooks, "Evaluation", lambda *_, **__: Pause())
        script.main([*args, str(tmp_path / "parts")])
    assert str(sw.latest_checkpoint(tmp_path / "parts")).endswith("05")
    script.main([*args, str(tmp_path / "parts")])
    assert_same_bits(*(dict(sw.load_checkpoint(tmp_path / run)) for run in ("whole", "parts")))


def test_pieces_predict_every_byte_once_and_splits_share_no_text(folder):
    def texts(split):
        _, targets = text.pieces(str(folder), split, context=16).tensors
        return bytes(targets[targets >= 0].tolist()).splitlines()

    splits = [texts(split) for split in ("train", "validation", "test")]
    written = b"".join(path.read_bytes() for path in folder.iterdir()).split(b"\n%\n")[:-1]
    assert sorted(each for split in splits for each in split) == sorted(written)
    assert not set(splits[0]) & {*splits[1], *splits[2]}


def test_a_folder_without_text_gets_a_message(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        script.main([str(tmp_path / "absent")])
    assert "too little text" in capsys.readouterr().err


def test_the_job_trains_what_the_script_does(folder, tmp_path, capsys):
    torch.set_num_threads(1)
    script.main([str(folder), "--width", "16", "--steps", "5", "--dir", str(tmp_path / "script")])
    printed = float(re.search(r"loss: ([\d.]+) nats", capsys.readouterr().out)[1])
    overrides = [f"data.arguments.folder={folder}", "model.arguments.width=16", "steps=5"]
    train(ROOT / "examples/gpt/job.toml", *overrides, directory=tmp_path / "job")
    assert_same_bits(*(dict(sw.load_checkpoint(tmp_path / run)) for run in ("script", "job")))
    result = json.loads((tmp_path / "job/result.json").read_text())
    assert result["metrics"]["loss"] == pytest.approx(printed, abs=1e-4)
