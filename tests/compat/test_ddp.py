"""Needs the names that `_compat/ddp.py` lists, and otherwise leaves DDP as it is."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stepwell as sw
from stepwell._compat import ddp as internals
from tests.distributed import ranks
from tests.helpers import assert_same_bits


@pytest.mark.usefixtures("lone_group")
def test_a_new_reducer_takes_our_parameters_and_our_hook():
    ddp, sizes = DistributedDataParallel(layer := nn.Linear(3, 1)), []

    def note(_, bucket):
        sizes.append(bucket.buffer().numel())
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    assert internals.is_steerable(ddp)
    assert internals.new_reducer(ddp, without={layer.bias}, sparse=set()) == {layer.weight}
    internals.fix_bucket_order(ddp, now=True)
    assert internals.has_one_plain_bucket(ddp)
    internals.hook_reducer(ddp, None, note)
    ddp(torch.ones(3))
    internals.forget_pass(ddp)
    layer(torch.ones(3)).backward()  # which the reducer no longer takes for its own
    ddp(torch.ones(3)).backward()
    assert sizes == [3]


@pytest.mark.usefixtures("lone_group")
def test_a_renamed_method_or_argument_is_noticed(monkeypatch):
    ddp = DistributedDataParallel(nn.Linear(1, 1))
    ddp._ddp_init_helper = lambda parameters, other: None
    assert not internals.is_steerable(ddp)
    del ddp._ddp_init_helper
    monkeypatch.delattr(DistributedDataParallel, "_remove_autograd_hooks")
    assert not internals.is_steerable(ddp)


def train():
    torch.manual_seed(0)
    model = sw.distributed.replicate(
        nn.Sequential(nn.Embedding(9, 2, sparse=True), nn.Linear(2, 1))
    )
    options = dict(optimizer=sw.optim.SGD(model.parameters(), 0.5), on_nonfinite="skip")
    with sw.Session(model=model, data=range(6), epochs=1, accumulate=2, **options) as session:
        for index in session:
            loss = model(torch.tensor([index + dist.get_rank()])).sum()
            session.minimize(loss * torch.nan if (index, dist.get_rank()) == (3, 1) else loss)
    return model.state_dict()


def train_steered_and_stock():
    steered = train()
    del DistributedDataParallel._register_builtin_comm_hook
    with warnings.catch_warnings(record=True, action="default") as caught:
        return steered, train(), [str(each.message) for each in caught]


def test_stock_ddp_trains_alike_with_one_warning(tmp_path):
    for steered, stock, (warning,) in ranks.results(2, train_steered_and_stock, scratch=tmp_path):
        assert_same_bits(stock, steered)
        assert "a resumed run may differ in its last bits" in warning
