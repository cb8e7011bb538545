import argparse
import inspect
import json
import math

import numpy as np
import pytest
import torch

from stepwell import schedules
from stepwell.dialects.decay_keys import KEYS, read_decay
from stepwell.dialects.hparams import HParams
from stepwell.v1._optimizers import decay as v1
from tests.oracle import ANSWERS

RECORDED = json.loads((ANSWERS / "schedules.json").read_text())
LR = RECORDED["lr"]

# By decay_steps: the last steps of a cycle that TensorFlow's rounding puts in the next cycle.
MISPLACED = {7: [21, 49, 91, 105], 1000: [3000, 7000]}


@pytest.mark.parametrize("case", RECORDED["rates"], ids=lambda case: case["name"])
def test_rates_are_tensorflows(case):
    name, arguments = case["name"], case["arguments"]
    expected = dict(zip(case["steps"], case["rates"], strict=True))
    if arguments.get("cycle"):
        for step in MISPLACED[arguments["decay_steps"]]:
            assert expected[step] > 0.004
            expected[step] = 0.0001

    step = torch.tensor(0)
    lr = [] if name.startswith("piecewise") else [LR]
    rate = getattr(v1, name)(*lr, step, **arguments)
    schedule = getattr(schedules, name.replace("constant_decay", "constant"))(*lr, **arguments)
    for value, wanted in expected.items():
        step.fill_(value)
        # TensorFlow computes in float32, and 1 + cos(x) cancels at the end of a wave.
        assert rate().item() == schedule(value) == pytest.approx(wanted, rel=3e-6, abs=1e-7)


@pytest.mark.parametrize("name", RECORDED["signatures"])
def test_signatures_are_tensorflows(name):
    parameters = inspect.signature(getattr(v1, name)).parameters.values()
    plain = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(plain) == RECORDED["signatures"][name]


@pytest.mark.parametrize("case", RECORDED["noise"], ids=lambda case: str(case["step"]))
def test_noise_is_distributed_like_tensorflows(case):
    draws = 4000
    rates = [
        schedules.noisy_linear_cosine_decay(LR, **case["arguments"], seed=seed)(case["step"])
        for seed in range(draws)
    ]
    error = case["deviation"] * math.sqrt(1 / draws + 1 / RECORDED["noise_draws"])
    assert np.mean(rates) == pytest.approx(case["mean"], abs=4 * error)
    assert np.std(rates) == pytest.approx(case["deviation"], abs=4 * error / math.sqrt(2))


def test_noise_follows_torchs_seed():
    def rate(seed):
        torch.manual_seed(seed)
        return v1.noisy_linear_cosine_decay(1.0, 3, 100, alpha=5.0)()

    assert rate(1) == rate(1) != rate(2)


def test_tensors_and_callables_are_read_at_each_call():
    step, lr = torch.tensor(0), torch.tensor(1.0)
    halved = v1.exponential_decay(lr, lambda: step / 4, 1, 0.25)
    nested = v1.piecewise_constant(step, [1], [3.0, v1.inverse_time_decay(halved, step, 2, 1.0)])
    assert (halved(), nested()) == (1, 3)
    step += 2
    lr *= 8
    assert (halved(), nested()) == (4, 2)
    assert halved().shape == ()


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="global_step must be a finite number, got None"):
        v1.cosine_decay(0.1, None, 10)
    with pytest.raises(ValueError, match="decay_steps must be"):
        v1.cosine_decay(lambda: 1 / 0, 0, -10)
    with pytest.raises(ValueError, match="ascending order"):
        v1.piecewise_constant(0, [2, 1], [0.1, 0.2, 0.3])


# The keys of each kind of decay, and its rates from a base rate of 2.
KINDS = {
    "exponential": (dict(decay_steps=10, exponential_decay_rate=0.25), {5: 1, 20: 0.125}),
    "piecewise_constant": (
        dict(piecewise_constant_boundaries=[3, 5], piecewise_constant_values=[0.3, 0.2, 0.1]),
        {3: 0.3, 4: 0.2, 5: 0.2, 6: 0.1},
    ),
    "polynomial": (dict(decay_steps=10, end_learning_rate=1.0), {5: 1.5, 99: 1}),
    "inverse": (dict(decay_steps=10, decay_rate=2.0, min_learning_rate=0.3), {5: 1, 99: 0.3}),
    "cosine": (dict(decay_steps=10, alpha=0.0), {5: 1, 99: 0}),
    "cosine_restarts": (
        dict(first_decay_steps=10, t_mul=3.0, m_mul=0.5, alpha=0.1),
        {5: 1.1, 10: 1.1, 25: 0.65},
    ),
}


def settings(kind, **changes):
    return dict(KINDS[kind][0], learning_rate_decay=f"{kind}_learning_rate_decay") | changes


@pytest.mark.parametrize("container", [dict, argparse.Namespace, HParams])
@pytest.mark.parametrize("kind", KINDS)
def test_decay_keys(kind, container):
    params = container(**settings(kind), unrelated=1)
    step = torch.tensor(0)
    rate = v1.get_learning_rate_decay_fn(params)(learning_rate=2.0, global_step=step)
    schedule = read_decay(params)(2.0)
    for value, expected in KINDS[kind][1].items():
        step.fill_(value)
        assert rate().item() == schedule(value) == pytest.approx(expected)


def test_every_key_is_listed():
    assert {key for kind in KINDS for key in settings(kind)} | {"polynomial_power"} == KEYS


@pytest.mark.parametrize(("power", "expected"), [(2.0, 1.25), (None, 1.5), (0, 2)])
def test_the_polynomial_power_is_optional(power, expected):
    decay = v1.get_learning_rate_decay_fn(settings("polynomial", polynomial_power=power))
    assert decay(2.0, 5)() == expected


@pytest.mark.parametrize(
    ("boundaries", "values", "expected"),
    [("3, 5", "3,2,1e-1", ([3, 5], [3, 2, 0.1])), (3, "3,2", ([3], [3, 2]))],
)
def test_lists_may_be_comma_separated(boundaries, values, expected):
    lists = dict(piecewise_constant_boundaries=boundaries, piecewise_constant_values=values)
    schedule = read_decay(settings("piecewise_constant", **lists))(None)
    assert schedule == schedules.piecewise_constant(*expected)


@pytest.mark.parametrize(
    "params",
    [
        {},
        HParams(),
        dict(learning_rate_decay=None),
        dict(learning_rate_decay="no_learning_rate_decay"),
    ],
)
def test_no_decay(params):
    assert v1.get_learning_rate_decay_fn(params) is None


@pytest.mark.parametrize(("kind", "key"), [(kind, key) for kind in KINDS for key in KINDS[kind][0]])
def test_a_missing_or_bad_key_is_named_at_once(kind, key):
    without = {name: value for name, value in settings(kind).items() if name != key}
    for params in (without, settings(kind, **{key: None})):
        with pytest.raises(ValueError, match=f"needs a value for {key}$"):
            v1.get_learning_rate_decay_fn(params)
    with pytest.raises(ValueError, match=f"^{key} must be .*, got 'many'"):
        v1.get_learning_rate_decay_fn(settings(kind, **{key: "many"}))


def test_an_unknown_decay_is_named():
    with pytest.raises(ValueError, match=r"'cosine_learning_rate_decay'.*got 'cosine'"):
        v1.get_learning_rate_decay_fn(dict(learning_rate_decay="cosine"))
    with pytest.raises(TypeError, match="params must be an HParams, a namespace or a dict"):
        v1.get_learning_rate_decay_fn("cosine_learning_rate_decay")
