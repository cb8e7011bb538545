"""Runs that other trainers began, made here with those trainers."""

import argparse
import collections
import json
import warnings

import accelerate
import fsspec
import lightning
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.checkpoint import adopt
from stepwell.errors import CheckpointError
from tests.helpers import assert_same_bits

POINTS = list(torch.randn(8, 2, 3, generator=torch.Generator().manual_seed(0)))
TEXTS = list(torch.randint(9, (8, 1, 6), generator=torch.Generator().manual_seed(0)))


@pytest.fixture
def quietly():
    """The other trainers warn of workers, loggers and the like."""
    return warnings.catch_warnings(action="ignore")


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def language_model():
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.LlamaConfig(vocab_size=9, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def with_adapter(base_seed=0):
    torch.manual_seed(base_seed)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["input_layernorm"])
    return peft.get_peft_model(language_model(), config)


def go_on(path, model, optimizer, scheduler, batches, loss):
    """Train on the batches that the original had after its checkpoint."""

    def init():
        return adopt(path, model, optimizer, scheduler=scheduler)

    options = dict(scheduler=scheduler, init=init, max_steps=len(batches), progress=False)
    with sw.Session(model=model, optimizer=optimizer, **options) as session:
        first = session.step
        while not session.should_stop():
            session.run(lambda: session.minimize(loss(batches[session.step])))
    return first


def steps_of(model, optimizer, batches, scheduler=None):
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


@pytest.mark.parametrize("build", [language_model, with_adapter])
def test_an_adopted_trainer_run_follows_its_original(tmp_path, build, quietly, capsys):
    arguments = dict(max_steps=8, save_steps=3, per_device_train_batch_size=1, learning_rate=0.05)
    arguments |= dict(weight_decay=0.1, warmup_steps=2, use_cpu=True, disable_tqdm=True)
    with quietly:
        trainer = transformers.Trainer(
            original := build(),
            transformers.TrainingArguments(str(tmp_path), **arguments),
            train_dataset=[dict(input_ids=ids[0], labels=ids[0]) for ids in TEXTS],
        )
        trainer._get_train_sampler = lambda *_: range(len(TEXTS))
        trainer.train()
    accelerate.state.AcceleratorState._reset_state(True)

    model = build()
    trained = [(n, p) for n, p in model.named_parameters() if p.requires_grad]
    with pytest.raises(
        CheckpointError, match=r"(?s)original's groups: \[\d+ tensors, .*two groups"
    ):
        adopt(tmp_path / "checkpoint-3", model, sw.optim.AdamW([p for _, p in trained]))
    groups = [{"params": [p for n, p in trained if ("norm" in n) == is_norm]} for is_norm in (0, 1)]
    optimizer = sw.optim.AdamW(groups, clip_norm=1.0)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 8)

    def loss(ids):
        return model(input_ids=ids, labels=ids).loss

    assert go_on(tmp_path / "checkpoint-3", model, optimizer, scheduler, TEXTS, loss) == 3
    assert "Not carried: the position in the data" in capsys.readouterr().err
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=1e-4, atol=1e-5)
    assert adopt(tmp_path, build()).step == 8


class Module(lightning.LightningModule):
    def __init__(self, interval="step"):
        super().__init__()
        self.net, self.interval = network(), interval

    def training_step(self, x):
        return self.net(x).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        scheduler = dict(scheduler=CosineAnnealingLR(optimizer, 8), interval=self.interval)
        return [optimizer], [scheduler]


def fit(module, folder, *callbacks):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=3, save_top_k=-1
    )
    options = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    options |= dict(max_steps=8, accelerator="cpu")
    trainer = lightning.Trainer(callbacks=[saver, *callbacks], **options)
    trainer.fit(module, DataLoader(POINTS, None))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, sw.optim.AdamW])
def test_an_adopted_lightning_run_follows_its_original(tmp_path, quietly, kind):
    with quietly:
        fit(original := Module(), tmp_path)
    optimizer = kind((model := network()).parameters())
    scheduler = CosineAnnealingLR(optimizer, 100)

    def loss(x):
        return model(x).square().mean()

    assert go_on(tmp_path / "step=3.ckpt", model, optimizer, scheduler, POINTS, loss) == 3
    compare = assert_same_bits if kind is torch.optim.AdamW else torch.testing.assert_close
    compare(model.state_dict(), original.net.state_dict())
    assert adopt(tmp_path / "step=6.ckpt", Module()).not_carried[-2:] == [
        "the optimizer",
        "the scheduler",
    ]


