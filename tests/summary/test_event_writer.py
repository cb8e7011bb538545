import math
import os
from unittest import mock

import numpy as np
import pytest
import torch

from stepwell.errors import StepwellError
from stepwell.summary import EventWriter, _files, read_scalars
from tests.checkpoint.disks import FullDisk
from tests.summary import reading


def test_tensorboard_reads_each_kind_before_the_file_is_closed(tmp_path):
    with EventWriter(tmp_path / "new") as writer:
        values = [0, 1.5, torch.ones(1, 1, requires_grad=True), np.float16(2), math.inf, 1e300]
        for step, value in enumerate(values):
            writer.scalar("x", value, torch.tensor(step))
        writer.histogram("h", [1, 2, 2], 7)
        writer.text("note", "**größer**", 8)
        expected = [0, 1.5, 1, 2, math.inf, math.inf]
        assert reading.scalars(tmp_path / "new") == {"x": list(enumerate(expected))}
        loaded = reading.for_plugins(tmp_path / "new")
        writer.flush()
    assert reading.tensors_in(loaded)["note"] == [(8, "**größer**".encode())]
    assert loaded.PluginTagToContent("text").keys() == {"note"}
    [(step, buckets)] = reading.tensors_in(loaded)["h"]
    assert (step, buckets[0][::2], buckets[-1][1:]) == (7, [1, 1], [2, 2])


