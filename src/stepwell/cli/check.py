import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from stepwell._logging import describe
from stepwell.cli._common import (
    PATH,
    aligned,
    dir_option,
    json_option,
    plain_messages,
    print_json,
    set_option,
    shown,
)

# With no folder to keep compiled kernels in, they stay in memory.
_NO_CACHES = {"PYTHONDONTWRITEBYTECODE": "1", "STEPWELL_CACHE_DIR": os.devnull}


@click.command(short_help="Try a job on one step, and write nothing.")
@click.argument("job", type=PATH)
@dir_option
@set_option
@json_option
def check(job: Path, directory: Path | None, overrides: list[str], as_json: bool) -> None:
    """Try a job on one step and one evaluation batch, and write nothing.

    It shows what it found, and whether `train` would start, resume or refuse the run. The status
    is 1 if the job has a mistake, its first loss is not finite, or the run would be refused.

    \b
    Example:
      stepwell check job.toml --set data.batch_size=256
    """
    with _without_caches(), plain_messages(own_output=True):
        from stepwell.jobs import _check
        from stepwell.jobs._job import opened
        from stepwell.jobs._run import Run

        with opened(job, overrides) as checked:
            found = _check.check(Run(checked), directory or checked.directory)
    if as_json:
        print_json(found)
    else:
        click.echo("\n".join(_lines(found)))
    if not math.isfinite(found["loss"]):
        raise click.ClickException(f"The first loss is {found['loss']}. Look at the data first.")
    if not found["ok"]:
        raise click.ClickException("`stepwell train` would refuse the run.")


@contextlib.contextmanager
def _without_caches() -> Iterator[None]:
    flag, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    before = {name: os.environ[name] for name in _NO_CACHES if name in os.environ}
    os.environ.update(_NO_CACHES)
    try:
        yield
    finally:
        sys.dont_write_bytecode = flag
        for name in _NO_CACHES:
            os.environ.pop(name, None)
        os.environ.update(before)


def _lines(found: dict[str, Any]) -> Iterator[str]:
    frozen = f", of which {found['frozen']:,} are frozen" if found["frozen"] else ""
    steps, evaluation = found["steps"], found["evaluation"]
    yield from aligned(
        [
            ["job:", shown(found["job"])],
            ["device:", found["device"]],
            ["parameters:", f"{found['parameters']:,}{frozen}"],
            ["optimizer:", found["optimizer"]],
            ["memory:", _memory(found["bytes"], found["parameters"])],
            ["steps:", "not known beforehand" if steps is None else f"{steps:,}"],
            ["batch:", _batch(found["batch"])],
            ["first loss:", f"{found['loss']:.4g}"],
            ["evaluation:", f"{describe(evaluation)} (one batch)" if evaluation else "none"],
            ["no gradient:", ", ".join(found["no_gradient"]) or "none"],
        ]
    )
    yield ""
    rows = [["group", "tensors", "parameters", "first lr", "peak lr", "last lr"]]
    for group in found["groups"]:
        name, tensors, count, *rates = group.values()
        cells = ["?" if rate is None else f"{rate:.3g}" for rate in rates]
        rows.append([name, str(tensors), f"{count:,}", *cells])
    yield from aligned(rows)
    if (run := found["run"]) is not None:
        folder = shown(run["directory"])
        changes = ", with these changes:" if run["notes"] else "."
        yield ""
        yield {
            "start": f"A new run would start in {folder}.",
            "resume": f"The run in {folder} would resume at step {run['step']}{changes}",
            "refuse": f"The run in {folder} would be refused:",
        }[run["would"]]
        yield from (f"  {note}" for note in run["notes"])


def _memory(sizes: dict[str, int], parameters: int) -> str:
    parts = ", ".join(f"{name} {_size(size)}" for name, size in sizes.items())
    return f"{parts} ({sum(sizes.values()) / max(1, parameters):.1f} bytes a weight)"


def _size(count: int) -> str:
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.{min(power, 1)}f} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def _batch(shapes: Any) -> str:
    if isinstance(shapes, dict):
        return "{" + ", ".join(f"{name}: {_batch(each)}" for name, each in shapes.items()) + "}"
    return f"({', '.join(map(_batch, shapes))})" if isinstance(shapes, list) else str(shapes)
