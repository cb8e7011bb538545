"""Brings the ranks together at a store, before they have a process group.

torchrun's store outlives a restart, and its count of restarts differs from machine to machine. So
each rank leaves a random ticket, and rank 0 answers it with a prefix for this attempt's keys.
"""

from __future__ import annotations

import datetime
import functools
import ipaddress
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from stepwell import _messages
from stepwell._compat.process_groups import Store, c10d, tcp_store
from stepwell.distributed._launch import placement
from stepwell.distributed._launch.environment import RankInfo
from stepwell.errors import ClusterError

_T = TypeVar("_T")
_LONGEST_PAUSE = 0.25  # seconds between two polls of the store
_SLACK = 5.0  # seconds that the store may take to answer, even at the deadline


class Rendezvous(NamedTuple):
    """What the ranks have agreed on by the time that all have arrived."""

    store: Store  # holds nothing of an earlier attempt
    interface: str
    each_has_a_gpu: bool


def serve(address: str, port: int) -> Store:
    """A store that listens on this one IP address, where torch's own would listen on all."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise ClusterError(
            f"Rank 0 cannot listen at {address}:{port}. Is another run using that port? {error}"
        ) from None
    return tcp_store(
        address,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


# Kept until the process ends, so that a second group can be made after the first is destroyed.
_served = functools.cache(serve)


def join(info: RankInfo, gpu: str | None, timeout: float) -> Rendezvous:
    """Wait for all ranks. `gpu` identifies the one that this rank would use."""
    return _Participant(info, gpu, timeout).join()


class _Participant:
    def __init__(self, info: RankInfo, gpu: str | None, timeout: float) -> None:
        self._info, self._gpu, self._timeout = info, gpu, timeout
        self._deadline = time.monotonic() + timeout
        self._serves = info.rank == 0 and not info.launcher_has_store
        self._where = f"{info.host}:{info.port}"

    def join(self) -> Rendezvous:
        info = self._info
        address = self._retrying(self._own_address)
        if self._serves:
            store = _served(address, info.port)
            self._where = f"{address}:{info.port}"
        else:
            store = self._retrying(lambda: self._connect(address))
        store.set_timeout(datetime.timedelta(seconds=self._timeout))
        root_store = c10d.PrefixStore("stepwell/lobby", store)
        rank_record = json.dumps(
            dict(rank=info.rank, size=info.size, address=address, gpu=self._gpu)
        )
        try:
            attempt_store, outcome = (self._host_attempt if info.rank == 0 else self._join_attempt)(
                root_store, rank_record + "\n"
            )
        except (dist.DistError, TimeoutError) as error:
            raise ClusterError(
                f"Rank {info.rank} lost the store at {self._where} while the ranks were arriving. "
                f"{self._holder().capitalize()} has ended, or is cut off."
            ) from error
        if "error" in outcome:
            raise ClusterError(outcome["error"])
        if _is_loopback(address) and outcome["outside"]:
            address = outcome["outside"]
        return Rendezvous(
            attempt_store, placement.interface_for(address), outcome["each_has_a_gpu"]
        )

    def _own_address(self) -> str:
        """This machine's address. Many know their own name as loopback, so other hosts count."""
        for host in self._info.hosts:
            if not _is_loopback(address := placement.address_for(host)):
                return address
        return placement.address_for(self._info.hosts[0])

    def _connect(self, own: str) -> Store:
        host = self._info.host
        if not self._info.launcher_has_store and _is_loopback(placement.address_for(host)):
            host = host if _is_loopback(own) else own  # rank 0 is here too, and chose as we did
        # torch would retry by itself, but with a stack trace each time, and deaf to Ctrl-C.
        patience = min(self._timeout, _SLACK)
        with socket.create_connection((host, self._info.port), patience) as probe:
            address = probe.getpeername()[0]
        limit = datetime.timedelta(seconds=self._timeout)
        return self._ask(tcp_store, address, self._info.port, timeout=limit)

    def _retrying(self, attempt: Callable[[], _T]) -> _T:
        """Retry until the deadline: a machine that has not started may not even have its name."""
        for _ in self._polls():
            try:
                return attempt()
            except (OSError, ClusterError, dist.DistError) as error:
                cause = error
        awaited = "the cluster's network" if self._serves else self._holder()
        raise ClusterError(
            f"Rank {self._info.rank} waited {self._timeout:g} s for {awaited}, but could not "
            f"reach {self._where}: {cause}"
        )

    def _host_attempt(self, root_store: Store, rank_record: str) -> tuple[Store, dict[str, Any]]:
        name = secrets.token_hex(8)
        attempt_store = c10d.PrefixStore(name, root_store)
        attempt_store.append("cards", rank_record)
        root_store.append("tickets", " ")
        answered = 0
        for _ in self._polls():
            if tickets := self._ask(root_store.get, "tickets").decode().split()[answered:]:
                self._ask(root_store.multi_set, tickets, [name] * len(tickets))
                answered += len(tickets)
            outcome = self._judge(attempt_store)
            if not outcome.get("may_change"):
                break
        self._ask(attempt_store.set, "outcome", json.dumps(outcome))
        if "error" in outcome and self._serves:
            time.sleep(4 * _LONGEST_PAUSE)  # for the others to read it, before the store goes
        return attempt_store, outcome

    def _join_attempt(self, root_store: Store, rank_record: str) -> tuple[Store, dict[str, Any]]:
        ticket = secrets.token_hex(8)
        self._ask(root_store.append, "tickets", ticket + " ")
        if (name := self._await(root_store, ticket)) is None:
            raise ClusterError(self._absence([0]))
        attempt_store = c10d.PrefixStore(name, root_store)
        self._ask(attempt_store.append, "cards", rank_record)
        outcome = self._await(attempt_store, "outcome")
        return attempt_store, self._judge(attempt_store) if outcome is None else json.loads(outcome)

    def _await(self, store: Store, key: str) -> str | None:
        for _ in self._polls():
            if self._ask(store.check, [key]):
                return str(self._ask(store.get, key), "utf-8")
        return None

    def _judge(self, attempt_store: Store) -> dict[str, Any]:
        arrived = [json.loads(line) for line in self._ask(attempt_store.get, "cards").splitlines()]
        records = {
            rank_record["rank"]: rank_record for rank_record in arrived
        }  # a rank that came again was restarted
        size = records[0]["size"]
        for rank, each in records.items():
            if each["size"] != size:
                return dict(error=f"Rank 0 expects {size} ranks, but rank {rank} {each['size']}.")
        if missing := [rank for rank in range(size) if rank not in records]:
            twice = " Two processes gave the same rank." * (len(arrived) > len(records))
            return dict(error=self._absence(missing) + twice, may_change=True)
        outside = [
            each["address"] for each in records.values() if not _is_loopback(each["address"])
        ]
        gpus = {each["gpu"] for each in records.values()} - {None}
        return dict(outside=outside[0] if outside else None, each_has_a_gpu=len(gpus) == size)

    def _absence(self, ranks: list[int]) -> str:
        names = _messages.listed(map(self._name, ranks), 8, last=", ")
        return (
            f"After {self._timeout:g} s, {names} had not "
            f"arrived at {self._where}, where {self._info.size} ranks were to meet."
        )

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self._info.names[rank]})" if self._info.names else f"rank {rank}"

    def _holder(self) -> str:
        return "the launcher" if self._info.launcher_has_store else self._name(0)

    def _polls(self) -> Iterator[None]:
        """Yields at once, then at growing intervals, and a last time at the deadline."""
        pause = 0.005
        yield
        while (left := self._deadline - time.monotonic()) > 0:
            time.sleep(min(pause, left))
            pause = min(1.5 * pause, _LONGEST_PAUSE)
            yield

    def _ask(self, call: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
        """Call the store in a thread, since one that is cut off ignores its timeout."""
        answer: Future[_T] = Future()

        def run() -> None:
            try:
                answer.set_result(call(*args, **kwargs))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=run, name="stepwell-rendezvous", daemon=True).start()
        return answer.result(max(self._deadline - time.monotonic(), _SLACK))


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
