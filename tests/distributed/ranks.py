"""Runs a function on several ranks, in real processes that cannot hang or outlive a test."""

import contextlib
import datetime
import os
import socket
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

from stepwell.distributed._health import heartbeat
from stepwell.distributed._saving import writers
from tests.session import processes

PATIENCE = 120


def hurry_roll_calls():
    heartbeat._LONGEST_INTERVAL, heartbeat._SHORTEST_WINDOW = 0.1, 0.8
    writers._GRACE_SECONDS = 0.5


def _join_and_call(function, args, rank, size, port, timeout):
    hurry_roll_calls()
    if hasattr(os, "SCHED_BATCH"):  # else gloo's thread preempts a sender, and spins for its lock
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    limit = datetime.timedelta(seconds=timeout)
    store = dist.TCPStore("127.0.0.1", port, timeout=limit)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
    return function(*args)


@contextlib.contextmanager
def _store():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        held = dist.TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    yield held.port


@contextlib.contextmanager
def started(size, function, *args, scratch, timeout=60):
    """The processes, by rank. Each leaves its result in `scratch`."""
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(_store())
        yield [
            stack.enter_context(
                processes.started(
                    _join_and_call,
                    *(function, args, rank, size, port, timeout),
                    result=scratch / f"result-{rank}.pt",
                )
            )
            for rank in range(size)
        ]


def _awaited(ranks):
    deadline = time.monotonic() + PATIENCE
    for process in ranks:
        process.join(max(0, deadline - time.monotonic()))
    return [process.exitcode for process in ranks]


def exit_codes(size, function, *args, scratch, timeout=60):
    with started(size, function, *args, scratch=scratch, timeout=timeout) as ranks:
        return _awaited(ranks)


class Outcome(NamedTuple):
    code: int | None
    pid: int
    result: object


def side_by_side(size, function, cases, *, scratch, timeout=60):
    """Each rank's `Outcome` of `function(*case)`, by case. It suits cases that mostly wait."""
    outcomes, groups = {}, {}
    with contextlib.ExitStack() as stack:
        for number, case in enumerate(cases):
            (folder := scratch / f"case-{number}").mkdir()
            group = started(size, function, *case, scratch=folder, timeout=timeout)
            groups[case] = folder, stack.enter_context(group)
        for case, (folder, ranks) in groups.items():
            outcomes[case] = [
                Outcome(
                    code, each.pid, torch.load(folder / f"result-{n}.pt") if code == 0 else None
                )
                for n, (code, each) in enumerate(zip(_awaited(ranks), ranks, strict=True))
            ]
    return outcomes


def results(size, function, *args, scratch, timeout=60):
    """What `function(*args)` returned on each rank."""
    assert exit_codes(size, function, *args, scratch=scratch, timeout=timeout) == [0] * size
    return [torch.load(scratch / f"result-{rank}.pt") for rank in range(size)]
