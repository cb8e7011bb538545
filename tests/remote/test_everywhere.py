"""A URL works wherever a path does, and its secrets stay out of sight."""

import json
import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import stepwell as sw
from stepwell import _filesystem as fs
from stepwell import _urls
from stepwell import v1 as train
from stepwell._filesystem import remote_file
from stepwell.cli import main
from stepwell.errors import CheckpointError
from tests.checkpoint.runs import described, opened, state_of
from tests.helpers import assert_same_bits
from tests.jobs import projects
from tests.remote import s3
from tests.session import runs


def test_a_session_in_tensorflows_format(bucket):
    def run(folder, steps, format=None):
        hooks = [sw.hooks.Checkpointer(keep=1, format=format)] if folder else []
        return runs.classifier(folder, hooks=hooks, max_steps=steps)

    run(f"{bucket}/run", 2, "tensorflow")
    assert_same_bits(run(f"{bucket}/run", 4), run(None, 4))
    files = s3.contents(f"{bucket}/run")
    assert sorted(name for name in files if "ckpt" in name) == [
        "model.ckpt-4.data-00000-of-00001",
        "model.ckpt-4.index",
    ]
    assert files["checkpoint"].startswith(b'model_checkpoint_path: "model.ckpt-4"')
    assert sw.latest_checkpoint(f"{bucket}/run/") == f"{bucket}/run/model.ckpt-4"


def test_savers_and_their_state_file(memory):
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    saver = train.Saver(model, max_to_keep=2)
    prefixes = [saver.save(None, f"{memory}/model.ckpt", global_step=step) for step in range(3)]
    assert [train.checkpoint_exists(each) for each in prefixes] == [False, True, True]
    assert train.get_checkpoint_state(memory).all_model_checkpoint_paths == prefixes[1:]
    assert len(train.get_checkpoint_mtimes(prefixes)) == 2
    train.Saver(other).restore(None, train.latest_checkpoint(memory))
    assert_same_bits(other.state_dict(), model.state_dict())

    manager = train.CheckpointManager(train.Checkpoint(net=model), f"{memory}/objects", 1)
    assert [manager.save(), manager.save()][1:] == manager.checkpoints
    later = train.CheckpointManager(train.Checkpoint(net=other), f"{memory}/objects", 1)
    assert later.latest_checkpoint == f"{memory}/objects/ckpt-2"

    path = train.write_graph(model, memory, "graph.pbtxt", example_inputs=(torch.ones(1, 2),))
    assert b"node {" in fs.read_bytes(path)
    sw.porting.save(f"{memory}/ported/model.ckpt", model)
    sw.init_from_checkpoint(f"{memory}/ported", third := nn.Linear(2, 2))
    assert_same_bits(third.state_dict(), model.state_dict())


@pytest.mark.parametrize("place", ["memory", "disk"])
def test_a_monitored_session_resumes_and_stops_when_its_folder_is_anothers(memory, tmp_path, place):
    folder = memory if place == "memory" else str(tmp_path / "run")

    def session():
        train.reset_default_graph()
        step = train.get_or_create_global_step()
        scaffold = train.Scaffold(saver=train.Saver({"global_step": step}))
        options = dict(checkpoint_dir=folder, scaffold=scaffold, save_checkpoint_steps=1)
        return train.MonitoredTrainingSession(**options), step

    for expected in (1, 2):
        monitored, step = session()
        with monitored:
            monitored.run(lambda step=step: step.add_(1))
        assert step == expected
    monitored, step = session()
    if place == "disk":
        Path(folder).rename(tmp_path / "moved")
    fs.of(folder).claim(folder).release()
    with pytest.raises(CheckpointError, match="leaves the folder as it is"), monitored:
        monitored.run(lambda: step.add_(1))
    assert not train.checkpoint_exists(f"{folder}/model.ckpt-3")


