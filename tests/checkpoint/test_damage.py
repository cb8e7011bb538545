import errno
import json
import os
import shutil
import sys
from unittest import mock

import google_crc32c
import pytest

from stepwell.checkpoint import latest_checkpoint, load_checkpoint, load_variable
from stepwell.checkpoint._checkpoint_reader import CheckpointReader
from stepwell.checkpoint._manifest import DamageError
from stepwell.errors import CheckpointError
from tests.checkpoint.disks import read_image
from tests.checkpoint.runs import edited_manifest, flip, load, names, opened, save, steps

FILES = ["manifest.json", "model.safetensors", "state.json", "state.safetensors"]


@pytest.mark.parametrize("name", FILES)
def test_a_flip_in_any_byte_and_a_cut_at_any_length_are_damage(tmp_path, name):
    path = save(tmp_path, 1)
    assert names(path) == FILES
    sound = (path / name).read_bytes()
    bits = [(at, bit) for at in range(len(sound)) for bit in {at % 8, 5}]  # 5 changes a case
    flips = [sound[:at] + bytes([sound[at] ^ 1 << bit]) + sound[at + 1 :] for at, bit in bits]
    with open(path / name, "r+b", buffering=0) as file:
        for data in [*flips, *(sound[:size] for size in range(len(sound))), sound + b"\n"]:
            file.seek(0)
            file.truncate(file.write(data))
            with pytest.raises(DamageError, match=name):
                CheckpointReader(path).verify()


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("harm", [flip, os.remove, lambda file: os.truncate(file, 9)])
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(tmp_path, name, harm):
    path = save(tmp_path, 1, 2)
    harm(path / name)
    remains = read_image(path)
    with pytest.warns(UserWarning, match=f"step-00000002 is damaged: {name}.* set aside"):
        assert load(tmp_path).step == 1
    save(tmp_path, 2, 3, keep=1)
    assert names(tmp_path) == ["damaged-step-00000002", "step-00000003"]
    assert read_image(tmp_path / "damaged-step-00000002") == remains


DEEP = 700 if sys.version_info < (3, 12) else 1200  # too deep for our decoder, but not for json


def test_one_step_can_be_set_aside_twice(tmp_path):
    save(tmp_path, 1)
    for _ in range(2):
        flip(save(tmp_path, 2) / "state.json")
        with pytest.warns(UserWarning, match="set aside"):
            load(tmp_path)
    assert names(tmp_path) == ["damaged-step-00000002", "damaged-step-00000002-2", "step-00000001"]


def test_when_all_are_damaged_no_start_is_a_fresh_one(tmp_path):
    for step in (1, 2):
        flip(save(tmp_path, step) / "model.safetensors")
    error = "Every checkpoint .* damaged: .*step-00000001, .*step-00000002"
    for start in (latest_checkpoint, load):
        with (
            pytest.warns(UserWarning, match="damaged"),
            pytest.raises(CheckpointError, match=error),
        ):
            start(tmp_path)
    for start in (latest_checkpoint, load_checkpoint, load):
        with pytest.raises(CheckpointError, match=error):
            start(tmp_path)


def test_a_checkpoint_with_a_damaged_manifest_is_neither_counted_nor_pruned(tmp_path):
    flip(save(tmp_path, 1, 2) / "manifest.json")
    save(tmp_path, 3, keep=2)
    assert steps(tmp_path) == [1, 2, 3]


def test_a_newer_version_is_an_error_and_stays(tmp_path):
    with edited_manifest(save(tmp_path, 1, 2)) as fields:
        fields.update(version=4, files="anything")
    for start in (load, latest_checkpoint):
        with pytest.raises(CheckpointError, match=r"stepwell-checkpoint 4.*Upgrade"):
            start(tmp_path)
    assert steps(tmp_path) == [1, 2]


@pytest.mark.parametrize(("call", "code"), [("os.preadv", errno.EIO), ("io.FileIO", errno.EACCES)])
def test_a_read_error_is_not_damage(tmp_path, call, code):

    save(tmp_path, 1, 2)
    with opened(tmp_path) as store:
        failing = mock.patch(call, side_effect=OSError(code, os.strerror(code)))
        with failing, pytest.raises(CheckpointError, match=f"not be read.*{os.strerror(code)}"):
            store.load_newest()
        assert store.load_newest().step == 2


@pytest.mark.parametrize(
    "name", ["../outside", "{run}/outside", "..", "sub/file", "..\\outside", ""]
)
def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path, name):
    path = save(tmp_path, 1)
    (path / "sub").mkdir()
    for copy in (tmp_path / "outside", path / "sub" / "file"):
        shutil.copy(path / "state.json", copy)
    name = name.format(run=tmp_path)
    with edited_manifest(path) as fields:
        fields["files"][name] = fields["files"].pop("state.json")
        fields["trees"]["state"] = name
    with pytest.raises(CheckpointError, match="is not the name of a file in its folder"):
        load_checkpoint(path)


