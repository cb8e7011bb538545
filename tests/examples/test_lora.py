import pytest

import stepwell as sw
from tests.examples import fake_fortunes
from tests.helpers import assert_same_bits
from tests.jobs import projects

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from examples.lora import __main__ as lora  # noqa: E402


def write_tiny_gpt(folder):
    letters = ["<|endoftext|>", *"Aabcdefghijklmnopqrstuvwxyz0123456789%Ġ"]
    vocabulary = {letter: number for number, letter in enumerate(letters)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    sizes = dict(n_embd=16, n_layer=1, n_head=2, n_positions=64, bos_token_id=0, eos_token_id=0)
    config = transformers.GPT2Config(vocab_size=len(letters), **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def test_the_adapter_is_resumed_and_exported_without_its_base(tmp_path, monkeypatch, capsys):
    """The kill is left out: a process of its own would take ten seconds to import transformers."""
    folder = fake_fortunes.write(tmp_path / "fortunes", ["wisdom"], 60)
    base = write_tiny_gpt(tmp_path / "base")

    def train_a_little(words, run):
        lora.stepwell([*words, "--set=steps=2"], standalone_mode=False)

    monkeypatch.setattr(lora, "train_until_first_checkpoint", train_a_little)
    places = [f"--dir={tmp_path / 'run'}", f"--out={tmp_path / 'run-adapter'}"]
    lora.main([str(folder), f"--base={base}", *places, "--set=steps=4"])
    assert "Resuming from" in capsys.readouterr().err

    saved = sw.load_checkpoint(tmp_path / "run")
    assert [name.split(".")[-3] for name in saved] == ["lora_A", "lora_B"]
    assert "base_model.model.transformer.wte.weight" in saved.omitted
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run-adapter").state_dict()
    assert_same_bits({name: exported[name] for name in saved}, dict(saved))

    other = write_tiny_gpt(tmp_path / "other base")
    settings = [f"{part}.arguments.base={other}" for part in ("model", "data")]
    settings += [f"data.arguments.folder={folder}"]
    said = projects.refusal(lora.HERE, *settings, directory=tmp_path / "run")
    assert "transformer.wte.weight was left out of the checkpoint as frozen" in said
