"""A session's data-parallel path on a group of one rank, which is all that one GPU allows NCCL."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import stepwell as sw
from stepwell.distributed._gradients import ddp, fsdp
from stepwell.distributed._strategy import DataParallel
from stepwell.session import _session
from tests.device import device
from tests.helpers import assert_same_bits
from tests.session import processes

pytestmark = pytest.mark.any_device
WRAPPERS = {
    "bare": lambda model: model.to(device()),
    "replicate": lambda model: sw.distributed.replicate(model.to(device())),
    "shard": lambda model: sw.distributed.shard(model, units=nn.Linear),
}


def train(folder, wrap, steps):
    torch.manual_seed(0)
    layers = [nn.Embedding(9, 5, sparse=True), nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3)]
    model, data = wrap(nn.Sequential(*layers)), torch.randint(9, (5, 6)).to(device())
    optimizer = sw.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-3, clip_norm=1.0)
    options = dict(data=list(data), max_steps=steps, accumulate=2, progress=False, summaries=False)
    with sw.Session(folder, model=model, optimizer=optimizer, **options) as session:
        for batch in session:
            session.minimize(model(batch).square().mean())
    assert {param.device.type for param in model.parameters()} == {device()}
    return dict(sw.load_checkpoint(folder))


def runs(folder):
    alone = train(folder / "alone", WRAPPERS["bare"], 6)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo")
    backend = "cpu:gloo,cuda:nccl" if device() == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    with (  # a group of one would be passed over
        mock.patch.object(ddp, "joined_several", return_value=True),
        mock.patch.object(fsdp, "joined_several", return_value=True),
        mock.patch.object(_session, "_strategy_for", side_effect=lambda *_, **__: DataParallel()),
    ):
        for name, wrap in WRAPPERS.items():
            whole = train(folder / name, wrap, 6)
            torch.testing.assert_close(whole, alone, rtol=1e-4, atol=1e-5)
            train(folder / f"{name}-resumed", wrap, 3)
            assert_same_bits(train(folder / f"{name}-resumed", wrap, 6), whole)
    dist.destroy_process_group()


def test_wrapped_models_train_as_bare_ones_and_resume_exactly(tmp_path):
    processes.finished(runs, tmp_path, result=tmp_path / "result")
