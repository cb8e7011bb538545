import atexit
import contextlib
import json
import os
import socket
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from stepwell import distributed
from stepwell._compat import process_groups
from stepwell.distributed._health import failure_detection
from stepwell.distributed._launch import environment as rank_environment
from stepwell.distributed._launch import rendezvous
from stepwell.errors import ClusterError
from tests.distributed.ranks import hurry_roll_calls
from tests.session import processes

PREFIXES = ("SLURM_", "MASTER_", "TORCHELASTIC_", "LOCAL_", "GLOO_")


@pytest.fixture
def environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(PREFIXES) or name in ("RANK", "WORLD_SIZE", "TF_CONFIG"):
            monkeypatch.delenv(name)
    return lambda variables: [monkeypatch.setenv(k, str(v)) for k, v in variables.items()]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def workers(port, size):
    return {"worker": [f"localhost:{port + n}" for n in range(size)]}


def tf_config(cluster, job, index):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})}


def torchrun(rank, size, port, **more):
    return dict(RANK=rank, WORLD_SIZE=size, MASTER_ADDR="localhost", MASTER_PORT=port, **more)


def srun(rank, size, nodes, **more):
    step = dict(SLURM_STEP_NUM_TASKS=size, SLURM_STEP_NODELIST=nodes, SLURM_STEP_ID=2)
    return dict(SLURM_PROCID=rank, SLURM_JOB_ID=1000, **step, **more)


def join(variables, options, errors):
    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        distributed.init(**{"timeout": 60, "backend": "gloo", **options})
    except ClusterError as error:
        return str(error)
    group = dist.group.WORLD
    distributed.init()
    assert dist.group.WORLD is group
    total = torch.tensor(distributed.rank() + 1)
    dist.all_reduce(total, group=dist.new_group(backend="gloo"))
    sockets = psutil.Process().net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert process_groups.default_timeout() == 60
    facts = distributed.rank(), distributed.world_size(), distributed.is_chief(), int(total)
    atexit._run_exitfuncs()  # which multiprocessing leaves out
    assert not dist.is_initialized()
    return facts


def outcomes(folder, *ranks, main=join):
    with contextlib.ExitStack() as stack:
        running = [
            stack.enter_context(
                processes.started(main, *each, folder / "errors", result=folder / str(n))
            )
            for n, each in enumerate(ranks)
        ]
        for process in running:
            process.join(processes.PATIENCE)
        assert [each.exitcode for each in running] == [0] * len(ranks), (
            folder / "errors"
        ).read_text()
    return [torch.load(folder / str(n)) for n in range(len(ranks))]


def test_ranks_meet_however_each_was_told_and_listen_only_on_loopback(tmp_path, port):
    cluster = {"chief": [f"localhost:{port}"], **workers(port + 1, 3), "evaluator": ["e:1"]}
    assert outcomes(
        tmp_path,
        ({}, dict(cluster=distributed.ClusterSpec(cluster), job="chief")),
        (tf_config(cluster, "worker", 0), {}),
        (torchrun(2, 4, port), {}),
        (srun(3, 4, "node7", MASTER_PORT=port), {}),
    ) == [(rank, 4, rank == 0, 10) for rank in range(4)]
    assert "[W" not in (tmp_path / "errors").read_text()


def test_a_launchers_store_serves_again_whatever_the_counts_of_restarts(tmp_path):
    store = rendezvous.serve("127.0.0.1", 0)
    for counts in [(0, 0), (0, 1)]:
        ranks = [
            torchrun(rank, 2, store.port, TORCHELASTIC_RESTART_COUNT=count)
            | dict(TORCHELASTIC_USE_AGENT_STORE=True)
            for rank, count in enumerate(counts)
        ]
        assert outcomes(tmp_path, *[(each, {}) for each in ranks]) == [
            (0, 2, True, 3),
            (1, 2, False, 3),
        ]


def test_a_rank_that_never_arrives_is_named_by_all(tmp_path, port):
    options = [dict(cluster=workers(port, 3), task=n, timeout=t) for n, t in [(2, 60), (0, 2)]]
    for message in outcomes(tmp_path, *[({}, each) for each in options]):
        assert f"After 2 s, rank 1 (worker 1 at localhost:{port + 1}) had not arrived" in message


def test_ranks_that_disagree_on_their_number_say_so(tmp_path, port):
    messages = outcomes(tmp_path, (torchrun(0, 2, port), {}), (torchrun(1, 3, port), {}))
    assert messages == ["Rank 0 expects 2 ranks, but rank 1 3."] * 2


def test_a_missing_chief_and_a_port_in_use_are_named(environment, port):
    with pytest.raises(ClusterError, match=rf"0.2 s for rank 0 \(worker 0 at localhost:{port}\)"):
        distributed.init(workers(port, 2), task=1, timeout=0.2)
    with socket.create_server(("127.0.0.1", port)), pytest.raises(ClusterError, match="that port"):
        distributed.init(workers(port, 2), task=0, timeout=0.2)
    store = rendezvous.serve("127.0.0.1", 0)
    environment(torchrun(1, 2, store.port, TORCHELASTIC_USE_AGENT_STORE=True))
    with pytest.raises(ClusterError, match="rank 0 had not arrived"):
        distributed.init(timeout=0.2)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"TF_CONFIG": "{}"},
        {"WORLD_SIZE": 1},
        {"SLURM_NTASKS": 4, "SLURM_PROCID": 0},
        srun(0, 4, "a", SLURM_PTY_PORT=1),
        tf_config({"master": ["a:1"]}, "master", 0),
        tf_config(workers(1, 2), "evaluator", 0),
    ],
)
def test_a_process_that_is_alone_gets_no_group(environment, variables):
    environment(variables)
    distributed.init(timeout=0.1)
    assert not dist.is_initialized()
    assert (distributed.rank(), distributed.world_size(), distributed.is_chief()) == (0, 1, True)


