"""Jobs on two workers. One pair of processes runs them all, as the tasks of a TF_CONFIG."""

import contextlib
import json
import os
import shutil
import socket

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import stepwell as sw
from tests.cli.commands import printed, refusal, sets, stepwell
from tests.distributed import ranks
from tests.jobs import projects
from tests.session import processes

CODE = """
import os

import torch
from torch import nn
from torch.utils.data import TensorDataset


class Block(nn.Linear):
    pass


def build(dropout=0.0, lazy=False, spare=False):
    first = nn.LazyLinear(6) if lazy else nn.Linear(4, 6)
    model = nn.Sequential(first, nn.Tanh(), nn.Dropout(dropout), Block(6, 2))
    model[1].spare = nn.Linear(1, 1) if spare else None
    return model


def points(count=48, seed=1):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] + x[:, 1] * x[:, 2] > 0).long())


def batches():
    yield from zip(*(each.split(4) for each in points().tensors))


def ten_or_seven(count, seed):
    all_of_them = [*zip(*(each.split(3) for each in points(50, seed).tensors))]
    if "TF_CONFIG" not in os.environ:
        return all_of_them
    return all_of_them[10:] if torch.distributed.get_rank() else all_of_them[:10]


def of_the_model(model, batch):
    print("drawn", torch.rand(()).item())
    return nn.functional.cross_entropy(model[3](model[:3](batch[0])), batch[1])


def count(model, batches):
    return {"examples": sum(len(y) for _, y in batches)}


def lower(name, parameter):
    return torch.ones_like(parameter).tril()
"""
JOB = """
epochs = 3
model = "model:build"
loss = "cross_entropy"
data = { function = "model:points", batch_size = 4 }
schedule = "cosine"
checkpoints = { every_steps = 4 }

[optimizer]
lr = 0.05
clip_norm = 0.5
ema_decay = 0.5
masks = [{ match = "0.weight", function = "model:lower" }]
groups = [{ match = "0.bias", frozen = true }]

[evaluation]
data.arguments = { count = 37, seed = 2 }
metrics = ["accuracy", "auc"]
"""
TWICE = "data.batch_size=8"
GENERATOR = ["data={function: model:batches, batch_size: null}", "epochs=null", "steps=9"]
# Each job's overrides. One process at twice the batch size must come to the same.
ALIKE = {
    "replicate": [],
    "overlap": ["cluster.overlap=true"],
    "shard": ["cluster={strategy: shard, units: [model:Block]}"],
    "unused layer": ["model.arguments.spare=true"],
    "own function": ["evaluation.function=model:count"],
    "one example": ["evaluation.data.arguments.count=1", "evaluation.metrics=[accuracy]"],
    "generator": [*GENERATOR, "evaluation.data={function: model:points, batch_size: 4}"],
    "records": [
        "data={function: null, files: points.tfrecord, target: y, shuffle: false}",
        "evaluation.data=null",
        "evaluation.data.files=points.tfrecord",
    ],
}
UNEVEN = [
    "cluster.split_data=false",
    "evaluation.data={function: model:ten_or_seven, batch_size: null}",
]
DROPOUT = ["model.arguments={dropout: 0.3, lazy: true}", "loss=model:of_the_model"]


def train(folder, name, overrides):
    words = [folder / "job.toml", "--dir", folder / name, "--json", *sets(*overrides)]
    result = stepwell("train", *words)
    assert result.exit_code == 0, (name, result.output)
    return result.stdout, result.stderr


def as_a_task(folder, addresses, index):
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    found = {name: train(folder, name, overrides) for name, overrides in ALIKE.items()}
    found["uneven"] = train(folder, "uneven", UNEVEN)
    found["dropout"] = train(folder, "dropout", DROPOUT)
    if index == 0:
        shutil.copytree(folder / "dropout", folder / "resumed")
        shutil.rmtree(sw.latest_checkpoint(folder / "resumed"))
    dist.barrier()
    found["resumed"] = train(folder, "resumed", DROPOUT)
    found["from one"] = train(folder, "from one", [])
    found["finished"] = train(folder, "shard", ALIKE["shard"])
    return found


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in held]


