import gzip
import itertools
import json
import pickle
import warnings

import numpy as np
import pytest
import torch

from stepwell._farmhash import fingerprint64
from stepwell.data import Ragged, Vocabulary, hash_buckets, hash_cross
from stepwell.errors import DataError
from tests.oracle import record_features as oracle
from tests.oracle.record_features import CITY, IDS, LARGEST, PAIRS, TAGS

ANSWERS = {v: json.loads(gzip.decompress(oracle.path(v).read_bytes())) for v in "12"}


@pytest.fixture(params=ANSWERS, ids="tensorflow {}".format)
def answers(request):
    return ANSWERS[request.param]


def feature(described):
    if not isinstance(described, dict):
        return described
    rows = described["rows"]
    values = [value for row in rows for value in row]
    offsets = torch.tensor([0, *itertools.accumulate(map(len, rows))][:-1])
    return Ragged(values if isinstance(values[0], str) else torch.tensor(values), offsets)


def test_strings_of_every_length(answers):
    assert [hash_buckets(oracle.STRINGS, n).tolist() for n in (LARGEST, 1000)] == answers["strings"]


def test_fingerprint_of_part_of_a_buffer(answers):
    data = np.frombuffer(b"xyz" + oracle.STRINGS[150] + b"tail", np.uint8)
    assert int(fingerprint64(data, 3, 150)) % LARGEST == answers["strings"][0][150]


def test_integers_are_hashed_as_text(answers):
    assert hash_buckets(oracle.INTEGERS, LARGEST).tolist() == answers["integers"]


def test_salted(answers):
    ours = [hash_buckets(oracle.STRINGS, LARGEST, salt=salt).tolist() for salt in oracle.SALTS]
    assert ours == answers["salted"]


def test_keras_layers():
    for case, expected in zip(oracle.KERAS, ANSWERS["2"]["keras"], strict=True):
        options = dict(salt=case.get("salt"), mask_value=case.get("mask_value"))
        assert hash_buckets(case["values"], case["num_bins"], **options).tolist() == expected
    assert hash_cross([["A", "B", ""], [1, -1, 101]], 1000).tolist() == ANSWERS["2"]["keras cross"]


@pytest.mark.parametrize("name", oracle.CROSSES)
def test_crosses(answers, name):
    features = list(map(feature, oracle.CROSSES[name]))
    ours = [hash_cross(features, n, hash_key=key).tolist() for n, key in oracle.CROSS_SETTINGS]
    assert ours == answers["crosses"][name]


def test_feature_columns(answers):
    cities, pairs = Vocabulary(["z", "x"], oov_buckets=5), Vocabulary([7, 5], default=1)
    ours = {
        "hashed strings": hash_buckets(CITY, 1000, drop_missing=True),
        "hashed integers": hash_buckets(PAIRS, 1000, drop_missing=True),
        "hashed varying": hash_buckets(feature(IDS), 1000, drop_missing=True),
        "listed strings": cities(CITY, drop_missing=True),
        "listed varying": cities(feature(TAGS), drop_missing=True),
        "listed integers": pairs(PAIRS, drop_missing=True),
        "crossed": hash_cross([CITY, feature(TAGS)], 1000, hash_key=77),
        "crossed ids": hash_cross([PAIRS, cities(CITY, drop_missing=True)], 1000),
    }
    assert {name: ids.tolist() for name, ids in ours.items()} == answers["columns"]


@pytest.mark.parametrize("name", oracle.FILES)
def test_vocabulary_files(answers, name, tmp_path):
    path = tmp_path / "words.txt"
    path.write_bytes(oracle.FILES[name])
    integers = name.startswith("integers")

    def look_up(settings):
        try:
            with warnings.catch_warnings(action="ignore" if name == "bom" else "error"):
                vocabulary = Vocabulary.from_file(path, integers=integers, **settings)
        except DataError as error:
            return "error" if str(path) in str(error) else error
        return vocabulary(oracle.NUMBERS if integers else oracle.WORDS).tolist()

    if name == "integers, plus":  # which only TensorFlow 1 refuses
        answers = ANSWERS["2"]
    assert list(map(look_up, oracle.FILE_SETTINGS)) == answers["files"][name]


def test_a_file_says_what_is_wrong_with_it(tmp_path):
    path = tmp_path / "words.txt"
    for content, message in [
        (b"a\nb\na\n", "Lines 1 and 3 .* both b'a'"),
        (b"a\r\n\r\nb", "Line 2 .* is empty"),
        ("a\nb".encode("utf-16"), "UTF-16"),
    ]:
        path.write_bytes(content)
        with pytest.raises(DataError, match=message):
            Vocabulary.from_file(path)
    path.write_bytes(oracle.FILES["bom"])
    with pytest.warns(UserWarning, match="byte-order mark.*b'a'"):
        Vocabulary.from_file(path)