@pytest.mark.parametrize(
    ("variables", "options", "complaint"),
    [
        (tf_config({**workers(1, 2), "ps": ["a:1"]}, "worker", 0), {}, "has 'ps' tasks"),
        ({}, dict(cluster={"worker": {0: "a:1", 2: "b:1"}}, task=0), "lacks task 1"),
        ({}, dict(cluster={"a": ["a:1"], "b": ["b:1"]}, job="a"), "what job 'a' does"),
        ({}, dict(cluster=workers(1, 2)), "Say which task"),
        ({}, dict(cluster=workers(0, 2), task=0), "give it a port"),
        ({}, dict(task=1), "need a cluster"),
        ({}, dict(timeout=0), "timeout must be"),
        ({"WORLD_SIZE": 2, "RANK": 0}, {}, "MASTER_ADDR is not set"),
        (srun(0, 2, "a", WORLD_SIZE=8), {}, "WORLD_SIZE is 8, but srun started 2 tasks"),
        (torchrun(2, 2, 1), {}, "RANK must be a whole number below 2, got '2'"),
        (torchrun(0, 2, 1), dict(backend="glue"), "no distributed backend 'glue'"),
    ],
)
def test_mistakes_are_named_before_any_waiting(environment, variables, options, complaint):
    environment(variables)
    with pytest.raises(ValueError, match=complaint):
        distributed.init(**options)


def test_ranks_on_several_machines(environment):
    cluster = {"worker": ["b:1", "a:2", "b:3"], "master": ["a:4"]}
    infos = [rank_environment.find(cluster, "worker", task)[:5] for task in range(3)]
    assert infos == [(1, 4, 0, "a", 4), (2, 4, 1, "a", 4), (3, 4, 1, "a", 4)]
    environment(srun(5, 8, "gpu[09-10],cpu3", SLURM_LOCALID=1))
    assert rank_environment.find(None, None, None)[:5] == (5, 8, 1, "gpu09", 27002)
    environment(torchrun(2, 3, 77))
    assert rank_environment.find(None, None, None)[:5] == (2, 3, 2, "localhost", 77)
    assert rank_environment.expand_nodes("r[1-2]n[08,10].x,b") == [
        *("r1n08.x", "r1n10.x", "r2n08.x", "r2n10.x", "b")
    ]


@pytest.mark.parametrize("exported", [{}, {"RANK": 0}, {"RANK": 5}])
def test_a_batch_script_may_export_torchruns_variables(environment, exported):
    environment(srun(5, 8, "a[1-2]", SLURM_LOCALID=1, WORLD_SIZE=8, MASTER_ADDR="b", **exported))
    environment({"MASTER_PORT": 77})
    assert rank_environment.find(None, None, None)[:5] == (5, 8, 1, "b", 77)
    environment(dict(RANK=0, LOCAL_RANK=0, TORCHELASTIC_RESTART_COUNT=0))  # one rank in each task
    assert rank_environment.find(None, None, None)[:3] == (0, 8, 0)


def test_on_windows_the_store_does_without_libuv(monkeypatch):
    made, real = [], dist.TCPStore
    monkeypatch.setattr(dist, "TCPStore", lambda *a, **k: made.append(k) or real(*a, **k))
    with monkeypatch.context() as windows:
        windows.setattr("sys.platform", "win32")
        store = rendezvous.serve("127.0.0.1", 0)
        process_groups.tcp_store("127.0.0.1", store.port).set("key", "value")
    assert store.get("key") == b"value"
    assert [options["use_libuv"] for options in made] == [False, False]


def fail_on_rank_1(variables, errors):
    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.environ.update({name: str(value) for name, value in variables.items()})
    hurry_roll_calls()
    dist.destroy_process_group = lambda: pytest.fail("which under NCCL waits for the others")
    distributed.init(timeout=60)
    while not failure_detection._heartbeat._chief:  # until rank 0 has cleared the store
        time.sleep(0.01)
    dist.barrier()
    if distributed.rank() == 1:
        sys.last_value = OSError("no such data")  # as Python notes an uncaught exception
        sys.unraisablehook = lambda _: os._exit(1)
        return atexit._run_exitfuncs()
    deadline = time.monotonic() + 30  # this stands for a wait on the GPU, which nothing ends
    while "Rank 0 is missing" not in errors.read_text() and time.monotonic() < deadline:
        time.sleep(0.05)
    return None


def test_a_failed_rank_leaves_at_once_and_is_named_by_one_that_waits(tmp_path, port):
    outcomes(tmp_path, *[(torchrun(rank, 2, port),) for rank in range(2)], main=fail_on_rank_1)
    said = (tmp_path / "errors").read_text()
    assert "Rank 0 is missing rank 1" in said
    assert "which has ended, after OSError: no such data." in said


def test_a_machine_that_knows_its_own_name_as_loopback_listens_towards_the_others(monkeypatch):
    routes = {"here": "127.0.1.1", "localhost": "127.0.0.1", "there": "192.0.2.1"}
    monkeypatch.setattr(rendezvous.placement, "address_for", routes.get)
    for other, expected in [("there", "192.0.2.1"), ("localhost", "127.0.1.1")]:
        info = rank_environment.find({"worker": ["here:1", f"{other}:2"]}, "worker", 0)
        assert rendezvous._Participant(info, None, 1)._own_address() == expected
