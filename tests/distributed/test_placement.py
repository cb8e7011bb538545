"""Where tensors are made and how they travel, on a stand-in for GPUs and NCCL."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import stepwell as sw
from stepwell.distributed._launch import rendezvous
from stepwell.errors import ClusterError
from stepwell.jobs import _job, _run, _workers
from tests.distributed import gpus
from tests.jobs.projects import project
from tests.session import processes


def as_rank(rank, port, count, function, *args):
    variables = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=2, LOCAL_WORLD_SIZE=2)
    variables |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, TORCHELASTIC_RUN_ID="run")
    variables |= dict(TORCHELASTIC_USE_AGENT_STORE=True)
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.default_generator.manual_seed(rank)
    with gpus.machine_with(count) as machine:
        return function(machine, rank, *args)


def on_two_ranks(folder, function, *args, count=2):
    store = rendezvous.serve("127.0.0.1", 0)
    with contextlib.ExitStack() as stack:
        running = [
            stack.enter_context(
                processes.started(
                    as_rank, rank, store.port, count, function, *args, result=folder / str(rank)
                )
            )
            for rank in range(2)
        ]
        for process in running:
            process.join(processes.PATIENCE)
        assert [each.exitcode for each in running] == [0, 0]
    return [torch.load(folder / str(rank)) for rank in range(2)]


def trained(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    with sw.Session(
        model=model, optimizer=optimizer, data=[batch], max_steps=2, progress=False
    ) as session:
        for each in session:
            session.minimize(model(each).square().mean())
    return [param.tolist() for param in model.parameters()]


def refusals(machine, rank):
    sw.distributed.init(backend="nccl")
    with pytest.raises(gpus.NcclError, match="CPU"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(gpus.NcclError, match="sparse"):
        dist.all_reduce(torch.ones(1, device="cuda").to_sparse())
    dist.all_reduce(torch.ones(1, device="cuda"))
    with pytest.raises(gpus.NcclError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device=f"cuda:{1 - rank}"))


def test_the_stand_in_refuses_what_nccl_does(tmp_path):
    on_two_ranks(tmp_path, refusals)


def bare_model(machine, rank, backend):
    sw.distributed.init(backend=backend)
    model = nn.ModuleList([nn.Embedding(9, 64, sparse=True), nn.Linear(64, 64)]).cuda()
    weights = trained(nn.Sequential(*model), torch.tensor([rank, 5], device="cuda"))
    assert machine.touched == {rank}
    assert all(each.gpu == rank for each in machine.sent if each.nbytes > 1000)
    assert any(each.op == "broadcast_" and each.nbytes > 1000 for each in machine.sent)
    return weights


@pytest.mark.parametrize("backend", [None, "nccl"])
def test_first_weights_and_gradients_travel_by_nccl(tmp_path, backend):
    one, other = on_two_ranks(tmp_path, bare_model, backend)
    assert one == other


def only_tables(machine, rank):
    sw.distributed.init()
    found = []
    for wrap in (sw.distributed.replicate, lambda model: model):
        torch.default_generator.manual_seed(0)
        model = wrap(nn.Embedding(9, 4, sparse=True).cuda())
        found.append(trained(model, torch.tensor([rank, 5], device="cuda")))
    return found


def test_a_replicated_model_of_sparse_tables_exchanges_rows(tmp_path):
    (wrapped, bare), others = on_two_ranks(tmp_path, only_tables)
    assert [wrapped, bare] == others
    assert wrapped == bare


def without_init(machine, rank):
    model = nn.Linear(2, 2).cuda()
    for start in (sw.distributed.replicate, lambda model: trained(model, None)):
        with pytest.raises(ClusterError, match=r"both have their model on cuda:0.*init\(\) first"):
            start(model)
    with pytest.raises(ClusterError, match="only one has its model on a GPU"):
        sw.distributed.replicate(model.cpu() if rank else model)


def test_two_models_on_one_gpu_are_refused(tmp_path):
    on_two_ranks(tmp_path, without_init)


def one_gpu(machine, rank):
    with pytest.raises(ClusterError, match="needs a GPU for each of the 2 ranks"):
        sw.distributed.init(backend="nccl")
    sw.distributed.init()
    assert machine.backend == "gloo"
    sw.distributed.shard(nn.Linear(2, 2))
    assert machine.meshes == []  # for which torch would have made an NCCL group
    return trained(nn.Linear(2, 2).cuda(), torch.ones(2, device="cuda"))


def test_ranks_that_share_a_gpu_use_gloo(tmp_path):
    one, other = on_two_ranks(tmp_path, one_gpu, count=1)
    assert one == other


@contextlib.contextmanager
def units_seen(machine):
    """For each call of `fully_shard`: its mesh's device, and the unsharded weights on a GPU."""
    seen, real = [], fsdp.fully_shard

    def fully_shard(module, mesh, ignored_params):
        whole = [p for p in module.parameters() if type(p) is nn.Parameter]
        on_gpu = [p for p in whole if machine.gpu_of(p) is not None]
        seen.append((mesh.device_type, [tuple(p.shape) for p in on_gpu]))
        return real(module, mesh=getattr(mesh, "real", mesh), ignored_params=ignored_params)

    with mock.patch.object(fsdp, "fully_shard", fully_shard):
        yield seen


def sharded(machine, rank):
    model = nn.Sequential(nn.Embedding(9, 64, sparse=True), nn.Linear(64, 64), nn.Linear(64, 64))
    with units_seen(machine) as seen:
        sw.distributed.shard(model, units=nn.Linear)
    assert seen == [("cuda", []), ("cuda", []), ("cuda", [(9, 64)])]  # which FSDP2 leaves alone
    assert machine.touched == {rank}
    assert [each.gpu for each in machine.sent if each.op == "broadcast_"] == [rank]


def test_shards_go_to_the_gpus_and_the_whole_model_does_not(tmp_path):
    on_two_ranks(tmp_path, sharded)


def job(machine, rank, path, device, strategy):
    settings = [f"device={device}", f"cluster={strategy}", "optimizer.name=torch.optim:SGD"]
    with _job.opened(path, settings) as checked, units_seen(machine) as seen:
        assert machine.touched == set()
        run = _run.Run(checked, _workers.from_environment())
    assert machine.touched == ({rank} if device == "cuda" else set())
    assert ("nccl" in machine.backend) == (device == "cuda")
    if strategy == "shard":
        assert seen == [(device, [])]
    else:
        assert {param.device for param in run.model.parameters()} == {torch.device("cuda", rank)}


@pytest.mark.parametrize(
    ("device", "strategy"), [("cuda", "replicate"), ("cuda", "shard"), ("cpu", "shard")]
)
def test_a_job_joins_before_it_uses_a_gpu_and_shards_from_the_host(tmp_path, device, strategy):
    on_two_ranks(tmp_path, job, project(tmp_path), device, strategy)
