"""Decides, on the first server, which gradients make each step, and has all servers make it.

A worker first leaves its gradients with every server, and then offers them here. So a worker that
dies in between changes nothing, and all servers apply the same gradients in the same order.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from stepwell.distributed._servers import wire
from stepwell.distributed._servers.shard import Part, Update
from stepwell.distributed._servers.wire import Interrupted, Peer
from stepwell.errors import ClusterError
from stepwell.optim._interface import Counts


@dataclass
class RunConfig:
    """What the chief lays down for a run."""

    workers: list[str]  # their names, by rank
    aggregate: int | None  # None is asynchronous
    timeout: float
    layout: list[str]
    clip_norm: float | None
    clip_epsilon: float
    skip_nonfinite: bool
    last_step: int | None = None
    exact: bool = False  # a worker that comes back sends all to the checkpoint
    untrained: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class RunStatus:
    """Where the run stands."""

    step: int
    counts: Counts
    grad_norm: float | None = None
    stop_reason: str | None = None


class WorkerState(NamedTuple):
    """What a worker needs in order to go on after a step, such as its place in the data."""

    step: int
    content: Any


class StepCoordinator:
    """Serves from the chief's start, or its last restore, until the state is lost or replaced."""

    def __init__(
        self,
        era: str,
        peers: list[Peer],
        config: RunConfig,
        status: RunStatus,
        worker_states: dict[int, WorkerState],
    ) -> None:
        self.era, self.config = era, config
        self.failure: ClusterError | None = None
        self.finished = False  # the chief has left, and the servers are to stop
        self._peers, self._status, self._worker_states = peers, status, worker_states
        self._changed = threading.Condition()
        self._offers: dict[tuple[int, int], Update] = {}  # by rank and turn
        self._joined: set[int] = {0}
        self._left: set[int] = set()

    def admits(self, rank: int) -> bool:
        """A worker that has left, as the chief has, is back for the chief's next run."""
        return self.failure is None and not {0, rank} <= self._left

    def join(self, rank: int) -> tuple[RunStatus, WorkerState | None]:
        with self._working():
            if rank in self._joined - self._left and self.config.exact:
                raise Interrupted(f"{self.config.workers[rank]} was restarted")
            self._joined.add(rank)
            self._left.discard(rank)
            self._offers = {key: each for key, each in self._offers.items() if key[0] != rank}
            return self._latest(), self._worker_states.get(rank)

    def offer(self, rank: int, turn: int, step: int, update: Update) -> tuple[RunStatus, bool]:
        """Use a gradient of the weights at `step`, unless it is stale. Say whether it was taken."""
        config, status = self.config, self._status
        with self._working():
            stale = config.aggregate is not None and step != status.step
            if stale or self._is_over():
                return self._latest(), False
            self._offers[rank, turn] = update
            self._step_if_due()
            if config.aggregate is not None and turn + 1 >= self._turns():
                self._wait(
                    lambda: status.step > step or self._is_over(),
                    lambda: {each for each, _ in self._offers},
                    f"the gradients of step {step + 1}",
                )
            return self._latest(), True

    def report_state(self, rank: int, state: WorkerState) -> None:
        with self._changed:
            if rank not in self._worker_states or self._worker_states[rank].step <= state.step:
                self._worker_states[rank] = state
            self._changed.notify_all()

    def snapshot(
        self, with_workers: bool
    ) -> tuple[RunStatus, list[dict[int, Part]], dict[int, WorkerState]]:
        """The state of all servers at one step."""
        with self._working():
            step = self._status.step

            def reported() -> set[int]:
                return {0} | {
                    rank for rank, state in self._worker_states.items() if state.step >= step
                }

            if with_workers and self.config.exact:
                self._wait(
                    lambda: not self._missing(reported()), reported, f"the end of step {step}"
                )
            return self._latest(), self._everywhere("export"), dict(self._worker_states)

    def leave(self, rank: int, release: bool) -> RunStatus:
        """The others no longer wait for this worker."""
        with self._working():
            self._left.add(rank)
            self.finished = self.finished or release
            self._step_if_due()
            return self._latest()

    def hold(self) -> RunStatus:
        """Make no more steps, so that the chief's last checkpoint has them all."""
        with self._working():
            self._status.stop_reason = "the chief has finished"
            return self._latest()

    def fail(self, failure: ClusterError) -> None:
        with self._changed:
            self.failure = self.failure or failure
            self._changed.notify_all()

    def dismiss(self) -> None:
        """Give the workers time to leave, and then let the other servers go."""
        with self._changed:
            self._changed.wait_for(lambda: not self._missing(set()), self.config.timeout)
        for peer in self._peers[1:]:
            with contextlib.suppress(ClusterError):  # it may be gone before it has answered
                peer.call("release")

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """A failure here is everyone's, as it may have left the servers at different steps."""
        with self._changed:
            try:
                self._check()
                yield
            except ClusterError as error:
                self.failure = self.failure or error
                raise
            finally:
                self._changed.notify_all()

    def _check(self) -> None:
        if self.failure is not None:
            raise type(self.failure)(str(self.failure))

    def _wait(self, done: Callable[[], bool], present: Callable[[], set[int]], what: str) -> None:
        self._changed.wait_for(lambda: self.failure or done(), self.config.timeout)
        self._check()
        if not done():
            missing = " and ".join(self._missing(present()))
            raise ClusterError(f"Waited {self.config.timeout:g} s for {what} from {missing}")

    def _missing(self, present: set[int]) -> list[str]:
        accounted = present | self._left
        return [name for rank, name in enumerate(self.config.workers) if rank not in accounted]

    def _latest(self) -> RunStatus:
        return dataclasses.replace(self._status)

    def _is_over(self) -> bool:
        last = self.config.last_step
        return self._status.stop_reason is not None or (
            last is not None and self._status.step >= last
        )

    def _turns(self) -> int:
        """How many gradients a worker may give to one step."""
        return math.ceil((self.config.aggregate or 1) / len(self.config.workers))

    def _step_if_due(self) -> None:
        config, status = self.config, self._status
        possible = self._turns() * (len(config.workers) - len(self._left))
        quorum = max(min(config.aggregate or 1, possible), 1)
        if len(self._offers) < quorum or self._is_over():
            return
        offers, self._offers = self._offers, {}
        keys = sorted(offers)  # not by arrival, so that the sums are repeatable
        update, measures = offers[keys[0]], config.clip_norm is not None or config.skip_nonfinite
        if measures:
            norm = status.grad_norm = math.sqrt(sum(self._everywhere("combine", keys, True)))
            update.skip = config.skip_nonfinite and not math.isfinite(norm)
            if config.clip_norm is not None:
                update.scale = max((norm + config.clip_epsilon) / config.clip_norm, 1)
        status.counts = self._everywhere("apply", update, None if measures else keys)[0]
        status.step += 1
        self._changed.notify_all()

    def _everywhere(self, method: str, *args: Any) -> list[Any]:
        return wire.results([peer.start("work", self.era, method, args) for peer in self._peers])
