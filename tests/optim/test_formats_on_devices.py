"""8-bit state, split weights, matrix functions and stepping in backward, on any device."""

import copy

import pytest
import torch
from torch import nn

import stepwell as sw
from tests.device import device
from tests.helpers import assert_same_bits, reference_backend
from tests.optim.cases import CASES, RECIPE, all_parameters, give_gradients, train
from tests.optim.lean import BOTH, EIGHT, relative_error, tensors

pytestmark = pytest.mark.any_device
RULES = {case.name: case for case in CASES if "convention" not in case.settings}
FORMATS = {
    "8-bit state": (torch.float32, EIGHT),
    "24-bit weights": (torch.bfloat16, BOTH),
    "32-bit weights": (torch.bfloat16, dict(master_bits=32)),
}
some_rules = pytest.mark.parametrize("name", ["AdamW", "Lion", "Muon", "Adafactor"])
every_format = pytest.mark.parametrize(("dtype", "options"), FORMATS.values(), ids=FORMATS)


def made(name, dtype, options):
    """One matrix has whole blocks in a row, and the other does not. Each fills several chunks."""
    params = [each.to(device()) for each in tensors((260, 128), (190, 100), dtype=dtype)]
    return RULES[name].ours(params, **options)


def weights(optimizer):
    return [optimizer.master_weight(param).clone() for param in all_parameters(optimizer)]


@some_rules
@every_format
def test_the_kernels_follow_the_reference_and_resume_exactly(name, dtype, options):
    optimizer = made(name, dtype, options | RECIPE)
    start, halfway = weights(optimizer), copy.deepcopy(train(optimizer, 2))
    found = weights(train(optimizer, [2, 3]))
    with reference_backend():
        expected = weights(train(made(name, dtype, options | RECIPE), 4))
    for before, one, other in zip(start, found, expected, strict=True):
        assert relative_error(one - before, other - before) < 0.02  # a few codes may differ

    resumed = made(name, dtype, options | RECIPE)
    for param, saved in zip(all_parameters(resumed), all_parameters(halfway), strict=True):
        param.copy_(saved)
    resumed.load_state_dict(halfway.state_dict())
    assert_same_bits(weights(train(resumed, [2, 3])), found)


@some_rules
def test_stepping_in_backward_gives_the_same_bits(name):
    def trained(in_backward):
        torch.manual_seed(0)
        layers = [nn.Linear(64, 64, bias=False) for _ in range(3)]
        model, x = nn.Sequential(*layers).to(device()), torch.randn(8, 64).to(device())
        optimizer = RULES[name].ours(model.parameters(), **EIGHT)
        if in_backward:
            optimizer.step_in_backward()
        for _ in range(3):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_same_bits(trained(True), trained(False))


def test_muon_in_bfloat16_is_near_torchs():
    (start,) = tensors((128, 384))
    ours, theirs = (
        train(kind([start.to(device(), copy=True)], lr=0.01), 2)
        for kind in (sw.optim.Muon, torch.optim.Muon)
    )
    moved = (all_parameters(each)[0].cpu() - start for each in (ours, theirs))
    assert relative_error(*moved) < 0.05


@pytest.mark.cuda
@pytest.mark.skipif("config.getoption('device') != 'cuda'", reason="needs --device cuda")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@some_rules
def test_a_step_never_waits(name):
    optimizer = train(made(name, torch.bfloat16, BOTH | RECIPE), 2)
    give_gradients(optimizer, 3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.grad_norm.is_cuda
