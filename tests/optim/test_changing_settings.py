"""Settings that schedulers, schedules and users change between steps."""

import io
import math

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler, swa_utils

import stepwell as sw
from stepwell import v1
from tests.helpers import assert_same_bits
from tests.optim.cases import Case, everything, outcome, plain_parameters, train


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 10, base_momentum=0.0),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2, base_momentum=0.0),
        lambda optimizer: swa_utils.SWALR(optimizer, 0.01, anneal_epochs=3),
    ],
)
@pytest.mark.parametrize(
    "case", [Case("SGD", dict(momentum=0.9, nesterov=True)), Case("AdamW", {})], ids=str
)
def test_cycled_momentum_gives_torchs_numbers_and_state_that_loads(case, scheduler):
    results = []
    for make in (case.ours, case.torchs):
        optimizer = make(plain_parameters(torch.float64))
        rates = scheduler(optimizer)
        for step in range(8):
            train(optimizer, [step])
            rates.step()
            optimizer.load_state_dict(optimizer.state_dict())
        results.append(outcome(optimizer)[0])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weight_decay", math.nan),
        ("eps", -1.0),
        ("eps", "1e-3"),
        ("eps", torch.ones(2)),
        ("betas", (0.9, 1.0)),
        ("betas", 0.9),
        ("lr", torch.ones(2)),
        ("grad_multiplier", math.inf),
    ],
)
def test_a_bad_setting_is_refused_before_any_weight_changes(name, value):
    optimizer = train(sw.optim.Adam(plain_parameters()), 1)
    before = everything(optimizer)
    optimizer.param_groups[0][name] = value
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=f"{name}.* must be"):
            optimizer.step()
    assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize("kind", [np.float64, np.float32, torch.tensor])
def test_a_schedules_result_becomes_a_plain_number(kind):
    optimizer = train(sw.optim.SGD(plain_parameters(), lr=lambda step: kind(0.5**step)), 2)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    rate = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["param_groups"][0]["lr"]
    assert (type(rate), rate) == (float, 0.25)


@pytest.mark.parametrize("rate", [sw.schedules.cosine_decay, lambda: 0.1])
def test_a_rate_that_cannot_take_the_step_is_explained(rate):
    with pytest.raises(TypeError, match="lr must be a number or a function of the step alone"):
        sw.optim.SGD(plain_parameters(), lr=rate)
    with pytest.raises(TypeError, match="schedule must be a number or a function of the step"):
        sw.schedules.warmup(rate, 10)


def test_v1_explains_how_to_give_it_a_schedule():
    with pytest.raises(TypeError, match=r"lambda: schedule\(global_step\)"):
        v1.AdamOptimizer(sw.schedules.cosine_decay(0.1, 10))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SparseAdam", "LAMB"])
@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_betas_may_be_an_array(name, array):
    optimizer = getattr(sw.optim, name)(plain_parameters(), betas=array([0.5, 0.75]))
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)


def test_a_group_with_a_number_under_a_schedule_gets_one_warning_with_the_fix():
    rate = sw.schedules.cosine_decay(0.1, 10)

    def groups(*rates):
        return [{"params": [torch.zeros(1)], "lr": each} for each in rates]

    with pytest.warns(UserWarning, match=r'group 1 has lr=0.01.*"lr": 0.1 \* schedule') as told:
        sw.optim.SGD(groups(rate, 0.01, 0.02), lr=rate)
    assert len(told) == 1
    optimizer = sw.optim.SGD(groups(0.1 * rate, lambda step: 0.01, 0), lr=rate)
    for _ in range(10):
        optimizer.step()
    assert [group["lr"] for group in optimizer.param_groups] == [0, 0.01, 0]
