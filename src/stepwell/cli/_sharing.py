"""Has the ranks that share a terminal show an error once, however many of them meet it."""

import contextlib
import datetime
import hashlib
import os
import sys
import traceback
from collections.abc import Iterator

import click

_PATIENCE = datetime.timedelta(seconds=10)


@contextlib.contextmanager
def errors_shown_once() -> Iterator[None]:
    """Have one worker show an error that all have. They agree through the launcher's store."""
    try:
        yield
    except Exception as error:
        if health := sys.modules.get("stepwell.distributed._health.failure_detection"):
            health.note_failure(error)  # or the rank would wait for the others as it exits
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            raise
        with _first_to_say(repr(error)) as is_first:
            if is_first and isinstance(error, click.ClickException):
                error.show()
            elif is_first:
                traceback.print_exception(error)
        raise click.exceptions.Exit(1) from None


@contextlib.contextmanager
def _first_to_say(text: str) -> Iterator[bool]:
    """The others wait until it is said, since a launcher may end all when one has ended."""
    from stepwell._compat.process_groups import tcp_store

    where = [os.environ.get(name) for name in ("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT")]
    key = "stepwell/errors/" + hashlib.sha256(ascii([*where, text]).encode()).hexdigest()
    store, is_said = None, False
    with contextlib.suppress(RuntimeError, KeyError, ValueError):  # then better twice than never
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = tcp_store(*address, timeout=_PATIENCE)
        if store.add(key, 1) > 1:
            store.wait([f"{key}/said"])
            is_said = True
    yield not is_said
    if store is not None:
        with contextlib.suppress(RuntimeError):
            store.set(f"{key}/said", "")
