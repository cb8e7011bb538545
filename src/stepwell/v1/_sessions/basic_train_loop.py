"""`basic_train_loop`: a supervisor's session, made anew after each recoverable fault."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stepwell._logging import log_line
from stepwell.session._retries import RECOVERABLE, Retries
from stepwell.v1._sessions.supervisor import Supervisor

_RETRIES = 10  # as in a Session


def basic_train_loop(
    supervisor: Supervisor,
    train_step_fn: Callable[..., object],
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    master: str = "",
) -> None:
    """Call `train_step_fn(session, *args, **kwargs)` until the supervisor stops.

    After a recoverable fault, training goes on in a new session, from the last checkpoint.
    """
    retries, args = Retries(_RETRIES), tuple(args or ())
    while True:
        try:
            with supervisor.managed_session(master) as sess:
                while not supervisor.should_stop():
                    before = supervisor._step() or 0
                    train_step_fn(sess, *args, **(kwargs or {}))
                    retries.note_progress(before + 1)
            return
        except RECOVERABLE as error:
            if not retries.may_retry(supervisor._step() or 0):
                error.add_note(f"Giving up after {retries.count} faults in a row.")
                raise
            log_line(f"The session failed with {error!r}. Making a new one.")
            retries.pause()
