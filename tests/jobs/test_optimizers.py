"""A job's [optimizer] and [schedule] give what the same calls give in a script."""

import json

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

import stepwell as sw
from stepwell.checkpoint._checkpoint_reader import CheckpointReader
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


def saved_optimizer(directory):
    reader = CheckpointReader(directory / "step-00000010")
    (saved,) = reader.decode(reader.tree())["optimizers"].values()
    return saved


def test_muon_takes_the_hidden_matrices_of_each_group(tmp_path):
    groups = "[{match: bias, weight_decay: 0, betas: [0.8, 0.9]}]"
    overrides = ["optimizer.name=Muon", "optimizer.ns_dtype=float32", f"optimizer.groups={groups}"]
    train(job := project(tmp_path), *overrides, directory=tmp_path / "run")
    found = saved_optimizer(tmp_path / "run")["param_groups"]
    assert [(group["name"], group["use_muon"]) for group in found] == [
        ("group 0, adamw", False),
        ("group 1, muon", True),
        ("group 1, adamw", False),
    ]
    assert (found[1]["param_names"], tuple(found[0]["betas"])) == (["0.weight"], (0.8, 0.9))
    forced = "optimizer.groups=[{match: bias, use_muon: true}]"
    assert "'0.bias' has shape" in refusal(job, overrides[0], forced)


@pytest.mark.parametrize(
    ("overrides", "slot"),
    [
        (["optimizer.name=Adafactor", "optimizer.eps=[null, 1e-2]"], "row_var"),
        (["optimizer.name=Adagrad", "optimizer.row_wise=true"], "sum"),
    ],
)
def test_a_job_can_keep_one_value_for_each_row(tmp_path, overrides, slot):
    train(project(tmp_path), *overrides, directory=tmp_path / "run")
    assert saved_optimizer(tmp_path / "run")["state"][0][slot].shape[1] == 1


LEAN = [
    "optimizer.state_dtype=int8",
    "optimizer.master_bits=24",
    "optimizer.step_in_backward=true",
    "model.function=model:in_bfloat16",
    "precision=bfloat16",
]


def test_a_lean_job_shows_its_bytes_and_exports_all_its_bits(tmp_path):
    job = project(tmp_path)
    words = ["check", str(job), *(f"--set={each}" for each in LEAN)]
    found = json.loads(CliRunner().invoke(main, [*words, "--json"]).stdout)
    weights = found["parameters"]
    assert found["no_gradient"] == []
    assert found["bytes"]["weights"] == 2 * weights
    assert found["bytes"]["gradients"] < 1.1 * weights
    assert 3 * weights < found["bytes"]["state"] < 3.2 * weights
    assert "weights 1.1 MB, gradients 5" in CliRunner().invoke(main, words).stdout

    train(job, *LEAN, directory=tmp_path / "run")
    target = tmp_path / "full.safetensors"
    words = ["export", str(tmp_path / "run"), str(target), "--full-precision"]
    assert CliRunner().invoke(main, words).exit_code == 0
    full, rounded = load_file(target)["1.weight"], sw.load_variable(tmp_path / "run", "1.weight")
    assert full.dtype == torch.float32
    assert (full != rounded).float().mean() > 0.9
    torch.testing.assert_close(full, rounded.float(), rtol=2**-8, atol=0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.clip_norm=1", "optimizer.step_in_backward: step_in_backward() cannot work"),
        ("accumulate=2", "cannot work with accumulate=2"),
        ("optimizer.master_bits=16", "optimizer.master_bits: master_bits must be 24, 32 or None"),
    ],
)
def test_a_lean_job_refuses_what_cannot_work(tmp_path, override, message):
    assert message in refusal(project(tmp_path), *LEAN, override)
