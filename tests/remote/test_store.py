"""The commit and the claim, against an S3 server."""

import contextlib
import itertools
import re

import pytest
import torch

import stepwell as sw
from stepwell import _filesystem as fs
from stepwell._filesystem import client, outages, remote_file
from stepwell.errors import CheckpointError
from tests.checkpoint import runs
from tests.checkpoint.runs import described, load, opened, save, state_of
from tests.remote import s3


def names(url):
    return [name for name in fs.names_in(url) if name != fs.GENERATIONS]


def test_whichever_request_of_a_save_is_the_last_a_checkpoint_is_whole(server, bucket):
    """That request is carried out, but its answer and all later requests fail."""
    newest, outcomes = 1, []
    with opened(bucket, keep=1) as store:
        store.save(1, state_of(1), {}, background=False)
        for last in itertools.count():
            step, count = last + 2, itertools.count()

            def fault(request, count=count, last=last):
                if (number := next(count)) < last:
                    return None
                return s3.LostAnswer("AccessDenied") if number == last else "AccessDenied"

            with server.failing(fault), contextlib.suppress(OSError, CheckpointError, UserWarning):
                store.save(step, state_of(step), {}, background=False)
            saved = store.load_newest()
            assert saved.step in (newest, step)
            newest = saved.step
            assert described(saved.state) == described(state_of(newest))
            outcomes.append(newest == step)
            if next(count) <= last:
                break
            # So that each save begins from the same state, and has the same requests to make.
            for name in set(names(bucket)) - {saved.path.name}:
                s3.client().rm(f"{bucket}/{name}", recursive=True)
    assert names(bucket) == [saved.path.name]
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(False), outcomes.count(True)) > 5


def test_a_request_whose_answer_is_lost_is_repeated(server, bucket):
    seen = set()

    def first_time(request):
        if request.method == "PUT" and request.path not in seen:
            seen.add(request.path)
            return s3.LostAnswer("InternalError")
        return None

    delay = pytest.warns(UserWarning, match="save of step 1 is delayed")
    with opened(bucket) as store, server.failing(first_time), delay:
        store.save(1, state_of(1), {}, background=False)
    assert names(bucket) == ["step-00000001"]
    assert load(bucket).step == 1


def test_a_flipped_bit_falls_back(bucket):
    file = f"{save(bucket, 1, 2)}/model.safetensors"
    data = s3.client().cat_file(file)
    s3.client().pipe_file(file, data[:-1] + bytes([data[-1] ^ 1]))
    remains = s3.contents(f"{bucket}/step-00000002")
    with pytest.warns(UserWarning, match="passed over"):
        assert sw.latest_checkpoint(bucket) == f"{bucket}/step-00000001"
    with pytest.warns(UserWarning, match="set aside as damaged-step-00000002"):
        assert load(bucket).step == 1
    assert names(bucket) == ["damaged-step-00000002", "step-00000001"]
    assert s3.contents(f"{bucket}/damaged-step-00000002") == remains


def test_a_failed_read_is_not_damage(server, bucket, monkeypatch):
    save(bucket, 1, 2)
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.05)
    failing = server.failing(lambda r: "InternalError" if r.path.endswith("tensors") else None)
    with failing, pytest.raises(CheckpointError, match="could not be read"):
        load(bucket)
    assert names(bucket) == ["step-00000001", "step-00000002"]


def test_a_listing_of_over_a_thousand_keys_is_complete(server, bucket):
    from moto.s3.models import s3_backends

    backend = s3_backends["123456789012"]["aws"]
    for number in range(1100):
        backend.put_object(bucket.removeprefix("s3://"), f"run/note-{number}/text", b"")
    save(f"{bucket}/run", 1, 2, keep=1)
    assert len(names(f"{bucket}/run")) == 1101
    assert load(f"{bucket}/run").step == 2


def test_large_files_go_in_parts_and_come_back_in_blocks(server, bucket, monkeypatch):
    monkeypatch.setattr(client, "_PART_BYTES", 5 << 20)
    monkeypatch.setattr(remote_file, "_BLOCK", 1 << 20)
    state = {"models": {"model": {"w": torch.randn(3 << 20), "b": torch.ones(3).double()}}}
    with opened(bucket) as store:
        denied = server.failing(lambda r: "AccessDenied" if "partNumber=2" in r.query else None)
        with denied, pytest.raises(PermissionError, match=r"model\.safetensors"):
            store.save(1, state, {}, background=False)
        assert s3.client().list_multipart_uploads(bucket.removeprefix("s3://")) == []
        assert list(s3.contents(f"{bucket}/step-00000001")) == [".stepwell-upload"]
        store.save(1, state, {}, background=False)
    assert names(bucket) == ["step-00000001.1"]
    assert torch.equal(sw.load_variable(bucket, "w"), state["models"]["model"]["w"])


