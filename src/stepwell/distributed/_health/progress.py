"""Where this rank's training thread is, for the heartbeat to report."""

from __future__ import annotations

from typing import Any


class Progress:
    def __init__(self) -> None:
        self.step: int | None = None
        self.waiting_for: str | None = None
        self.raised: str | None = None  # what ended its last session
        self.rounds: dict[str, int] = {}  # how many it has begun, by team
        self.held_by: str | None = None  # the team whose latest round keeps it waiting
        self._begun = 0, 0  # steps in this process, and the group's calls before the last of them

    def begin_step(self, step: int, group: Any) -> None:
        self.step, self._begun = step, (self._begun[0] + 1, _calls(group))

    def place(self, group: Any) -> dict[str, Any]:
        while True:  # the training thread may move on between any two of these reads
            rounds, begun = dict(self.rounds), self._begun
            held_by, has_called = self.held_by, _calls(group) > begun[1]
            if (rounds, begun) == (self.rounds, self._begun):
                return dict(rounds=rounds, held_by=held_by, begun=begun[0], has_called=has_called)


progress = Progress()


def waits_elsewhere(other: dict[str, Any], own: dict[str, Any]) -> bool:
    """Whether each of two ranks, by its `place`, is in a call that the other has not begun."""

    def is_ahead(one: dict[str, Any], another: dict[str, Any]) -> bool:
        team = one["held_by"]
        return team is not None and one["rounds"][team] > another["rounds"].get(team, 0)

    # The numbers of calls cannot be compared, since they include sends between two ranks.
    steps_ahead = other["begun"] - own["begun"]
    needs_gradients = other["has_called"] and steps_ahead >= (1 if own["has_called"] else 0)
    return is_ahead(own, other) and (is_ahead(other, own) or needs_gradients)


def _calls(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):  # its backend does not count them, or it is gone
        return 0
