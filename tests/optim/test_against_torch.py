"""The drop-ins have torch's arguments, defaults, numbers and state."""

import inspect

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

import stepwell as sw
from tests.helpers import assert_same_bits
from tests.optim.cases import (
    CASES,
    RECIPE,
    all_parameters,
    awkward_parameters,
    every_drop_in,
    give_gradients,
    outcome,
    plain_parameters,
    train,
)


def assert_agree(ours, torchs):
    (weights, states), (torch_weights, torch_states) = outcome(ours), outcome(torchs)
    precise = weights[0].dtype in (torch.float64, torch.complex128)
    tolerance = dict(rtol=1e-9, atol=1e-11) if precise else {}
    assert_close(weights, torch_weights, **tolerance)
    for state, torch_state in zip(states, torch_states, strict=True):
        assert_close({key: state[key] for key in torch_state}, torch_state, **tolerance)


@pytest.mark.parametrize("name", sorted({case.name for case in CASES if case.in_torch}))
def test_signature_and_defaults(name):
    ours, torchs = getattr(sw.optim, name), getattr(torch.optim, name)
    expected = list(inspect.signature(torchs).parameters.values())
    found = list(inspect.signature(ours).parameters.values())[: len(expected)]
    assert [(p.name, p.kind) for p in found] == [(p.name, p.kind) for p in expected]
    assert ours(plain_parameters()).defaults == torchs(plain_parameters()).defaults


@every_drop_in
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128], ids=str)
def test_numbers_in_every_layout(case, dtype):
    ours, torchs = case.ours(awkward_parameters(dtype)), case.torchs(awkward_parameters(dtype))
    assert_agree(train(ours, 6, gaps=True), train(torchs, 6, gaps=True))


@every_drop_in
def test_the_recipe(case):
    ours = train(case.ours(awkward_parameters(torch.float64), **RECIPE), 6, gaps=True)
    params = awkward_parameters(torch.float64)
    torchs = case.torchs(params)
    averages = [param.detach().clone() for param in params]
    for step in range(6):
        give_gradients(torchs, step, gaps=True)
        norm = torch.nn.utils.clip_grad_norm_(params, RECIPE["clip_norm"])
        torch.nn.utils.clip_grad_value_(params, RECIPE["clip_value"])
        torchs.step()
        torch._foreach_lerp_(averages, [param.detach() for param in params], 0.1)
    assert_agree(ours, torchs)
    assert_close(ours.grad_norm, norm)
    with ours.averaged():
        assert_close(all_parameters(ours), averages)


@every_drop_in
def test_parameters_that_share_memory(case):
    def tied():
        values = torch.randn(100_000, generator=torch.Generator().manual_seed(2)).double()
        return [values[:70_000], values[:70_000], values[50_000:]]

    assert_agree(train(case.ours(tied()), 2), train(case.torchs(tied()), 2))


@every_drop_in
def test_a_parameter_listed_twice(case):
    def run(make):
        params = plain_parameters()
        optimizer = train(make(params), 1)
        optimizer.param_groups[0]["params"].append(params[0])
        return train(optimizer, range(1, 3))

    assert_agree(run(case.ours), run(case.torchs))


@every_drop_in
def test_a_group_added_later(case):
    if torch.__version__ < "2.12" and isinstance(case.torchs([torch.ones(1)]), torch.optim.Adagrad):
        pytest.skip("torch's own Adagrad makes no state for a later group")

    def run(make):
        first, *later = plain_parameters()
        optimizer = train(make([first]), 2)
        optimizer.add_param_group({"params": later, "lr": 0.003})
        return train(optimizer, range(2, 5))

    assert_agree(run(case.ours), run(case.torchs))


@every_drop_in
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_torchs_schedulers(case, rate):
    def run(make):
        optimizer = make(plain_parameters(), lr=rate(0.01))
        cycles = "betas" in optimizer.defaults or bool(case.settings.get("momentum"))
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9, cycle_momentum=cycles)
        for step in range(8):
            train(optimizer, [step])
            scheduler.step()
        return optimizer

    assert_agree(run(case.ours), run(case.torchs))


@every_drop_in
def test_settings_that_switch_on_in_mid_run(case):
    def run(make):
        optimizer = make(plain_parameters())
        for step, decay in enumerate([0, 0.2, 0.3, 0]):
            optimizer.param_groups[0].update(weight_decay=decay, maximize=step == 2)
            train(optimizer, [step])
        return optimizer

    if "weight_decay" in case.ours(plain_parameters()).defaults:
        assert_agree(run(case.ours), run(case.torchs))


@every_drop_in
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_state_dicts_swap_in_mid_run(case, dtype):
    params = plain_parameters(dtype)
    optimizer = train(case.ours(params), 2, gaps=True)
    for make, steps in [(case.torchs, range(2, 4)), (case.ours, range(4, 6))]:
        successor = make(params, lr=123.0)
        successor.load_state_dict(optimizer.state_dict())
        assert_same_bits(outcome(successor), outcome(optimizer))
        optimizer = train(successor, steps, gaps=True)
    assert_agree(optimizer, train(case.torchs(plain_parameters(dtype)), 6, gaps=True))


def test_adagrad_shares_its_accumulators():
    ours = sw.optim.Adagrad(plain_parameters(), initial_accumulator_value=0.1)
    ours.share_memory()
    torchs = torch.optim.Adagrad(plain_parameters(), initial_accumulator_value=0.1)
    assert_agree(train(ours, 2), train(torchs, 2))
    assert all(state["sum"].is_shared() for state in ours.state.values())
