"""Finds out which ranks are missing when a wait fails."""

from __future__ import annotations

import atexit
import re
from typing import Any

import torch.distributed as dist

from stepwell.distributed._health.heartbeat import Heartbeat
from stepwell.distributed._health.progress import progress
from stepwell.errors import ClusterError, StepwellError

# gloo's failures are plain RuntimeErrors, which begin with the place in its source.
_FROM_A_TRANSPORT = re.compile(r"gloo[/\\][\w/\\]+\.(cc|h)\b|Gloo connectFullMesh|pair closure")
_TIMED_OUT = re.compile(r"time(d )?out", re.IGNORECASE)
_LONGEST_CAUSE = 300  # characters

_heartbeat: Heartbeat | None = None


def timeout() -> float:
    """The seconds that a wait of the default group may take."""
    group: Any = dist.group.WORLD
    for device in () if group is None else group._device_types:
        if (options := getattr(group._get_backend(device), "options", None)) is not None:
            return float(options._timeout.total_seconds())
    return 600.0


def start_heartbeat() -> None:
    """Have this rank report to the store, for as long as the default group lasts."""
    global _heartbeat
    if _has_company() and not (_heartbeat and _heartbeat.is_current):
        _heartbeat = Heartbeat(timeout())
        atexit.register(_heartbeat.stop)


def note_progress(step: int) -> None:
    progress.begin_step(step, dist.group.WORLD)


def note_failure(error: BaseException | None) -> None:
    """Let the ranks that miss this one say why. None takes it back."""
    if error is None:
        progress.raised = None
    else:
        line = "".join(str(error).strip().splitlines()[:1])[:_LONGEST_CAUSE].rstrip(".")
        progress.raised = f"{type(error).__name__}: {line}".removesuffix(": ")


def absentee(team: str) -> str | None:
    """Words on a rank that cannot come to the team's latest round, since it waits elsewhere."""
    return None if _heartbeat is None else _heartbeat.absentee(team)


def explanation(what: str, error: BaseException) -> ClusterError | None:
    """An error that names the missing ranks, if `error` is a failure of torch.distributed."""
    if not (_has_company() and _is_a_failed_wait(error)):
        return None
    start_heartbeat()
    assert _heartbeat is not None
    how = f"gave up after {timeout():g} s of" if _TIMED_OUT.search(str(error)) else "failed while"
    result = ClusterError(
        f"Rank {dist.get_rank()} {how} waiting for {what}. {_heartbeat.verdict()}"
    )
    result.__cause__ = error
    return result


class explained:
    """A block that waits for other ranks, and raises the `explanation` if that fails."""

    __slots__ = ("_outer", "_what")

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        self._outer, progress.waiting_for = progress.waiting_for, self._what

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        progress.waiting_for = self._outer
        if error is not None and (clearer := explanation(self._what, error)) is not None:
            raise clearer from error


def _has_company() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _is_a_failed_wait(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError) or isinstance(error, StepwellError):
        return False
    return isinstance(error, dist.DistError) or bool(_FROM_A_TRANSPORT.search(str(error)))
