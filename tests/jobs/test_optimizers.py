"""A job's [optimizer] and [schedule] give what the same calls give in a script."""

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

import stepwell as sw
from stepwell.cli import main
from tests.helpers import assert_same_bits
from tests.jobs.projects import project, refusal, train

AVERAGED = ["optimizer.ema_decay=0.9", "optimizer.average_buffers=true"]


def exported(job, directory, *overrides):
    train(job, *overrides, directory=directory)
    target = directory / "weights.safetensors"
    words = ["export", str(directory), str(target), "--averaged", "--force"]
    assert CliRunner().invoke(main, words).exit_code == 0
    return load_file(target)


def test_averaged_buffers_resume_and_are_exported(tmp_path):
    job = project(tmp_path)
    whole = exported(job, tmp_path / "whole", *AVERAGED)
    train(job, *AVERAGED, "steps=4", directory=tmp_path / "parts")
    assert_same_bits(exported(job, tmp_path / "parts", *AVERAGED), whole)
    live = dict(sw.load_checkpoint(tmp_path / "whole"))
    assert not torch.equal(whole["1.running_mean"], live["1.running_mean"])
    assert "this needs optimizer.ema_decay" in refusal(job, AVERAGED[1])


@pytest.mark.parametrize("warmup", [0, 2])
def test_warmup_stable_decay_spans_the_run(tmp_path, warmup):
    overrides = ["schedule.name=warmup_stable_decay", f"schedule.warmup_steps={warmup}"]
    train(project(tmp_path), *overrides, "summaries.every_steps=1", directory=tmp_path / "run")
    rate = sw.schedules.warmup_stable_decay(1e-3, 10)
    if warmup:
        rest = sw.schedules.warmup_stable_decay(1e-3, 8, warmup_fraction=0)
        rate = sw.schedules.warmup(rest, 2)
    found = [s for s in sw.summary.read_scalars(tmp_path / "run") if s.tag == "learning_rate"]
    assert [each.value for each in found] == pytest.approx([rate(step) for step in range(10)])