def test_every_form_of_a_feature_gives_the_same_ids():
    expected = hash_buckets([b"1", b"22", b"3", b"4"], 1000).reshape(2, 2)
    numbers, words = [[1, 22], [3, 4]], [["1", "22"], ("3", b"4")]
    for form in [
        numbers,
        words,
        np.array(words, object),
        np.array(words, "S"),
        np.array(numbers).astype(str),
        np.array(numbers, ">u2"),
        torch.tensor(numbers, dtype=torch.int32).T.contiguous().T,
    ]:
        assert torch.equal(hash_buckets(form, 1000), expected)
    assert torch.equal(hash_buckets("22", 1000), expected[0, 1])
    steps = Ragged(torch.tensor(numbers), torch.tensor([0, 0]))
    assert hash_buckets(steps, 1000).tolist() == [[], expected.tolist()]
    nested = Ragged(Ragged(torch.tensor([1, 22, 3, 4]), torch.tensor([0, 2])), torch.tensor([0, 0]))
    ids = hash_buckets(nested, 1000)
    assert (ids.values.tolist(), ids.offsets.tolist()) == (expected.tolist(), [0, 0])


def test_nothing_in_gives_nothing_out():
    empty = Ragged([], torch.tensor([0, 0]))
    assert hash_buckets([], 5).shape == hash_cross([[], []], 5).shape == (0,)
    assert hash_buckets([], 5, drop_missing=True).tolist() == []
    assert hash_cross([empty, ["a", "b"]], 5).tolist() == [[], []]
    assert Vocabulary([1], oov_buckets=2)(empty).tolist() == [[], []]


def test_ids_feed_an_embedding_bag():
    vocabulary = pickle.loads(pickle.dumps(Vocabulary(iter("abd"), oov_buckets=2)))
    bag = torch.nn.EmbeddingBag(len(vocabulary), 3, mode="sum")
    sums = bag(*vocabulary(feature(TAGS)))
    assert len(vocabulary) == 5
    torch.testing.assert_close(sums[:2], torch.stack([bag.weight[:2].sum(0), torch.zeros(3)]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hash_buckets(["a"], 0), "num_buckets must be a whole number >= 1"),
        (lambda: hash_buckets(["a"], 2**63), "num_buckets must be less"),
        (lambda: hash_buckets([1.0], 5), "only strings or only integers, got float"),
        (lambda: hash_buckets(torch.ones(2), 5), "float32"),
        (lambda: hash_buckets(torch.ones(2, dtype=bool), 5), "bool"),
        (lambda: hash_buckets(["a", 1], 5), "int and str"),
        (lambda: hash_buckets([2**63], 5), "fit in int64"),
        (lambda: hash_buckets(np.array([2**63], np.uint64), 5), "fit in int64"),
        (lambda: hash_buckets([["a"], []], 5), r"Ragged\(values, offsets\)"),
        (lambda: hash_buckets(["a"], 5, salt=[1, 2, 3]), "one integer or two"),
        (lambda: hash_buckets(["a"], 5, mask_value=0), "feature's type"),
        (lambda: hash_cross([Ragged(["a"], torch.tensor([0, 2]))], 5), "offsets"),
        (lambda: hash_cross([Ragged(["a", "b"], torch.tensor([1]))], 5), "offsets"),
        (lambda: hash_cross([Ragged(["a"], torch.tensor([-1]))], 5), "offsets"),
        (lambda: hash_cross([Ragged([["a", "b"]], torch.tensor([0]))], 5), "sequence"),
        (lambda: hash_cross([["a"], ["b", "c"]], 5), r"equally many rows, got \[1, 2\]"),
        (lambda: hash_cross(["a", "b"], 5), "single value"),
        (lambda: hash_cross([], 5), "at least one"),
        (lambda: hash_cross([[list(range(2**8))]] * 8, 5), "limit"),
        (lambda: Vocabulary(["a", "b", b"a"]), "b'a' twice, at 0 and 2"),
        (lambda: Vocabulary([]), "not empty"),
        (lambda: Vocabulary("words.txt"), "from_file"),
        (lambda: Vocabulary({"a", "b"}), "order"),
        (lambda: Vocabulary(["a"], oov_buckets=1, default=0), "not both"),
        (lambda: Vocabulary(["1"])([1]), "holds strings"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
