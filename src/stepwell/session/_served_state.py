"""Who saves what on parameter servers: the chief saves all, with a note from each other worker."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from stepwell._rng import state as rng
from stepwell.distributed._servers.director import Note
from stepwell.hook import Hook
from stepwell.session._buffers import small_buffers
from stepwell.session._keeper import Keeper

if TYPE_CHECKING:
    from stepwell.session._loop import Loop
    from stepwell.session._served_loop import ServedLoop


class Workers(Hook):
    """Puts the notes in the checkpoint. A process on its own passes over a hook's state."""

    def __init__(self) -> None:
        self.notes: dict[int, Note] = {}

    def state_dict(self) -> dict[str, Any]:
        return {str(rank): note._asdict() for rank, note in sorted(self.notes.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.notes = {int(rank): Note(**note) for rank, note in state.items()}


class ChiefKeeper(Keeper):
    def save(self, *, background: bool) -> None:
        self.wait()
        if cast("ServedLoop", self._loop).gather():
            super().save(background=background)


class Bystander(Keeper):
    """Never touches the folder, which need not exist on this machine."""

    def open(self) -> None:
        pass

    def close(self) -> None:
        pass

    def restore(self, *, announce: bool) -> bool:
        return False

    def reserve(self) -> None:
        pass

    def roll_back(self) -> None:
        pass

    def save(self, *, background: bool) -> None:
        self.requested, self.saved_step = False, self._loop.step


def capture(loop: Loop) -> dict[str, Any]:
    """What is a worker's own, and decides its next gradients."""
    session, scaler = loop.session, loop.session._precision.scaler
    buffers = (table[name] for table, name in small_buffers(session.models.values()))
    return {
        "epochs": (loop.epoch, loop.epoch_before_step),
        "data": None if loop.feed is None else loop.feed.state_dict(),
        "generators": rng.to_state(rng.capture()),
        "scaler": scaler and scaler.state_dict(),
        "buffers": [each.detach().to("cpu", copy=True) for each in buffers if each is not None],
        "state": {name: each.state_dict() for name, each in session._state._others.items()},
    }


def put_back(loop: Loop, note: dict[str, Any]) -> None:
    session, scaler = loop.session, loop.session._precision.scaler
    loop.epoch, loop.epoch_before_step = note["epochs"]
    loop.metrics.load_state_dict({})
    if loop.feed is not None and note["data"]:
        loop.feed.load_state_dict(note["data"])
    if scaler is not None and note["scaler"]:
        scaler.load_state_dict(note["scaler"])
    buffers = (table[name] for table, name in small_buffers(session.models.values()))
    if note["buffers"]:  # or they stay the chief's
        present = (each for each in buffers if each is not None)
        for buffer, saved in zip(present, note["buffers"], strict=True):
            buffer.detach().copy_(saved)
    for name, each in session._state._others.items():
        each.load_state_dict(note["state"][name])
    rng.restore(note["generators"])
