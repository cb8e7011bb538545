"""What a parameter server does when it is called."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stepwell.distributed._cluster import ClusterSpec
from stepwell.distributed._servers import wire
from stepwell.distributed._servers.coordinator import (
    RunConfig,
    RunStatus,
    StepCoordinator,
    WorkerState,
)
from stepwell.distributed._servers.shard import Part, Shard
from stepwell.distributed._servers.wire import Interrupted, Peer

JOB = "ps"
_LAST_ANSWERS_SECONDS = 0.2
_STOPPED = "A server was stopped"


def peers_in(cluster: ClusterSpec, timeout: float) -> list[Peer]:
    tasks = cluster.task_indices(JOB)
    return [Peer(f"{JOB} {task}", cluster.task_address(JOB, task), timeout) for task in tasks]


class Service:
    """Each call names its era, which the chief begins by loading the servers."""

    def __init__(self, cluster: ClusterSpec) -> None:
        self._cluster = cluster
        # One thread, which is the shard's lock and keeps the kernels to one OpenMP team.
        self._thread = ThreadPoolExecutor(1, "stepwell-server")
        self._loaded: tuple[str, Shard] | None = None
        self._coordinator: StepCoordinator | None = None
        self._released = self._closed = False
        self._changed = threading.Condition()

    def load(self, era: str, blueprint: bytes, parts: Mapping[int, Part], row_means: bool) -> None:
        self._loaded = era, Shard(blueprint, parts, row_means)

    def work(self, era: str, method: str, args: tuple[Any, ...]) -> Any:
        if (loaded := self._loaded) is None or loaded[0] != era:
            raise Interrupted("A server was restarted" if loaded is None else "The chief restarted")
        try:
            outcome = self._thread.submit(getattr(loaded[1], method), *args)
        except RuntimeError:  # the interpreter is exiting
            raise Interrupted(_STOPPED) from None
        return outcome.result()

    def open(
        self, era: str, config: RunConfig, status: RunStatus, worker_states: dict[int, WorkerState]
    ) -> None:
        """Let the workers in, now that all servers are loaded."""
        wire.connect(peers := peers_in(self._cluster, config.timeout), config.timeout)
        with self._changed:
            before, self._coordinator = (
                self._coordinator,
                StepCoordinator(era, peers, config, status, worker_states),
            )
            self._changed.notify_all()
        if before is not None:
            before.fail(Interrupted("The chief restarted"))

    def await_chief(self, rank: int, timeout: float) -> tuple[str, RunConfig] | None:
        def is_open() -> bool:
            return self._closed or (
                self._coordinator is not None and self._coordinator.admits(rank)
            )

        with self._changed:
            if not self._changed.wait_for(is_open, timeout):
                return None
            if self._closed or self._coordinator is None:
                raise Interrupted(_STOPPED)
            return self._coordinator.era, self._coordinator.config

    def direct(self, era: str, method: str, args: tuple[Any, ...]) -> Any:
        if (coordinator := self._coordinator) is None or coordinator.era != era:
            raise Interrupted("The chief restarted" if coordinator else "A server was restarted")
        result = getattr(coordinator, method)(*args)
        if coordinator.finished:
            self.release()
        return result

    def report(self, era: str, cause: str) -> None:
        """A worker has found a server gone. Those that wait here must learn of it too."""
        if (coordinator := self._coordinator) is not None and coordinator.era == era:
            coordinator.fail(Interrupted(cause))

    def release(self) -> None:
        with self._changed:
            self._released = True
            self._changed.notify_all()

    def close(self) -> None:
        """End the calls that are waiting, since the process cannot exit before them."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._coordinator is not None:
            self._coordinator.fail(Interrupted(_STOPPED))

    def join(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._released)
        if self._coordinator is not None and self._coordinator.finished:
            self._coordinator.dismiss()
        time.sleep(_LAST_ANSWERS_SECONDS)  # rpc cannot say when they have been sent
