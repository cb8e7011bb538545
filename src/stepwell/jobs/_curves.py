"""Gathers the scalars of several runs by tag, for a plot."""

from __future__ import annotations

import itertools
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from stepwell import _filesystem as fs
from stepwell._variables import compiled_patterns
from stepwell.errors import DataError
from stepwell.summary import read_scalars

MOST_TAGS = 48


class Curve(NamedTuple):
    steps: list[int]
    values: list[float]


def curves_of(paths: Sequence[fs.Location], patterns: Sequence[str]) -> dict[str, dict[str, Curve]]:
    """The runs' curves, by tag and then by run. Losses and evaluations come first."""
    found: dict[str, dict[Path, Curve]] = {}
    for path in dict.fromkeys(p if fs.is_url(p) else Path(os.path.normpath(p)) for p in paths):
        own: dict[tuple[str, str], Curve] = {}
        for row in sorted(read_scalars(path), key=lambda row: row.step):
            curve = own.setdefault((row.tag, row.run), Curve([], []))
            curve.steps.append(row.step)
            curve.values.append(row.value)
        if not own:
            raise DataError(f"The event files at {path} hold no scalars.")
        for (tag, run), curve in own.items():
            found.setdefault(tag, {})[Path(path, run)] = curve
    tags = _chosen(sorted(found, key=_order), patterns)
    names = _short_names({run for tag in tags for run in found[tag]})
    return {tag: {names[run]: found[tag][run] for run in sorted(found[tag])} for tag in tags}


def runs_of(curves: Mapping[str, Mapping[str, Curve]]) -> list[str]:
    return sorted({run for each in curves.values() for run in each}, key=_by_number)


def _chosen(tags: list[str], patterns: Sequence[str]) -> list[str]:
    wanted = compiled_patterns("--tag", list(patterns)) if patterns else []
    for pattern in wanted:
        if not any(map(pattern.search, tags)):
            shown = ", ".join(tags[:MOST_TAGS]) + ", ..." * (len(tags) > MOST_TAGS)
            raise DataError(f"--tag {pattern.pattern!r} matches none of the tags: {shown}")
    tags = [tag for tag in tags if not wanted or any(each.search(tag) for each in wanted)]
    if len(tags) > MOST_TAGS:
        warnings.warn(
            f"Only the first {MOST_TAGS} of {len(tags)} tags are drawn. Choose others with --tag.",
            stacklevel=3,
        )
    return tags[:MOST_TAGS]


def _order(tag: str) -> tuple[bool, bool, str]:
    return not tag.startswith("loss"), not re.search("(?i)^eval|loss", tag), _by_number(tag)


def _by_number(name: str) -> str:
    """A key that puts layer2 before layer10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _short_names(runs: set[Path]) -> dict[Path, str]:
    """Each run's path, without the folders that all share."""
    levels = zip(*(run.parent.parts for run in runs), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return {run: "/".join(run.parts[shared:]) for run in runs}
