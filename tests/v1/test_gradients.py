import inspect
import json
import math

import pytest
import torch

from stepwell.v1._optimizers import gradients as v1
from tests.oracle import ANSWERS

RECORDED = json.loads((ANSWERS / "gradients.json").read_text())


def assert_matches(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_matches(*pair)
    elif expected is None:
        assert actual is None
    else:
        # torch reads Python's integers as int64, where TensorFlow has int32.
        dtype = getattr(torch, expected["dtype"].replace("int32", "int64"))
        wanted = torch.tensor(expected["value"]).to(dtype)
        torch.testing.assert_close(actual.to_dense(), wanted, rtol=1e-6, atol=1e-7, equal_nan=True)
        assert actual.is_sparse or not expected["sparse"]


@pytest.mark.parametrize("expression", RECORDED["results"])
def test_results_are_tensorflows(expression):
    scope = dict(vars(v1), inf=math.inf, nan=math.nan)
    for name, value in RECORDED["inputs"].items():
        scope[name] = torch.tensor(value, requires_grad=True)
    rows, values, shape = RECORDED["sparse"].values()
    scope["sparse"] = torch.sparse_coo_tensor([rows], values, shape, check_invariants=True)
    for name, text in RECORDED["derived"].items():
        scope[name] = eval(text, scope)
    assert_matches(eval(expression, scope), RECORDED["results"][expression])


@pytest.mark.parametrize("name", RECORDED["signatures"])
def test_signatures_are_tensorflows(name):
    parameters = inspect.signature(getattr(v1, name)).parameters.values()
    found = [[p.name] if p.default is p.empty else [p.name, p.default] for p in parameters]
    assert found == RECORDED["signatures"][name]


def test_aggregation_methods():
    methods = RECORDED["methods"]
    assert {name: getattr(v1.AggregationMethod, name) for name in methods} == methods
    x = torch.ones(1, requires_grad=True)
    with pytest.raises(ValueError, match="aggregation_method must be one of"):
        v1.gradients(x, x, aggregation_method=7)


def test_a_stopped_value_outlives_an_update():
    variable = torch.ones(1)
    anchor = v1.stop_gradient(variable)
    variable += 1
    assert anchor == 1
