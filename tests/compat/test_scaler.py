"""Needs `GradScaler._per_optimizer_states` and `_unscale_grads_`."""

import inspect

import torch

from stepwell._compat.scaler import ShardScaler, awaits_update, takes_found_inf


def test_the_override_is_called_and_a_step_in_progress_shows():
    signatures = [inspect.signature(k._unscale_grads_) for k in (ShardScaler, torch.GradScaler)]
    assert list(signatures[0].parameters) == list(signatures[1].parameters)
    weight, scaler = torch.ones(1, requires_grad=True), ShardScaler("cpu", 4.0)
    scaler.scale(weight.sum()).backward()
    assert not awaits_update(scaler)
    scaler.unscale_(torch.optim.SGD([weight]))
    assert (weight.grad.item(), awaits_update(scaler)) == (1, True)
    scaler.update()
    assert not awaits_update(scaler)


def test_fused_optimizers_declare_that_they_skip_on_found_inf():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    assert not takes_found_inf(torch.optim.Adam([weight]))
    fused = torch.optim.Adam([weight], fused=True)
    assert takes_found_inf(fused)
    fused.found_inf = torch.ones(())
    fused.step()
    assert weight.tolist() == [1, 1]
