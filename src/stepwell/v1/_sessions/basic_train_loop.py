"""`basic_train_loop`: a supervisor's session, made anew after each recoverable fault."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stepwell.session._faults import RECOVERABLE, Faults
from stepwell.session.hooks.logging import tell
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
    faults, args = Faults(None, _RETRIES, {}), tuple(args or ())
    while True:
        try:
            with supervisor.managed_session(master) as sess:
                while not supervisor.should_stop():
                    before = supervisor._step() or 0
                    train_step_fn(sess, *args, **(kwargs or {}))
                    faults.note_progress(before + 1)
            return
        except RECOVERABLE as error:
            if not faults.may_retry(supervisor._step() or 0):
                error.add_note(f"Giving up after {faults.count} faults in a row.")
                raise
            tell(f"The session failed with {error!r}. Making a new one.")
            faults.pause()
