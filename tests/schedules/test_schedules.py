import itertools
import math
import pickle
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stepwell as sw
from stepwell import schedules
from stepwell.schedules import *  # noqa: F403
from tests.helpers import run_python

# Each schedule's repr, and its rate at some steps. TensorFlow's rates are in tests/v1.
TABLE = {
    "exponential_decay(lr=2, decay_steps=10, decay_rate=0.25, staircase=False)": {5: 1, 10: 0.5},
    "exponential_decay(lr=1, decay_steps=0.1, decay_rate=0.5, staircase=True)": {0.3: 1 / 8},
    "natural_exp_decay(lr=1, decay_steps=10, decay_rate=2, staircase=True)": {9: 1, 19: math.e**-2},
    "inverse_time_decay(lr=1, decay_steps=10, decay_rate=2, staircase=False)": {5: 0.5, 15: 0.25},
    "piecewise_constant(boundaries=(2, 4), values=(3, 2, 0.5))": {2: 3, 2.5: 2, 4: 2, 5: 0.5},
    "piecewise_constant(boundaries=(), values=(3,))": {0: 3, 9: 3},
    "shifted_piecewise(lr=1, max_steps=100, decay_rate=0.1, fractions=(0.29,))": {29: 1, 30: 0.1},
    "polynomial_decay(lr=5, decay_steps=4, end_learning_rate=1, power=2, cycle=True)": {
        0: 5,
        2: 2,
        4: 1,
        6: 1.25,
    },
    "cosine_decay(lr=2.0, decay_steps=100, alpha=0.1)": {0: 2, 50: 1.1, 100: 0.2, 999: 0.2},
    "cosine_decay_restarts(lr=1, first_decay_steps=4, t_mul=0.5, m_mul=0.5, alpha=0.2)": {
        2: 0.6,
        4: 0.6,
        5: 0.4,
        8: 0.2,  # the periods add up to 8; TensorFlow gives NaN from here on
        99: 0.2,
    },
    "linear_cosine_decay(lr=1, decay_steps=10, num_periods=0.5, alpha=0, beta=0.1)": {
        0: 1.1,
        5: 0.35,
        99: 0.1,
    },
    "noisy_linear_cosine_decay(lr=1, decay_steps=10, initial_variance=1.0, variance_decay=0.55, "
    "num_periods=0.5, alpha=0.0, beta=0.001, seed=3)": {10: 0.001},
    "warmup_stable_decay(lr=2, steps=100, warmup_fraction=0.1, decay_fraction=0.2, alpha=0.5)": {
        0: 0,
        5: 1,
        10: 2,
        80: 2,
        90: 1.5,
        100: 1,
        999: 1,
    },
    "warmup_stable_decay(lr=2, steps=9, warmup_fraction=0, decay_fraction=0, alpha=0)": {
        0: 2,
        8: 2,
        9: 0,
    },
    "warmup(schedule=1.0, steps=4, start=0.2)": {0: 0.2, 1: 0.4, 4: 1, 9: 1},
    "warmup(schedule=cosine_decay(lr=1.0, decay_steps=10, alpha=0.0), steps=2, start=0.0)": {
        0: 0,
        1: 0.5,
        2: 1,
        7: 0.5,
        12: 0,
    },
    "floor(schedule=cosine_decay(lr=1, decay_steps=10, alpha=0), minimum=0.3)": {5: 0.5, 9: 0.3},
    "join(schedules=(3, cosine_decay(lr=1, decay_steps=10, alpha=0), 2), boundaries=(4, 10))": {
        3: 3,
        4: 1,
        9: 0.5,
        10: 2,
    },
}


def test_every_schedule_has_a_row():
    assert {text.partition("(")[0] for text in TABLE} == set(schedules.__all__) - {"Schedule"}


@pytest.mark.parametrize("text", TABLE)
def test_rates_repr_and_pickle(text):
    schedule = eval(text)
    assert {step: schedule(step) for step in TABLE[text]} == pytest.approx(TABLE[text])
    assert schedule(torch.tensor(1)) == schedule(1.0) == schedule(1)
    assert type(schedule(1)) is float
    assert 0 <= schedule(10**18) < math.inf
    assert repr(schedule) == text
    assert len({pickle.loads(pickle.dumps(schedule)), schedule}) == 1


def test_a_number_times_a_schedule_is_a_schedule():
    base = schedules.cosine_decay(2, 10)
    for scaled in (0.25 * base, base * 0.25, np.float32(0.25) * base, 0.5 * (0.5 * base)):
        assert [scaled(step) for step in range(12)] == [0.25 * base(step) for step in range(12)]
        assert eval(repr(scaled)) == pickle.loads(pickle.dumps(scaled)) == scaled
    with pytest.raises(TypeError, match="unsupported operand"):
        base * base


class Holder:
    def __init__(self, rate):
        self.rate = rate

    def state_dict(self):
        return {"rate": self.rate}

    def load_state_dict(self, state):
        self.rate = state["rate"]