@pytest.mark.parametrize("when", ["before", "manifest.json", "pruning"])
def test_a_newer_run_starts_at_once_and_the_older_one_leaves_its_files(server, bucket, when):
    started = []

    def start_newer():
        started.append(True)
        with opened(bucket, keep=1) as newer:
            newer.save(2, state_of(20), {}, background=False)
        started.append(s3.contents(bucket))

    def at_that_moment(request):
        late = {"manifest.json": "state.json", "pruning": "step-00000001/manifest.json"}
        if not started and request.path.endswith(late[when]):
            start_newer()

    with opened(bucket, keep=1) as older:
        older.save(1, state_of(1), {}, background=False)
        if when == "before":
            start_newer()

        def go_on():
            for step in (2, 3):
                older.save(step, state_of(step), {}, background=False)

        stopped = pytest.raises(CheckpointError, match="A newer run has taken over")
        with server.failing(at_that_moment), stopped:
            go_on()
    assert started[1].items() <= s3.contents(bucket).items()
    assert load(bucket).state["state"]["value"] == 20


def test_a_run_whose_folder_was_cleared_stops(bucket):
    with opened(f"{bucket}/run") as older:
        s3.client().rm(f"{bucket}/run", recursive=True)
        save(f"{bucket}/run", 5)
        with pytest.raises(CheckpointError, match="removed, moved or replaced"):
            older.save(9, state_of(9), {}, background=False)
    assert names(f"{bucket}/run") == ["step-00000005"]


@pytest.mark.parametrize("how", ["ignores", "refuses"])
def test_a_store_without_conditional_writes_gets_a_warning(server, bucket, how):
    def unconditional(request):
        had_one = request.environ.pop("HTTP_IF_NONE_MATCH", None)
        return "NotImplemented" if had_one and how == "refuses" else None

    with server.failing(unconditional), pytest.warns(UserWarning, match="no conditional writes"):
        save(bucket, 1, 2, keep=1)
    assert load(bucket).step == 2


def test_what_is_wrong_at_the_start_is_one_clear_error(server, bucket):
    methods = set()  # some stores make a bucket at its first PUT
    missing = pytest.raises(CheckpointError, match=r"bucket does not exist\. Make the bucket first")
    with server.failing(lambda request: methods.add(request.method)), missing:
        load("s3://no-such-bucket/run")
    assert methods <= {"HEAD", "GET"}
    for method in ("GET", "PUT"):
        denied = server.failing(lambda r, m=method: "AccessDenied" if r.method == m else None)
        with denied, pytest.raises(CheckpointError, match="needs the permissions"):
            load(f"{bucket}/run")
    with server.failing(s3.outage), pytest.raises(CheckpointError, match="Check the address"):
        load(f"{bucket}/run")


def test_a_run_needs_no_right_to_the_whole_bucket(server, bucket):
    with server.failing(lambda r: None if "run" in r.path + r.query else "AccessDenied"):
        save(f"{bucket}/run", 1)
        assert load(f"{bucket}/run").step == 1


def test_a_store_that_keeps_a_file_under_another_name_is_refused(server, bucket):
    def tidy(request):
        request.environ["PATH_INFO"] = request.path.replace("/./", "/")
        for key in ("RAW_URI", "REQUEST_URI"):
            request.environ[key] = request.environ[key].replace("/./", "/")

    with server.failing(tidy), pytest.raises(CheckpointError, match="does not list a file"):
        save(f"{bucket}/runs/./first", 1)


def test_a_missing_package_is_named(monkeypatch):
    import fsspec

    def missing(scheme):
        raise ImportError("no")

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(ImportError, match=re.escape("pip install 'stepwell[s3]'")):
        sw.Session("s3://bucket/run")


def test_a_run_is_copied_between_a_disk_and_a_bucket(bucket, tmp_path):
    save(tmp_path / "first", 1)
    s3.client().put(str(tmp_path / "first"), f"{bucket}/run", recursive=True)
    assert load(f"{bucket}/run").step == 1
    save(f"{bucket}/run", 2, 3)
    s3.client().rm_file(f"{bucket}/run/step-00000003/manifest.json")  # as if it were under way
    s3.client().get(f"{bucket}/run", str(tmp_path / "second"), recursive=True)
    assert described(load(tmp_path / "second").state) == described(state_of(2))
    save(tmp_path / "second", 4)
    assert runs.steps(tmp_path / "second") == [1, 2, 4]
