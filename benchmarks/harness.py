"""What the suites share: the timing of `stepwell bench`, and tables to print."""

from collections.abc import Mapping

from stepwell._bench.timing import Times, duration, interleave, median_ratio

__all__ = ["Table", "Times", "duration", "interleave", "ratio", "ratio_and_range"]


def ratio(times: Times, slower: str, faster: str) -> str:
    if slower not in times or faster not in times:
        return "-"
    return f"{median_ratio(times, slower, faster):.2f}x"


def ratio_and_range(times: Times, slower: str, faster: str) -> str:
    """The median ratio, with the least and the greatest of the rounds."""
    if slower not in times or faster not in times:
        return "-"
    each = [a / b for a, b in zip(times[slower], times[faster], strict=True)]
    return f"{ratio(times, slower, faster)} ({min(each):.2f}-{max(each):.2f})"


class Table:
    """Prints Markdown, a row at a time."""

    def __init__(self, title: str, columns: Mapping[str, int]) -> None:
        self._widths = [max(len(name), width) for name, width in columns.items()]
        print(f"\n{title}\n")
        self.row(*columns)
        self.row(*("-" * width for width in self._widths))

    def row(self, *cells: str) -> None:
        padded = (cell.ljust(width) for cell, width in zip(cells, self._widths, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)
