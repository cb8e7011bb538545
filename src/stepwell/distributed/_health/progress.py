"""Where this rank's training thread is, for the heartbeat to report."""

from __future__ import annotations

from typing import Any

from stepwell._compat.process_groups import collective_count


class Progress:
    def __init__(self) -> None:
        self.step: int | None = None
        self.waiting_for: str | None = None
        self.raised: str | None = None  # what ended its last session
        self.rounds: dict[str, int] = {}  # how many it has begun, by control group
        self.held_by: str | None = None  # the control group whose latest round keeps it waiting
        self._begun = 0, 0  # steps in this process, and the group's calls before the last of them

    def begin_step(self, step: int, group: Any) -> None:
        self.step, self._begun = step, (self._begun[0] + 1, collective_count(group))

    def place(self, group: Any) -> dict[str, Any]:
        while True:  # the training thread may move on between any two of these reads
            rounds, begun = dict(self.rounds), self._begun
            held_by, has_called = self.held_by, collective_count(group) > begun[1]
            if (rounds, begun) == (self.rounds, self._begun):
                return dict(rounds=rounds, held_by=held_by, begun=begun[0], has_called=has_called)


progress = Progress()


def waits_elsewhere(other: dict[str, Any], own: dict[str, Any]) -> bool:
    """Whether each of two ranks, by its `place`, is in a call that the other has not begun."""

    def is_ahead(one: dict[str, Any], another: dict[str, Any]) -> bool:
        name = one["held_by"]
        return name is not None and one["rounds"][name] > another["rounds"].get(name, 0)

    # The numbers of calls cannot be compared, since they include sends between two ranks.
    steps_ahead = other["begun"] - own["begun"]
    needs_gradients = other["has_called"] and steps_ahead >= (1 if own["has_called"] else 0)
    return is_ahead(own, other) and (is_ahead(other, own) or needs_gradients)