def test_of_a_lightning_run_with_an_average_the_trained_weights_are_taken(tmp_path, quietly):
    with quietly:
        fit(original := Module(), tmp_path, lightning.pytorch.callbacks.WeightAveraging())
    saved = torch.load(tmp_path / "step=3.ckpt", weights_only=True)
    report = adopt(tmp_path / "step=3.ckpt", original)
    assert "the averaged weights" in report.not_carried
    assert not torch.equal(original.net[0].weight, saved["state_dict"]["net.0.weight"])
    assert_same_bits(dict(original.state_dict()), dict(saved["current_model_state"]))


def test_a_scheduler_that_was_stepped_by_the_epoch_is_pointed_out(tmp_path, quietly):
    with quietly:
        fit(Module("epoch"), tmp_path)
    optimizer = torch.optim.AdamW((model := network()).parameters())
    with pytest.warns(UserWarning, match="its scheduler 0 times in 6 steps"):
        adopt(tmp_path / "step=6.ckpt", model, optimizer, scheduler=CosineAnnealingLR(optimizer, 8))


def parts(kind=torch.optim.Adam, **options):
    optimizer = kind((model := network()).parameters(), lr=0.05, **options)
    return model, optimizer, StepLR(optimizer, 2, 0.5)


@pytest.mark.parametrize("safe", [True, False])
def test_an_accelerate_folder(tmp_path, safe):
    accelerator = accelerate.Accelerator(cpu=True)
    original, optimizer, scheduler = accelerator.prepare(*parts())
    steps_of(original, optimizer, POINTS[:3], scheduler)
    accelerator.save_state(tmp_path, safe_serialization=safe)
    steps_of(original, optimizer, POINTS[3:], scheduler)
    accelerate.state.AcceleratorState._reset_state(True)
    model, *rest = parts()
    assert go_on(tmp_path, model, *rest, POINTS, lambda x: model(x).square().mean()) == 3
    assert_same_bits(model.state_dict(), original.state_dict())


def test_a_dict_is_understood_by_its_contents(tmp_path):
    original, optimizer, scheduler = parts()
    steps_of(original, optimizer, POINTS[:3], scheduler)
    wrapped = {f"module._orig_mod.{key}": value for key, value in original.state_dict().items()}
    saved = dict(net=wrapped, opt=optimizer.state_dict(), decay=scheduler.state_dict(), iter_num=3)
    torch.save(saved | dict(epoch=1), tmp_path / "last.pt")
    steps_of(original, optimizer, POINTS[3:], scheduler)
    model, *rest = parts()
    go_on(tmp_path / "last.pt", model, *rest, POINTS, lambda x: model(x).square().mean())
    assert_same_bits(model.state_dict(), original.state_dict())
    assert "the entry 'epoch'" in adopt(tmp_path / "last.pt", network()).not_carried
    assert adopt(tmp_path / "last.pt", network(), step=70).step == 70


def test_of_several_sets_of_weights_the_trained_or_the_named_one_is_taken(tmp_path):
    states = {name: network().state_dict() for name in ("ema", "model", "critic")}
    torch.save(states, tmp_path / "usual.pt")
    report = adopt(tmp_path / "usual.pt", model := network())
    assert_same_bits(model.state_dict(), states.pop("model"))
    assert (report.step, report.not_carried[-1]) == (None, "the step, which step= can give")
    torch.save(states, tmp_path / "two.pt")
    with pytest.raises(CheckpointError, match=r"several sets of weights.* 'ema', 'critic'"):
        adopt(tmp_path / "two.pt", model)
    adopt(tmp_path / "two.pt", models := dict(critic=network(), ema=network()))
    assert_same_bits({name: models[name].state_dict() for name in states}, states)


def test_a_schedule_of_ours_goes_on_from_the_step(tmp_path):
    original, optimizer, _ = parts(torch.optim.SGD, momentum=0.9)
    steps_of(original, optimizer, POINTS[:1])
    torch.save(
        dict(model=original.state_dict(), sgd=optimizer.state_dict(), step=30), tmp_path / "a"
    )
    schedule = sw.schedules.cosine_decay(0.1, 100)
    optimizer = sw.optim.SGD((model := network()).parameters(), lr=schedule, momentum=0.9)
    adopt(tmp_path / "a", model, optimizer)
    assert optimizer.param_groups[0]["lr"] == schedule(30)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: torch.optim.SGD(m.parameters(), 0.1), "of another kind, without momentum"),
        (lambda m: torch.optim.AdamW(m.parameters()), "only one of the two decouples"),
        (lambda m: torch.optim.Adam([*m.parameters()][::-1]), r"0 \(2.bias\) has shape \[1\]"),
        (lambda m: torch.optim.Adam(m[0].parameters()), r"(?s)\[4 tensors.*\[2 tensors"),
    ],
)
def test_an_optimizer_that_does_not_fit_changes_nothing(tmp_path, change, message):
    original, optimizer, _ = parts(weight_decay=0.1)
    steps_of(original, optimizer, POINTS[:1])
    torch.save(dict(model=original.state_dict(), optimizer=optimizer.state_dict()), tmp_path / "a")
    model = network()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(CheckpointError, match=message):
        adopt(tmp_path / "a", model, change(model))
    assert_same_bits(dict(model.state_dict()), before)


