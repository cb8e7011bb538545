"""Gradients across ranks, without a session. Each test runs many checks in one set of processes."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.functional import embedding
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import stepwell as sw
from stepwell._compat.scaler import ShardScaler
from stepwell.distributed._gradients.replicas import Replicas
from stepwell.errors import ClusterError, StepwellError
from tests.distributed import ranks
from tests.distributed.models import (
    WRAPPERS,
    Net,
    assert_same_on_all_ranks,
    batches,
    collectives_so_far,
    loss_of,
    own_part,
    weights,
    whole,
)


def prepared(model, **options):
    optimizer = sw.optim.SGD(model.parameters(), lr=0.1, **options)
    return model, optimizer, Replicas({"model": model}, {"optimizer": optimizer})


def take_step(model, optimizer, replicas, *parts):
    for number, batch in enumerate(parts, 1):
        replicas.set_syncing(number == len(parts))
        loss_of(model, own_part(batch)).backward()
    replicas.average(optimizer)
    optimizer.step()
    optimizer.zero_grad()


def assert_gradients_of(model, *parts):
    reference = Net()
    sum(loss_of(reference, batch) for batch in parts).backward()
    for param, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(whole(param.grad), whole(expected.grad))
        assert_same_on_all_ranks(whole(param.grad))


def check_gradients_that_some_ranks_lack():
    rank = dist.get_rank()
    some, none, rows, mixed, cells = (nn.Parameter(torch.ones(4, 2)) for _ in range(5))
    half = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    image = nn.Parameter(torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last))
    optimizer = torch.optim.SGD([half, some, none, rows, mixed, cells, image])
    replicas = Replicas({}, {"optimizer": optimizer})
    ramp = torch.arange(24.0).view(2, 3, 2, 2)
    for set_to_none in (False, True, True):
        loss = 3 * half.sum() + (image * ramp * rank).sum()
        if rank == 1:
            loss = loss + 3 * some.sum() + 3 * mixed.sum()
        else:
            ids = torch.tensor([rank, 3, 3])
            loss = loss + 3 * embedding(ids, rows, sparse=True).sum()
            loss = loss + 3 * embedding(ids[:1], mixed, sparse=True).sum()
            loss = loss + 3 * cells.gather(0, ids[None, :2], sparse_grad=True).sum()
        loss.backward()
        replicas.average(optimizer)
        assert none.grad is None
        assert rows.grad.is_sparse
        assert cells.grad.is_sparse
        assert_close(some.grad, torch.ones(4, 2))
        assert_close(rows.grad.to_dense()[:, 0], torch.tensor([1.0, 0, 1, 4]))
        assert_close(mixed.grad[:, 0], torch.tensor([2.0, 1, 2, 1]))
        assert_close(cells.grad.to_dense(), torch.tensor([[1.0, 0], [0, 0], [1, 0], [0, 2]]))
        assert_close(half.grad, torch.full_like(half, 3))
        assert_close(image.grad, ramp)
        assert image.grad.stride() == image.stride()
        optimizer.zero_grad(set_to_none)


def check_large_buckets_do_not_depend_on_earlier_steps():
    generator = torch.Generator().manual_seed(dist.get_rank())
    late, large = nn.Parameter(torch.ones(1000, 99)), nn.Parameter(torch.ones(100_000))
    gradient, means = torch.randn(large.shape, generator=generator), []
    for earlier in (None, torch.ones_like(late), torch.ones_like(late).to_sparse(1)):
        optimizer = torch.optim.SGD([late, large])
        replicas = Replicas({}, {"optimizer": optimizer})
        for late.grad in (earlier, None):
            large.grad = gradient
            replicas.average(optimizer)
        means.append(large.grad)
    dist.all_reduce(gradient)
    assert_close(means[0], gradient / 3)
    assert all(torch.equal(mean, means[0]) for mean in means)
    assert_same_on_all_ranks(means[0])


def check_a_table_tied_to_a_dense_layer():
    for wrap in (WRAPPERS["bare"], WRAPPERS["own DDP"], sw.distributed.shard):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(6, 2, sparse=True), nn.Linear(2, 6, bias=False))
        model[1].weight = model[0].weight
        (expected,) = torch.autograd.grad(model(torch.arange(6)).mean(), model[0].weight)
        model, optimizer, replicas = prepared(wrap(model))
        model(own_part(torch.arange(6))).mean().backward()
        replicas.average(optimizer)
        assert_close(whole(next(model.parameters()).grad), expected)


def check_how_many_collectives_average_makes():
    for name, expected in (("bare", 1), ("replicate", 0), ("own DDP", 0), ("shard", 0)):
        model, optimizer, replicas = prepared(WRAPPERS[name](nn.Linear(3, 3)))
        for _ in range(2):
            model(torch.ones(2, 3)).sum().backward()
            before = collectives_so_far()
            replicas.average(optimizer)
        assert collectives_so_far() - before == expected, name


def check_what_a_wrapper_has_missed_is_made_up_for():
    (batch,) = batches(1, 6)
    for wrap in WRAPPERS.values():
        model, optimizer, replicas = prepared(wrap(Net()))
        replicas.set_syncing(False)
        loss_of(model, own_part(batch)).backward()
        replicas.average(optimizer)
        assert_gradients_of(model, batch)

    model, optimizer, replicas = prepared(DistributedDataParallel(Net()))
    warnings.filterwarnings("ignore", "The .grad attribute")  # which dynamo reads in torch 2.11
    for called in (model, model.module, torch.compile(model, backend="eager"), model.module):
        loss_of(called, own_part(batch)).backward()
        replicas.average(optimizer)
        assert_gradients_of(model, batch)
        optimizer.zero_grad()
    replicas.close()  # which hands the table back
    loss_of(model, own_part(batch)).backward()
    assert_gradients_of(model, batch)


def check_wrappers_inside_a_model_and_chosen_inputs():
    (batch,) = batches(1, 6)
    model = Net()
    model.body, model.head = DistributedDataParallel(model.body), sw.distributed.shard(model.head)
    model, optimizer, replicas = prepared(model)
    loss = loss_of(model, own_part(batch))
    loss.backward(inputs=replicas.leaves(optimizer.param_groups[0]["params"]))
    replicas.average(optimizer)
    assert_gradients_of(model, batch)


def check_buckets_are_fixed_and_overlap():
    data = batches(3, 6)
    for options, expected in (
        ({}, [274, 222, 1]),
        ({"find_unused_parameters": True}, [15, 296, 186]),
        ({"static_graph": True}, [274, 222, 1] * 2),
    ):
        seen = []

        def hook(_, bucket, seen=seen):
            seen.append(len(bucket.buffer()))
            return allreduce_hook(None, bucket)

        ddp = DistributedDataParallel(Net(), bucket_cap_mb=0.0005, **options)
        ddp.register_comm_hook(None, hook)
        run, layouts = prepared(ddp), []
        for batch in data:
            take_step(*run, batch, batch)
            layouts.append(seen.copy())
            seen.clear()
        # The last layers go first, and the table not at all. Only a static graph syncs twice.
        assert layouts == [expected] * 3, options


def check_discarding_and_evaluating_leave_no_trace():
    data, rank = batches(6, 6), dist.get_rank()
    for name, wrap in WRAPPERS.items():
        outcomes = []
        for disturbed in (False, True):
            run = model, optimizer, replicas = prepared(wrap(Net(norm=True)), ema_decay=0.5)
            for first, second in data.split(2):
                if disturbed:
                    with replicas.evaluating():
                        assert_same_on_all_ranks(torch.cat([b.flatten() for b in model.buffers()]))
                        for _ in range(rank):
                            with torch.no_grad():
                                model(data[rank])
                    kept = [buffer.clone() for buffer in model.buffers()]
                    replicas.set_syncing(False)
                    loss_of(model, data[rank]).backward()
                    replicas.set_syncing(True)
                    loss_of(model, data[rank])
                    optimizer.zero_grad()
                    replicas.discard()
                    torch._foreach_copy_(list(model.buffers()), kept)
                take_step(*run, first, second)
            outcomes.append([weights(model), *map(torch.clone, model.buffers())])
        assert all(map(torch.equal, *outcomes)), name

        replicas.share_buffers()
        model.eval()
        with torch.no_grad():
            raw = model(data[0])
            with optimizer.averaged():
                reference = Net(norm=True).eval()
                tensors = map(whole, model.state_dict().values())
                reference.load_state_dict(dict(zip(reference.state_dict(), tensors, strict=True)))
                with replicas.evaluating(), torch.inference_mode():
                    for _ in range(rank):
                        assert_close(model(data[0]), reference(data[0]))
                assert_close(model(data[0]), reference(data[0]))
            assert torch.equal(model(data[0]), raw), name
        assert_same_on_all_ranks(raw)


def check_aligning():
    for wrap in WRAPPERS.values():
        model, _, replicas = prepared(wrap(Net(seed=dist.get_rank(), norm=True)))
        list(model.buffers())[-1].fill_(dist.get_rank() + 7)
        replicas.align()
        assert torch.equal(weights(model), weights(Net(norm=True)))
        assert list(model.buffers())[-1] == 7


def check_all_skip_when_one_shard_overflows():
    for options in ({}, {"clip_norm": 1.0}):
        model, optimizer, replicas = prepared(WRAPPERS["shard"](Net()), **options)
        scaler = ShardScaler("cpu", init_scale=4.0)
        for overflows in (True, False):
            scaler.scale(loss_of(model, own_part(batches(1, 6)[0]))).backward()
            if overflows and dist.get_rank() == 2:
                model.body[0].weight.grad.to_local()[0] = torch.inf
            replicas.average(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert scaler.get_scale() == 2
            assert torch.equal(weights(model), weights(Net())) == overflows


def check_refusals():
    odd = nn.Linear(2, 4 if dist.get_rank() == 2 else 3)
    with pytest.raises(ClusterError, match=r"rank 2 has model.weight of shape \(4, 2\).* \(3, 2\)"):
        prepared(odd)
    with pytest.raises(StepwellError, match=r"model\.weight has no shape yet"):
        prepared(nn.LazyLinear(2))
    model = Net()
    early = torch.optim.SGD(model.parameters())
    with pytest.raises(StepwellError, match="Make it after calling shard"):
        Replicas({"model": sw.distributed.shard(model)}, {"optimizer": early})


def run_checks():
    checks = [check for name, check in globals().items() if name.startswith("check_")]
    for check in checks:
        check()
    return len(checks)


def test_replicas_on_three_ranks(tmp_path):
    assert ranks.results(3, run_checks, scratch=tmp_path) == [11] * 3


def test_a_single_process_gets_its_model_back():
    model = Net()
    before = list(map(id, model.parameters()))
    assert sw.distributed.replicate(model, bucket_cap_mb=1) is model
    assert sw.distributed.shard(model, units=[nn.Linear, model.body]) is model
    assert list(map(id, model.parameters())) == before


def test_bad_units_are_refused_in_a_single_process_too():
    model = Net()
    with pytest.raises(ValueError, match="units names a Conv2d, but the model has no such layer"):
        sw.distributed.shard(model, units=nn.Conv2d)
    with pytest.raises(TypeError, match="units must be layers or classes of layer, got 'body'"):
        sw.distributed.shard(model, units="body")
    model.head.bias = model.body[2].bias
    with pytest.raises(ValueError, match=r"body\.2\.bias and head\.bias are one parameter"):
        sw.distributed.shard(model, units=nn.Linear)
    for wrap in (sw.distributed.shard, sw.distributed.replicate):
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
            wrap(model.parameters())
