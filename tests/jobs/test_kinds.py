"""The shapes that people's data, models, losses and arguments really have."""

import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from torch.nn import functional

import stepwell as sw
from stepwell.cli import main
from tests.helpers import assert_same_bits
from tests.jobs.projects import project, refusal, train, weights

KINDS = """
from __future__ import annotations

import dataclasses
import enum

import torch
from torch import nn

from model import build, points

from .parts import WIDTH


def columns():
    return points().tensors


def arrays():
    return tuple(each.numpy() for each in columns())


def named():
    return dict(zip("xy", columns()))


def listed():
    return list(points())


def samples():
    yield from points()


def batches():
    return zip(*(each.split(8) for each in columns()))


def shuffled():
    return iter(torch.utils.data.DataLoader(points(), 8, shuffle=True))


def split():
    return points(), points(seed=2)


def split_columns():
    return columns(), columns()


def splits():
    return {"train": points(), "test": points(seed=2)}


def uneven():
    return columns()[0], columns()[1][:3]


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = build()

    def forward(self, x):
        return self.inner(x), x


class Centred(nn.Module):
    def __init__(self, learns=False):
        super().__init__()
        self.register_buffer("centre", torch.randn(2))
        self.scale = nn.Parameter(torch.ones(()), requires_grad=learns)

    def forward(self, output, target):
        if self.training:
            self.centre.lerp_(output.detach().mean(0), 0.5)
        return nn.functional.cross_entropy(self.scale * (output - self.centre), target)


LEARNING = Centred(learns=True)


def unreduced(output, target):
    return nn.functional.cross_entropy(output, target, reduction="none")


def nothing():
    return []


class Shift:
    def __init__(self):
        self.by = torch.randn(4)

    def __call__(self, batch):
        return batch[0] + self.by, batch[1]


class Act(enum.Enum):
    RELU = "relu"
    TANH = "tanh"


@dataclasses.dataclass(slots=True)
class Config:
    width: int = WIDTH
    act: Act = Act.RELU
    dtype: torch.dtype = torch.float32
    double: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.double = 2 * self.width


def configured(config: Config, extra=0):
    assert config.act is Act.TANH
    return build(config.double + extra)


class Same(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + 0 * self.unused


def tags():
    return torch.tensor([[1.0, 2, -1], [-1, 2, 1]]), torch.tensor([[1.0, 1, 0], [0, 1, 0]])


def padded():
    logits = torch.randn(3, 2, 4, generator=torch.Generator().manual_seed(0))
    return logits, torch.tensor([[1, 0, 1, 1], [0, 9, 9, 9], [9, 9, 9, 9]])


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(8, 1, sparse=True)

    def forward(self, ids):
        return self.bag(*ids)


def clicks(model, batch):
    return nn.functional.binary_cross_entropy_with_logits(model(batch["ids"])[:, 0], batch["y"])
"""
HELD_OUT = "evaluation.data={}"


@pytest.fixture
def job(tmp_path):
    path = project(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "parts.py").write_text("WIDTH = 3")
    (tmp_path / "mine" / "kinds.py").write_text(KINDS)
    return path


def evaluated(run):
    result = CliRunner().invoke(main, ["evaluate", str(run), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["metrics"]


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("columns", []),
        ("arrays", []),
        ("listed", []),
        ("samples", []),
        ("named", ["data.target=y"]),
        ("batches", ["data.batch_size=null", "data.shuffle=null"]),
    ],
)
def test_every_form_of_the_same_data_gives_the_same_run(job, tmp_path, name, more):
    common = ["data.shuffle=false", HELD_OUT, "evaluation.every_steps=4"]
    common += ["model.arguments.dropout=0"]  # a DataLoader draws a seed, and a generator does not
    expected = weights(job, *common, directory=tmp_path / "plain")
    assert_same_bits(weights(job, *common, f"data=mine.kinds:{name}", *more), expected)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data=mine.kinds:split", "returns 2 sets of data"),
        ("data=mine.kinds:splits", "returns 2 sets of data"),
        ("data=mine.kinds:split_columns", "returns 2 sets of data"),
        ("data=mine.kinds:uneven", "different lengths: [40, 3]"),
        ("data={function: 'mine.kinds:samples', workers: 2}", "all of a generator's samples"),
        ("model=mine.kinds:Pair", "the model's output is a tuple"),
        (
            "model={function: 'torch.nn:Linear', arguments: {in_features: 4, out_features: 1}}",
            "(8, 1)",
        ),
        ("loss={function: 'mine.kinds:Centred', arguments: {learns: true}}", "such as 'scale'"),
        ("evaluation={data: {}, metrics: ['model:margin', 'model:margin']}", "called 'margin'"),
        ("evaluation={data: {}, function: 'model:count', batches: 2}", "only a function"),
        ("model={function: 'mine.kinds:configured', arguments: {config: {width: x}}}", "whole"),
        ("loss=mine.kinds:LEARNING", "such as 'scale'"),
        ("loss=mine.kinds:unreduced", "got shape (8,)"),
        ("data=mine.kinds:nothing", "returns no samples"),
        ("optimizer=torch.optim:LBFGS", "needs a closure"),
        ("max_steps=3", "Did you mean 'steps'?"),
        ("scheduler=cosine", "Did you mean 'schedule'?"),
        ("lr=1", "Did you mean 'optimizer.lr'?"),
        ("batch_size=1", "Did you mean 'data.batch_size'?"),
        ("optimizer.warmup_steps=1", "Did you mean 'schedule.warmup_steps'?"),
        ("optimizer.scheduler=cosine", "Did you mean 'schedule', at the top level?"),
        ("model.hidden=3", "is written model.arguments.hidden"),
    ],
)
def test_a_mistake_leads_to_its_fix(job, override, words):
    assert words in refusal(job, override)


