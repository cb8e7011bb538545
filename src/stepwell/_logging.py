"""Lines for the person who watches a run."""

import sys

from tqdm import tqdm


def log_line(line: str) -> None:
    """Write a line to standard error, above the progress bar if there is one."""
    tqdm.write(line, file=sys.stderr)
