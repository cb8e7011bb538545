from pathlib import Path
from typing import Any

import click

from stepwell.cli._common import RUN, json_option, plain_messages, print_json, set_option, shown
from stepwell.cli._plotting import output_option, require_matplotlib


@click.command()
@click.argument("paths", metavar="RUN... | JOB", nargs=-1, required=True, type=RUN)
@output_option("curves.png or schedule.png")
@click.option(
    "--tag",
    "tags",
    multiple=True,
    metavar="PATTERN",
    help="Draw only the tags that this regular expression is found in. May be repeated.",
)
@set_option
@json_option
def plot(
    paths: list[Path], output: Path | None, tags: list[str], overrides: list[str], as_json: bool
) -> None:
    """Draw runs' curves, or a job's learning rates before it runs.

    RUN is an event file, or a folder with any in or below it. TensorFlow's will do too.

    \b
    Examples:
      stepwell plot runs/first runs/second --tag loss -o losses.pdf
      stepwell plot job.toml --set schedule.warmup_steps=500
    """
    require_matplotlib()
    from stepwell.jobs._source import is_job
    from stepwell.summary._reading import event_files

    with plain_messages(ValueError, own_output=True):
        jobs = [
            each for each in paths if is_job(each) and not (each.is_dir() and event_files(each))
        ]
        if jobs and (len(paths) > 1 or tags):
            raise click.UsageError(
                f"{shown(jobs[0])} is a job, whose schedule is drawn alone and without --tag. For "
                "its curves, give its run's folder."
            )
        if overrides and not jobs:
            raise click.UsageError("--set goes with a job file, not with a run.")
        output = output or Path("schedule.png" if jobs else "curves.png").absolute()
        drawn = _schedule(jobs[0], overrides, output) if jobs else _curves(paths, tags, output)
    if as_json:
        print_json({"plot": str(output), **drawn})
    else:
        click.echo(f"Wrote {shown(output)}")


def _curves(paths: list[Path], tags: list[str], output: Path) -> dict[str, Any]:
    from stepwell.jobs._curves import curves_of, runs_of
    from stepwell.jobs._plots import draw_curves

    curves = curves_of(paths, tags)
    draw_curves(curves, output)
    return {"runs": runs_of(curves), "tags": list(curves)}


def _schedule(path: Path, overrides: list[str], output: Path) -> dict[str, Any]:
    from stepwell.jobs._groups import group_names, group_rates
    from stepwell.jobs._job import opened
    from stepwell.jobs._plots import draw_schedule
    from stepwell.jobs._run import Run

    with opened(path, overrides) as job:
        run = Run(job)
        if run.steps is None:
            raise click.ClickException(
                f"{job.path}: the run's length is not known. Say how far to draw: --set steps=N"
            )
        names, (steps, rates) = group_names(run), group_rates(run)
    title = f"{shown(job.path)}: {job.settings.schedule.name}"
    draw_schedule(title, steps, list(zip(names, rates, strict=True)), output)
    return {"steps": run.steps, "groups": names}
