"""Saves what is each process's own: its place in the run and the data, and its generators."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module

from stepwell._rng import state as rng
from stepwell.data._iterator import ResumableIterator
from stepwell.session._buffers import small_buffers
from stepwell.session._consensus import Consensus
from stepwell.session._hook_runner import HookRunner
from stepwell.session._train_state import StepState, TrainState


@dataclass
class LoopState:
    """The loop's part of a checkpoint. Its keys are a stored format."""

    state: TrainState
    current: StepState
    hooks: HookRunner
    consensus: Consensus
    data: ResumableIterator | None
    scaler: GradScaler | None
    rank: int

    def capture(self) -> dict[str, Any]:
        """The state after the last finished step, even if a later one was begun and abandoned."""
        current = self.current
        if self.data is not None and current.abandoned:
            data, generators = self.data.marked_state()
        else:
            generators = rng.to_state((current.abandoned and current.start_rng) or rng.capture())
            data = {} if self.data is None else self.data.state_dict()
        return {
            **self.state.state_dict(),
            **self.hooks.state_dict(),
            "losses": [] if current.abandoned else list(current.loss_names),
            "pending_finish": self.consensus.pending_finish,
            "data": data,
            "scaler": self.scaler and self.scaler.state_dict(),
            "generators": generators,
        }

    def restore(self, saved: dict[str, Any], step: int, saved_ranks: int) -> None:
        self.state.load_state_dict(saved, step)
        self.hooks.load_state_dict(saved)
        self.current.loss_names = dict.fromkeys(saved.get("losses", ()))
        self.consensus.pending_finish = saved.get("pending_finish")
        if self.data is not None and saved.get("data"):
            self.data.load_state_dict(saved["data"])
        if self.scaler is not None and saved.get("scaler"):
            self.scaler.load_state_dict(saved["scaler"])
        if "generators" in saved and self.rank < saved_ranks:  # a new rank keeps its own
            rng.restore(saved["generators"])


@dataclass
class LocalState:
    """What a worker on parameter servers sends to its chief, which saves for it."""

    loop: LoopState
    models: Mapping[str, Module]
    others: Mapping[str, Any]  # the session's `state=`

    def state_dict(self) -> dict[str, Any]:
        state, data, scaler = self.loop.state, self.loop.data, self.loop.scaler
        return {
            "epochs": (state.epoch, state.epoch_before_step),
            "data": None if data is None else data.state_dict(),
            "generators": rng.to_state(rng.capture()),
            "scaler": scaler and scaler.state_dict(),
            "buffers": [each.detach().to("cpu", copy=True) for each in self._buffers()],
            "state": {name: each.state_dict() for name, each in self.others.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["buffers"]:  # or they stay the chief's
            for buffer, saved in zip(self._buffers(), state["buffers"], strict=True):
                buffer.detach().copy_(saved)
        for name, each in self.others.items():
            each.load_state_dict(state["state"][name])
        self.loop.restore(state, self.loop.state.step, saved_ranks=self.loop.rank + 1)

    def _buffers(self) -> Iterator[Tensor]:
        buffers = (table[name] for table, name in small_buffers(self.models.values()))
        return (each for each in buffers if each is not None)
