import gzip
import io
import json
import pickle
import struct
import tracemalloc

import pytest

from stepwell.errors import DataError
from stepwell.formats import record_runs, records
from stepwell.formats.crc import masked_crc32c
from tests.oracle import ANSWERS

RECORDED = json.loads(gzip.decompress((ANSWERS / "schemas_1.json.gz").read_bytes()))["records"]
PAYLOADS = [bytes.fromhex(payload) for payload in RECORDED["payloads"]]
FILE = bytes.fromhex(RECORDED["file"])
OFFSETS = [0, 16, 33]


def read(data, **options):
    return list(record_runs.read_stream(io.BytesIO(data), "shard", **options))


def test_the_bytes_are_tensorflows(tmp_path):
    writer = records.RecordWriter(tmp_path / "a")
    for payload in PAYLOADS:
        writer.write(payload)
    assert (tmp_path / "a").read_bytes() == FILE  # before it is closed
    writer.close()
    assert list(record_runs.read_file(tmp_path / "a")) == PAYLOADS
    assert read(FILE) == list(zip(OFFSETS, PAYLOADS, strict=True))
    with pytest.raises(FileExistsError):
        records.RecordWriter(tmp_path / "a")


def test_every_cut_is_told_as_one():
    for size in range(len(FILE)):
        if size in OFFSETS:
            assert len(read(FILE[:size])) == OFFSETS.index(size)
            continue
        offset = max(start for start in OFFSETS if start < size)
        with pytest.raises(records.CutRecordError, match=f"shard: .* offset {offset} is cut"):
            read(FILE[:size])


def test_every_flipped_bit_is_told_as_damage():
    for bit in range(8 * len(FILE)):
        damaged = bytearray(FILE)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DataError, match="is damaged") as caught:
            read(damaged)
        assert not isinstance(caught.value, records.CutRecordError)
        assert caught.value.offset == max(start for start in OFFSETS if start <= bit // 8)
    assert vars(pickle.loads(pickle.dumps(caught.value))) == dict(path="shard", offset=33)


def test_a_false_length_claims_no_memory(tmp_path):
    length = struct.pack("<Q", 1 << 31)
    (tmp_path / "a").write_bytes(length + struct.pack("<I", masked_crc32c(length)) + b"abc")
    tracemalloc.start()
    try:
        with pytest.raises(records.CutRecordError, match="after 15 of"):
            list(record_runs.read_file(tmp_path / "a"))
        assert tracemalloc.get_traced_memory()[1] < 1 << 25
    finally:
        tracemalloc.stop()
    with pytest.raises(DataError, match="offset 33 has 256 bytes, more than max_record_bytes=9"):
        read(FILE, max_record_bytes=9)
