import math

import pytest
import torch
from torch.testing import assert_close

import stepwell as sw
from stepwell.errors import StepwellError
from tests.helpers import assert_same_bits
from tests.optim.cases import RECIPE, every_case, give_gradients, train
from tests.optim.lean import tensors


def halves(*shapes):
    return tensors(*shapes, dtype=torch.bfloat16)


@pytest.mark.any_device
@every_case
def test_32_bits_are_a_float32_master_copy(case):
    params = halves((20, 33), (3, 5))
    masters = [param.float() for param in params]
    lean, full = case.ours(params, master_bits=32, **RECIPE), case.ours(masters, **RECIPE)
    for step in range(4):
        give_gradients(lean, step, gaps=True)
        for master, param in zip(masters, params, strict=True):
            master.grad = None if param.grad is None else param.grad.float()
        lean.step()
        full.step()
    assert_same_bits([lean.master_weight(param) for param in params], masters)
    assert_same_bits(params, [master.bfloat16() for master in masters])
    with lean.averaged(), full.averaged():
        assert_same_bits(params, [master.bfloat16() for master in masters])
        assert_same_bits([lean.master_weight(param) for param in params], masters)
    assert_same_bits([lean.master_weight(param) for param in params], masters)


@pytest.mark.parametrize("bits", [24, 32])
def test_updates_too_small_for_the_last_bit_add_up(bits):
    param = torch.ones(50, dtype=torch.bfloat16)
    optimizer = sw.optim.SGD([param], lr=2**-18, master_bits=bits)
    param.grad = -torch.ones_like(param)
    for _ in range(4096):
        optimizer.step()
    assert_close(optimizer.master_weight(param) - 1, torch.full((50,), 2**-6), rtol=0.12, atol=0)
    assert param.unique().tolist() == [1 + 2**-6]


@pytest.mark.parametrize("bits", [24, 32])
def test_weights_that_the_user_overwrites_stay_as_written(bits):
    (param,) = halves((40, 6))
    optimizer = train(sw.optim.SGD([param], lr=0.1, master_bits=bits), 2)
    written = torch.tensor([0, -0.0, 1, -1e-20, math.inf, math.nan]).expand(40, -1).bfloat16()
    param.data.copy_(written)
    assert_close(
        optimizer.master_weight(param), written.float(), rtol=2**-8, atol=0, equal_nan=True
    )
    param.grad.zero_()
    optimizer.step()
    assert_same_bits(param, written)


def test_a_masked_weight_keeps_all_its_bits():
    optimizer = train(sw.optim.AdamW(params := halves(100), master_bits=24), 2)
    before = optimizer.master_weight(params[0])
    optimizer.set_mask(params[0], torch.arange(100) < 50)
    moved = train(optimizer, 5).master_weight(params[0]) != before
    assert moved.tolist() == [True] * 50 + [False] * 50


def test_state_loads_with_other_bits_or_with_none():
    (param,) = params = halves(100)
    wide = train(sw.optim.Adam(params, master_bits=32), 3)
    narrow = sw.optim.Adam(params, master_bits=24)
    narrow.load_state_dict(wide.state_dict())
    assert_close(narrow.master_weight(param), wide.master_weight(param), rtol=2**-15, atol=0)
    wide.load_state_dict(narrow.state_dict())
    assert_same_bits(wide.master_weight(param), narrow.master_weight(param))

    plain = sw.optim.Adam(params)
    with pytest.warns(UserWarning, match=r"low bits of the weights are not loaded.*no master_bits"):
        plain.load_state_dict(wide.state_dict())
    wide.load_state_dict(plain.state_dict())
    assert_same_bits(wide.master_weight(param), param.float())


def test_only_bfloat16_weights_get_more_bits():
    optimizer = train(sw.optim.SGD([*tensors(3), *halves(3)], master_bits=24), 1)
    assert list(optimizer.state_dict()["stepwell"]["third_bytes"]) == [1]
    with pytest.raises(StepwellError, match=r"parameter 0 of group 0 is float16\. Convert"):
        train(sw.optim.SGD(tensors(3, dtype=torch.float16), master_bits=24), 1)
    for bad, error in [(16, ValueError), (True, TypeError), ("24", TypeError)]:
        with pytest.raises(error, match="master_bits must be"):
            sw.optim.SGD(halves(3), master_bits=bad)
