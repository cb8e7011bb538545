"""tf.train's parameter servers, against what TensorFlow 1.15.5 answered."""

import inspect
import json

import pytest
import torch
from torch import nn

from stepwell import v1
from stepwell._compat.sparse import coo_tensor
from stepwell.errors import StepwellError
from stepwell.v1._sessions.connection import has_servers
from tests.distributed import servers
from tests.oracle import ANSWERS
from tests.session import processes

RECORDED = json.loads((ANSWERS / "servers.json").read_text())
CLUSTER = dict(ps=["localhost:1", "localhost:2"], worker=["localhost:3"])


@pytest.mark.parametrize(("name", "signature"), RECORDED["signatures"].items())
def test_signatures(name, signature):
    owner, _, method = name.partition(".")
    found = inspect.signature(getattr(getattr(v1, owner), method) if method else getattr(v1, owner))
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    assert str(inspect.Signature(bare)) == signature


@pytest.mark.parametrize("case", RECORDED["setters"], ids=lambda case: " ".join(case["arguments"]))
def test_devices(case):
    if "ps_ops" in case["arguments"]:  # with which no variable would be on a server
        with pytest.raises(ValueError, match="ps_ops"):
            v1.replica_device_setter(**case["arguments"])
        return
    setter = v1.replica_device_setter(**case["arguments"])
    variables = [torch.zeros(size) for size in RECORDED["sizes"]]
    for _ in range(2):
        assert (setter and list(map(setter, variables))) == case["devices"]


def test_a_strategy_of_ones_own():
    setter = v1.replica_device_setter(3, ps_strategy=lambda op: len(op.outputs[0]))
    assert setter(torch.zeros(2)) == "/job:ps/task:2"
    with pytest.raises(ValueError, match="chose task 3, but there are 3"):
        setter(torch.zeros(3))


def test_servers_describe_themselves():
    server = v1.Server.create_local_server()
    assert str(server.server_def) == RECORDED["local"]["server_def"]
    assert server.target.rpartition(":")[0] == RECORDED["local"]["target"]
    assert not has_servers(server.target)
    assert v1.Server(server.server_def).server_def == server.server_def
    for arguments, kind in zip(
        [[CLUSTER], [CLUSTER, "ps"], [3]], RECORDED["refusals"], strict=True
    ):
        with pytest.raises((TypeError, ValueError)) as refusal:
            v1.Server(*arguments, start=False)
        assert refusal.typename == kind


def test_one_replica_needs_no_server_and_more_do():
    weight, step = nn.Parameter(torch.ones(1)), v1.get_or_create_global_step()
    averages = v1.ExponentialMovingAverage(0.5)
    optimizer = v1.SyncReplicasOptimizer(
        v1.MomentumOptimizer(0.5, 0.9), 1, None, averages, [weight]
    )
    optimizer.minimize(weight.sum(), step)
    assert (weight.item(), averages.average(weight).item(), int(step)) == (0.5, 0.5, 1)
    assert optimizer.get_slot_names() == ["momentum"]
    assert optimizer.variables() == [optimizer.get_slot(weight, "momentum")]
    assert optimizer.get_chief_queue_runner().create_threads(None, start=True) == []
    with pytest.raises(ValueError, match="Global step is required"):
        optimizer.minimize(weight.sum())
    several = v1.SyncReplicasOptimizer(v1.MomentumOptimizer(0.5, 0.9), 4, 2)
    with pytest.raises(StepwellError, match="needs parameter servers"):
        several.minimize(weight.sum(), step)
    with pytest.raises(ValueError, match=r"1 \(given\) vs 2 \(needed\)"):
        several.make_session_run_hook(True, num_tokens=1).begin()


def start(workers):
    cluster = servers.cluster_of(2, workers)
    for task in range(2):
        v1.Server(cluster, "ps", task)
    return cluster


def aggregated(workers):
    """Two gradients make a step, whether two workers give them or one."""
    v1.reset_default_graph()
    cluster, given = start(workers), RECORDED["aggregated"]["given"]

    def run(rank):
        variables = dict(sparse=torch.zeros(3), dense=torch.zeros(2))
        optimizer = v1.SyncReplicasOptimizer(v1.GradientDescentOptimizer(1.0), 2, workers)
        master, step = v1.Server(cluster, "worker", rank).target, torch.tensor(0)
        setter = v1.replica_device_setter(cluster=cluster)
        with setter.connect(master, variables, optimizer, is_chief=rank == 0, timeout=30):
            for rows, values in given[rank::workers]:
                sparse = coo_tensor(torch.tensor([rows]), torch.tensor(values), [3], check=True)
                gradients = [sparse, torch.tensor(values)]
                optimizer.apply_gradients(zip(gradients, variables.values(), strict=True), step)
        return {name: (-value).tolist() for name, value in variables.items()}, int(step)

    return servers.in_threads(workers, run)


def adam(cluster, batches, restore=None, save=None):
    v1.reset_default_graph()
    model, step = servers.Model(), v1.get_or_create_global_step()
    optimizer, saver = v1.AdamOptimizer(v1.exponential_decay(0.1, step, 2, 0.5)), v1.Saver(model)

    def train():
        for batch in batches:
            optimizer.minimize(model(*batch), step)

    if cluster is None:
        train()
    else:
        master = v1.Server(cluster, "worker").target
        load = restore and (lambda: saver.restore(None, restore))
        assert has_servers(master)
        setter = v1.replica_device_setter(cluster=cluster)
        with setter.connect(master, model, restore=load) as connection:
            train()
            if restore:  # as after a fault
                connection.gather()
                connection.prepare()
                train()
    if save:
        saver.save(None, save)
    return model.state_dict(), int(step)


def on_servers(path):
    cluster, batches = start(1), servers.batches(6)
    adam(cluster, batches[:3], save=path)
    return (
        adam(cluster, batches[3:], restore=path),
        adam(None, batches),
        aggregated(1),
        aggregated(2),
    )


def test_training_on_servers(tmp_path):
    resumed, alone, *results = processes.finished(
        on_servers, str(tmp_path / "model"), result=tmp_path / "result"
    )
    torch.testing.assert_close(resumed, alone)
    expected = {name: RECORDED["aggregated"][name] for name in ("sparse", "dense")}, 1
    assert results == [[expected], [expected] * 2]
