import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from stepwell._logging import describe
from stepwell.cli._common import (
    PATH,
    RUN,
    averaged_option,
    best_option,
    json_option,
    plain_messages,
    print_json,
    set_option,
    shown,
)

_TIMEOUT = 3600


@click.command(short_help="Evaluate a checkpoint, or follow a live run.")
@click.argument("path", metavar="RUN", type=RUN)
@best_option
@averaged_option
@click.option("--follow", is_flag=True, help="Evaluate new checkpoints until the run is finished.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help=f"Stop following after so long without a new checkpoint. The default is {_TIMEOUT}.",
)
@click.option("--job", type=PATH, metavar="JOB", help="Use this job's settings, not the run's.")
@set_option
@json_option
def evaluate(
    path: Path,
    best: bool,
    averaged: bool | None,
    follow: bool,
    timeout: float | None,
    job: Path | None,
    overrides: list[str],
    as_json: bool,
) -> None:
    """Evaluate a run's newest checkpoint, with the settings that the run had.

    RUN is a run's folder, one checkpoint, or a job that stands for its run. The run may be
    training meanwhile: it is only read.

    \b
    Examples:
      stepwell evaluate runs/job --best
      stepwell evaluate runs/job --raw --set device=cpu
      stepwell evaluate job.toml --follow
    """
    if best and follow:
        raise click.UsageError("--best and --follow do not go together.")
    if timeout is not None and not follow:
        raise click.UsageError("--timeout goes with --follow.")
    from stepwell import _filesystem as fs
    from stepwell.checkpoint._reader import open_reader
    from stepwell.jobs import _evaluation
    from stepwell.jobs._source import located

    patience = _TIMEOUT if timeout is None else timeout
    here, stream = Path.cwd(), sys.stderr if as_json else sys.stdout
    results: list[dict[str, Any]] = []
    with plain_messages(own_output=True):
        source = located(path, overrides)
        if follow:
            absent = "" if fs.exists(source.path) else ", which is not there yet"
            click.echo(f"Following {shown(source.path)}{absent}", err=True)
            checkpoints = _evaluation.followed(source, patience)
        else:
            checkpoints = iter([open_reader(source.checkpoint(best=best)).path])
        made = _evaluation.evaluations(
            source, checkpoints, job=job, overrides=overrides, averaged=averaged
        )
        with contextlib.closing(made):
            for result in made:
                results.append(result._asdict())
                kind = "averaged" if result.averaged else "raw"
                line = f"{shown(result.checkpoint, here)} ({kind}): {describe(result.metrics)}"
                if follow or not as_json:
                    click.echo(line, file=stream)
    if not results:
        raise click.ClickException(f"No checkpoint came to {source.path} in {patience:g} seconds.")
    finished = _evaluation.is_finished(source)
    if follow:
        click.echo("The run is finished." if finished else "No new checkpoint came.", err=True)
    if as_json:
        print_json(results[-1] | ({"finished": finished, "evaluations": results} if follow else {}))
