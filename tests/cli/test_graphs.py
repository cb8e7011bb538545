"""TensorFlow 1 runs in `inspect`, and as a job's model."""

import re
import shutil

import pytest
import safetensors.torch
import torch

import stepwell as sw
from stepwell.formats.protos.graph import MetaGraphDef
from tests.cli.commands import printed, refusal, stepwell
from tests.graph.recorded_graphs import node
from tests.graph.recorded_models import answer, estimator, saved_model
from tests.public_files import expected, public
from tests.v1.old_runs import old_run

LOSS = "sparse_softmax_cross_entropy_loss/value"
JOB = """
steps = 34
data = "old_data:batches"

[model]
graph = "old"
inputs = ["images", "labels"]
constants = { training = true }
evaluation_constants = { training = false }
output = "dense/BiasAdd"

[evaluation]
metrics = ["accuracy"]
data.arguments.count = 1
"""
CODE = """
import torch

from tests.oracle.graph_training_inputs import batch


def batches(count=30, named=False):
    made = [batch(100 + number) for number in range(count)]
    pairs = [(torch.tensor(each["images"]), torch.tensor(each["labels"])) for each in made]
    return [{"image": x, "label": y} for x, y in pairs] if named else pairs
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "old_data.py").write_text(CODE)
    (tmp_path / "job.toml").write_text(JOB)
    old_run("cnn", tmp_path / "old")
    return tmp_path / "job.toml"


def sets(*settings):
    return [f"--set={each}" for each in settings]


def weights(job, name, *settings):
    result = printed("train", job, "--dir", job.parent / name, *sets(*settings))
    return result, dict(sw.load_checkpoint(job.parent / name))


def test_inspect_shows_the_graph(job):
    graph = printed("inspect", job.parent / "old")["graph"]
    assert graph["inputs"]["images"] == dict(dtype="float32", shape=[None, 6, 6, 2], optional=False)
    assert (graph["losses"], graph["unsupported_ops"]) == ([LOSS], [])
    assert [each["kind"] for each in graph["optimizers"]] == ["Momentum"]
    text = stepwell("inspect", job.parent / "old").stdout
    assert all(words in text for words in (LOSS, "piecewise_constant", "[None, 6, 6, 2]"))
    (job.parent / "old/model.meta").rename(alone := job.parent / "alone.meta")
    assert printed("inspect", alone)["graph"]["losses"] == [LOSS]
    assert "graph" not in printed("inspect", job.parent / "old")


def test_an_odd_graph_does_not_hide_its_checkpoint(job):
    file = job.parent / "old/model.meta"
    meta = MetaGraphDef.FromString(file.read_bytes())
    nodes = {node.name: node for node in meta.graph_def.node}
    nodes["Relu"].op = "Homemade"
    file.write_bytes(meta.SerializeToString())
    assert printed("inspect", file.parent)["graph"]["unsupported_ops"] == ["Homemade"]
    assert "Homemade" in refusal("check", job)
    nodes["Relu"].input[0] = "nowhere"
    for content, words in [(meta.SerializeToString(), "nowhere"), (b"\xff", "damaged")]:
        file.write_bytes(content)
        found = printed("inspect", file.parent)
        assert "dense/kernel" in found["variables"]
        assert words in found["graph"]["problems"][0]
        assert words in stepwell("inspect", file.parent).stdout


@pytest.mark.parametrize("case", public("checkpoint"))
def test_inspect_reads_every_public_graph(case):
    for file in sorted(case.glob("*.meta"))[:1]:
        graph = printed("inspect", file)["graph"]
        assert graph["inputs"]
        assert graph["losses"]
        assert graph["optimizers"][0]["kind"]
        assert (graph["unsupported_ops"], graph.get("problems")) == ([], None)


def test_a_job_goes_on_as_tensorflow_did_and_resumes_exactly(job, tmp_path):
    found = printed("check", job)
    answer = old_run("cnn", tmp_path / "old")
    assert found["loss"] == pytest.approx(answer["losses"][0][0], rel=1e-5)
    assert [found["groups"][0][key] for key in ("first_lr", "last_lr")] == pytest.approx(
        [0.05, 0.01]
    )
    result, whole = weights(job, "whole")
    assert result["step"] == 34
    theirs = {name: torch.tensor(answer["after"][name]) for name in whole}
    torch.testing.assert_close(whole, theirs, rtol=1e-3, atol=1e-4)

    weights(job, "halves", "steps=15")
    assert printed("check", job, "--dir", tmp_path / "halves")["run"]["would"] == "resume"
    torch.testing.assert_close(weights(job, "halves")[1], whole, rtol=0, atol=0)
    assert printed("evaluate", tmp_path / "halves")["metrics"] == result["metrics"]

    printed("export", tmp_path / "whole", tmp_path / "weights.safetensors")
    model = sw.graph.import_run(tmp_path / "old").module(["images", "labels", "training"], LOSS)
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights.safetensors"))
    exec(CODE, names := {})
    loss = model.eval()(*names["batches"](1)[0], False).item()
    assert result["metrics"]["loss"] == pytest.approx(loss)


def test_features_and_a_loss_of_the_jobs_own_train_alike(job):
    expected, plain = weights(job, "plain", "steps=6")
    named = ["data.arguments.named=true", "data.target=label", "model.inputs={images: image}"]
    result, other = weights(job, "other", "steps=6", "loss=cross_entropy", *named)
    torch.testing.assert_close(other, plain)
    assert result["metrics"] == pytest.approx(expected["metrics"], rel=1e-5)


def test_the_jobs_keys_override_the_graphs(job):
    def rates(*settings):
        found = printed("check", job, *sets(*settings))
        return found["optimizer"], *(
            round(found["groups"][0][k], 4) for k in ("first_lr", "last_lr")
        )

    assert rates("optimizer.lr=0.5") == ("Momentum", 0.5, 0.5)
    assert rates("schedule=cosine_decay") == ("Momentum", 0.05, 0.0001)
    assert rates("optimizer={name: Adam, lr: 0.2}", "schedule=cosine_decay") == (
        "Adam",
        0.2,
        0.0005,
    )
    before = sw.load_checkpoint(job.parent / "old")
    frozen = "optimizer.groups=[{match: conv, frozen: true}]"
    result, after = weights(job, "anew", "model.restart=true", "steps=null", "epochs=1", frozen)
    assert result["step"] == 30
    assert torch.equal(after["conv2d/kernel"], before["conv2d/kernel"])
    still = ["steps=5", "optimizer.clip_value=1e-30"]
    moved = weights(job, "coasting", *still)[1]["dense/bias"] - before["dense/bias"]
    torch.testing.assert_close(moved, -0.05 * 0.81 * before["dense/bias/Momentum"])
    fresh = weights(job, "fresh", *still, "model.restart=true")[1]
    assert torch.equal(fresh["dense/bias"], before["dense/bias"])


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model.graph=nowhere", "model.graph: "),
        ("model.inputs=[image, labels]", "Nearest: 'images'"),
        ("model.inputs=[images]", "also needs, here or in model.constants: labels: int64[?]"),
        ("model.inputs=[labels, images]", "model.inputs: "),
        ("model.inputs={images: 0, labels: 2}", "a batch has parts 0 to 1"),
        ("model.constants.training=maybe", "must be true or false"),
        ("model.output=null", "required for accuracy"),
        ("model.optimizer=Momentun", "Did you mean 'Momentum'?"),
        ("optimizer.betas=[0.9, 0.9]", "optimizer.betas: no such key"),
        ("steps=4", "at step 4 already"),
        ("warm_start=old", "model.graph already"),
    ],
)
def test_mistakes_are_named(job, setting, words):
    assert words in refusal("check", job, *sets(setting))


def test_the_graphs_optimizer_takes_a_state_dtype(job):
    weights(job, "narrow", "optimizer.state_dtype=bfloat16")
    state = safetensors.torch.load_file(next(job.parent.glob("narrow/*34/state.safetensors")))
    assert {each.dtype for key, each in state.items() if "momentum" in key} == {torch.bfloat16}


@pytest.mark.parametrize("case", public("models"))
def test_inspect_finds_each_public_models_outputs_and_nothing_unsupported(case):
    (check,) = expected(case)["checks"]
    if check["type"] == "keras":
        assert "Keras's" in refusal("inspect", case / expected(case)["open"])
        return
    graph = printed("inspect", case / expected(case)["open"])["graph"]
    assert (graph["unsupported_ops"], graph.get("problems")) == ([], None)
    if "signature" in check:
        outputs = graph["signatures"][check["signature"]]["outputs"]
        assert {key: each["tensor"] for key, each in outputs.items()} == check["output_keys"]
    elif check["type"] == "forward":
        assert {name.removesuffix(":0") for name in check["outputs"]} <= set(graph["outputs"])


def test_inspect_shows_signatures_and_features():
    text = stepwell("inspect", saved_model("2.15/two_heads")).stdout
    assert re.search(r"serving_default outputs .*\na +StatefulPartitionedCall:0 +float32", text)
    graph = printed("inspect", estimator("1/combined"))["graph"]
    assert graph["features"]["city"] == dict(dtype="string", shape=[None], optional=True)
    assert "head/predictions/probabilities" in graph["outputs"]


def test_inspect_shows_the_shapes_that_an_old_graph_inferred(tmp_path):
    inferred = "list { shape { dim { size: -1 } dim { size: 3 } } }"
    x = node("x", "Placeholder", dtype="type: DT_FLOAT", shape="shape {}", _output_shapes=inferred)
    (file := tmp_path / "graph.pbtxt").write_text(x + node("y", "Neg", "x"))
    graph = printed("inspect", file)["graph"]
    assert (graph["inputs"]["x"]["shape"], graph["outputs"]) == ([None, 3], ["y"])


@pytest.fixture
def estimator_job(tmp_path):
    shutil.copytree(estimator("1/combined"), tmp_path / "old")
    text = 'steps = 40\nmodel.graph = "old"\n[data]\nfiles = "old/records"\nbatch_size = 8\n'
    (tmp_path / "job.toml").write_text(text + "shuffle = false\n")
    return tmp_path / "job.toml"


def test_a_job_trains_an_estimator_from_its_records_and_resumes(estimator_job):
    weights(estimator_job, "run", "steps=25")
    result, found = weights(estimator_job, "run")
    wanted = answer(estimator("1/combined"))
    assert result["metrics"]["loss"] == pytest.approx(wanted["losses"][-1].item(), 1e-4)
    for name in ("dnn/logits/kernel", "linear/linear_model/bias_weights"):  # one of each optimizer
        torch.testing.assert_close(found[f"{name}/part_0"], wanted[name], rtol=1e-4, atol=1e-5)


def test_an_estimators_job_is_checked_and_evaluated(estimator_job):
    output = 'model.output="head/predictions/logistic"', 'data.target="clicked"'
    evaluation = 'evaluation.data.files="old/records"', 'evaluation.metrics=["mae"]'
    found = printed("check", estimator_job, *sets(*output, *evaluation))
    assert (found["optimizer"], found["no_gradient"]) == ("Adagrad and Ftrl", [])
    assert [group["name"] for group in found["groups"]] == ["head/Adagrad", "head/Ftrl"]
    assert 0 < found["evaluation"]["mean_absolute_error"] < 1
    assert "need the features" in refusal("check", estimator_job, *sets('model.inputs=["city"]'))


def test_a_graph_without_features_needs_its_inputs_named(job):
    job.write_text(JOB.replace('inputs = ["images", "labels"]', ""))
    assert re.search(r"model.inputs: this is required.* images: float32", refusal("check", job))
