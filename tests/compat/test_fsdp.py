"""Needs `_get_fsdp_state`; a state's `_is_root`, `_state_ctx`, `_fsdp_param_groups`,
`_auto_reshard_after_forward` and `_root_post_backward_final_callback`; a group's
`_post_forward_indices`; and a parameter's `_unsharded_param`."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from stepwell._compat import fsdp
from stepwell._compat.dtensor import is_distributed

pytestmark = pytest.mark.usefixtures("lone_group")


def unit(**options):
    return fully_shard(nn.Linear(2, 1, bias=False), mesh=init_device_mesh("cpu", (1,)), **options)


@pytest.mark.parametrize("dropped", [False, True])
def test_held_gradients_are_reduced_or_dropped(dropped):
    layer = unit()
    shard, states = layer.weight, fsdp.UnitStates([layer])
    layer.set_requires_gradient_sync(False)
    (layer(torch.ones(2)) * 3).sum().backward()
    assert shard.grad is None
    assert states.gathered_parameters()[shard].grad.tolist() == [[3, 3]]
    if dropped:
        states.drop_held_gradients()
    layer.set_requires_gradient_sync(True)
    states.reduce_held_gradients()
    assert shard.grad is None if dropped else shard.grad.full_tensor().tolist() == [[3, 3]]


@torch.no_grad()
def test_weights_stay_gathered_until_they_are_freed():
    assert fsdp.stays_gathered_by_default(unit())
    layer = unit(reshard_after_forward=True)
    assert not fsdp.stays_gathered_by_default(layer)
    states = fsdp.UnitStates([layer])
    with states.never_freed():
        layer(torch.ones(2))
    assert not is_distributed(layer.weight)
    states.free()
    assert is_distributed(layer.weight)
