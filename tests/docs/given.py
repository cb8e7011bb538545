"""What the Python blocks take for granted: names, and files in the working folder.

A page's blocks run in order and share their names, starting from `usual`. A set-up under `@before`
starts afresh, in an empty folder, at the page's first block that holds its words.
"""

import shutil
import types
from collections import OrderedDict
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwell as sw
from stepwell import v1
from tests.examples import fake_fashion, fake_fortunes
from tests.graph import recorded_models, recorded_training
from tests.helpers import ROOT
from tests.porting import cases

# (page, words in the block): why it cannot run here
LEFT_OUT = {
    ("object-stores.md", "s3://"): "It needs a bucket; tests/remote does the same",
    ("summaries.md", "MLflowWriter"): "It needs a tracker; tests/summary does the same",
    ("jobs.md", 'graph = "old_run"'): "It needs the reader's own graph",
    ("estimators.md", "model.graph"): "tests/cli/test_graphs.py runs such a job",
    (
        "monitored-sessions.md",
        "import tensorflow",
    ): "It needs TensorFlow, which recorded its losses",
    ("monitored-sessions.md", "Server(cluster"): "It needs a cluster",
    ("parameter-servers.md", "Server(cluster"): "It needs a cluster",
}
# The same for the examples in docstrings.
EXAMPLES_LEFT_OUT = {
    "sw.data.resume_from_state": "It needs the reader's own stream",
    "sw.distributed.Server": "It needs a cluster",
    "sw.distributed.use_servers": "It needs a cluster",
}
SET_UPS = {}


def before(page, words=""):
    def register(set_up):
        SET_UPS[page, words] = set_up
        return set_up

    return register


def usual(model=None, shape=(32,), **more):
    model = model or nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 3))
    x, y = torch.randn(8, *shape), torch.arange(8) % 3
    given = dict(
        model=model,
        optimizer=sw.optim.AdamW(model.parameters(), ema_decay=0.9),
        loader=DataLoader(TensorDataset(x, y), batch_size=4),
        x=x,
        y=y,
        loss=F.cross_entropy(model(x), y),
        evaluate=lambda model: model(x),
    )
    return dict(sw=sw, v1=v1, torch=torch, nn=nn, F=F) | given | more


def train(folder, names, *hooks, **others):
    model = names["model"]
    models = dict(generator=model, **others) if others else model
    with sw.Session(
        folder,
        model=models,
        optimizer=names["optimizer"],
        data=names["loader"],
        hooks=hooks,
        max_steps=3,
    ) as session:
        for x, y in session:
            session.minimize(F.cross_entropy(model(x), y))


def old_run(*steps):
    """A CNN that TensorFlow 1.15 trained with Adam and moving averages."""
    Path("old_run").mkdir()
    for step in steps:
        for file in cases.FOLDER.glob("cnn.*"):
            shutil.copy(file, f"old_run/model.ckpt-{step}{file.suffix}")
    Path("old_run/checkpoint").write_text(f'model_checkpoint_path: "model.ckpt-{steps[-1]}"\n')


def write_records(path, records):
    with sw.data.TFRecordWriter(path) as writer:
        for record in records:
            writer.write(record)


def ported(**more):
    old_run(50)
    names = usual(cases.Cnn(), (2, 8, 6), path="old_run", **more)
    return names | dict(optimizer=cases.cnn_optimizer(names["model"]))


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


@before("from-torch.md")
@before("recommender.md")
@before("less-memory.md")
@before("preemptible.md")
@before("other-trainers.md")
@before("other-trainers.md", "lightning")
def nothing():
    return {}


@before("gpt.md")
def the_gpt_and_some_text():
    shutil.copytree(ROOT / "examples" / "gpt", "gpt")
    fake_fortunes.write(Path("texts"), ["art", "law"], 300)
    return {}


@before("lora.md")
def a_tiny_base_in_place_of_the_download():
    from tests.examples.test_lora import write_tiny_gpt

    shutil.copytree(ROOT / "examples" / "lora", "lora")
    fake_fortunes.write(Path("texts"), ["wisdom"], 60)
    write_tiny_gpt(Path("distilbert/distilgpt2"))
    return {}


@before("images.md")
def the_reader_and_some_images():
    shutil.copy(ROOT / "examples" / "fashion.py", ".")
    fake_fashion.write(Path("images"))
    return {}


@before("continue-tensorflow.md")
def only_an_old_graph():
    a_graph()
    return {}


@before("from-tf-train.md")
def only_old_files():
    old_run(50)
    with sw.summary.EventWriter("old_run") as writer:
        writer.scalar("loss", 0.5, 50)
    rows = [dict(image=torch.randn(8, 6, 2), label=row % 3) for row in range(8)]
    write_records("train-0.tfrecord", rows)
    return {}


@before("checkpoints.md")
def a_finished_run():
    names = usual()
    train("runs/first", names, sw.hooks.Checkpointer(keep_best="loss"))
    return names


@before("checkpoints.md", "runs/gan")
def runs_to_start_from():
    names = usual(chain(body=nn.Linear(32, 32), encoder=nn.Linear(32, 32), head=nn.Linear(32, 3)))
    train("runs/first", names)
    train("runs/gan", names, judge=nn.Linear(3, 1))
    return names | dict(bias=torch.zeros(3))


@before("checkpoints.md", "safetensors.torch")
def a_run_of_10_000_steps():
    names = usual(safetensors=safetensors)
    train("runs/first", names)
    Path(sw.latest_checkpoint("runs/first")).rename("runs/first/step-00010000")
    return names