def write_shards(folder, suffix=""):
    for shard in range(3):
        with sw.data.TFRecordWriter(f"{folder}/part-{shard}.tfrecord{suffix}") as writer:
            for number in range(40):
                writer.write({"n": 100 * shard + number, "filler": torch.randn(50)})


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_remote_shards_resume_exactly(memory, monkeypatch, suffix):
    monkeypatch.setattr(remote_file, "_BLOCK", 1000)
    write_shards(memory, suffix)

    def dataset(files):
        return sw.data.TFRecordDataset(files, batch_size=7, shuffle=True, shuffle_buffer=16)

    whole = [batch["n"].flatten().tolist() for batch in dataset(memory)]
    assert len({number for batch in whole for number in batch}) == 120
    first, second = dataset(f"{memory}/part-?.*"), dataset(memory)
    seen = [batch["n"].flatten().tolist() for _, batch in zip(range(9), first, strict=False)]
    second.load_state_dict(first.state_dict())
    assert seen + [batch["n"].flatten().tolist() for batch in second] == whole


def test_shards_are_read_ahead_by_forked_workers_and_through_an_outage(server, bucket, monkeypatch):
    monkeypatch.setattr(remote_file, "_BLOCK", 2000)
    write_shards(bucket)
    dataset = sw.data.TFRecordDataset(f"{bucket}/*.tfrecord", batch_size=40, threads=0)
    ranges = []

    def fault(request):
        ranges.append(request.environ.get("HTTP_RANGE"))
        return s3.outage(request) if 3 < len(ranges) < 12 else None

    with server.failing(fault):
        expected = [batch["n"].tolist() for batch in dataset]
    assert len(expected) == 3
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=1, multiprocessing_context="fork"
    )
    assert [batch["n"].tolist() for batch in loader] == expected


def test_a_reader_that_goes_straight_on_finds_the_next_blocks_coming(memory, monkeypatch):
    monkeypatch.setattr(remote_file, "_BLOCK", 10)
    fs.replace_file(f"{memory}/file", bytes(range(200)))
    file, into = fs.of(memory).open(f"{memory}/file"), memoryview(bytearray(10))
    for offset, coming in [(100, []), (0, []), (10, [2, 3, 4, 5]), (20, [3, 4, 5, 6])]:
        assert file.read_at(offset, into) == 10
        assert (into[0], list(file._coming)) == (offset, coming)


def test_the_commands(memory, tmp_path):
    job, run = projects.project(tmp_path), f"{memory}/run"
    projects.train(job, "evaluation.data.arguments.seed=2", "steps=4", f"dir={run}")
    _, said = projects.train(job, "evaluation.data.arguments.seed=2", directory=run)
    assert f"Resuming from {run}/step-00000004" in said
    assert_same_bits(dict(sw.load_checkpoint(run)), projects.weights(job))

    def command(*words):
        result = CliRunner().invoke(main, [*map(str, words), "--json"])
        assert result.exit_code == 0, (result.output, result.exception)
        return json.loads(result.stdout)

    assert command("check", job, "--dir", run)["run"]["would"] == "resume"
    assert command("evaluate", run)["step"] == 10
    assert list(command("inspect", run, "--verify")["checkpoints"])[-1] == "step-00000010"
    assert "loss" in command("plot", run, "-o", tmp_path / "curves.png")["tags"]
    command("export", run, f"{memory}/out/")
    command("convert", f"{memory}/out/model.safetensors", f"{memory}/model.ckpt")
    assert command("inspect", f"{memory}/model.ckpt")["kind"] == "tensorflow checkpoint"
    write_shards(f"{memory}/data")
    assert command("inspect", f"{memory}/data/*")["records"] == 120
    for local_only in ("init", "train"):
        assert "must be a local path" in CliRunner().invoke(main, [local_only, memory]).output


def test_a_job_keeps_its_urls_secrets_out_of_its_record_and_its_log(tmp_path, memory):
    name = memory.removeprefix("memory://")
    job = projects.project(tmp_path)
    secret = "memory://me:hunter2@" + name
    hooks = f'hooks=[{{"name": "StopOnFile", "path": "{secret}/STOP"}}]'
    said = projects.train(job, hooks)[1] + projects.train(job, "steps=11")[1]
    assert "STOP" in said
    projects.train(job, hooks, "steps=12")
    assert "hunter2" not in said + (tmp_path / "runs/job/settings.json").read_text()


