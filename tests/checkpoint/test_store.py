import contextlib
import errno
import fcntl
import math
import os
import shutil
import threading
import time
from unittest import mock

import google_crc32c
import numpy as np
import pytest
import safetensors.torch
import torch

from stepwell import storage
from stepwell.checkpoint import _staging, best_checkpoint, latest_checkpoint
from stepwell.checkpoint._store import Store
from stepwell.errors import CheckpointError
from stepwell.formats import checksum
from tests.checkpoint.disks import FullDisk, read_image
from tests.checkpoint.runs import (
    described,
    flip,
    load,
    names,
    opened,
    round_trip,
    save,
    state_of,
    steps,
)


@contextlib.contextmanager
def stalled_writer():
    go, real = threading.Event(), storage.create_folder
    with mock.patch.object(storage, "create_folder", lambda path: (go.wait(30), real(path))):
        try:
            yield go
        finally:
            go.set()


@pytest.mark.parametrize(
    "options",
    [
        dict(keep=0),
        dict(keep="2"),
        dict(keep_every_hours=0),
        dict(keep_best=True),
        dict(best_is="x"),
        dict(best_count=0),
    ],
)
def test_bad_options_are_named(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Store(tmp_path, **options)


def test_only_opening_makes_the_folder(tmp_path):
    store = Store(tmp_path / "a" / "b")
    with pytest.raises(CheckpointError, match="not open"):
        store.save(1, {}, {})
    store.close()
    assert names(tmp_path) == []
    assert load(tmp_path / "a" / "b") is None


def test_a_file_or_a_checkpoint_is_not_a_run(tmp_path):
    path = save(tmp_path, 1)
    with pytest.raises(CheckpointError, match="one checkpoint, not a run"):
        load(path)
    with pytest.raises(CheckpointError, match="is a file"):
        load(path / "state.json")


def test_a_second_writer_is_refused_and_disturbs_nothing(tmp_path):
    with opened(tmp_path):
        (temporary := storage.temporary_in(tmp_path, "checkpoint")).mkdir()
        for _ in range(2):
            second = Store(tmp_path)
            with pytest.raises(CheckpointError, match="in use by another run"):
                second.open()
            second.close()
        assert temporary.exists()
    assert load(tmp_path) is None
    assert not temporary.exists()


def test_without_locks_it_warns_and_goes_on(tmp_path):
    no_locks = mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "no locks"))
    with no_locks, pytest.warns(UserWarning, match="cannot be locked"):
        save(tmp_path, 1)
    assert load(tmp_path).step == 1


def test_a_save_holds_the_state_as_it_was_and_is_reported_once(tmp_path):
    state = state_of(1) | {"array": np.ones(3), "list": [1]}
    expected = described(state)
    with opened(tmp_path) as store, stalled_writer() as go:
        store.save(1, state, {"loss": 0.5})
        for value in (state["models"]["model"]["w"], state["array"], state["list"]):
            value += [1] if isinstance(value, list) else 1
        assert store.poll() is None
        go.set()
        saved = store.load_newest()
        assert (store.poll(), store.poll(), store.wait()) == ((1, saved.path), None, None)
    assert (described(saved.state), saved.metrics) == (expected, {"loss": 0.5})


def test_a_save_waits_for_the_one_before(tmp_path):
    with opened(tmp_path) as store, stalled_writer() as go:
        store.save(1, state_of(1), {})
        threading.Timer(0.02, go.set).start()
        store.save(2, state_of(2), {})
    shutil.rmtree(tmp_path / "step-00000002")
    assert described(load(tmp_path).state) == described(state_of(1))


def poll_for_long(store):
    for _ in range(3000):
        store.poll()
        time.sleep(0.01)


@pytest.mark.parametrize(
    "ask", [poll_for_long, Store.wait, Store.close, Store.load_newest, lambda s: s.save(2, {}, {})]
)
def test_a_background_failure_is_raised_once_by_whatever_comes_next(tmp_path, ask):
    with opened(tmp_path) as store, FullDisk(2):
        store.save(1, state_of(1), {})
        with pytest.raises(OSError, match="No space"):
            ask(store)
        assert store.wait() is None
    assert load(tmp_path) is None


def test_the_staging_buffer_is_reused_and_holds_shared_tensors_once(tmp_path):
    shared = torch.ones(1000)
    state = {"models": {"a": {"w": shared}, "b": {"x": torch.ones(1), "w": shared.detach()}}}
    with (
        mock.patch.object(_staging, "_allocate", wraps=_staging._allocate) as allocate,
        opened(tmp_path) as store,
    ):
        store.reserve(state)
        for step in range(3):
            store.save(step, state, {})
            store.reserve(state)
        assert described(store.load_newest().state) == described(state)
        assert [call.args[0] < 5000 for call in allocate.call_args_list] == [True]
        store.save(3, {"grown": torch.arange(9999)}, {})
        assert store.load_newest().state["grown"].tolist() == list(range(9999))


