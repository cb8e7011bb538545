import numpy as np
import pytest
import torch
from torch.testing import assert_close

from stepwell import v1

MASK = np.array([[1.0, 0.0], [0.5, 1.0]])


def network():
    start = {"rnn/W_in": [1.0, -2.0, 3.0], "rnn/W_rnn": [[1.0, 2.0], [3.0, 4.0]]}
    return {k: torch.tensor(v, dtype=torch.float64, requires_grad=True) for k, v in start.items()}


def loss(variables):
    return sum((variable**2).sum() / 2 for variable in variables.values())


@pytest.mark.parametrize("rate", [0.001, 5.0], ids=["free", "clipped"])
@pytest.mark.parametrize("mask_updates", [True, False])
@pytest.mark.parametrize("freeze_step", [False, True])
def test_follows_the_formula(rate, mask_updates, freeze_step):
    variables = network()
    masks = {"W_rnn": MASK, "W_r": np.zeros((2, 2))}
    optimizer = v1.AdamOpt(
        variables, rate, masks=masks, mask_updates=mask_updates, freeze_step=freeze_step
    )
    w = {name: variable.detach().numpy().copy() for name, variable in variables.items()}
    m, v = dict.fromkeys(w, 0), dict.fromkeys(w, 0)
    for step in range(1, 6):
        (optimizer.optimize if step % 2 else optimizer.compute_gradients)(loss(variables))
        t = 1 if freeze_step else step
        a = rate * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        for name, (gradient, variable) in zip(w, optimizer.return_grads_and_vars(), strict=True):
            assert variable is variables[name]
            np.testing.assert_allclose(gradient, w[name], rtol=1e-10)
            m[name] = 0.9 * m[name] + 0.1 * w[name]
            v[name] = 0.999 * v[name] + 0.001 * w[name] ** 2
            delta = -a * m[name] / (np.sqrt(v[name]) + 1e-8)
            delta /= max(1, np.linalg.norm(delta))
            delta *= MASK if mask_updates and name == "rnn/W_rnn" else 1
            w[name] = w[name] + delta
            np.testing.assert_allclose(optimizer.return_delta_grads()[name], delta, rtol=1e-10)
            np.testing.assert_allclose(optimizer.return_means()[name], m[name], rtol=1e-10)
            np.testing.assert_allclose(variable.detach(), w[name], rtol=1e-10)


@pytest.mark.parametrize("mask_updates", [True, False])
def test_apply_gradients_adds_masked_deltas(mask_updates):
    variables = network()
    optimizer = v1.AdamOpt(variables, masks={"W_rnn": MASK}, mask_updates=mask_updates)
    optimizer.apply_gradients((torch.full_like(w, 10), w) for w in variables.values())
    assert [w.tolist() for w in variables.values()] == [[11, 8, 13], [[11, 2], [8, 14]]]
    with pytest.raises(ValueError, match=r"shape \(1,\).*'rnn/W_in'"):
        optimizer.apply_gradients([(torch.ones(1), variables["rnn/W_in"])])


def test_reset_params_starts_afresh():
    variables = network()
    optimizer = v1.AdamOpt(variables, 0.1, masks={"W_rnn": MASK})
    for _ in range(3):
        optimizer.optimize(loss(variables))
    optimizer.reset_params()
    for values in (optimizer.return_means(), optimizer.return_delta_grads()):
        assert_close(values, {name: torch.zeros_like(w) for name, w in variables.items()})
    copies = {name: w.detach().clone().requires_grad_() for name, w in variables.items()}
    optimizer.optimize(loss(variables))
    v1.AdamOpt(copies, 0.1, masks={"W_rnn": MASK}).optimize(loss(copies))
    assert_close(variables, copies, rtol=0, atol=0)


def test_names_and_masks_are_checked():
    unnamed = list(network().values())
    assert list(v1.AdamOpt(unnamed).return_means()) == ["Variable", "Variable_1"]
    with pytest.raises(ValueError, match="masks needs names"):
        v1.AdamOpt(unnamed, masks={"W_rnn": MASK})
    with pytest.raises(ValueError, match=r"'rnn/W_in' has shape \(2, 2\).*\(3,\)"):
        v1.AdamOpt(network(), masks={"W_in": MASK})
    with pytest.warns(UserWarning, match="'W_out' matches none"):
        v1.AdamOpt(network(), masks={"W_out": MASK})


def test_its_attributes_are_live():
    variables = network()
    adam = v1.AdamOpt(variables, 0.5)
    assert (adam.t, adam.learning_rate, adam.variables[0] is variables["rnn/W_in"]) == (
        0,
        0.5,
        True,
    )
    assert not adam.m["rnn/W_in"].any()
    adam.v["rnn/W_in"].fill_(1)
    before, adam.learning_rate, adam.t = variables["rnn/W_in"].detach().clone(), 0.01, 99
    adam.optimize(loss(variables))
    assert_close(adam.m["rnn/W_in"], 0.1 * before)
    assert_close(adam.v["rnn/W_in"], 0.999 + 0.001 * before**2)
    rate = 0.01 * (1 - 0.999**100) ** 0.5 / (1 - 0.9**100)
    assert_close(
        adam.delta_grads["rnn/W_in"], -rate * adam.m["rnn/W_in"] / adam.v["rnn/W_in"].sqrt()
    )
    assert (adam.t, adam.learning_rate) == (100, 0.01)
