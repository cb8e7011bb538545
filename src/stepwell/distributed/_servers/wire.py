"""Calls the methods of an object in another process, through torch's rpc agent.

`init_rpc` makes a group that cannot take back a member that was killed. So each process runs an
agent in a group of its own, and adds each server that it meets under a name that is never reused.
A server publishes where its agent is in a `TCPStore` at its address in the cluster.
"""

from __future__ import annotations

import datetime
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch.distributed

from stepwell._compat import rpc
from stepwell._compat.process_groups import tcp_store
from stepwell.distributed._launch.placement import address_for, host_and_port, interface_for
from stepwell.errors import ClusterError, RecoverableError

dist: Any = torch.distributed  # whose annotations leave out most of what is used here

_KEY = "stepwell/server"
_RETRY_SECONDS = 0.05
_LEAST_SECONDS = 10  # for an answer, which may have to wait for a kernel to be compiled
_INTERFACE = "TP_SOCKET_IFNAME"

_lock = threading.Lock()
_agent: _Agent | None = None
_served: dict[str, Any] = {}


class Interrupted(ClusterError, RecoverableError):
    """The servers' state is lost or was replaced. Training can go on from a checkpoint."""


class _Agent(rpc.LoneAgent):
    """An agent that listens on one network interface."""

    def __init__(self, interface: str | None, threads: int) -> None:
        if rpc.has_agent():
            raise ClusterError("A process that has called init_rpc() cannot use parameter servers")
        self.interface = interface or interface_for("localhost")
        before, os.environ[_INTERFACE] = os.environ.get(_INTERFACE), self.interface
        try:
            super().__init__(threads)
        finally:
            del os.environ[_INTERFACE]
            os.environ.update({} if before is None else {_INTERFACE: before})


def _the_agent(interface: str | None = None, threads: int = 16) -> _Agent:
    """This process's agent. One that only calls needs no `interface`, and listens on loopback."""
    global _agent
    with _lock:
        if _agent is None:
            _agent = _Agent(interface, threads)
    if interface not in (None, _agent.interface):
        raise ClusterError(
            f"This process already listens on {_agent.interface}, and cannot also serve on "
            f"{interface}. Give each server a process of its own."
        )
    return _agent


class Listing:
    """Lets others call `service`, which they find at `address`."""

    def __init__(self, service: object, address: str, threads: int) -> None:
        host, port = host_and_port(address)
        own = address_for(host)
        family = socket.AF_INET6 if ":" in own else socket.AF_INET
        try:
            listener = socket.create_server((own, port), family=family)
        except OSError as error:
            raise ClusterError(f"Cannot listen at {address}: {error}") from None
        with listener:
            url = _the_agent(interface_for(host), threads).url
            # Left to itself, the store would listen on every interface.
            self._store = tcp_store(
                own,
                listener.getsockname()[1],
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        _served[token := uuid.uuid4().hex] = service
        self._store.set(_KEY, f"{url} {token}")


class Peer:
    """The server at an address, whichever process that now is."""

    def __init__(self, name: str, address: str, timeout: float) -> None:
        self.name, self._address = f"{name} at {address}", address
        self._timeout = max(timeout, _LEAST_SECONDS)
        self._route: tuple[str, str] | None = None

    def connect(self, deadline: float) -> bool:
        """Whether the server was found in time."""
        while self._route is None:
            if (found := _look_up(self._address, deadline)) is not None:
                url, token = found.split()
                self._route = _the_agent().add_peer(url), token
            elif time.monotonic() >= deadline:
                return False
            else:
                time.sleep(_RETRY_SECONDS)
        return True

    def forget(self) -> None:
        self._route = None

    def start(self, method: str, *args: Any, patience: float = 0) -> Callable[[], Any]:
        """Begin a call, which may wait `patience` seconds for others. The result finishes it."""
        if self._route is None:
            raise Interrupted(f"The connection to {self.name} was lost")
        name, token = self._route
        limit = self._timeout + patience
        deadline = time.monotonic() + limit
        future = dist.rpc.rpc_async(name, _dispatch, (token, method, args), timeout=limit)

        def finish() -> Any:
            try:
                failure, result = future.wait()
            except RuntimeError as error:
                self.forget()
                if time.monotonic() >= deadline - _RETRY_SECONDS:
                    raise ClusterError(f"{self.name} did not answer in {limit:g} s") from None
                raise Interrupted(f"The connection to {self.name} was lost") from error
            if failure is not None:
                raise failure(result)
            return result

        return finish

    def call(self, method: str, *args: Any, patience: float = 0) -> Any:
        return self.start(method, *args, patience=patience)()


def connect(peers: list[Peer], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    if missing := [peer.name for peer in peers if not peer.connect(deadline)]:
        raise ClusterError(f"Waited {timeout:g} s for {' and '.join(missing)} to start")


def results(calls: list[Callable[[], Any]]) -> list[Any]:
    """Finish all the calls, so that none is still at work when the first error is raised."""
    found, errors = [], []
    for finish in calls:
        try:
            found.append(finish())
        except ClusterError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return found


def _dispatch(token: str, method: str, args: tuple[Any, ...]) -> tuple[Any, Any]:
    """Call a service. Errors are returned, so whatever rpc raises is a failed connection."""
    try:
        if token not in _served:
            raise Interrupted("A server was restarted")
        return None, getattr(_served[token], method)(*args)
    except ClusterError as error:
        return type(error), str(error)
    except Exception as error:
        return ClusterError, f"A server failed in {method}(): {error!r}"


def _look_up(address: str, deadline: float) -> str | None:
    """What a server has published. A thread asks, since a store may wait for ever."""
    host, port = host_and_port(address)
    seconds = max(deadline - time.monotonic(), _LEAST_SECONDS)
    answer: futures.Future[str | None] = futures.Future()

    def ask() -> None:
        try:
            # A store would log each refusal, and back off for seconds.
            with socket.create_connection((host, port), seconds) as probe:
                found = probe.getpeername()[0]
            store = tcp_store(found, port, timeout=datetime.timedelta(seconds=seconds))
            answer.set_result(store.get(_KEY).decode())
        except (OSError, RuntimeError):
            answer.set_result(None)

    threading.Thread(target=ask, daemon=True).start()
    try:
        return answer.result(seconds)
    except TimeoutError:
        return None