def test_a_tree_cannot_name_a_file_that_the_manifest_does_not_list(tmp_path):

    path = save(tmp_path, 1)
    shutil.copy(path / "model.safetensors", tmp_path)
    tree = (path / "state.json").read_bytes().replace(b"model.safe", b"../model.safe")
    (path / "state.json").write_bytes(tree)
    with edited_manifest(path) as fields:
        fields["files"]["state.json"]["parts"] = [[len(tree), google_crc32c.value(tree)]]
    with pytest.raises(CheckpointError, match=r"cannot read.*\.\./model"):
        load_variable(path, "w")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("make", [os.symlink, lambda _, path: os.mkfifo(path)])
def test_links_and_pipes_are_not_followed(tmp_path, name, make):
    path = save(tmp_path, 1)
    make((path / name).rename(tmp_path / "outside"), path / name)
    with pytest.raises(CheckpointError, match=f"{name} is a link"):
        load_checkpoint(path)


def test_more_files_trees_and_fields_need_no_new_version(tmp_path):
    path = save(tmp_path, 1)
    shutil.copy(path / "state.json", path / "rank-1.bin")
    with edited_manifest(path) as fields:
        fields["files"]["rank-1.bin"] = fields["files"]["state.json"] | {"format": "other"}
        fields["trees"]["rank-1"] = "rank-1.bin"
        fields["ranks"] = 2
    assert load(tmp_path).step == 1
    flip(path / "rank-1.bin")
    with pytest.raises(CheckpointError, match=r"rank-1\.bin does not match"):
        latest_checkpoint(path)


def test_a_folder_that_is_named_for_another_step(tmp_path):
    save(tmp_path, 1, 2).rename(tmp_path / "step-00000009")
    with pytest.warns(UserWarning, match="holds step 2"):
        assert load(tmp_path).step == 1


def test_the_manifest_is_strict_json(tmp_path):
    path = save(tmp_path, 1, metrics={"a": float("nan"), "b": -float("inf"), "c": 0.1})
    fields = json.loads((path / "manifest.json").read_text(), parse_constant=pytest.fail)
    assert fields["metrics"] == {"a": "nan", "b": "-inf", "c": 0.1}
    assert str(load(tmp_path).metrics) == "{'a': nan, 'b': -inf, 'c': 0.1}"


@pytest.mark.parametrize(
    "edit",
    [
        dict(step=float("inf")),
        dict(step=2.5),
        dict(step=10**400),
        dict(time=float("nan")),
        dict(time=10**400),
        dict(metrics={"loss": "x" * 10**6}),
        dict(files={"state.json": dict(format="tree", parts=[[float("inf"), 0]])}),
        dict(provisional=3),
    ],
)
def test_an_edited_manifest_is_refused_in_few_words(tmp_path, edit):
    path = save(tmp_path, 1, 2)
    with edited_manifest(path) as fields:
        fields.update(edit)
    with pytest.raises(DamageError, match=r"manifest\.json is malformed") as caught:
        load_checkpoint(path)
    assert len(str(caught.value)) < 500
    with pytest.warns(UserWarning, match="set aside"):
        assert load(tmp_path).step == 1


def test_a_deep_manifest_is_refused(tmp_path):
    path, rest = save(tmp_path, 1), b'"step": ' + b"[" * 10**5
    (path / "manifest.json").write_bytes(b'{"crc32c": "%08x",\n' % google_crc32c.value(rest) + rest)
    with pytest.raises(DamageError, match="malformed"):
        load_checkpoint(path)


@pytest.mark.parametrize(
    "value",
    [
        "[" * 10**5 + "]" * 10**5,
        "[" * DEEP + "]" * DEEP,
        "Infinity",
        '{"deque": {"items": [], "maxlen": 1%s}}' % ("0" * 30),
        '{"device": "%s"}' % ("x" * 10**6),
        '{"tensor": {"file": "model.safetensors", "name": "b", "dtype": "int64", '
        '"shape": [-1, -1]}}',
        '{"tensor": {"file": "model.safetensors", "name": "b", "dtype": "int64", "shape": [], '
        '"order": [5]}}',
    ],
    ids=range(7),
)
def test_an_edited_tree_is_refused_in_few_words(tmp_path, value):
    path = save(tmp_path, 1)
    text = b'{"dict": [["models", {"dict": [["m", {"dict": [["w", %s]]}]]}]]}' % value.encode()
    (path / "state.json").write_bytes(text)
    with edited_manifest(path) as fields:
        fields["files"]["state.json"]["parts"] = [[len(text), google_crc32c.value(text)]]
    for read in (load, lambda folder: load_variable(folder, "w")):
        with pytest.raises(CheckpointError, match=r"Was it edited|has no variable") as caught:
            read(tmp_path)
        assert len(str(caught.value)) < 500
