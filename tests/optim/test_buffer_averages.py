import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import stepwell as sw
from stepwell.errors import StepwellError
from stepwell.optim._interface import live_statistics
from tests.helpers import assert_same_bits, reference_backend


def made(*, buffers=True, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    optimizer = sw.optim.SGD(model.parameters(), lr=0.1, ema_decay=0.8, **options)
    if buffers:
        optimizer.average_buffers(model)
    return model, optimizer


def batch(step):
    return torch.randn(8, 3, generator=torch.Generator().manual_seed(step))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step)).square().mean().backward()
        optimizer.step()
    return model, optimizer


def floats(model):
    return {name: each.clone() for name, each in model.state_dict().items() if each.ndim}


def averaged(model, optimizer):
    with optimizer.averaged():
        return floats(model)


def test_it_matches_torchs_averaged_model_and_puts_the_live_buffers_back():
    model, optimizer = made()
    torchs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    torchs.update_parameters(model)
    for step in range(5):
        train(model, optimizer, [step])
        torchs.update_parameters(model)
    live = floats(model)
    torch.testing.assert_close(averaged(model, optimizer), floats(torchs.module))
    assert_same_bits(floats(model), live)
    assert not torch.equal(live["1.running_mean"], torchs.module[1].running_mean)
    with reference_backend():
        torch.testing.assert_close(averaged(*train(*made(), range(5))), floats(torchs.module))


@pytest.mark.parametrize("way", ["call first", "load first", "pickle", "distributed"])
def test_a_copy_goes_on_with_the_same_bits(way):
    model, optimizer = train(*made(ema_warmup=True), range(3))
    other, fresh = made(buffers=way != "load first", ema_warmup=True)
    other.load_state_dict(model.state_dict())
    if way == "pickle":
        other, fresh = pickle.loads(pickle.dumps((model, optimizer)))
    elif way == "distributed":
        saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer))
        set_optimizer_state_dict(other, fresh, saved)
    else:
        fresh.load_state_dict(optimizer.state_dict())
    if way == "load first":
        fresh.average_buffers(other)
    expected = averaged(*train(model, optimizer, range(3, 6)))
    assert_same_bits(averaged(*train(other, fresh, range(3, 6))), expected)


def test_a_skipped_step_leaves_the_averages_alone():
    model, optimizer = train(*made(skip_nonfinite=True), range(2))
    before = averaged(model, optimizer)
    (model(batch(2)).sum() * math.nan).backward()
    optimizer.step()
    assert_same_bits(averaged(model, optimizer), before)


def test_buffers_that_are_replaced_resized_infinite_or_expanded():
    model, optimizer = made(buffers=False)
    model.register_buffer("replaced", torch.zeros(2))
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.register_buffer("expanded", torch.ones(1).expand(3))
    optimizer.average_buffers(model)
    for step in range(2):
        model.replaced, model.cache = torch.ones(2), torch.full((3 + step,), 7.0)
        train(model, optimizer, [step])
    with optimizer.averaged():
        assert model.replaced.tolist() == pytest.approx([1 - 0.8**2] * 2)
        assert (model.cache.tolist(), model.mask.tolist()) == ([7] * 4, [0, -math.inf])


def test_two_models_with_the_same_names_are_kept_apart():
    (model, optimizer), (other, _) = made(), made()
    other[1].running_mean.fill_(5)
    optimizer.average_buffers(other)
    optimizer.average_buffers(model)
    assert len(optimizer.state_dict()["stepwell"]["buffer_averages"]) == 4
    assert averaged(other, train(model, optimizer, [0])[1])["1.running_mean"].tolist() == [5] * 4


@pytest.mark.parametrize("whole", [True, False])
def test_a_checkpoints_averaged_weights_include_the_buffers(tmp_path, whole):
    model, optimizer = made(buffers=False)
    optimizer.average_buffers(model if whole else model[1])
    how = dict(model=model, optimizer=optimizer, max_steps=3, progress=False)
    with sw.Session(tmp_path, data=[batch(0)], **how) as session:
        for x in session:
            session.minimize(model(x).square().mean())
    other, _ = made()
    sw.init_from_checkpoint(tmp_path, other, averaged=True)
    assert_same_bits(floats(other), averaged(model, optimizer))


def test_live_statistics_are_found():
    model, optimizer = made(buffers=False)
    assert live_statistics([optimizer], [model]) == ["1"]
    optimizer.average_buffers(model)
    assert live_statistics([optimizer], [model]) == []


def test_misuse_is_refused():
    model, optimizer = made()
    with pytest.raises(StepwellError, match="needs an optimizer made with ema_decay"):
        sw.optim.SGD(model.parameters()).average_buffers(model)
    with pytest.raises(TypeError, match="model must be a"):
        optimizer.average_buffers(model.buffers())
    with pytest.raises(ValueError, match="running_mean has no shape yet"):
        optimizer.average_buffers(nn.LazyBatchNorm1d())
    with optimizer.averaged(), pytest.raises(StepwellError, match="inside averaged"):
        optimizer.average_buffers(model)
