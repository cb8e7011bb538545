"""Jobs for models as Hugging Face makes them, weighted losses, compilation and pauses."""

import json

import pytest
import torch
from click.testing import CliRunner

import stepwell as sw
from stepwell import storage
from stepwell.cli import main
from tests.helpers import assert_same_bits
from tests.jobs import projects
from tests.jobs.projects import project, refusal, train, weights

CODE = """
import torch
import transformers as hf
from torch import nn

from model import build, points

SMALL = dict(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1)


def pretrained(kind):
    if kind == "causal":
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, num_attention_heads=1))
    elif kind == "seq2seq":
        sizes = dict(d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
        model = hf.T5ForConditionalGeneration(
            hf.T5Config(vocab_size=9, decoder_start_token_id=0, **sizes)
        )
    else:
        config = hf.BertConfig(**SMALL, num_attention_heads=1, num_labels=9)
        task = "Token" if kind == "tokens" else "Sequence"
        model = getattr(hf, f"BertFor{task}Classification")(config)
    return model.eval()


def texts(kind, size=2):
    ids = torch.randint(9, (4, 9), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(9) < torch.tensor([[2], [3], [9], [8]])).long()
    labels = ids[:, 0] if kind == "sentences" else ids.masked_fill(mask == 0, -100)
    columns = dict(input_ids=ids, attention_mask=mask, labels=labels)
    return [
        hf.BatchEncoding({name: each[at : at + size] for name, each in columns.items()})
        for at in range(0, 4, size)
    ]


def own_loss(model, batch):
    return model(**batch).loss


def counted(model, batch):
    return model(**batch).loss, (batch["labels"][:, 1:] != -100).sum()


def two_losses(model, batch):
    return own_loss(model, batch), own_loss(model, batch)


def in_eval_mode(part):
    model = build()
    model.get_submodule(part).eval()
    if not part:
        model[4] = nn.Linear(8, 2)  # a new head, which is in train mode
    return model
"""
JOB = """
steps = 1
loss = "cross_entropy"
model = { function = "parts:pretrained", arguments.kind = "KIND" }
data = { function = "parts:texts", arguments.kind = "KIND" }
optimizer = { name = "SGD", lr = 1.0 }
evaluation.data.arguments.size = 4
"""


def job_in(folder, kind=None):
    job = project(folder) if kind is None else project(folder, JOB.replace("KIND", kind))
    (folder / "parts.py").write_text(CODE)
    return job


@pytest.mark.parametrize("kind", ["sentences", "tokens", "causal", "seq2seq"])
def test_built_in_measures_read_dict_batches_and_outputs(tmp_path, kind):
    job, metrics = job_in(tmp_path, kind), "evaluation.metrics=[accuracy, cross_entropy]"
    found = train(job, "loss=parts:own_loss", metrics)[0]["metrics"]
    assert found["cross_entropy"] == pytest.approx(found["loss"], rel=1e-5)  # the model's own
    assert 0 < found["accuracy"] <= 1
    for at, way in enumerate(["seed=0", "data.target=labels"]):
        built_in = train(job, way, metrics, directory=tmp_path / str(at))[0]["metrics"]
        assert built_in == pytest.approx(found, rel=1e-4)


@pytest.mark.parametrize("loss", ["parts:counted", "cross_entropy"])
def test_accumulated_batches_are_weighted_by_their_tokens(tmp_path, loss):
    job = job_in(tmp_path, "causal")
    whole = "loss=parts:own_loss", "data.arguments.size=4"
    parts = f"loss={loss}", "accumulate=2", "evaluation.data.arguments.size=1"
    one, other = (
        train(job, *each, directory=tmp_path / name)[0]
        for name, each in [("whole", whole), ("parts", parts)]
    )
    assert other["metrics"] == pytest.approx(one["metrics"], rel=1e-5)
    found, expected = (dict(sw.load_checkpoint(tmp_path / name)) for name in ("parts", "whole"))
    torch.testing.assert_close(found, expected)


def test_two_losses_are_not_taken_for_a_loss_and_its_weight(tmp_path):
    assert "several losses as a dict" in refusal(
        job_in(tmp_path, "causal"), "loss=parts:two_losses"
    )


def test_a_model_in_eval_mode_trains_in_train_mode_but_chosen_layers_do_not(tmp_path):
    job = job_in(tmp_path)
    for name, part, batches in [("whole", "''", 10), ("layer", "'1'", 0)]:
        model = f"model={{function: parts:in_eval_mode, arguments: {{part: {part}}}}}"
        said = train(job, model, directory=tmp_path / name)[1]
        assert sw.load_checkpoint(tmp_path / name)["1.num_batches_tracked"] == batches
        assert ("train in eval mode" in said) == (name == "layer")


@pytest.mark.parametrize("form", ["stepwell", "tensorflow"])
def test_a_compiled_model_keeps_its_names_and_resumes(tmp_path, monkeypatch, form):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model: compile_(model, backend=backend))
    job = project(tmp_path, f'{projects.JOB}[checkpoints]\nformat = "{form}"\n')
    train(job, "steps=4")
    assert not graphs
    found = weights(job, "compile=true")
    assert graphs
    expected = weights(job, directory=tmp_path / "eager")
    assert found.keys() == expected.keys()
    names = [name for name in found if "stepwell" not in name.lower()]  # not the session's notes
    assert_same_bits(*([each[name] for name in names] for each in (found, expected)))


def test_an_evaluation_at_the_start(tmp_path):
    job = project(tmp_path)
    for steps in (4, 8):
        train(job, f"steps={steps}", "evaluation={at_start: true, data: {}}")
    scalars = sw.summary.read_scalars(tmp_path / "runs" / "job")
    assert [each.step for each in scalars if each.tag == "eval/loss"] == [0, 4, 8]


def test_a_paused_job_is_not_finished(tmp_path):
    job, result = project(tmp_path), tmp_path / "runs" / "job" / "result.json"
    evaluation, pause = "evaluation.data={}", "hooks=[{name: StopAfter, seconds: 1e-9}]"
    train(job, evaluation, "steps=2")
    assert result.exists()
    found, said = train(job, evaluation, pause)
    assert found["step"] < 10
    assert "paused" in said
    assert not result.exists()
    words = ["evaluate", str(result.parent), "--follow", "--timeout", "0.01", "--json"]
    assert json.loads(CliRunner().invoke(main, words).stdout)["finished"] is False
    assert train(job, evaluation)[0] == json.loads(result.read_text())


def test_what_a_kill_left_of_the_settings_is_cleared(tmp_path):
    (folder := tmp_path / "runs" / "job").mkdir(parents=True)
    (left := storage.temporary_in(folder)).write_text("{")
    train(project(tmp_path))
    assert not left.exists()