def test_a_rate_that_the_schedule_would_ignore(job):
    own = "schedule={name: piecewise_constant, boundaries: [3], values: [0.1, 0.01]}"
    assert "optimizer.lr: this has no effect" in train(job, own)[1]
    assert "groups.0.lr: this has no" in refusal(
        job, own, "optimizer.groups=[{match: bias, lr: 1}]"
    )


@pytest.mark.parametrize(
    "settings",
    [
        ["loss=mine.kinds:Centred"],
        ["loss=mine.kinds:Centred", "checkpoints.format=tensorflow"],
        ["data.transform=mine.kinds:Shift"],
        ["data=mine.kinds:shuffled", "data.batch_size=null"],
    ],
)
def test_objects_with_state_resume_and_evaluate_alike(job, tmp_path, settings):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    expected = train(job, *settings, HELD_OUT, directory=whole)[0]
    train(job, *settings, HELD_OUT, "steps=7", directory=cut)
    assert train(job, *settings, HELD_OUT, directory=cut)[0] == expected
    assert evaluated(cut) == expected["metrics"]


def test_arguments_as_a_dataclass_an_enum_and_a_whole_float(job, tmp_path):
    given = "model.arguments={config: {act: tanh}, extra: 1e1}"
    result, _ = train(job, "model=mine.kinds:configured", given, HELD_OUT)
    run = tmp_path / "runs" / "job"
    assert sw.load_checkpoint(run)["0.bias"].shape == (16,)
    assert evaluated(run) == result["metrics"]


SCORED = ["steps=0", "model=mine.kinds:Same", HELD_OUT, "evaluation.metrics=[accuracy]"]


def test_accuracy_of_several_labels_is_of_each(job):
    result, _ = train(job, *SCORED, "data=mine.kinds:tags", "loss=bce")
    assert result["metrics"]["accuracy"] == pytest.approx(5 / 6)


@pytest.mark.parametrize("size", [1, 3])
def test_padding_counts_for_nothing(job, size):
    given = ["data=mine.kinds:padded", "loss.arguments.ignore_index=9", f"data.batch_size={size}"]
    logits = torch.randn(3, 2, 4, generator=torch.Generator().manual_seed(0))
    kept, target = torch.cat([logits[0].T, logits[1].T[:1]]), torch.tensor([1, 0, 1, 1, 0])
    accuracy = (kept.argmax(1) == target).sum().item() / 5
    expected = {"accuracy": accuracy, "loss": functional.cross_entropy(kept, target).item()}
    assert train(job, *SCORED, *given)[0]["metrics"] == pytest.approx(expected)


def test_sparse_features_of_varying_length(job, tmp_path):
    with sw.data.TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        for row in range(7):
            writer.write({"ids": list(range(row + 1)), "y": float(row % 2)})
    features = "{ids: {dtype: int64, variable_length: true}, y: float32}"
    data = f"data={{function: null, files: a.tfrecord, batch_size: 3, features: {features}}}"
    given = [data, HELD_OUT, "model=mine.kinds:Bag", "optimizer={name: Ftrl, lr: 0.5}"]
    built_in, _ = train(job, *given, "loss=bce", "data.target=y", directory=tmp_path / "one")
    own, _ = train(job, *given, "loss=mine.kinds:clicks", directory=tmp_path / "two")
    assert own["metrics"] == pytest.approx(built_in["metrics"])


def test_the_state_dtype_is_given_by_name(tmp_path):
    job = project(tmp_path)
    for steps, name in [(2, "bfloat16"), (4, "float32")]:  # a run may change it
        train(job, f"steps={steps}", f"optimizer.state_dtype={name}")
        saved = load_file(Path(sw.latest_checkpoint(tmp_path / "runs/job"), "state.safetensors"))
        dtypes = {value.dtype for key, value in saved.items() if "exp_avg" in key}
        assert dtypes == {getattr(torch, name)}
    said = refusal(job, "optimizer.state_dtype=float16")
    assert (
        "optimizer.state_dtype: must be one of 'int8', 'bfloat16', 'float32', got 'float16'" in said
    )
