"""Finds out which ranks are missing when a wait fails: `waiting_for` marks a wait, and `explain`
turns the failure of one that was not marked into the same error."""

from __future__ import annotations

import atexit
import sys

import torch.distributed as dist

from stepwell._compat import process_groups
from stepwell.distributed._health.heartbeat import Heartbeat
from stepwell.distributed._health.progress import progress
from stepwell.errors import ClusterError, StepwellError

_LONGEST_CAUSE = 300  # characters

_heartbeat: Heartbeat | None = None


def is_distributed_run() -> bool:
    """Whether there is a default process group, of several ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def start_heartbeat() -> None:
    """Have this rank report to the store, for as long as the default group lasts."""
    global _heartbeat
    if is_distributed_run() and not (_heartbeat and _heartbeat.is_current):
        _heartbeat = Heartbeat(process_groups.default_timeout())
        atexit.register(_stop, _heartbeat)


def _stop(heartbeat: Heartbeat) -> None:
    if (uncaught := getattr(sys, "last_value", None)) is not None and progress.raised is None:
        note_failure(uncaught)
    heartbeat.stop()


def has_failed() -> bool:
    """Whether an exception ended this rank's last session, or its program."""
    return progress.raised is not None


def note_progress(step: int) -> None:
    """Let the other ranks know that this one has finished `step` steps."""
    progress.begin_step(step, dist.group.WORLD)


def note_failure(error: BaseException | None) -> None:
    """Let the ranks that miss this one say why. None takes it back."""
    if error is None:
        progress.raised = None
    else:
        line = "".join(str(error).strip().splitlines()[:1])[:_LONGEST_CAUSE].rstrip(".")
        progress.raised = f"{type(error).__name__}: {line}".removesuffix(": ")


def missing_rank(group: str) -> str | None:
    """Words on a rank that cannot come to a control group's round, since it waits elsewhere."""
    return None if _heartbeat is None else _heartbeat.missing_rank(group)


def explain(error: BaseException, what: str) -> ClusterError | None:
    """An error that names the missing ranks, if `error` is the failure of a wait for `what`."""
    if not (is_distributed_run() and is_failed_wait(error)):
        return None
    start_heartbeat()
    assert _heartbeat is not None
    how = "failed while"
    if process_groups.is_timeout(error):
        how = f"gave up after {process_groups.default_timeout():g} s of"
    result = ClusterError(
        f"Rank {dist.get_rank()} {how} waiting for {what}. {_heartbeat.verdict()}"
    )
    result.__cause__ = error
    return result


class waiting_for:
    """A block that waits for other ranks, and raises what `explain` gives if that fails."""

    __slots__ = ("_outer", "_what")

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        self._outer, progress.waiting_for = progress.waiting_for, self._what

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        progress.waiting_for = self._outer
        if error is not None and (clearer := explain(error, self._what)) is not None:
            raise clearer from error


def is_failed_wait(error: BaseException) -> bool:
    """Whether `error` is torch's report that a wait for another rank has failed."""
    return not isinstance(error, StepwellError) and process_groups.is_communication_error(error)