def test_large_tensors_are_copied_by_several_threads_and_read_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(_staging, "_PIECE", 100_001)
    torch.set_num_threads(3)
    state = [torch.randn(size) for size in (700_001, 3, 262_144)]
    save(tmp_path, 1, state=state)
    assert all(map(torch.equal, load(tmp_path).state, state))
    for position in (600, 1_500_000, -1):
        flip(file := tmp_path / "step-00000001" / "state.safetensors", position)
        with pytest.raises(CheckpointError, match="does not match its checksum"):
            latest_checkpoint(file)
        flip(file, position)


def test_a_save_waits_until_the_buffer_is_reserved(tmp_path):
    real = np.copyto
    late = mock.patch("numpy.copyto", lambda *args: (time.sleep(0.05), real(*args)))
    with opened(tmp_path) as store, late, stalled_writer() as go:
        store.reserve(state_of(7))
        store.save(7, state_of(7), {})
        threading.Timer(0.1, go.set).start()
        assert described(store.load_newest().state) == described(state_of(7))


def test_loaded_tensors_are_ordinary_and_their_own(tmp_path):
    with torch.inference_mode():
        path = save(tmp_path, 1)
        loaded = load(tmp_path).state["models"]["model"]["w"]
    before = read_image(path)
    loaded.add_(1).resize_(100)
    assert read_image(path) == before


@pytest.mark.parametrize("without_gil", [True, False])
def test_the_checksum_is_crc32c(without_gil):
    data = np.random.default_rng(0).integers(256, size=2_500_001, dtype=np.uint8)
    fallback = mock.patch.object(checksum, "_extend_without_gil", return_value=None)
    with contextlib.nullcontext() if without_gil else fallback:
        in_two = checksum.crc32c(data[7:], checksum.crc32c(data[:7]))
    assert in_two == google_crc32c.value(data.tobytes())


@pytest.mark.parametrize("start", [9800, 99_999_800])
def test_the_newest_are_kept_by_step_across_restarts(tmp_path, start):
    for step in (start, start + 100, start + 200):
        save(tmp_path, step, keep=2)
    assert set(names(tmp_path)) == {f"step-{start + 100:08d}", f"step-{start + 200:08d}"}
    assert load(tmp_path).step == start + 200


@pytest.mark.parametrize(("options", "kept"), [({}, 5), (dict(keep=None), 7)])
def test_five_are_kept_unless_told_otherwise(tmp_path, options, kept):
    save(tmp_path, *range(7), **options)
    assert steps(tmp_path) == list(range(7))[-kept:]


def test_one_is_kept_every_few_hours(tmp_path):
    for step in range(11):
        with mock.patch("time.time", return_value=step * 45 * 60.0):
            save(tmp_path, step, keep=1, keep_every_hours=2)
    assert steps(tmp_path) == [0, 3, 6, 9, 10]


@pytest.mark.parametrize(("best_is", "best"), [("min", 2), ("max", 4)])
def test_the_best_is_kept_among_those_that_have_a_number(tmp_path, best_is, best):
    for step, loss in enumerate([math.nan, 2, 1, None, 3, 1, 3, math.nan]):
        metrics = {"other": 0} if loss is None else {"loss": loss}
        save(tmp_path, step, metrics=metrics, keep=1, keep_best="loss", best_is=best_is)
    assert steps(tmp_path) == [best, 7]


def test_several_of_the_best_are_kept(tmp_path):
    for step, loss in enumerate([4, 1, 5, 2, 2, 3, 9]):
        save(tmp_path, step, metrics={"loss": loss}, keep=1, keep_best="loss", best_count=2)
    assert steps(tmp_path) == [1, 3, 6]


@pytest.mark.parametrize("how", ["removed", "moved", "re-pointed"])
@pytest.mark.parametrize("successor", [False, True])
def test_a_run_whose_folder_was_replaced_stops_and_touches_nothing(tmp_path, how, successor):
    run = tmp_path / "run"
    if how == "re-pointed":
        (tmp_path / "first").mkdir()
        run.symlink_to(tmp_path / "first")
    with opened(run, keep=1) as old:
        old.save(100, state_of(100), {}, background=False)
        if how == "re-pointed":
            run.unlink()
            (tmp_path / "second").mkdir()
            run.symlink_to(tmp_path / "second")
        else:
            shutil.rmtree(run) if how == "removed" else run.rename(tmp_path / "moved")
        if successor:
            save(run, 1, 2)
        before = read_image(tmp_path)
        for call in (lambda: old.save(101, {}, {}, background=False), old.load_newest):
            with pytest.raises(CheckpointError, match="removed, moved or replaced"):
                call()
    assert read_image(tmp_path) == before


