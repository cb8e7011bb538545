"""Gathers what `stepwell inspect` shows of several runs: how they differ, and how they did."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from stepwell import _filesystem as fs
from stepwell.checkpoint import _run
from stepwell.checkpoint._retention import readable_manifests, session_manifests
from stepwell.errors import CheckpointError
from stepwell.jobs import _record
from stepwell.summary import _reading

_NOT_RESULTS = re.compile(
    r"(learning_rate|grad_norm(_clipped)?|steps_per_second|examples_per_second)(/.*)?"
)


def comparison(paths: Sequence[str]) -> dict[str, Any]:
    """By run: its step, the settings that are not the same in all, and each metric's last value."""
    runs = {fs.redacted(path): _facts(fs.location("PATH", path)) for path in paths}
    recorded = [run["settings"] for run in runs.values() if run["settings"]]
    keys = sorted({key for settings in recorded for key in settings})
    differing = [k for k in keys if any(each.get(k) != recorded[0].get(k) for each in recorded)]
    for run in runs.values():
        run["settings"] = {key: run["settings"].get(key) for key in differing}
    return {"kind": "runs", "runs": runs}


def _facts(folder: fs.Location) -> dict[str, Any]:
    """Only manifests and event files are read, so this is quick however large the models are."""
    manifests = readable_manifests(_run.entries(folder)) or session_manifests(folder)
    saved = _record.read(folder) if fs.is_dir(folder) else None
    has_events = fs.is_dir(folder) and _reading.event_files(folder)
    if not (manifests or saved or has_events):
        problem = "is not a run's folder" if fs.exists(folder) else "does not exist"
        raise CheckpointError(f"{folder} {problem}. Several paths are compared as runs.")
    values = [
        (m.step, name, value) for m in manifests.values() for name, value in m.metrics.items()
    ]
    rows = _reading.read_scalars(folder) if has_events else ()
    # Where both have a step, the manifest's value is the more exact.
    values = [(row.step, row.tag, row.value) for row in rows if row.run == "."] + values
    last = {name: value for _, name, value in sorted(values, key=lambda each: each[0])}
    steps = [*(step for step, _, _ in values), *(each.step for each in manifests.values())]
    return {
        "step": max(steps, default=None),
        "settings": {} if saved is None else _record.flattened(saved.settings),
        "metrics": {name: last[name] for name in sorted(last) if not _NOT_RESULTS.fullmatch(name)},
    }
