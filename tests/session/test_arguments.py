"""Paths as users type them, and torch's less usual optimizers, schedulers and layers."""

import math
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import stepwell as sw
from stepwell.errors import CheckpointError
from tests.helpers import assert_same_bits
from tests.session.toys import train


@pytest.mark.parametrize("url", ["nowhere://bucket/run", Path("nowhere://bucket/run")])
@pytest.mark.parametrize(
    "call",
    [
        sw.Session,
        sw.latest_checkpoint,
        sw.list_variables,
        sw.summary.EventWriter,
        sw.summary.read_scalars,
        lambda url: sw.hooks.WaitForStep(1, url),
        lambda url: sw.hooks.Profiler(directory=url),
        lambda url: sw.porting.save(url, nn.Linear(1, 1)),
    ],
)
def test_a_url_is_not_taken_for_a_local_folder(call, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(
        ValueError, match="nowhere://bucket/run begins with 'nowhere', which fsspec"
    ):
        call(url)
    assert not os.listdir()


def test_what_is_no_folder(tmp_path):
    with pytest.raises(ValueError, match="directory must be a path, got an empty string"):
        sw.Session("")
    with pytest.raises(TypeError, match="directory must be a path, got Linear"):
        sw.Session(nn.Linear(1, 1))
    torch.save({}, tmp_path / "weights")
    with pytest.raises(CheckpointError, match=r"load it with torch\.load"):
        sw.list_variables(tmp_path / "weights")


def test_a_link_to_the_folder(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with pytest.raises(OSError, match="A link that leads nowhere"):
        train(tmp_path / "link")
    train(tmp_path / "run", data=[1], max_steps=1)
    train(tmp_path / "link", data=[10], max_steps=2)
    assert sw.load_variable(tmp_path / "run", "weight") == -11


def fit(folder, steps, schedule=None, values=(1, 2, 3), make=torch.optim.Adam, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d(), nn.Linear(2, 1))
    optimizer = make(model.parameters(), 0.1)
    state = {"schedule": schedule(optimizer)} if schedule else {}
    data = [torch.tensor([[1.0], [value], [0]]) for value in values]
    options |= dict(data=data, max_steps=steps, state=state, progress=False, summaries=False)
    with sw.Session(folder, model=model, optimizer=optimizer, **options) as session:
        for batch in session:
            session.minimize(model(batch).square().mean())
            if session.epoch_ended and schedule:
                is_plateau = isinstance(state["schedule"], lr_scheduler.ReduceLROnPlateau)
                state["schedule"].step(*[session.step] * is_plateau)
    return dict(model.state_dict())


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    ],
)
def test_a_scheduler_that_is_stepped_each_epoch_resumes(schedule, tmp_path):
    for steps in (2, 4):
        fit(tmp_path, steps, schedule, accumulate=2)
    assert_same_bits(fit(tmp_path, 8, schedule, accumulate=2), fit(None, 8, schedule, accumulate=2))


@pytest.mark.parametrize("steps", [0, 2])
def test_lazy_layers_resume_with_our_optimizers(steps, tmp_path):
    def make(params, lr):
        return sw.optim.Adam(params, lr, ema_decay=0.9)

    fit(tmp_path, steps, make=make)
    assert_same_bits(fit(tmp_path, 4, make=make), fit(None, 4, make=make))


def test_lazy_layers_can_be_rolled_back(tmp_path):
    state = fit(tmp_path, 3, values=[1, 2, math.nan, 3], on_nonfinite="rollback")
    assert_same_bits(state, fit(None, 3))


def test_minimize_says_what_to_do_about_a_closure():
    with pytest.raises(TypeError, match=r"Call optimizer\.step\(closure\)"):
        train(data=[1], make=torch.optim.LBFGS)
