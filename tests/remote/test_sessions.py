"""Runs whose folder is a bucket."""

import contextlib
import itertools
import os
import random
import signal
import threading
import warnings

import pytest
import torch
import torch.distributed as dist

import stepwell as sw
from stepwell import _filesystem as fs
from stepwell._filesystem import growing, outages
from stepwell.errors import CheckpointError
from stepwell.session.hooks import _remote_flag
from tests.checkpoint.runs import save
from tests.distributed import ranks
from tests.helpers import assert_same_bits
from tests.remote import s3
from tests.session import processes, runs


def curves(folder):
    return sorted((row.tag, row.step, row.value) for row in sw.summary.read_scalars(folder))


def train(endpoint, folder):
    s3.use(endpoint)
    saver = sw.hooks.Checkpointer(every_steps=4, keep=1)
    hooks = [saver, sw.hooks.Summaries(every_steps=1)]
    return runs.classifier(folder, hooks=hooks, max_steps=16)


def killer(processes_, requests):
    """Kills one of the processes once the store has had this many requests."""
    count = itertools.count()

    def fault(request):
        if next(count) == requests:
            os.kill(random.Random(requests).choice(processes_).pid, signal.SIGKILL)

    return fault


def test_a_run_that_is_killed_at_random_ends_with_the_same_bits(server, bucket, tmp_path):
    chance, arguments = random.Random(0), (train, server.endpoint, f"{bucket}/run")
    reached = set()
    for _ in range(3):
        with processes.started(*arguments, result=tmp_path / "result") as process:
            with server.failing(killer([process], chance.randrange(20, 70))):
                process.join(processes.PATIENCE)
            assert process.exitcode in (0, -signal.SIGKILL)
        reached.add(sw.latest_checkpoint(f"{bucket}/run"))
    assert len(reached) > 1
    resumed = processes.finished(*arguments, result=tmp_path / "result")
    whole = processes.finished(
        train, server.endpoint, tmp_path / "whole", result=tmp_path / "result"
    )
    assert_same_bits(resumed, whole)
    assert curves(f"{bucket}/run") == curves(tmp_path / "whole")


def train_on_ranks(endpoint, folder):
    s3.use(endpoint)
    runs.seed()
    model = sw.distributed.replicate(runs.network(6, 3))
    optimizer = sw.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(dist.get_rank())
    options = dict(max_steps=12, save_steps=3, keep=1, progress=False)
    session = sw.Session(folder, model=model, optimizer=optimizer, **options)
    with warnings.catch_warnings(record=True, action="always") as told, session:
        while not session.should_stop():
            session.run(lambda: session.minimize(model(torch.randn(4, 6)).square().mean()))
    return dict(model.state_dict()), [str(each.message) for each in told]


def test_two_ranks_that_are_killed_at_random_end_with_the_same_bits(server, bucket, tmp_path):
    chance, arguments = random.Random(0), (2, train_on_ranks, server.endpoint)
    for _ in range(2):
        with (
            ranks.started(*arguments, f"{bucket}/run", scratch=tmp_path) as started,
            server.failing(killer(started, chance.randrange(30, 80))),
        ):
            while all(each.exitcode is None for each in started):
                started[0].join(0.02)
    resumed = ranks.results(*arguments, f"{bucket}/run", scratch=tmp_path)
    assert_same_bits(resumed, ranks.results(*arguments, tmp_path / "whole", scratch=tmp_path))


def test_an_outage_for_one_rank_costs_all_the_same_save(server, bucket, tmp_path):
    with server.failing(lambda r: s3.outage(r) if "00006/state-1" in r.path else None):
        results = ranks.results(2, train_on_ranks, server.endpoint, bucket, scratch=tmp_path)
    for _, told in results:
        assert [line.partition(",")[0] for line in told if "not saved" in line] == [
            "Step 6 was not saved"
        ]
    assert [name for name in fs.names_in(bucket) if "step-" in name] == ["step-00000012"]


@pytest.mark.parametrize("background", [True, False])
def test_an_outage_costs_saves_and_warnings_but_not_the_run(server, bucket, background):
    saved = []

    def inside(session):
        server.fault = s3.outage if 5 <= session.step < 14 else lambda request: None

    saver = sw.hooks.Checkpointer(
        every_steps=4, background=background, after_save=lambda step, _: saved.append(step)
    )
    expected = pytest.warns(UserWarning, match="delayed|was not saved|could not be removed")
    with server.failing(lambda _: None), expected as told:
        result = runs.classifier(bucket, inside=inside, hooks=[saver])
    assert any("Step 8 was not saved" in str(each.message) for each in told)
    assert saved[-2:] == [16, 20]
    assert_same_bits(result, runs.classifier(None))
    assert sw.load_checkpoint(bucket).step == 20