def together(folder, *calls):
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(processes.started(*call, result=folder / f"{at}.pt"))
            for at, call in enumerate(calls)
        ]
        for process in started:
            process.join(processes.PATIENCE)
        assert [process.exitcode for process in started] == [0] * len(calls)
    return [torch.load(folder / f"{at}.pt") for at in range(len(calls))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    (folder / "model.py").write_text(CODE)
    (folder / "job.toml").write_text(JOB)
    with sw.data.TFRecordWriter(folder / "points.tfrecord") as writer:
        for x in torch.randn(48, 4, generator=torch.Generator().manual_seed(1)):
            writer.write({"x": x.tolist(), "y": int(x[0] > 0)})
    return folder


@pytest.fixture(scope="module")
def outputs(folder):
    train(folder, "from one", [TWICE])
    shutil.rmtree(sw.latest_checkpoint(folder / "from one"))
    addresses = free_addresses(2)
    return together(folder, *[(as_a_task, folder, addresses, index) for index in (0, 1)])


def assert_alike(folder, name, other, **tolerances):
    first, second = (dict(sw.load_checkpoint(folder / each)) for each in (name, other))
    torch.testing.assert_close(first, second, **tolerances)


@pytest.mark.parametrize("name", ALIKE)
def test_two_workers_match_one_at_twice_the_batch_size(folder, outputs, name):
    twice = "accumulate=2" if name == "generator" else TWICE
    alone = json.loads(train(folder, f"{name} alone", [*ALIKE[name], twice])[0])
    found = json.loads(outputs[0][name][0])
    assert found["step"] == alone["step"]
    assert found["metrics"] == pytest.approx(alone["metrics"], abs=1e-5)
    assert_alike(folder, name, f"{name} alone")


def test_only_the_chief_prints(folder, outputs):
    assert {text for name in ALIKE for text in outputs[1][name]} == {""}
    assert outputs[1]["from one"] == ("", "")
    assert (folder / "shard" / "result.json").read_text() == outputs[0]["shard"][0]
    assert outputs[0]["finished"][0] == outputs[0]["shard"][0]


@pytest.mark.parametrize("name", ["uneven", "shard", "overlap"])
def test_evaluate_counts_the_records_that_the_workers_did(folder, outputs, name):
    """In the uneven job one rank has 10 batches, and the other 7."""
    expected = json.loads(outputs[0][name][0])["metrics"]
    assert printed("evaluate", folder / name)["metrics"] == pytest.approx(expected, abs=1e-6)


def test_export_joins_the_shards(folder, outputs):
    printed("export", folder / "shard", folder / "shard.safetensors", "--raw")
    exported = safetensors.torch.load_file(folder / "shard.safetensors")
    torch.testing.assert_close(exported, dict(sw.load_checkpoint(folder / "replicate")))


def test_each_worker_has_its_own_draws_and_resumes_them(folder, outputs):
    drawn = [
        {line for line in each["dropout"][1].splitlines() if line.startswith("drawn")}
        for each in outputs
    ]
    assert len(drawn[1]) > 18
    assert len(drawn[0] & drawn[1]) <= 2  # in shaping the lazy layer, and as the run's first
    assert "Resuming from" in outputs[0]["resumed"][1]
    assert_alike(folder, "dropout", "resumed", atol=0, rtol=0)


def test_a_run_goes_on_with_another_number_of_workers(folder, outputs):
    assert "workers: 1 -> 2" in outputs[0]["from one"][1]
    assert json.loads(outputs[0]["from one"][0])["step"] == 18
    shutil.copytree(folder / "shard", folder / "to one")
    shutil.rmtree(sw.latest_checkpoint(folder / "to one"))
    result, said = train(folder, "to one", [TWICE])
    assert "workers: 2 -> 1" in said
    assert json.loads(result)["step"] == 18


def test_the_digits_job_on_two_workers(tmp_path, capfd):
    words = ["--workers", 2, "--dir", tmp_path, *sets("steps=150", "data.batch_size=32")]
    status = stepwell("train", "--json", *words).exit_code
    result, said = capfd.readouterr()
    assert status == 0, said
    assert json.loads(result)["metrics"]["accuracy"] >= 0.97
    assert said.count("[150/150") == 1  # from one rank only
    assert json.loads((tmp_path / "settings.json").read_text())["workers"] == 2


def with_servers(folder, cluster, kind, index):
    task = {"type": kind, "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    return train(folder, "served", ["cluster={aggregate: 2, timeout: 60}"])


def test_parameter_servers_run_the_same_command(folder):
    kinds = ["chief", "worker", "ps"]
    cluster = {kind: [address] for kind, address in zip(kinds, free_addresses(3), strict=True)}
    calls = [(with_servers, folder, cluster, kind, 0) for kind in [*kinds, "evaluator"]]
    chief, worker, server, evaluator = together(folder, *calls)
    assert worker == server == ("", "")
    alone = json.loads(train(folder, "not served", [TWICE])[0])
    for found in (json.loads(chief[0]), json.loads(evaluator[0])):
        assert found["step"] == alone["step"]
        assert found["metrics"] == pytest.approx(alone["metrics"], abs=1e-5)
    assert_alike(folder, "served", "not served")


def with_mistakes(job):
    store = dist.distributed_c10d._get_default_store()
    os.environ.update(
        WORLD_SIZE="2",
        RANK=str(dist.get_rank()),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(store._underlying_non_prefix_store.port),
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    mistakes = ["cluster.stratgy=shard", "optimizer.groups.0.match=nothing"]
    results = [stepwell("train", job, "--set", mistake) for mistake in mistakes]
    return [(result.exit_code, result.output) for result in results]


def test_under_a_launcher_a_mistake_is_shown_once(folder, tmp_path):
    found = ranks.results(2, with_mistakes, folder / "job.toml", scratch=tmp_path)
    for (first, said), (second, also) in zip(*found, strict=True):
        assert (first, second, (said + also).count("Error:")) == (1, 1, 1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.timeout=0", "timeout must be"),
        ("cluster.aggregate=0", "aggregate must be"),
        ("cluster=fsdp", "'shard'"),
        ("cluster.units=[model:Block]", 'goes with strategy = "shard"'),
        ("cluster={strategy: shard, units: [model:build]}", "no subclass of torch.nn.Module"),
        ("cluster={strategy: shard, overlap: true}", 'goes with strategy = "replicate"'),
    ],
)
def test_mistakes_in_the_table(folder, override, message):
    assert message in refusal("train", folder / "job.toml", "--set", override)


def test_mistakes_in_starting(monkeypatch):
    assert "goes with --workers" in refusal("train", "--restarts", 1)
    monkeypatch.setenv("TF_CONFIG", "{")
    assert "TF_CONFIG cannot be used" in refusal("train")
    cluster = {"cluster": {"worker": free_addresses(2)}, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(cluster))
    assert "one of a cluster already" in refusal("train", "--workers", 2)


def test_a_record_from_before_clusters_shows_no_change(tmp_path):
    job = projects.project(tmp_path)
    projects.train(job)
    file = tmp_path / "runs" / "job" / "settings.json"
    record = json.loads(file.read_text())
    del record["workers"], record["settings"]["cluster"]
    file.write_text(json.dumps(record))
    assert "differ" not in projects.train(job)[1]