@pytest.mark.parametrize(
    ("call", "error", "complaint"),
    [
        (lambda w: w.scalar("x", torch.ones(2), 0), TypeError, r"'x' must be one .* shape \(2,\)"),
        (lambda w: w.scalar("x", "1", 0), TypeError, "one number, got '1'"),
        (lambda w: w.scalar("x", 1, 0.5), ValueError, "step must be a whole number"),
        (lambda w: w.scalar("", 1, 0), TypeError, "name must be a string"),
        (lambda w: w.text("x", 1, 0), TypeError, "must be a string, got 1"),
        (lambda w: w.histogram("x", ["a"], 0), TypeError, "needs a tensor or numbers"),
        (lambda w: (w.close(), w.scalar("x", 1, 0)), StepwellError, "is closed"),
        (lambda w: EventWriter("nowhere://bucket"), ValueError, "fsspec does not know"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, call, error, complaint):
    with EventWriter(tmp_path) as writer, pytest.raises(error, match=complaint):
        call(writer)
    assert os.listdir(tmp_path) == []


def test_names_sort_in_the_order_of_writing_whatever_the_clock_says(tmp_path):
    (tmp_path / "events.out.tfevents.1700000000.zebra").touch()
    for step, now in enumerate([1_700_000_000, 1_700_000_000, 5, 1_800_000_000, 1_700_000_000]):
        with mock.patch("time.time", return_value=now), EventWriter(tmp_path) as writer:
            writer.scalar("x", 0, step)
    found = [reading.values_in(path) for path in sorted(tmp_path.iterdir())]
    assert found == [[], *([("x", step)] for step in range(5))]


def attempt(folder, first, last, value, rare):
    with EventWriter(folder) as writer:
        writer.rewind(first)
        for step in range(first, last + 1):
            writer.scalar("loss", value, step)
            for tag in [tag for tag, steps in rare.items() if step in steps]:
                writer.scalar(tag, value, step)
    return max(folder.glob("*tfevents*"))


@pytest.mark.parametrize("tail", ["whole", "cut", "zeros"])
def test_no_loader_shows_an_undone_step(tmp_path, tail):
    folder = tmp_path / "run"
    path = attempt(folder, 0, 9, 1, dict(rare=[2, 7], undone=[8]))
    before = path.read_bytes()
    before = dict(whole=before, cut=before[:-5], zeros=before + bytes(40))[tail]
    path.write_bytes(before)
    live, live_for_plugins = reading.accumulated(folder), reading.for_plugins(folder)
    attempt(folder, 6, 8, 2, dict(rare=[8]))
    path_without_undone_steps = attempt(folder, 7, 7, 3, {})
    path_without_undone_steps.write_bytes(path_without_undone_steps.read_bytes()[:-5])
    attempt(folder, 7, 9, 4, dict(rare=[9], last=[9]))

    expected = dict(
        loss=list(enumerate([1, 1, 1, 1, 1, 1, 2, 4, 4, 4])), rare=[(2, 1), (9, 4)], last=[(9, 4)]
    )
    assert reading.scalars(folder) == expected
    assert reading.tensors_in(reading.for_plugins(folder)) == expected
    assert reading.served_scalars(folder, tmp_path, "last") == expected
    assert reading.scalars_in(live.Reload()) == {**expected, "undone": []}
    assert reading.tensors_in(live_for_plugins.Reload()) == expected
    assert path.with_name(path.name.replace("tfevents", "undone")).read_bytes() == before


def test_a_rewind_reaches_back_through_several_files(tmp_path):
    for first in (0, 4, 8):
        attempt(tmp_path, first, first + 3, 1, {})
    attempt(tmp_path, 2, 2, 2, {})
    files = sorted(tmp_path.glob("*tfevents*"))
    assert [step for path in files for _, step in reading.values_in(path)] == [0, 1, 2]


def test_the_restored_step_is_not_written_again(tmp_path):
    attempt(tmp_path, 0, 5, 1, {})
    for _ in range(2):
        with EventWriter(tmp_path) as writer:
            writer.rewind(6)
            writer.scalar("loss", 2, 5)
            writer.scalar("new", 2, 5)
    found = reading.scalars(tmp_path)
    assert (found["loss"][4:], found["new"]) == ([(4, 1), (5, 1)], [(5, 2)])


def test_a_rewind_changes_neither_another_writers_file_nor_a_linked_copy(tmp_path):
    path = attempt(tmp_path, 0, 5, 1, {})
    (tmp_path / "copy").hardlink_to(path)
    with EventWriter(tmp_path) as other:
        other.scalar("other", 1, 5)
        others = max(tmp_path.glob("*tfevents*"))
        attempt(tmp_path, 2, 2, 2, {})
        other.scalar("other", 1, 6)
    assert reading.values_in(others) == [("other", 5), ("other", 6)]
    assert len(reading.values_in(tmp_path / "copy")) == 6


@pytest.mark.parametrize("failing", range(9))  # all up to the second rename
def test_a_rewind_that_fails_loses_nothing_and_is_made_up_for(tmp_path, failing):
    path = attempt(tmp_path, 0, 5, 1, {})
    before = path.read_bytes()
    with EventWriter(tmp_path) as writer:
        with FullDisk(failing), pytest.raises(OSError, match="No space"):
            writer.rewind(3)
        writer.scalar("loss", 2, 3)
    assert path.read_bytes() == before
    assert not list(tmp_path.glob(".*"))
    assert reading.scalars(tmp_path)["loss"] == [(0, 1), (1, 1), (2, 1), (3, 2)]
    attempt(tmp_path, 4, 4, 3, {})
    assert reading.values_in(path) == [("loss", step) for step in range(3)]
    assert path.with_name(path.name.replace("tfevents", "undone")).read_bytes() == before


@pytest.mark.parametrize("free", [0, 7, 20])
def test_a_file_stays_readable_across_a_full_disk(tmp_path, free):
    with reading.small_disk() as disk, EventWriter(tmp_path) as writer:
        writer.scalar("x", 0, 0)
        disk.free = free
        for step in (1, 2):
            with pytest.raises(OSError, match="No space"):
                writer.scalar("x", step, step)
        disk.free = 1000
        writer.scalar("x", 3, 3)
    assert reading.scalars(tmp_path) == {"x": [(0, 0), (1, 1), (3, 3)]}


@pytest.mark.parametrize("progress", [0, 2])
def test_a_start_reads_only_the_newest_file_however_many_there_are(tmp_path, progress):
    attempt(tmp_path, 0, 5, 1, {})
    for restart in range(10):
        with mock.patch.object(_files, "read_file", wraps=_files.read_file) as read:
            first = 6 + progress * restart
            with EventWriter(tmp_path) as writer:
                writer.rewind(first)
                for step in range(first - 1, first + progress):
                    writer.scalar("loss", 2, step)
        assert read.call_count == 1
    assert [row.step for row in read_scalars(tmp_path)] == list(range(6 + 10 * progress))


def test_any_text_is_a_name(tmp_path):
    names = ["größe/猫", "a\x1b[2J\nb", os.fsdecode(b"caf\xe9")]
    for first in (0, 1):
        with EventWriter(tmp_path) as writer:
            writer.rewind(first)
            for name in names:
                writer.scalar(name, 1, 0)
    assert [row.tag for row in read_scalars(tmp_path)] == [*names[:2], "caf\\udce9"]
