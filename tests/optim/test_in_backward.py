import copy
import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepwell as sw
from stepwell.errors import StepwellError
from stepwell.optim import _in_backward
from stepwell.optim.rules import on_matrices
from tests.device import device
from tests.helpers import assert_same_bits
from tests.optim.cases import all_parameters, every_case, everything
from tests.optim.lean import BOTH, small_ones_too


@pytest.fixture(autouse=True)
def _small_buckets():
    with mock.patch.object(_in_backward, "_BUCKET_ON_CPU", 200), small_ones_too():
        yield


class Model(nn.Module):
    """With tied, sparse, unused, sometimes used and recomputed weights."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.tied = nn.Embedding(10, 16, sparse=True), nn.Embedding(10, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
        self.unused, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)
        self.to(device(), dtype)

    def forward(self, step):
        ids = torch.arange(6, device=device()) * (step + 1) % 10
        x = self.norm(self.table(ids) + self.tied(ids))
        for layer in self.layers[step % 2 :]:
            x = checkpoint(lambda x, layer=layer: layer(layer(x).tanh()), x, use_reentrant=False)
        return (x @ self.tied.weight.T).logsumexp(1).mean()


def run(make, *, in_backward, dtype=torch.float32):
    model = Model(dtype)
    optimizer = make(model)
    optimizer.step_in_backward(in_backward)
    for step in range(4):
        model(step).backward()
        assert in_backward == all(param.grad is None for param in model.parameters())
        optimizer.step()
        optimizer.zero_grad()
    return everything(optimizer), optimizer.param_groups[0]["lr"]


def assert_as_ordinary(make, **how):
    assert_same_bits(run(make, in_backward=True, **how), run(make, in_backward=False, **how))


@every_case
def test_every_rule_has_the_bits_of_an_ordinary_step(case):
    assert_as_ordinary(
        lambda model: case.ours(
            [p for p in model.parameters() if p.dim() == 2]
            + [p for p in model.parameters() if p.dim() < 2]
        )
    )


@pytest.mark.any_device
def test_so_has_every_option_that_is_allowed():
    def make(model):
        options = dict(ema_decay=0.9, ema_warmup=True, update_clip_norm=0.1, clip_value=0.5)
        options |= dict(track_updates=True, gradient_noise=0.01, **BOTH)
        optimizer = sw.optim.AdamW(model.parameters(), lambda step: 0.1 / (1 + step), **options)
        optimizer.average_buffers(model)
        optimizer.set_mask(model.tied.weight, model.tied.weight > 0)
        return optimizer

    assert_as_ordinary(make, dtype=torch.bfloat16)


@pytest.mark.parametrize("how", ["data", "view"])
def test_so_have_parameters_that_share_memory(how):
    def make(model):
        first, last = model.layers[1], model.layers[-1]
        if how == "data":
            last.weight.data = first.weight.data
        else:
            last.weight = nn.Parameter(first.weight.T)
        return sw.optim.Adam(model.parameters(), 0.1)

    assert_as_ordinary(make)


def test_a_function_of_matrices_gets_the_stacks_of_an_ordinary_step():
    class OfTheStack(sw.optim.FusedOptimizer):
        def rule(self, w, g, s, h):
            return w - h.lr * (g if w.ndim < 2 else on_matrices(cumulative, g))

    def cumulative(stack):
        return stack.cumsum(0)

    with mock.patch("stepwell.optim._scratch._WAVE_ON_CPU", 600):
        assert_as_ordinary(lambda model: OfTheStack(model.parameters(), {"lr": 0.1}))


def started(**options):
    model = Model()
    optimizer = sw.optim.Adam(model.parameters(), **options)
    optimizer.step_in_backward()
    return model, optimizer


def test_gradients_are_freed_while_backward_runs():
    model, _ = started()
    alive = []
    model.norm.weight.register_hook(
        lambda _: alive.append(
            sum(p.grad.numel() for p in model.parameters() if p.grad is not None)
        )
    )
    model(0).backward()
    assert alive[0] < 200


def test_parameters_that_join_later_are_served_at_once_and_then_hooked():
    model = Model()
    model.norm.requires_grad_(False)
    optimizer = sw.optim.SGD(model.norm.parameters(), lr=1)
    optimizer.step_in_backward()
    model.norm.requires_grad_(True)
    optimizer.add_param_group({"params": model.tied.parameters()})
    for step in range(2):
        before = copy.deepcopy(all_parameters(optimizer))
        model(step).backward()
        assert [p.grad is None for p in all_parameters(optimizer)] == [bool(step)] * 3
        optimizer.step()
        assert all(p.grad is None for p in all_parameters(optimizer))
        assert not any(map(torch.equal, before, all_parameters(optimizer)))


def test_lazy_layers_are_hooked_once_they_have_weights():
    optimizer = sw.optim.Adam((layer := nn.LazyLinear(3)).parameters())
    optimizer.step_in_backward()
    for step in range(2):
        layer(torch.ones(2)).sum().backward()
        assert (layer.weight.grad is None) == bool(step)
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.state[layer.weight]["step"] == 2


def test_the_first_step_after_loading_has_the_loaded_settings_and_groups():
    model, optimizer = started()
    optimizer.add_param_group({"params": [extra := torch.ones(3, requires_grad=True)]})
    (model(0) + extra.sum()).backward()
    optimizer.step()
    del optimizer.param_groups[1], optimizer.state[extra]
    saved = optimizer.state_dict()
    saved["param_groups"][0]["lr"] = 0.0
    optimizer.load_state_dict(saved)
    before = copy.deepcopy([extra, *model.parameters()])
    (model(0) + extra.sum()).backward()
    optimizer.step()
    assert_same_bits([extra, *model.parameters()], before)


@pytest.mark.parametrize("option", [dict(clip_norm=1), dict(skip_nonfinite=True)])
def test_what_needs_all_gradients_is_refused(option):
    advice = "update_clip_norm" if "clip_norm" in option else "the loss"
    with pytest.raises(StepwellError, match=f"cannot work with {next(iter(option))}.*{advice}"):
        started(**option)


def test_several_ranks_are_refused_even_if_they_join_later():
    model, _ = started()
    ranks = dict(is_initialized=lambda: True, get_world_size=lambda: 2)
    with mock.patch.multiple(torch.distributed, **ranks):
        for attempt in (started, model(0).backward):
            with pytest.raises(StepwellError, match=r"single process only.*shard\(\)"):
                attempt()
    assert_same_bits(list(model.parameters()), list(Model().parameters()))


def test_a_second_gradient_a_scaler_and_a_late_rate_are_errors():
    model, optimizer = started()
    model(0).backward()
    with pytest.raises(StepwellError, match=r"second gradient for parameter \d+ .*before step"):
        model(0).backward()

    model, optimizer = started()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(0)).backward()
    with pytest.raises(StepwellError, match="cannot work with a GradScaler"):
        scaler.step(optimizer)

    model, optimizer = started()
    model(0).backward()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(StepwellError, match=r"lr of parameter group 0 changed.*before backward"):
        optimizer.step()


def test_a_step_that_failed_half_way_cannot_be_saved_and_loading_recovers():
    model, optimizer = started(ema_decay=0.5)
    model(0).backward()
    optimizer.step()
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    with model.norm.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        model(1).backward()
    optimizer.zero_grad()
    for attempt in (optimizer.step, optimizer.state_dict, optimizer.__getstate__):
        with pytest.raises(StepwellError, match=r"did not finish.*Load the last checkpoint"):
            attempt()

    results = []
    for model, optimizer in [(model, optimizer), started(ema_decay=0.5)]:  # noqa: B020
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        optimizer.zero_grad()
        model(1).backward()
        optimizer.step()
        results.append(everything(optimizer))
    assert_same_bits(*results)


def test_after_a_failed_backward_switching_off_keeps_the_weights():
    model, optimizer = started()
    with model.norm.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        model(0).backward()
    optimizer.step_in_backward(False)
    assert optimizer.state_dict()["state"]


def test_a_backward_that_failed_before_any_update_can_be_tried_again():
    results = []
    for fails in (True, False):
        model, optimizer = started()
        if fails:
            hook = model.layers[-1].bias.register_post_accumulate_grad_hook(lambda _: 1 / 0)
            with hook, pytest.raises(ZeroDivisionError):
                model(0).backward()
            optimizer.zero_grad()
        model(0).backward()
        optimizer.step()
        results.append(list(model.parameters()))
    assert_same_bits(*results)


def test_what_would_come_too_late_for_the_step_is_refused():
    model, optimizer = started(ema_decay=0.5)
    model(0).backward()
    for attempt in (
        optimizer.state_dict,
        optimizer.reset_state,
        optimizer.averaged().__enter__,
        lambda: optimizer.set_mask(model.norm.weight, None),
        lambda: optimizer.step_in_backward(False),
    ):
        with pytest.raises(StepwellError, match=r"in the middle of a step.*Call step\(\) first"):
            attempt()


def test_backward_inside_averaged_is_refused():
    model, optimizer = started(ema_decay=0.5)
    with optimizer.averaged(), pytest.raises(StepwellError, match="inside averaged"):
        model(0).backward()


@pytest.mark.parametrize("how", ["switched off", "deleted"])
def test_the_hooks_go(how):
    model, optimizer = started()
    model(0).backward()
    optimizer.step()
    if how == "deleted":
        del optimizer
        gc.collect()
    else:
        optimizer.step_in_backward(False)
    model(0).backward()
    assert model.tied.weight.grad is not None


def test_a_parameter_is_stepped_in_backward_by_one_optimizer():
    model, first = started()
    model(0).backward()
    first.step()
    second = sw.optim.SGD(model.parameters())
    with pytest.raises(StepwellError, match=r"Another optimizer.*step_in_backward\(False\)"):
        second.step_in_backward()
    del first
    second.step_in_backward()
    for step in range(2):
        model(step).backward()
        second.step()
