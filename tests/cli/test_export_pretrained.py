"""`stepwell export` of a job whose model has `save_pretrained`."""

import pytest
import torch
import transformers
from click.testing import CliRunner

import stepwell as sw
from stepwell import _filesystem as fs
from stepwell.cli import main
from tests.helpers import assert_same_bits
from tests.jobs import projects

CODE = """
import torch, transformers

def build():
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes))
    model.model.embed_tokens.requires_grad_(False)
    return model.bfloat16()

def texts():
    return [torch.arange(8).view(2, 4)]

def loss(model, ids):
    return model(input_ids=ids, labels=ids).loss
"""
JOB = """
steps = 2
model = "llama:build"
loss = "llama:loss"
data.function = "llama:texts"
optimizer = { name = "AdamW", lr = 0.01, ema_decay = 0.5, master_bits = 32 }
checkpoints.frozen = "omit"
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    job = projects.project(tmp_path_factory.mktemp("job"), JOB)
    job.with_name("llama.py").write_text(CODE)
    projects.train(job)
    return job.parent / "runs" / "job"


def export(*words):
    return CliRunner().invoke(main, ["export", *map(str, words)])


@pytest.mark.parametrize("option", ["--raw", "--averaged", "--full-precision"])
def test_from_pretrained_loads_the_whole_model(run, tmp_path, option):
    result = export(run, tmp_path / "out", option)
    assert result.exit_code == 0, result.exception
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not report["missing_keys"]
    assert loaded.dtype == (torch.float32 if option == "--full-precision" else torch.bfloat16)
    saved = sw.load_checkpoint(run, averaged=option == "--averaged")
    assert saved.omitted == ["model.embed_tokens.weight"]
    expected = {name: value.bfloat16() for name, value in saved.items()}
    assert_same_bits({name: loaded.state_dict()[name].bfloat16() for name in saved}, expected)


def test_only_force_replaces_a_model_and_then_all_of_it(run, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    assert "already holds a model" in export(run, tmp_path).stderr
    assert export(run, tmp_path, "--force").exit_code == 0
    assert fs.names_in(tmp_path) == ["config.json", "generation_config.json", "model.safetensors"]
    assert "is a run or a checkpoint" in export(run, run).stderr
