"""A user's folder, with a model.py and a job file."""

import json

from click.testing import CliRunner

import stepwell as sw
from stepwell.cli import main

CODE = """
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwell as sw


def build(hidden: int = 8, dropout=0.1):
    layers = [nn.Linear(4, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(hidden, 2))


def in_bfloat16():
    return nn.Sequential(*map(nn.Linear, [4, 512, 512, 512], [512, 512, 512, 2])).bfloat16()


def points(count=40, seed=1, shift: Path | None = None):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x + (float(shift.read_text()) if shift else 0), (x.sum(1) > 0).long())


def stream():
    yield from loader()


def loader():
    return DataLoader(points(), 8, shuffle=True)


def penalised(model, batch, weight: float):
    fit = nn.functional.cross_entropy(model(batch[0]), batch[1])
    return {"fit": fit, "penalty": weight * model[0].weight.abs().sum()}


def margin(output, target):
    return (output[:, 1] - output[:, 0]).mul(2 * target - 1).mean()


def count(model, batches):
    return {"examples": sum(len(y) for _, y in batches)}


def lower(name, parameter):
    return torch.ones_like(parameter).tril()


def broken():
    return open("no such file")


class Chatty(sw.Hook):
    def __init__(self, word: str):
        self.word = word

    def end(self, session):
        print(self.word)
"""

JOB = """
steps = 10
model = "model:build"
loss = "cross_entropy"

[data]
function = "model:points"
batch_size = 8

[optimizer]
name = "adam"
lr = 0.001
"""


def project(folder, job=JOB, name="job.toml"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(CODE)
    (folder / name).write_bytes(job if isinstance(job, bytes) else job.encode())
    return folder / name


def invoke(job, *overrides, directory=None):
    words = ["train", str(job), "--json", *(f"--set={each}" for each in overrides)]
    return CliRunner().invoke(main, words + ["--dir", str(directory)] * bool(directory))


def train(job, *overrides, directory=None):
    result = invoke(job, *overrides, directory=directory)
    assert result.exit_code == 0, (result.output, result.exception)
    return json.loads(result.stdout), result.stderr


def weights(job, *overrides, directory=None):
    train(job, *overrides, directory=directory)
    return dict(sw.load_checkpoint(directory or job.parent / "runs" / job.stem))


def refusal(job, *overrides, directory=None):
    result = invoke(job, *overrides, directory=directory)
    assert (result.exit_code, type(result.exception)) == (1, SystemExit), result.exception
    assert result.stdout == ""
    return result.stderr


def user_code():
    exec(CODE, names := {})
    return names