def test_a_lock_file_that_is_tidied_away_is_taken_again(tmp_path):
    with opened(tmp_path) as store:
        (tmp_path / ".stepwell-lock").unlink()
        store.save(1, state_of(1), {}, background=False)
        with pytest.raises(CheckpointError, match="in use by another run"):
            load(tmp_path)


def test_a_step_that_is_saved_again_counts_once_and_keeps_its_metrics(tmp_path):
    save(tmp_path, 1, 2, metrics={"loss": 1, "accuracy": 1})
    for value in range(12):
        save(tmp_path, 2, state=state_of(value), metrics={"loss": value}, keep=2)
    saved = load(tmp_path)
    assert (saved.state["state"]["value"], saved.metrics) == (11, {"loss": 11, "accuracy": 1})
    assert steps(tmp_path) == [1, 2]


@pytest.mark.parametrize("how", ["copied", "linked", "moved"])
def test_a_run_goes_on_elsewhere_and_leaves_the_original(tmp_path, how):
    original, copy = tmp_path / "original", tmp_path / "copy [1]"
    save(original, 1, 2)
    before = read_image(original)
    if how == "linked":
        copy.mkdir()
        for name in names(original):
            (copy / name).symlink_to(original / name)
    else:
        (shutil.copytree if how == "copied" else shutil.move)(original, copy)
    assert load(copy).step == 2
    save(copy, 3, keep=1)
    assert names(copy) == ["step-00000003"]
    assert how == "moved" or read_image(original) == before


def test_other_files_are_left_alone(tmp_path):
    foreign = [
        "events.out.tfevents.1",
        "manifest.json",
        "state.json",
        "step-1",
        "step-00000001.png",
    ]
    save(tmp_path, 0)
    for name in foreign:
        (tmp_path / name).write_text("mine")
    save(tmp_path, 1, 2, keep=1)
    assert names(tmp_path) == sorted([*foreign, "step-00000002"])


def test_changing_directory_does_not_move_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with opened("run") as store:
        os.chdir("run")
        store.save(1, {}, {})
    assert steps(tmp_path / "run") == [1]


@pytest.mark.parametrize("allowed", [False, True])
def test_large_files_bypass_the_page_cache_where_they_may(allowed, tmp_path, monkeypatch):
    real, asked = fcntl.fcntl, []

    def control(file, command, flags=0):
        if flags & os.O_DIRECT:
            asked.append(os.path.basename(file.name))
            if not allowed:
                raise OSError(errno.EINVAL, "Invalid argument")
        return real(file, command, flags)

    monkeypatch.setattr(fcntl, "fcntl", control)
    odd = {"w": torch.randn(2**22 + 3), "b": torch.arange(5, dtype=torch.int8)}
    state = {"models": {"model": odd}, "state": {"slot": torch.randn(2**22 + 1)}}
    assert described(round_trip(tmp_path, state)["state"]) == described(state["state"])
    assert sorted(asked) == ["model.safetensors", "state.safetensors"]
    file = tmp_path / "step-00000001" / "model.safetensors"
    assert torch.equal(safetensors.torch.load_file(file)["w"], odd["w"])


def test_a_provisional_value_is_the_best_only_while_it_is_the_newest(tmp_path):
    with opened(tmp_path, keep=1, keep_best="loss") as store:
        store.save(1, state_of(1), {"loss": 2})
        store.save(2, state_of(2), {"loss": 1}, provisional=["loss", "absent"], background=False)
        assert steps(tmp_path) == [1, 2]
        assert best_checkpoint(tmp_path).endswith("2")
    with opened(tmp_path, keep=2, keep_best="loss") as store:
        store.save(3, state_of(3), {"loss": 3}, background=False)
        assert steps(tmp_path) == [1, 2, 3]
        assert best_checkpoint(tmp_path).endswith("1")
        store.save(4, state_of(4), {"loss": 3}, background=False)
    assert steps(tmp_path) == [1, 3, 4]


@pytest.mark.parametrize(
    ("saves", "kept"),
    [
        ([({"loss": 1}, ["loss"]), ({}, [])], 1),
        ([({"loss": 1}, ["loss"]), ({"loss": 1}, [])], 2),
        ([({"loss": 1}, []), ({"loss": 9}, ["loss"])], 2),
    ],
)
def test_a_step_that_is_saved_again_knows_which_values_are_final(tmp_path, saves, kept):
    with opened(tmp_path, keep=1, keep_best="loss") as store:
        store.save(1, state_of(1), {"loss": 2})
        for metrics, provisional in saves:
            store.save(2, state_of(2), metrics, provisional=provisional)
        store.save(3, state_of(3), {})
    assert steps(tmp_path) == [kept, 3]