def test_a_pickle_runs_no_code_and_its_classes_are_named(tmp_path):
    extras = dict(args=argparse.Namespace(lr=1), seen=collections.deque())
    torch.save(dict(model=network().state_dict(), **extras), file := tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=r"globals\(\[argparse.Namespace, collections.deque"):
        adopt(file, network())
    with pytest.raises(CheckpointError, match=r"stepwell\.checkpoint\.adopt"):
        sw.init_from_checkpoint(file, network())
    torch.save(dict(model=network().state_dict(), args=extras["args"]), file)
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert "the entry 'args'" in adopt(file, network()).not_carried
    for contents in (file.read_bytes()[:-40], b"", b"not a pickle"):
        file.write_bytes(contents)
        with pytest.raises(CheckpointError, match=r"damaged, or torch\.save did not write it"):
            adopt(file, network())


@pytest.mark.parametrize("format", ["stepwell", "tensorflow"])
def test_any_one_of_our_checkpoints(tmp_path, format):
    def train(folder, init=lambda *_: None):
        model, optimizer, scheduler = parts(sw.optim.Adam, ema_decay=0.9)
        hooks = [sw.hooks.Checkpointer(every_steps=3, format=format)]
        options = dict(scheduler=scheduler, hooks=hooks, max_steps=8, progress=False)
        options["init"] = lambda: init(model, optimizer, scheduler)
        with sw.Session(folder, model=model, optimizer=optimizer, **options) as session:
            while not session.should_stop():
                session.run(lambda: session.minimize(model(POINTS[session.step]).square().mean()))
        return model.state_dict(), optimizer.state_dict()["stepwell"]

    whole = train(tmp_path / "first")
    path = tmp_path / "first" / ("step-00000003" if format == "stepwell" else "model.ckpt-3")
    assert_same_bits(
        train(tmp_path / "branch", lambda m, o, s: adopt(path, m, o, scheduler=s)), whole
    )


@pytest.mark.parametrize("load", [sw.init_from_checkpoint, adopt])
def test_a_save_pretrained_folder_with_shards(tmp_path, load):
    (original := language_model()).save_pretrained(tmp_path, max_shard_size="1KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    load(tmp_path, model := language_model())
    assert_same_bits(model.state_dict(), original.state_dict())
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "../elsewhere.safetensors"}}))
    with pytest.raises(CheckpointError, match=r"elsewhere\.safetensors', which is not beside it"):
        load(tmp_path, model)


@pytest.mark.parametrize("load", [sw.init_from_checkpoint, adopt])
def test_names_that_transformers_changes_as_it_saves(tmp_path, load):
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.MixtralConfig(vocab_size=9, num_key_value_heads=1, **sizes)
    (original := transformers.MixtralForCausalLM(config)).save_pretrained(tmp_path)
    assert set(sw.load_checkpoint(tmp_path)) != set(original.state_dict())
    fsspec.filesystem("memory").put(str(tmp_path), url := f"memory://{tmp_path}", recursive=True)
    load(url, model := transformers.MixtralForCausalLM(config))
    fsspec.filesystem("memory").rm(url, recursive=True)
    assert_same_bits(model.state_dict(), original.state_dict())


def test_a_warm_start_from_an_adapter(tmp_path):
    original = with_adapter()
    for param in original.parameters():
        param.data += param.requires_grad
    original.save_pretrained(tmp_path, save_embedding_layers=False)
    sw.init_from_checkpoint(tmp_path, model := with_adapter())
    assert_same_bits(model.state_dict(), original.state_dict())
    other = peft.get_peft_model(language_model(), peft.LoraConfig(r=2, target_modules=["k_proj"]))
    with pytest.raises(CheckpointError, match="same adapter configuration"):
        sw.init_from_checkpoint(tmp_path, other)
