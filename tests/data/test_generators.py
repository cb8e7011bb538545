import random

import numpy as np
import pytest
import torch

from stepwell._rng import mt19937
from stepwell._rng import state as rng
from tests.data.toys import draws, generator, plain, seed


@pytest.mark.parametrize("earlier", [0, 1, 2, 700])
def test_restoring_repeats_the_draws(earlier):
    seed(3)
    for _ in range(earlier):  # an odd count leaves a gaussian cached
        draws()
    snapshot = rng.capture()
    expected = [draws() for _ in range(3)]
    rng.restore(plain(rng.to_state(snapshot)))
    assert [draws() for _ in range(3)] == expected


@pytest.mark.parametrize("readable", [True, False])
def test_reading_memory_agrees_with_the_public_calls(readable, monkeypatch):
    if not readable:
        monkeypatch.setattr(mt19937, "_offset", lambda *_: -1)
    python, numpy = random.Random(7), np.random.RandomState(7)
    read_python, read_numpy = mt19937.python_reader(python), mt19937.numpy_reader(numpy)
    for count in range(400):
        assert read_python() == mt19937.python_state(python)
        assert read_numpy() == mt19937.numpy_state(numpy)
        python.gauss(0, 1), numpy.randn()
        if count == 200:
            python.seed(1), numpy.seed(1)


def test_another_bit_generator_behind_numpy():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        with rng.preserved():
            expected = draws()
        assert draws() == expected
    finally:
        np.random.set_bit_generator(usual)


def test_preserved_also_after_an_error():
    def fail():
        with rng.preserved():
            raise KeyError(draws())

    with pytest.raises(KeyError) as error:
        fail()
    assert draws() == error.value.args[0]


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (generator, lambda g: torch.randn(3, generator=g).tolist()),
        (np.random.default_rng, lambda g: g.normal()),
        (lambda s: np.random.Generator(np.random.Philox(s)), lambda g: g.normal()),
        (np.random.RandomState, lambda g: g.randn()),
        (random.Random, lambda g: g.gauss(0, 1)),
    ],
)
def test_stateful(make, draw):
    one, other = make(1), make(2)
    draw(one)
    rng.stateful(other).load_state_dict(plain(rng.stateful(one).state_dict()))
    assert [draw(one), draw(one)] == [draw(other), draw(other)]


def test_stateful_with_other_things():
    module = torch.nn.ReLU()
    assert rng.stateful(module) is module
    with pytest.raises(TypeError, match="no state"):
        rng.stateful(random.SystemRandom())
    with pytest.raises(ValueError, match="another kind"):
        rng.stateful(random.Random()).load_state_dict({"torch": b""})


def test_missing_devices_are_reported(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.warns(UserWarning, match="saved with 2 CUDA devices and now has 0"):
        rng.restore({"cuda": [b"", b""]})
