"""Lines for the person who watches a run."""

import atexit
import functools
import sys
from collections.abc import Mapping


def log_line(line: str) -> None:
    """Write a line to standard error, above the progress bar if there is one.

    A log that cannot be written, on a full disk or through a closed pipe, never ends a run.
    """
    from tqdm import tqdm  # which would double the time of the command's --help

    try:
        tqdm.write(line, file=sys.stderr)
    except (OSError, ValueError):  # the second is that of a closed file
        _keep_exit_status()


def describe(metrics: Mapping[str, float]) -> str:
    """Metrics on one line. A name may come from the data, so its control codes are escaped."""
    return ", ".join(
        f"{name if name.isprintable() else repr(name)} {value:.4g}"
        for name, value in metrics.items()
    )


@functools.cache
def _keep_exit_status() -> None:
    """Python's exit status becomes 120 if its last flush of standard error fails."""

    @atexit.register
    def give_up_on_stderr() -> None:
        try:
            sys.stderr.flush()
        except (OSError, ValueError):
            sys.stderr = None
