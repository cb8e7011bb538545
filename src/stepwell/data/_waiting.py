"""Waits that Ctrl-C can interrupt.

A wait without a timeout does not see a signal on Windows, or one that reached another thread.
"""

import math
import time
from collections.abc import Callable

SLICE_SECONDS = 0.1


def wait(attempt: Callable[[float], bool], timeout: float | None = None) -> bool:
    """Call `attempt(seconds)`, which may block that long, until it succeeds or time is up."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while not attempt(min(SLICE_SECONDS, max(0.0, deadline - time.monotonic()))):
        if time.monotonic() >= deadline:
            return False
    return True


def poll(condition: Callable[[], bool], timeout: float | None = None) -> bool:
    """Wait for what nothing announces.

    This stands in for `Thread.join`, which, when interrupted, can mark a live thread as ended.
    """
    pause = 0.0002

    def attempt(seconds: float) -> bool:
        nonlocal pause
        if not condition():
            time.sleep(min(pause, seconds))
            pause = min(2 * pause, SLICE_SECONDS)
        return condition()

    return wait(attempt, timeout)
