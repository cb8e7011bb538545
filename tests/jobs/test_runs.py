"""A job gives the bits of the Python program that it stands for."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from sklearn import metrics
from torch.nn import functional

import stepwell as sw
from stepwell.jobs import _measures
from tests.helpers import assert_same_bits
from tests.jobs.projects import invoke, project, refusal, train, user_code, weights

USER = user_code()
FULL = """
epochs = 4
accumulate = 2
seed = 7
precision = "bfloat16"
model = {function = "model:build", arguments = {hidden = 6}}
loss = {function = "model:penalised", arguments = {weight = 0.01}}
data = {function = "model:points", batch_size = 8}
schedule = {name = "cosine", warmup_steps = 2, minimum = 1e-4}
checkpoints = {every_steps = 3, keep_best = "accuracy"}
hooks = [{name = "model:Chatty", word = "bye"}]

[optimizer]
name = "AdamW"
lr = 0.05
clip_norm = 1
ema_decay = 0.5
groups = [{match = "^1.weight", frozen = true}, {match = "bias", lr = 0.1, weight_decay = 0}]
masks = [{match = "^0.weight", function = "model:lower"}]

[evaluation]
every_epochs = 1
data = {arguments = {seed = 2, count = 21}}
metrics = ["accuracy", "auc", "model:margin"]
function = "model:count"
"""


def fitted(model, optimizer, data, loss=functional.cross_entropy, **options):
    with sw.Session(model=model, optimizer=optimizer, data=data, **options) as session:
        for x, y in session:
            session.minimize(loss(model(x), y))
    return dict(model.state_dict())


def test_every_section_at_once(tmp_path):
    def rate(lr):
        decay = sw.schedules.floor(sw.schedules.cosine_decay(lr, 8), 1e-4)
        return sw.schedules.warmup(decay, 2)

    torch.manual_seed(7)
    model = USER["build"](6)
    model[1].weight.requires_grad_(False)
    groups = [
        dict(params=[model[n].bias for n in (0, 1, 4)], lr=rate(0.1), weight_decay=0),
        dict(params=[model[0].weight, model[4].weight]),
    ]
    optimizer = sw.optim.AdamW(groups, rate(0.05), clip_norm=1, ema_decay=0.5)
    optimizer.set_mask(model[0].weight, torch.ones(6, 4).tril())
    options = dict(data=USER["loader"](), epochs=4, accumulate=2, precision="bfloat16")
    with sw.Session(model=model, optimizer=optimizer, **options) as session:
        for batch in session:
            with session.autocast():
                loss = USER["penalised"](model, batch, 0.01)
            session.minimize(loss)

    result, said = train(project(tmp_path, FULL), directory=tmp_path / "run")
    assert_same_bits(dict(sw.load_checkpoint(tmp_path / "run")), dict(model.state_dict()))
    assert "bye" in said
    x, y = USER["points"](21, 2).tensors
    with optimizer.averaged(), session.autocast(), torch.no_grad():
        output = model.eval()(x).float()
    found = result["metrics"]
    assert (result["step"], found["examples"]) == (10, 21)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(y, output.argmax(1)))
    assert found["margin"] == pytest.approx(USER["margin"](output, y).item(), abs=0.02)
    assert found["fit"] == pytest.approx(functional.cross_entropy(output, y).item())
    assert found["loss"] == pytest.approx(found["fit"] + found["penalty"])
    assert "eval/accuracy" in sw.load_checkpoint(sw.best_checkpoint(tmp_path / "run")).metrics


def test_a_stopped_job_resumes_with_the_same_bits(tmp_path):
    job = project(tmp_path, FULL)
    whole = train(job, directory=tmp_path / "a")[0], dict(sw.load_checkpoint(tmp_path / "a"))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for newer in sorted((tmp_path / "b").glob("step-*"))[1:]:
        shutil.rmtree(newer)
    for _ in range(2):  # the second time there is nothing left to do
        result, said = train(job, directory=tmp_path / "b")
        assert_same_bits((result, dict(sw.load_checkpoint(tmp_path / "b"))), whole)
        assert "differ" not in said


@pytest.mark.parametrize(
    "name", [n for n in sw.optim.__all__ if n[0].isupper() and n[:3] not in ("Exp", "Fus")]
)
def test_every_optimizer(name, tmp_path):
    torch.manual_seed(0)
    model = USER["build"]()
    params = sw.optim.muon_groups(model) if name == "Muon" else model.parameters()
    optimizer = getattr(sw.optim, name)(params, lr=0.001)
    expected = fitted(model, optimizer, USER["loader"](), max_steps=10)
    assert_same_bits(weights(project(tmp_path), f"optimizer={name.lower()}"), expected)


S = sw.schedules
SCHEDULES = {
    "{name: exponential, decay_rate: 0.5}": S.exponential_decay(0.001, 10, 0.5),
    "{name: natural_exp, decay_rate: 2, decay_steps: 3}": S.natural_exp_decay(0.001, 3, 2),
    "{name: inverse_time, decay_rate: 2, staircase: no}": S.inverse_time_decay(0.001, 10, 2),
    "{name: polynomial, power: 2}": S.polynomial_decay(0.001, 10, power=2),
    "{name: cosine_restarts, first_decay_steps: 3}": S.cosine_decay_restarts(0.001, 3),
    "linear_cosine": S.linear_cosine_decay(0.001, 10),
    "noisy_linear_cosine": S.noisy_linear_cosine_decay(0.001, 10),
    "{name: shifted_piecewise, decay_rate: 0.1}": S.shifted_piecewise(0.001, 10, 0.1),
    "{name: piecewise_constant, boundaries: 4, values: [1, 0.5]}": S.piecewise_constant(
        [4], [1, 0.5]
    ),
    "{warmup_steps: 4}": S.warmup(0.001, 4),
    "{name: join, boundaries: [4], schedules: [{lr: 0.1}, cosine]}": S.join(
        [0.1, S.cosine_decay(0.001, 6)], [4]
    ),
}


@pytest.mark.parametrize("optimizer", ["adam", "torch.optim:NAdam"])
@pytest.mark.parametrize("text", SCHEDULES)
def test_every_schedule(text, optimizer, tmp_path):
    overrides = [f"schedule={text}", f"optimizer={optimizer}", "summaries.every_steps=1"]
    train(project(tmp_path), *overrides)
    rates = [row.value for row in sw.summary.read_scalars(tmp_path) if row.tag == "learning_rate"]
    assert rates == torch.tensor([SCHEDULES[text](step) for step in range(10)]).tolist()


@pytest.mark.parametrize(
    "overrides",
    [
        ["data=model:loader", "data.batch_size=null"],
        ["loss=torch.nn:CrossEntropyLoss"],
        ["loss=torch.nn.functional:cross_entropy"],
        ["checkpoints.format=tensorflow", "checkpoints.every_steps=2", "summaries.enabled=false"],
    ],
)
def test_other_ways_to_say_the_same(overrides, tmp_path):
    job = project(tmp_path)
    assert train(job, *overrides, directory=tmp_path / "a")[0] == train(job)[0]


def test_records(tmp_path):
    with sw.data.TFRecordWriter(tmp_path / "train-0.tfrecord") as writer:
        for x, y in USER["points"]():
            writer.write({"x": x, "label": y, "unused": "text"})
    torch.manual_seed(0)
    model = USER["build"]()
    records = sw.data.TFRecordDataset(tmp_path / "train-*", batch_size=8, shuffle=True)

    class Pairs:
        def __iter__(self):
            return ((batch["x"], batch["label"]) for batch in records)

    expected = fitted(model, sw.optim.Adam(model.parameters()), Pairs(), max_steps=10)
    job = project(tmp_path)
    common = ["data.function=null", "data.files=train-*", "evaluation.data.files=train-*"]
    assert "name its target among: label, unused, x" in refusal(job, *common)
    assert "Did you mean 'label'?" in refusal(job, *common, "data.target=lable")
    features = "data.features={x: {dtype: float32, shape: 4}, label: int64}"
    for at, choice in enumerate(["data.inputs=x", "data.features=[x, label]", features]):
        found = weights(job, *common, "data.target=label", choice, directory=tmp_path / str(at))
        assert_same_bits(found, expected)


@pytest.mark.parametrize(("drop_last", "steps"), [(False, 6), (True, 4)])
def test_records_are_counted_for_a_schedule_over_epochs(drop_last, steps, tmp_path):
    with sw.data.TFRecordWriter(tmp_path / "train") as writer:
        for x, y in USER["points"](20):
            writer.write({"x": x, "y": y})
    job = project(tmp_path)
    common = ["data.function=null", "data.files=train", "data.target=y", "schedule=cosine"]
    common.append(f"data.drop_last={drop_last}")
    by_steps = weights(job, *common, f"steps={steps}", directory=tmp_path / "steps")
    assert_same_bits(weights(job, *common, "steps=null", "epochs=2"), by_steps)


def test_a_run_too_short_for_its_average_or_warm_up_says_so(tmp_path):
    short = ["optimizer.ema_decay=0.9", "schedule.warmup_steps=20", "evaluation.data={}"]
    said = train(project(tmp_path), *short)[1]
    assert "still 35% the initial" in said
    assert "within its warm-up of 20" in said
    said = train(project(tmp_path), *short, "steps=30")[1]
    assert "initial" not in said
    assert "warm-up" not in said


def test_a_warm_start_with_the_optimizer_adopts_the_run(tmp_path):
    job = project(tmp_path)
    train(job, "steps=4", directory=tmp_path / "first")
    options = ["warm_start.path=first", "warm_start.optimizer=true", "steps=6"]
    result, said = train(job, *options, directory=tmp_path / "branch")
    assert "(stepwell) at step 4" in said
    assert result["step"] == 6
    assert sw.load_variable(tmp_path / "branch", "1.num_batches_tracked") == 6


def test_a_warm_start(tmp_path):
    job = project(tmp_path)
    first = weights(job, directory=tmp_path / "first")
    assert_same_bits(weights(job, "warm_start=first", "steps=0", directory=tmp_path / "a"), first)
    wider = ["warm_start=first", "model.arguments.hidden=9"]
    assert "warm_start: Nothing was loaded" in refusal(job, *wider, directory=tmp_path / "b")
    assert "Loaded 2 of 9" in train(job, *wider, "warm_start.partial=true")[1]


def test_changed_settings_are_shown_and_take_effect(tmp_path):
    job = project(tmp_path)
    before = weights(job)
    said = train(job, "steps=12", "optimizer.lr=0", "seed=3")[1]
    for line in ["optimizer.lr: 0.001 -> 0.0", "steps: 10 -> 12", "seed: 0 -> 3 (no effect"]:
        assert line in said
    assert_same_bits(sw.load_variable(tmp_path / "runs/job", "0.weight"), before["0.weight"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer=sgd", 'optimizer.name: "Adam" -> "SGD" does not fit'),
        ("optimizer.convention=tensorflow", "optimizer.convention"),
        ("optimizer.groups=[{match: bias}]", "optimizer.groups.0.match"),
        ("model.arguments.hidden=9", "0.weight"),
    ],
)
def test_settings_that_cannot_fit_change_nothing(override, message, tmp_path):
    def files():
        return {each: each.read_bytes() for each in tmp_path.glob("runs/**/*") if each.is_file()}

    train(job := project(tmp_path))
    before = files()
    assert message in refusal(job, override, "steps=20")
    assert files() == before


def test_a_job_stored_with_settings_version_1_goes_on(tmp_path):
    """Never record this folder again: every later release must open it as it is."""
    shutil.copytree(Path(__file__).with_name("run-version-1"), tmp_path / "runs" / "job")
    result, said = train(project(tmp_path), "steps=11")
    assert "this run had:\n  steps: 10 -> 11\n" in said
    assert "Resuming" in said
    assert json.loads((tmp_path / "runs/job/result.json").read_text()) == result


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer.groups=[{match: head}]"], "'head' matches none of the names left: 0.weight"),
        (["optimizer.groups=[{match: ., frozen: true}]"], "no parameter left"),
        (["optimizer.groups=[{match: ., clip_norm: 1}]"], "groups.0.clip_norm: no such key"),
        (["data=model:loader"], "data.batch_size: this has no effect"),
        (["data.batch_size=null"], "batch_size is needed"),
        (["model=model:points"], "must return a torch.nn.Module"),
        (["model=modle:build"], "Did you mean 'model'?"),
        (["model=build"], "must be module:function"),
        (["loss=mse"], "output has shape (8, 2), but the target (8,)"),
        (["loss=model:penalised"], "loss.arguments.weight: this is required"),
        (
            [
                "data={function: 'model:stream', batch_size: null}",
                "steps=null",
                "epochs=1",
                "schedule=cosine",
            ],
            "Give steps",
        ),
        (["steps=null"], "give steps or epochs"),
        (["evaluation={data: {}, averaged: true}"], "needs optimizer.ema_decay"),
        (["optimizer=sgd", "optimizer.lr=1e38"], "in step 2"),
        (["hooks=[model:build]"], "Hook"),
        (["steps"], "key=value"),
    ],
)
def test_a_mistake_is_one_message(overrides, message, tmp_path):
    assert message in refusal(project(tmp_path), *overrides)


def test_an_error_in_the_users_code_keeps_its_traceback(tmp_path):
    job = project(tmp_path)
    assert isinstance(invoke(job, "data=model:broken").exception, FileNotFoundError)
    (tmp_path / "other.py").write_text("import not_installed")
    assert invoke(job, "data=other:points").exception.name == "not_installed"


def test_auc_with_ties():
    scores, labels = torch.randint(5, (200,)).float(), torch.randint(2, (200,))
    assert _measures.auc(scores[:, None], labels) == pytest.approx(
        metrics.roc_auc_score(labels, scores)
    )