def test_an_evaluation_takes_the_secrets_from_the_jobs_file(tmp_path):
    evaluation = """
[evaluation.function]
function = "signed:length"
arguments.url = "memory://data?signature=hunter2"
"""
    job = projects.project(tmp_path, projects.JOB + evaluation)
    (tmp_path / "signed.py").write_text("def length(model, url):\n    return {'n': len(url)}")
    assert projects.train(job)[0]["metrics"] == {"n": 31}
    assert "hunter2" not in (tmp_path / "runs/job/settings.json").read_text()
    result = CliRunner().invoke(main, ["evaluate", str(tmp_path / "runs/job"), "--json"])
    assert json.loads(result.stdout)["metrics"] == {"n": 31}


def test_a_stored_run_from_a_bucket_goes_on(memory):
    """It was killed in its third save, and its second was of a pause."""
    stored = Path(__file__).with_name("run-version-1")
    fsspec.filesystem("memory").put(str(stored), memory, recursive=True)
    assert [row.step for row in sw.summary.read_scalars(memory)] == list(range(1, 7))
    assert sw.best_checkpoint(memory) == f"{memory}/step-00000004"
    with opened(memory, keep=1, keep_best="loss") as store:
        assert described(store.load_newest().state) == described(state_of(4))
        store.save(7, state_of(7), {"loss": 3})
    assert [name for name in fs.names_in(memory) if "step-" in name] == [
        "step-00000002",
        "step-00000007",
    ]
    assert fs.names_in(f"{memory}/{fs.GENERATIONS}") == ["00000002"]
    with sw.summary.EventWriter(memory) as writer:
        writer.rewind(5)
    assert [row.step for row in sw.summary.read_scalars(memory)] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        ("ftp://me:hunter2@host/run", "ftp://me@host/run"),
        ("s3://AKIA:ab/c+d@bucket/run", "s3://AKIA@bucket/run"),
        ("sftp://me:p@ss@host:22/a@b", "sftp://me@host:22/a@b"),
        ("https://host:8080/a@b/c.tfrecord?sig=0123456789&v=2", "https://host:8080/a@b/c.tfrecord"),
        ("abfs://container@account/run", None),
        ("s3://bucket/model-?????-of-00002", None),
        ("simplecache::s3://bucket/day=1/part-?", None),
    ],
)
def test_secrets_are_taken_off_and_put_back(given, clean, monkeypatch):
    monkeypatch.setattr(_urls, "_passwords", {})
    monkeypatch.setattr(_urls, "_queries", {})
    url = _urls.parse(given)
    assert url == _urls.redacted(given) == (clean or given)
    assert _urls.with_secrets(url) == given
    assert pickle.loads(pickle.dumps(url)) == url
    assert clean is None or given.encode() not in pickle.dumps(url)


def test_a_signature_goes_only_where_it_was_given_for(monkeypatch):
    monkeypatch.setattr(_urls, "_queries", {})
    _urls.parse("https://host/run?sig=1"), _urls.parse("https://site?sig=2")
    signed = ["host/run", "host/run/file", "host/run.index", "site/file"]
    others = ["host/runs", "host", "site.example/file"]
    assert [u for u in signed + others if "?" in _urls.with_secrets(f"https://{u}")] == signed


def test_a_signed_url_is_used_but_never_shown(tmp_path):
    write_shards(tmp_path)
    data, secret = (tmp_path / "part-0.tfrecord").read_bytes(), "0123456789abcdef"

    class Handler(BaseHTTPRequestHandler):
        """As Python's own server, it knows nothing of ranges."""

        def do_GET(self):
            is_refused = secret not in self.path or (
                "broken" in self.path and "Range" in self.headers
            )
            self.send_response(403 if is_refused else 200)
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Content-Type", "application/octet-stream")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            root = f"http://127.0.0.1:{server.server_port}"
            dataset = sw.data.TFRecordDataset(f"{root}/a.tfrecord?sig={secret}", batch_size=40)
            assert [len(batch["n"]) for batch in dataset] == [40]
            assert secret not in json.dumps([dataset.files, dataset.state_dict()])
            with pytest.raises(PermissionError, match="403") as caught:
                list(sw.data.read_records(f"{root}/broken.tfrecord?sig={secret}"))
            assert secret not in str(caught.getrepr(style="no"))
        finally:
            server.shutdown()


def test_a_file_url_is_a_disk(tmp_path):
    runs.classifier(f"file://{tmp_path}/run", max_steps=1)
    assert sw.latest_checkpoint(f"file://{tmp_path}/run") == str(tmp_path / "run/step-00000001")
    assert (tmp_path / "run" / fs.LOCK).exists()
