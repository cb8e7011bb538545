"""A worker's side: sends gradients to the servers, and keeps its own weights up to date."""

from __future__ import annotations

import contextlib
import dataclasses
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from stepwell.distributed._launch.placement import Place, trainers
from stepwell.distributed._servers import wire
from stepwell.distributed._servers.coordinator import RunConfig, RunStatus, WorkerState
from stepwell.distributed._servers.layout import Layout
from stepwell.distributed._servers.service import peers_in
from stepwell.distributed._servers.shard import Update
from stepwell.distributed._servers.wire import Interrupted
from stepwell.errors import ClusterError
from stepwell.optim import FusedOptimizer
from stepwell.optim._interface import state_of

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0  # seconds


class Link:
    """Any call may raise `Interrupted`. Then `report` it, and `lead` or `follow` again."""

    def __init__(
        self,
        place: Place,
        optimizer: FusedOptimizer,
        layout: Layout,
        *,
        aggregate: int | None,
        timeout: float,
        row_means: bool = False,
    ) -> None:
        workers, options = trainers(place.cluster), state_of(optimizer).options
        self.rank = workers.index((place.job, place.task))
        self.optimizer, self.layout = optimizer, layout
        self.config = RunConfig(
            [f"{job} {task}" for job, task in workers],
            aggregate,
            timeout,
            layout.description(),
            options.clip_norm,
            options.clip_epsilon,
            options.skip_nonfinite,
        )
        self.step = 0
        self.stop_reason: str | None = None
        self.dropped = 0  # gradients that came too late
        self._peers, self._row_means = peers_in(place.cluster, timeout), row_means
        self._held = [layout.held_by(server) for server in range(len(self._peers))]
        self._era, self._turn = "", 0

    def lead(self, step: int, worker_states: dict[int, WorkerState]) -> None:
        """As the chief, make this worker's weights and optimizer the servers'."""

        def attempt() -> None:
            era, blueprint = uuid.uuid4().hex, self.layout.blueprint()
            for server, peer in enumerate(self._peers):
                peer.call("load", era, blueprint, self.layout.parts_for(server), self._row_means)
            status = RunStatus(step, state_of(self.optimizer).counts)
            untrained = {name: each.cpu() for name, each in self.layout.untrained().items()}
            config = dataclasses.replace(self.config, untrained=untrained)
            self._peers[0].call("open", era, config, status, worker_states, patience=config.timeout)
            self._era = era
            self._take(status)

        self._persist(attempt)

    def follow(self) -> WorkerState | None:
        """Wait for the chief, and take its weights. Return this worker's last state."""

        def attempt() -> WorkerState | None:
            timeout = self.config.timeout
            found = self._peers[0].call("await_chief", self.rank, timeout, patience=timeout)
            if found is None:
                raise ClusterError(
                    f"Waited {timeout:g} s for the chief, {self.config.workers[0]}, to load the "
                    "servers"
                )
            self._era, config = found
            self._check_agreement(config)
            self.config.exact = config.exact
            for name, own in self.layout.untrained().items():
                own.copy_(config.untrained[name])
            joined: tuple[RunStatus, WorkerState | None] = self._direct("join", self.rank)
            status, state = joined
            self._take(status)
            self.pull()
            return state

        result: WorkerState | None = self._persist(attempt)
        return result

    def report(self, cause: Interrupted) -> None:
        with contextlib.suppress(Interrupted):
            self._peers[0].call("report", self._era, str(cause))

    def push(self, gradients: Sequence[Tensor | None], rule_step: int | None) -> None:
        """Offer gradients, wait for the step that they belong to, and take its weights."""
        key = self.rank, self._turn
        self._work("stage", [(key, share) for share in self.layout.deal(gradients)])
        update = Update(self._settings(), rule_step)
        before = self.step
        status, taken = self._direct("offer", *key, self.step, update)
        self._take(status)
        self.dropped += not taken
        if self.step != before:
            self.pull()
        elif taken:
            self._turn += 1

    def pull(self, *, tables: bool = False) -> None:
        layout = self.layout
        wanted = [[i for i in held if tables or i not in layout.tables] for held in self._held]
        answers = self._work("read", [(indices,) for indices in wanted])
        for held, indices, weights in zip(self._held, wanted, answers, strict=True):
            for index, weight in zip(indices, weights, strict=True):
                held[index].of(layout.params[index].data).copy_(weight)
        increment_version(layout.params)

    def pull_rows(self, index: int, ids: Tensor) -> None:
        """Bring these rows of a table up to date. Bad ids are left for the lookup to refuse."""
        table, pieces = self.layout.params[index].data, self.layout.pieces[index]
        rows = (ids.values() if ids.is_nested else ids).unique().long().cpu()
        rows = rows[(rows >= 0) & (rows < len(table))]
        self.layout.fetched[index][rows] = True
        wanted = [(p, own) for p in pieces if len(own := rows[rows % p.stride == p.first])]
        calls = [
            self._peers[p.server].start("work", self._era, "read_rows", (index, own // p.stride))
            for p, own in wanted
        ]
        for (_, own), values in zip(wanted, wire.results(calls), strict=True):
            table.index_copy_(0, own.to(table.device), values.to(table.device))

    def gather(self) -> None:
        """Put the servers' whole state, as of one step, into the parameters and the optimizer.

        `step` stays, since a gradient of the weights as they were may be on its way.
        """
        status, exports, _ = self._direct("snapshot", False)
        self.layout.take(exports)
        self._take_counts(status)

    def catch_up(self) -> dict[int, WorkerState]:
        """`gather` between two steps, for a checkpoint. Return the other workers' states."""
        status, exports, worker_states = self._direct("snapshot", True)
        self.layout.take(exports)
        self._take(status)
        return dict(worker_states)

    def report_state(self, content: Any) -> None:
        self._direct("report_state", self.rank, WorkerState(self.step, content))

    def hold(self) -> None:
        self._take(self._direct("hold"))

    def leave(self, *, release: bool) -> None:
        """With `release`, the chief lets the servers' `join` return."""
        self._direct("leave", self.rank, release)

    def _persist(self, attempt: Callable[[], Any]) -> Any:
        """Try until all servers are there at once, since any may be on its way back."""
        timeout = self.config.timeout
        deadline = time.monotonic() + timeout
        self._turn, pause = 0, _FIRST_PAUSE
        while True:
            for peer in self._peers:
                peer.forget()
            wire.connect(self._peers, timeout)
            try:
                return attempt()
            except Interrupted as error:
                if time.monotonic() > deadline:
                    raise ClusterError(f"{error}, and {timeout:g} s of trying failed") from error
                self.report(error)
            time.sleep(pause)  # a server that is exiting is still found for a while
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _direct(self, method: str, *args: Any) -> Any:
        return self._peers[0].call("direct", self._era, method, args, patience=self.config.timeout)

    def _work(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        pairs = zip(self._peers, arguments, strict=True)
        return wire.results([peer.start("work", self._era, method, args) for peer, args in pairs])

    def _settings(self) -> list[dict[str, Any]]:
        """A schedule is run by the servers, which know the step at which a gradient is applied."""
        return [
            {
                key: value.item() if isinstance(value, torch.Tensor) else value
                for key, value in group.items()
                if key not in ("params", "param_names")
                and not (key == "lr" and state_of(self.optimizer).rates.is_scheduled(index))
            }
            for index, group in enumerate(self.optimizer.param_groups)
        ]

    def _take(self, status: RunStatus) -> None:
        self._turn = self._turn if status.step == self.step else 0
        self.step, self.stop_reason = status.step, status.stop_reason
        self._take_counts(status)

    def _take_counts(self, status: RunStatus) -> None:
        state = state_of(self.optimizer)
        state.counts, state.grad_norm = dataclasses.replace(status.counts), status.grad_norm
        state.rates.move_to(self.optimizer.param_groups, status.counts.steps)

    def _check_agreement(self, chief: RunConfig) -> None:
        own = self.config
        pairs = [
            (f"the workers {own.workers}", f"the workers {chief.workers}"),
            (f"aggregate={own.aggregate}", f"aggregate={chief.aggregate}"),
            (f"{len(own.layout)} tensors", f"{len(chief.layout)} tensors"),
            *zip(own.layout, chief.layout, strict=False),
        ]
        for here, there in pairs:
            if here != there:
                raise ClusterError(
                    f"{own.workers[self.rank]} has {here}, but the chief has {there}"
                )
