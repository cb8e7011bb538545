import contextlib
import shutil
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepwell as sw
from stepwell.errors import DataError
from stepwell.formats.protos.event import Event
from stepwell.formats.record_runs import read_file
from stepwell.formats.records import frame
from tests.oracle import ANSWERS
from tests.public_files import expected, public


def table(path):
    return [row[:4] for row in sw.summary.read_scalars(path)]


@pytest.mark.parametrize("case", public("events"))
def test_public_files(case):
    answer, count = expected(case), 0
    cut = "truncated" in case.name
    with (
        pytest.raises(DataError, match=r"offset .* cut short") if cut else contextlib.nullcontext()
    ):
        for _ in sw.v1.summary_iterator(str(case / answer["file"])):
            count += 1
    with pytest.warns(UserWarning, match="cut short") if cut else contextlib.nullcontext():
        rows = sw.summary.read_scalars(case)
    scalars = {}
    for row in rows:
        seen = scalars.get(row.tag, {"count": 0})["count"]
        scalars[row.tag] = dict(count=seen + 1, last_step=row.step, last_value=row.value)
    assert (count, scalars) == (answer["events"], answer["scalars"])


def test_tensorflow_1_with_a_restart():
    assert table(ANSWERS / "events_1.bin") == [(".", "loss", 1, 1), (".", "loss", 2, 20)]


def test_tensorflow_2_in_every_dtype():
    dtypes = ["float16", "bfloat16", "float32", "float64", "int32", "int64", "uint8"]
    rows = [(".", tag, step, value) for step, value in enumerate([0, 3]) for tag in dtypes]
    assert table(ANSWERS / "events_2.bin") == rows


def test_a_folder_of_runs(tmp_path):
    for start, value in [(0, 1.0), (2, 5.0)]:
        with sw.summary.EventWriter(tmp_path / "a" / "train") as writer:
            writer.rewind(start)
            for step in range(start, 4 - start // 2):
                writer.scalar("x", value, step)
    shutil.copy(ANSWERS / "events_1.bin", tmp_path / "events.out.tfevents.1.host")
    (tmp_path / "._events.out.tfevents.1.host").write_bytes(b"left by a copy from macOS")
    assert table(tmp_path) == [
        *table(ANSWERS / "events_1.bin"),
        *[("a/train", "x", step, value) for step, value in enumerate([1, 1, 5])],
    ]


def test_wrong_paths(tmp_path):
    with pytest.raises(DataError, match="holds no event file"):
        sw.summary.read_scalars(tmp_path)
    with pytest.raises(FileNotFoundError, match="nothing: it does not exist"):
        sw.summary.read_scalars(tmp_path / "nothing")
    with pytest.raises(DataError, match="is a folder"):
        sw.summary.summary_iterator(tmp_path)
    with pytest.raises(DataError, match="offset 0"):
        sw.summary.read_scalars(__file__)


PAYLOADS = [*read_file(ANSWERS / "events_1.bin"), *read_file(ANSWERS / "events_2.bin")]


@given(st.sampled_from(PAYLOADS), st.integers(0, 80), st.integers(0, 3), st.binary(max_size=4))
def test_changed_bytes_under_a_correct_checksum(tmp_path_factory, payload, at, length, new):
    file = tmp_path_factory.getbasetemp() / "changed"
    first = Event(step=1, summary=dict(value=[dict(tag="first", simple_value=1)]))
    changed = payload[:at] + new + payload[at + length :]
    file.write_bytes(frame(first.SerializeToString()) + frame(changed))
    with warnings.catch_warnings(record=True, action="always") as caught:
        rows = table(file)
    assert rows[:1] == [(".", "first", 1, 1)] or Event.FromString(changed).HasField("session_log")
    assert all(
        f"{file}: the record at offset {16 + first.ByteSize()}" in str(each.message)
        for each in caught
    )
