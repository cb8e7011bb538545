import atexit
import contextlib
import datetime
import os
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist

from stepwell import distributed
from stepwell._compat import process_groups
from stepwell.distributed._health import failure_detection, heartbeat
from stepwell.errors import ClusterError
from tests.distributed import ranks, servers
from tests.session import processes


def wait_without(absent, fate):
    """The last message of each rank. A short deadline starts only once all are here."""
    failure_detection.start_heartbeat()
    failure_detection.start_heartbeat()
    failure_detection.note_progress(7)
    assert process_groups.default_timeout() == 50
    for harmless in (ValueError("gloo/a.cc"), RuntimeError("shapes differ"), KeyboardInterrupt()):
        assert failure_detection.explain(harmless, "nothing") is None
    beats = failure_detection._heartbeat._beats
    while failure_detection._heartbeat._beats < beats + 2:  # for a report of the step
        time.sleep(0.02)
    dist.barrier()
    if dist.get_rank() == absent:
        if fate == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fate == "ends":
            return atexit._run_exitfuncs()
        while not failure_detection._heartbeat._notice:
            time.sleep(0.05)
    with pytest.raises(ClusterError) as caught, failure_detection.waiting_for("the sum"):
        dist.group.WORLD.allreduce([torch.ones(9)], timeout=datetime.timedelta(seconds=1)).wait()
    assert isinstance(caught.value.__cause__, RuntimeError)
    return str(caught.value)


FATES = {
    "killed": "was last heard at step 7: it is dead, frozen or cut off",
    "ends": "has ended at step 7",
    "dawdles": "is alive at step 7 but not taking part",
}


def test_all_name_the_missing_rank_and_its_host(tmp_path):
    cases = [(1, fate) for fate in FATES]
    found = ranks.side_by_side(3, wait_without, cases, scratch=tmp_path, timeout=50)
    for (_, fate), outcomes in found.items():
        culprit = f"rank 1 (process {outcomes[1].pid} on {socket.gethostname()})"
        for rank in (0, 1, 2) if fate == "dawdles" else (0, 2):
            message = outcomes[rank].result
            assert message.startswith(f"Rank {rank} ")
            assert message.endswith(f"the sum. Missing: {culprit}, which {FATES[fate]}.")


def lose_the_chief(cluster, task, fate):
    ranks.hurry_roll_calls()
    distributed.init(cluster, task=task, backend="gloo", timeout=60)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    while not failure_detection._heartbeat._chief:
        time.sleep(0.05)
    dist.barrier()
    if task == 0:
        time.sleep(0.2)
        return os.kill(os.getpid(), fate) if fate else atexit._run_exitfuncs()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
    with pytest.raises(RuntimeError) as caught:
        loss.backward()
    return str(failure_detection.explain(caught.value, "step 1"))


def test_the_rank_that_holds_the_store_is_named_too(tmp_path):
    fates, running = [signal.SIGSTOP, signal.SIGKILL, None], {}
    with contextlib.ExitStack() as stack:
        for fate, address in zip(fates, servers.cluster_of(3, 0)["ps"], strict=True):
            cluster = {"worker": [address, "127.0.0.1:1"]}
            for task in range(2):
                call = lose_the_chief, cluster, task, fate
                process = processes.started(*call, result=tmp_path / f"{fate}-{task}")
                running[fate, task] = stack.enter_context(process)
        for fate in fates:
            running[fate, 1].join(processes.PATIENCE)
    for fate in fates:
        message = torch.load(tmp_path / f"{fate}-1")
        chief = f"rank 0 (process {running[fate, 0].pid} on {socket.gethostname()})"
        words = "whose store does not answer" if fate else "which has ended"
        assert f"Missing: {chief}, {words}" in message
        assert ("gave up after 2 s" in message) == (fate == signal.SIGSTOP)


def report(beats, state="running", waiting_for=None):
    return dict(host="h", pid=1, beats=beats, state=state, step=None, waiting_for=waiting_for)


def test_the_likeliest_kind_is_blamed_and_a_crowd_is_counted():
    def verdict(*after):
        return heartbeat._judge([report(1)] * len(after), after)

    failed, busy, waiting = report(1, "failed"), report(2), report(2, waiting_for="a save")
    assert verdict(failed, busy, waiting, {}) == "Missing: rank 3, which has never reported."
    assert "rank 2" not in verdict(failed, busy, waiting)
    assert verdict(failed, waiting).endswith("which is alive but waiting for a save.")
    assert verdict(failed, failed).startswith("Every rank is alive")
    assert verdict(failed, *[report(1)] * 999).endswith("; and 991 more.")


def test_without_a_group_nothing_is_explained():
    failure_detection.start_heartbeat()
    with pytest.raises(dist.DistError), failure_detection.waiting_for("nothing"):
        raise dist.DistError("as it was")
