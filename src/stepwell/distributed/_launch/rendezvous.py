"""Brings the ranks together at a store, before they have a process group.

torchrun's store outlives a restart, and its count of restarts differs from machine to machine. So
each rank leaves a random ticket, and rank 0 answers it with the name of a room that is new.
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

from stepwell.distributed._health.heartbeat import Store, c10d, listed
from stepwell.distributed._launch import placement
from stepwell.distributed._launch.environment import Seat
from stepwell.errors import ClusterError

_T = TypeVar("_T")
_LONGEST_PAUSE = 0.25  # seconds between two looks at the store
_SLACK = 5.0  # seconds that the store may take to answer, even at the deadline


class Meeting(NamedTuple):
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
    return c10d.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


# Kept until the process ends, so that a second group can be made after the first is destroyed.
_served = functools.cache(serve)


def meet(seat: Seat, gpu: str | None, timeout: float) -> Meeting:
    """Wait for all ranks. `gpu` identifies the one that this rank would use."""
    return _Arrival(seat, gpu, timeout).meet()


class _Arrival:
    def __init__(self, seat: Seat, gpu: str | None, timeout: float) -> None:
        self._seat, self._gpu, self._timeout = seat, gpu, timeout
        self._deadline = time.monotonic() + timeout
        self._serves = seat.rank == 0 and not seat.launcher_has_store
        self._where = f"{seat.host}:{seat.port}"

    def meet(self) -> Meeting:
        seat = self._seat
        address = self._patiently(self._own_address)
        if self._serves:
            store = _served(address, seat.port)
            self._where = f"{address}:{seat.port}"
        else:
            store = self._patiently(lambda: self._connect(address))
        store.set_timeout(datetime.timedelta(seconds=self._timeout))
        lobby = c10d.PrefixStore("stepwell/lobby", store)
        card = json.dumps(dict(rank=seat.rank, size=seat.size, address=address, gpu=self._gpu))
        try:
            room, outcome = (self._receive if seat.rank == 0 else self._visit)(lobby, card + "\n")
        except (dist.DistError, TimeoutError) as error:
            raise ClusterError(
                f"Rank {seat.rank} lost the store at {self._where} while the ranks were arriving. "
                f"{self._holder().capitalize()} has ended, or is cut off."
            ) from error
        if "error" in outcome:
            raise ClusterError(outcome["error"])
        if _is_loopback(address) and outcome["outside"]:
            address = outcome["outside"]
        return Meeting(room, placement.interface_for(address), outcome["each_has_a_gpu"])

    def _own_address(self) -> str:
        """Many machines know their own name as a loopback address, so the others' count too."""
        for host in self._seat.hosts:
            if not _is_loopback(address := placement.address_for(host)):
                return address
        return placement.address_for(self._seat.hosts[0])

    def _connect(self, own: str) -> Store:
        host = self._seat.host
        if not self._seat.launcher_has_store and _is_loopback(placement.address_for(host)):
            host = host if _is_loopback(own) else own  # rank 0 is here too, and chose as we did
        # torch would retry by itself, but with a stack trace each time, and deaf to Ctrl-C.
        patience = min(self._timeout, _SLACK)
        with socket.create_connection((host, self._seat.port), patience) as probe:
            address = probe.getpeername()[0]
        limit = datetime.timedelta(seconds=self._timeout)
        return self._ask(c10d.TCPStore, address, self._seat.port, timeout=limit)

    def _patiently(self, attempt: Callable[[], _T]) -> _T:
        """A machine that has not started yet may not even have its name."""
        for _ in self._looks():
            try:
                return attempt()
            except (OSError, ClusterError, dist.DistError) as error:
                cause = error
        awaited = "the cluster's network" if self._serves else self._holder()
        raise ClusterError(
            f"Rank {self._seat.rank} waited {self._timeout:g} s for {awaited}, but could not "
            f"reach {self._where}: {cause}"
        )

    def _receive(self, lobby: Store, card: str) -> tuple[Store, dict[str, Any]]:
        name = secrets.token_hex(8)
        room = c10d.PrefixStore(name, lobby)
        room.append("cards", card)
        lobby.append("tickets", " ")
        answered = 0
        for _ in self._looks():
            if tickets := self._ask(lobby.get, "tickets").decode().split()[answered:]:
                self._ask(lobby.multi_set, tickets, [name] * len(tickets))
                answered += len(tickets)
            outcome = self._judge(room)
            if not outcome.get("may_change"):
                break
        self._ask(room.set, "outcome", json.dumps(outcome))
        if "error" in outcome and self._serves:
            time.sleep(4 * _LONGEST_PAUSE)  # for the others to read it, before the store goes
        return room, outcome

    def _visit(self, lobby: Store, card: str) -> tuple[Store, dict[str, Any]]:
        ticket = secrets.token_hex(8)
        self._ask(lobby.append, "tickets", ticket + " ")
        if (name := self._await(lobby, ticket)) is None:
            raise ClusterError(self._absence([0]))
        room = c10d.PrefixStore(name, lobby)
        self._ask(room.append, "cards", card)
        outcome = self._await(room, "outcome")
        return room, self._judge(room) if outcome is None else json.loads(outcome)

    def _await(self, store: Store, key: str) -> str | None:
        for _ in self._looks():
            if self._ask(store.check, [key]):
                return str(self._ask(store.get, key), "utf-8")
        return None

    def _judge(self, room: Store) -> dict[str, Any]:
        arrived = [json.loads(line) for line in self._ask(room.get, "cards").splitlines()]
        cards = {card["rank"]: card for card in arrived}  # a rank that came again was restarted
        size = cards[0]["size"]
        for rank, card in cards.items():
            if card["size"] != size:
                return dict(error=f"Rank 0 expects {size} ranks, but rank {rank} {card['size']}.")
        if missing := [rank for rank in range(size) if rank not in cards]:
            twice = " Two processes gave the same rank." * (len(arrived) > len(cards))
            return dict(error=self._absence(missing) + twice, may_change=True)
        outside = [card["address"] for card in cards.values() if not _is_loopback(card["address"])]
        gpus = {card["gpu"] for card in cards.values()} - {None}
        return dict(outside=outside[0] if outside else None, each_has_a_gpu=len(gpus) == size)

    def _absence(self, ranks: list[int]) -> str:
        return (
            f"After {self._timeout:g} s, {listed([self._name(rank) for rank in ranks])} had not "
            f"arrived at {self._where}, where {self._seat.size} ranks were to meet."
        )

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self._seat.names[rank]})" if self._seat.names else f"rank {rank}"

    def _holder(self) -> str:
        return "the launcher" if self._seat.launcher_has_store else self._name(0)

    def _looks(self) -> Iterator[None]:
        """At once, then at growing intervals, and a last time at the deadline."""
        pause = 0.005
        yield
        while (left := self._deadline - time.monotonic()) > 0:
            time.sleep(min(pause, left))
            pause = min(1.5 * pause, _LONGEST_PAUSE)
            yield

    def _ask(self, call: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
        """A call to a store that is cut off ignores its timeout, so it gets a thread."""
        answer: Future[_T] = Future()

        def run() -> None:
            try:
                answer.set_result(call(*args, **kwargs))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=run, name="stepwell-meeting", daemon=True).start()
        return answer.result(max(self._deadline - time.monotonic(), _SLACK))


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
