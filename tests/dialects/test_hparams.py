import builtins
import copy
import json
import pickle

import pytest

from stepwell.dialects.hparams import HParams
from tests.oracle import ANSWERS

RECORDED = json.loads((ANSWERS / "hparams.json").read_text())


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: str(case["call"]))
def test_overrides_are_tensorflows(case):
    params = HParams(**RECORDED["start"])
    method, *arguments = case["call"]
    if "error" in case:
        with pytest.raises(getattr(builtins, case["error"])):
            getattr(params, method)(*arguments)
        assert params.values() == RECORDED["start"]
    else:
        getattr(params, method)(*arguments)
        assert params.to_json(sort_keys=True) == case["json"]  # which tells 1 from 1.0


def test_values_are_typed_where_tensorflow_gives_up():
    params = HParams(steps=1, clip=None, path=None, sizes=[], rates=[1, 0.5])
    params.parse("steps=1e5,clip=1e-3,path=a/b,sizes=[1,2],rates=[0.1,2]")
    expected = "HParams(steps=100000, clip=0.001, path='a/b', sizes=[1, 2], rates=[0.1, 2.0])"
    assert repr(params) == expected


def test_a_bad_override_is_explained_and_changes_nothing():
    params = HParams(steps=1, learning_rate=0.1)
    with pytest.raises(
        ValueError, match=r"^unknown .* 'lerning_rate'; did you mean 'learning_rate"
    ):
        params.parse("steps=2,lerning_rate=1")
    with pytest.raises(ValueError, match="learning_rate must be one float, got 'fast'"):
        params.parse_json('{"steps": 2, "learning_rate": "fast"}')
    with pytest.raises(TypeError, match="must be a mapping"):
        params.parse_json("[1]")
    assert params.values() == dict(steps=1, learning_rate=0.1)


def test_attributes_lookups_and_copies():
    params = HParams(steps=1)
    params.steps = 2
    assert (params.get("steps"), params.get("parse", 3)) == (2, 3)
    assert "steps" in params
    for other in (copy.deepcopy(params), pickle.loads(pickle.dumps(params))):
        assert other.parse("steps=5").steps == 5
    assert params.steps == 2


def test_its_text_parses_back():
    given = dict(
        rate=1e-7, sizes=[2, 3], names=["a", "b"], on=False, kind="relu", none=None, empty=""
    )
    assert str(HParams(a=1, b=[2.0, 3.5], c="x")) == "a=1,b=[2.0, 3.5],c=x"  # as TensorFlow's
    other = HParams(rate=1.0, sizes=[0], names=["z"], on=True, kind="", none=None, empty="x")
    assert other.parse(str(HParams(**given))).values() == given