def test_no_later_save_takes_the_place_of_the_best(server, bucket):
    failures = itertools.count()

    def inside(session):
        session.log(error=abs(session.step - 2))

    def fault(request):
        """It passes only if the upload is tried again and again."""
        is_hit = request.method == "PUT" and "step-00000002" in request.path
        return s3.outage(request) if is_hit and next(failures) < 8 else None

    saver = sw.hooks.Checkpointer(every_steps=1, keep=1, keep_best="error")
    with server.failing(fault), pytest.warns(UserWarning, match="step 2 is delayed"):
        runs.classifier(bucket, inside=inside, hooks=[saver], max_steps=3)
    assert sw.load_checkpoint(sw.best_checkpoint(bucket)).metrics["error"] == 0


def test_those_who_follow_or_read_a_run_wait_out_an_outage(server, bucket):
    def for_a_while():
        count = itertools.count()
        return server.failing(lambda request: s3.outage(request) if next(count) < 4 else None)

    with server.failing(s3.outage), pytest.raises((OSError, CheckpointError)):
        next(sw.checkpoints_iterator(bucket))  # the address may be wrong
    follower = sw.checkpoints_iterator(bucket)
    for step in (1, 2):
        save(bucket, step)
        with for_a_while() if step == 2 else contextlib.nullcontext():
            assert next(follower) == f"{bucket}/step-0000000{step}"
    fs.replace_file(f"{bucket}/file", b"text")
    file = fs.of(bucket).open(f"{bucket}/file")
    with for_a_while():
        assert file.read_all() == b"text"


@pytest.mark.parametrize("lasts", [5, None])
def test_the_last_save_waits_for_the_store(server, bucket, monkeypatch, lasts):
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 30 if lasts else 0.1)
    count = itertools.count()

    def fault(request):
        return (
            s3.outage(request) if "step-" in request.path and next(count) < (lasts or 1e9) else None
        )

    with server.failing(fault):
        if lasts:
            with pytest.warns(UserWarning, match="step 2 is delayed|Step 2 was not saved"):
                runs.classifier(bucket, max_steps=2)
            assert sw.load_checkpoint(bucket).step == 2
        else:
            with warnings.catch_warnings(action="ignore"), pytest.raises(OSError, match="step-0"):
                runs.classifier(bucket, max_steps=2)


def test_tensorboard_reads_the_pieces_of_a_run_that_was_restarted(memory, tmp_path, monkeypatch):
    from tests.summary import reading  # which takes a second, in each forked process too

    monkeypatch.setattr(growing, "_PIECE_BYTES", 300)
    for start, end in [(0, 30), (12, 25), (20, 22)]:
        with sw.summary.EventWriter(memory) as writer:
            writer.rewind(start)
            for step in range(start, end):
                writer.scalar("loss", start, step)
    expected = [(step, max(s for s in (0, 12, 20) if s <= step)) for step in range(22)]
    assert [(row.step, row.value) for row in sw.summary.read_scalars(memory)] == expected
    assert len(fs.names_in(memory)) > 8
    for name in fs.names_in(memory):
        (tmp_path / name).write_bytes(fs.read_bytes(f"{memory}/{name}"))
    assert reading.scalars(tmp_path) == {"loss": expected}
    shown = reading.tensors_in(reading.for_plugins(tmp_path))
    assert shown == {"loss": expected}


def test_values_are_uploaded_unasked_and_outlast_an_outage(server, bucket, monkeypatch):
    monkeypatch.setattr(growing, "_DELAY_SECONDS", 0.01)
    count, arrived = itertools.count(), threading.Event()

    def fault(request):
        if request.method == "PUT":
            return s3.outage(request) if next(count) < 3 else arrived.set()
        return None

    with server.failing(fault), sw.summary.EventWriter(bucket) as writer:
        writer.scalar("loss", 1, 1)
        assert arrived.wait(30)
    assert [row.value for row in sw.summary.read_scalars(bucket)] == [1]


def test_the_hooks_that_touch_the_folder(memory, monkeypatch):
    monkeypatch.setattr(_remote_flag, "_PERIOD_SECONDS", 0.001)
    hooks = [sw.hooks.StopOnFile(), sw.hooks.Profiler(first_step=1, steps=1)]

    def inside(session):
        if session.step == 3:
            fs.replace_file(session.directory / "STOP", b"")

    step, _ = runs.classifier(memory, hooks=hooks, inside=inside, max_steps=10**5)["counts"]
    assert 3 <= step < 10**5
    assert runs.classifier(memory, hooks=hooks, max_steps=10**5)["counts"][0] == step
    assert fs.read_bytes(f"{memory}/trace-1-1.json").lstrip().startswith(b"{")
    runs.classifier(None, max_steps=1, hooks=[sw.hooks.WaitForStep(step, memory, timeout=1)])