@before("adopting.md")
def another_trainers_checkpoint():
    names = usual()
    optimizer = torch.optim.AdamW(names["model"].parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    parts = dict(model=names["model"], optimizer=optimizer, scheduler=scheduler)
    torch.save({name: each.state_dict() for name, each in parts.items()}, "last.pt")
    return names | parts


@before("features.md")
def clicks():
    Path("cities.txt").write_text("Lima\nOslo\n")
    rows = [dict(city="Oslo", tags=["a", "b"], hour=7), dict(city="Pune", tags=["c"], hour=9)]
    write_records("clicks-0.tfrecord", rows)
    return usual()


@before("gradients.md")
def one_layer():
    return usual(nn.Linear(32, 3), session=types.SimpleNamespace(step=1))


@before("linear.md")
def examples():
    x = F.normalize(torch.randn(40, 5))
    y = (x[:, 0] > 0).float()
    return usual(features=x, labels=y, x=x, y=y)


@before("porting.md")
def an_old_cnn():
    return ported(Net=cases.Cnn, schedule=sw.schedules.exponential_decay(0.01, 40, 0.5))


@before("porting.md", "flatten={")
def a_wider_cnn():
    layers = dict(conv=nn.Conv2d(3, 64, 4, 4), flat=nn.Flatten(), fc1=nn.Linear(64 * 8 * 8, 4))
    names = usual(chain(**layers, fc2=nn.Linear(4, 3)), (3, 32, 32), path="old_run")
    sw.porting.save("old_run/model.ckpt", names["model"])
    return names


@before("porting.md", "VocabInfo(")
def two_vocabularies():
    Path("old.txt").write_text("7\nb\n3\n")
    Path("new.txt").write_text("".join(f"{word}\n" for word in range(50_000)))
    old, model = (chain(embedding=nn.Embedding(rows, 2)) for rows in (3, 50_010))
    optimizer = sw.optim.Adam(old.parameters())
    old(torch.tensor([0])).sum().backward()
    optimizer.step()
    sw.porting.save("old_run/model.ckpt", old, optimizer)
    return usual() | dict(path="old_run", model=model, optimizer=sw.optim.Adam(model.parameters()))


@before("porting.md", "like=")
def a_ported_cnn():
    names = ported()
    sw.porting.load("old_run", names["model"], names["optimizer"])
    return names


@before("porting.md", "v1.warm_start")
def variables_of_many_kinds():
    layers = dict(embedding=nn.Embedding(2, 4), conv=nn.Conv1d(4, 4, 1), encoder=nn.Linear(4, 4))
    old = chain(**layers, logits=nn.Linear(4, 3), head=nn.Linear(4, 3), dense=nn.Linear(3, 3))
    old.table = nn.Parameter(torch.randn(4, 2))
    sw.porting.save("old_run/model.ckpt", old)
    return usual() | dict(
        path="old_run",
        model=chain(**layers, head=nn.Linear(4, 3)),
        words=v1.VocabInfo(["b", "c"], 2, 0, ["a", "b"]),
        bias=torch.zeros(3),
        part1=torch.zeros(2, 2),
        part2=torch.zeros(2, 2),
    )


@before("queues.md")
def images_and_records():
    write_records("train-0.tfrecord", [dict(label=1)])
    return usual(images=torch.randn(16, 32), labels=torch.arange(16) % 3)


@before("records.md")
def an_embedding_bag():
    return usual(embedding_bag=nn.EmbeddingBag(10, 4))


@before("session.md", "session.run(")
def a_session_without_data():
    names = usual()
    model = names["model"]
    session = sw.Session(model=model, optimizer=names["optimizer"])
    return names | dict(
        session=session,
        next_batch=lambda: names["x"],
        train_step=lambda x: session.minimize(model(x).square().mean()),
    )


@before("session.md", "critic")
def the_two_halves_of_a_gan():
    return usual(generator=nn.Linear(8, 32), critic=nn.Linear(32, 1))


@before("summaries.md")
def values_to_write():
    return usual(step=1, logits=torch.randn(8, 3))


@before("tensorflow-checkpoints.md")
def two_old_checkpoints():
    old_run(9_000, 10_000)
    return usual()


@before("graph-export.md", 'import_meta_graph("old_run')
def _an_old_graph():
    from tests.v1.old_runs import old_run

    (loss,) = old_run("mlp", Path("old_run"))["loss_names"]
    return usual(nn.Linear(3, 3), shape=(3,), loss_name=loss)


@before("graph-training.md")
def old_trainings():
    for name, folder in (("mlp", "old_tf1_folder"), ("two_losses", "old_tf1_gan")):
        shutil.copytree(recorded_training.prefix(name).parent, folder)
    return usual(nn.Linear(3, 3), (3,))


@before("estimators.md")
def an_estimators_folder():
    shutil.copytree(recorded_models.estimator("1/combined"), "old_estimator")
    shutil.copy("old_estimator/records", "train.tfrecord")
    return usual()


@before("saved-models.md")
def a_keras_model():
    shutil.copytree(recorded_models.saved_model("2.15/tuned"), "saved_model")
    return usual()


@before("graphs.md")
def a_graph():
    shutil.copytree(recorded_training.prefix("mlp").parent, "old_run")
    return usual(loader=[(torch.randn(3, 3), torch.tensor([1, 2, 1]))] * 4)


def for_example(text):
    """The names, and the files, that a docstring's example takes for granted."""
    if "clicks-" in text:
        return clicks()
    if "old_estimator" in text:
        return an_estimators_folder()
    if "saved_model" in text:
        return a_keras_model()
    if "import_run" in text:
        return a_graph()
    if "old_run" in text:
        return ported()
    if '"runs' in text and "Session(" not in text:
        return a_finished_run()
    return usual()
