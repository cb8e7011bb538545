"""The fused step on FSDP2's shards takes the norms of whole tensors."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import stepwell as sw
from stepwell.distributed._gradients.replicas import Replicas
from tests.distributed import ranks
from tests.distributed.models import (
    Net,
    assert_same_on_all_ranks,
    batches,
    loss_of,
    own_part,
    weights,
)

OPTIMIZERS = [
    functools.partial(sw.optim.LARS, lr=5.0, clip_norm=0.1, skip_nonfinite=True),
    functools.partial(sw.optim.LAMB, lr=0.1, update_clip_norm=0.05, skip_nonfinite=True),
]


def compare_with_one_process(make, mesh):
    reference, model = Net(dtype=torch.float64), Net(dtype=torch.float64)
    sw.distributed.shard(model, units=nn.Linear, mesh=mesh)
    expected, optimizer = make(reference.parameters()), make(model.parameters())
    replicas = Replicas({"model": model}, {"optimizer": optimizer})
    with torch.no_grad():  # HSDP's second replica must take the first one's shards
        model.head.weight.to_local().add_(mesh.ndim == 2 and dist.get_rank() >= 2)
    replicas.align()

    for step, batch in enumerate(batches(5, 8)):
        loss_of(reference, batch).backward()
        loss_of(model, own_part(batch)).backward()
        replicas.average(optimizer)
        if step == 1:  # in a shard that the other ranks of its replica cannot see
            reference.head.bias.grad.fill_(torch.nan)
            model.head.bias.grad.to_local().fill_(torch.nan)
        if step == 3:
            reference.body[0].weight.grad = model.body[0].weight.grad = None
        for each in (expected, optimizer):
            each.step()
            each.zero_grad()
        assert_close(optimizer.grad_norm, expected.grad_norm, rtol=1e-12, atol=0, equal_nan=True)
        assert_close(weights(model), weights(reference), rtol=1e-10, atol=1e-12)
    assert_same_on_all_ranks(weights(model))
    assert optimizer.skipped_steps == 1
    return model.head.weight.to_local().numel()


def compare_on_both_meshes():
    flat = init_device_mesh("cpu", (4,))
    hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    return [compare_with_one_process(make, mesh) for mesh in (flat, hybrid) for make in OPTIMIZERS]


def test_norms_with_uneven_and_empty_shards_a_sparse_table_and_hsdp(tmp_path):
    head_sizes = ranks.results(4, compare_on_both_meshes, scratch=tmp_path)
    assert head_sizes == [[7, 7, 7, 7], [0, 0, 0, 0], [0, 0, 7, 7], [0, 0, 0, 0]]