def test_schedules_are_saved_inside_other_state(tmp_path):
    def run(steps, held):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        state = {"lambda": torch.optim.lr_scheduler.LambdaLR(optimizer, rate), "held": Holder(held)}
        how = dict(model=model, optimizer=optimizer, state=state, max_steps=steps, progress=False)
        with sw.Session(tmp_path, data=[torch.ones(1)], **how) as session:
            for x in session:
                session.minimize(model(x).sum())
                state["lambda"].step()
        return optimizer.param_groups[0]["lr"], state["held"].rate

    rate = schedules.warmup(0.5 * schedules.cosine_decay(1, 10), 2)
    every = [rate, *map(eval, TABLE)]
    run(3, every)
    assert run(5, None) == (rate(5), every)


def test_arrays_and_tensors_are_read_once():
    boundaries, values = np.array([2, 4]), torch.tensor([3.0, 2.0, 0.5])
    schedule = schedules.piecewise_constant(boundaries, values)
    values.zero_()
    assert repr(schedule) == "piecewise_constant(boundaries=(2, 4), values=(3.0, 2.0, 0.5))"


def test_the_shifted_boundaries():
    schedule = schedules.shifted_piecewise(1, 80010, 0.5)
    for passed, boundary in enumerate([20002, 40005, 60007, 72009]):
        assert (schedule(boundary), schedule(boundary + 1)) == (0.5**passed, 0.5 ** (passed + 1))


@given(period=st.integers(1, 10**9), count=st.integers(1, 10**9))
def test_periods_end_exactly(period, count):
    end = period * count
    cyclic = schedules.polynomial_decay(1, period, 0, cycle=True)
    assert cyclic(end) == 0
    assert cyclic(end + 1) == pytest.approx((period - 1) / (end + period), rel=1e-12, abs=0)
    stairs = schedules.inverse_time_decay(1, period, 1, staircase=True)
    assert (stairs(end - 1), stairs(end)) == (1 / count, 1 / (count + 1))


@given(first=st.integers(1, 10**6), t_mul=st.sampled_from(["1", "1.001", "1.1", "1.5", "2", "10"]))
def test_restarts_fall_exactly(first, t_mul):
    schedule = schedules.cosine_decay_restarts(1, first, float(t_mul), m_mul=0.5)
    lengths = [first * Fraction(t_mul) ** n for n in range(14)]
    starts = [0, *itertools.accumulate(lengths)]
    for step in {math.ceil(start) - back for start in starts[1:-2] for back in (0, 1)}:
        n = sum(start <= step for start in starts) - 1
        wave = (1 + math.cos(math.pi * ((step - starts[n]) / lengths[n]))) / 2
        assert schedule(step) == pytest.approx(0.5**n * wave, abs=1e-12)


def test_noise_depends_only_on_the_seed_and_the_step():
    text = "[noisy_linear_cosine_decay(1, 1000, seed=1)(step) for step in range(200)]"
    rates = eval(text)
    assert run_python(f"from stepwell.schedules import *; print({text})") == str(rates)
    assert rates != eval(text.replace("seed=1", "seed=2"))
    assert abs(np.corrcoef(rates[:-1], rates[1:])[0, 1]) < 0.2


def test_noise_never_makes_a_rate_negative():
    schedule = schedules.noisy_linear_cosine_decay(1, 100)
    assert min(map(schedule, range(100))) == 0


def test_a_growing_rate_ends_at_infinity():
    assert schedules.exponential_decay(1, 1, 2)(5000) == math.inf


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cosine_decay(-1, 10)", "lr must be a finite number >= 0, got -1"),
        ("cosine_decay(1, 0)", "decay_steps must be a finite number > 0, got 0"),
        ("cosine_decay(1, 10)(-1)", "step must be a finite number >= 0, got -1"),
        ("-1 * cosine_decay(1, 10)", "factor must be a finite number >= 0, got -1"),
        (
            "warmup_stable_decay(1, 10, decay_fraction=1)",
            "must add up to at most 1, got 0.05 and 1",
        ),
        ("warmup(1, 2.5)", "steps must be a whole number >= 0, got 2.5"),
        ("exponential_decay(1, 10, -0.5)", "decay_rate must be a finite number >= 0, got -0.5"),
        ("exponential_decay(1, 10, 0.5, 'no')", "staircase must be True or False, got 'no'"),
        ("cosine_decay_restarts(1, 10, 0)", "t_mul must be a finite number > 0, got 0"),
        ("piecewise_constant([5, 2], [1, 1, 1])", "must be in ascending order, got [5, 2]"),
        ("piecewise_constant([5], [1])", "values must have one more entry than boundaries"),
        ("piecewise_constant([5], [1, -1])", "values[1] must be a finite number >= 0, got -1"),
        ("piecewise_constant(5, [1, 1])", "boundaries must be a list, got 5"),
        ("shifted_piecewise(1, 9, 1, fractions=[50])", "fractions[0] must be a finite number >="),
        ("join([1, 2, 3], [5, 2])", "boundaries must be in ascending order"),
        ("join([1, 2], [])", "schedules must have one more entry than boundaries, got 2 and 0"),
        ("floor(1, -1)", "minimum must be a finite number >= 0, got -1"),
    ],
)
def test_bad_arguments(text, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        eval(text)
