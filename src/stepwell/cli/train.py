import contextlib
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stepwell import _urls
from stepwell.cli._common import (
    dir_option,
    job_argument,
    json_option,
    plain_messages,
    print_result,
    set_option,
    shown,
)
from stepwell.cli._sharing import errors_shown_once
from stepwell.cli.evaluate import evaluate

if TYPE_CHECKING:
    from stepwell._filesystem import Location

_RESTARTS = 3


@click.command()
@job_argument
@dir_option
@set_option
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="Train in so many processes on this machine, each with the job's batch size.",
)
@click.option(
    "--restarts",
    type=click.IntRange(min=0),
    metavar="N",
    help=f"How often to resume when a worker is killed or crashes. The default is {_RESTARTS}.",
)
@json_option
def train(
    job: Path | None,
    directory: Path | _urls.Url | None,
    overrides: list[str],
    workers: int | None,
    restarts: int | None,
    as_json: bool,
) -> None:
    """Train the job in a TOML, YAML or JSON file. Run it again to resume.

    Without JOB, this trains a small CNN on handwritten digits, and saves it only with --dir. Under
    torchrun, srun or TF_CONFIG, it takes its part in that cluster.

    \b
    Examples:
      stepwell train
      stepwell train job.toml --dir runs/faster --set optimizer.lr=0.01
      stepwell train job.toml --workers 4
    """
    if restarts is not None and workers is None:
        raise click.UsageError("--restarts goes with --workers.")
    from stepwell.jobs import _workers
    from stepwell.jobs._job import opened
    from stepwell.jobs._logging import muted
    from stepwell.jobs._run import Run

    with errors_shown_once(), plain_messages():
        role = _workers.from_environment()
        if workers is not None and role != _workers.Worker():
            raise click.ClickException(
                "--workers starts processes of its own, but this is one of a cluster already, by "
                "torchrun, srun or TF_CONFIG. Leave it out."
            )
    if workers is not None and (workers > 1 or restarts):
        words = [*(f"--set={each}" for each in overrides), *["--json"] * as_json]
        words += [f"--dir={_urls.as_given(directory)}"] * bool(directory) + [
            "--",
            os.fspath(job or ""),
        ] * bool(job)
        _launch(words, workers, _RESTARTS if restarts is None else restarts)
    elif isinstance(role, _workers.Worker):
        with (
            errors_shown_once(),
            plain_messages(own_output=True),
            contextlib.nullcontext() if role.is_chief else muted(),
            opened(job, overrides) as checked,
        ):
            result = Run(checked, role).train(directory or checked.directory)
        if role.is_chief:
            print_result(result.step, result.metrics, as_json=as_json)
            if job is None and not as_json:
                click.echo(_next_steps(directory), err=True)
    elif role.job == "ps":
        # The job is read here too: a mistake must end a server, which may need its schedule's code.
        with plain_messages(own_output=True), muted(), opened(job, overrides):
            _workers.server_at(role).join()
    else:
        with plain_messages(own_output=True), opened(job, overrides) as checked:
            directory, job = directory or checked.directory, checked.path
        if directory is None:
            raise click.UsageError("An evaluator follows the run's folder: give --dir.")
        options = dict(path=directory, follow=True, job=job, overrides=overrides, as_json=as_json)
        click.get_current_context().invoke(evaluate, **options)


def _next_steps(directory: "Location | None") -> str:
    """How the built-in job ends, since it is the first thing that a new user runs."""
    folder = shlex.quote(shown(str(directory)) if directory else "runs/digits")
    train = f"stepwell train --dir {folder}"
    if directory is None:
        opening = "This run was not saved. To go further:"
        steps = {"Keep a run in a folder": train}
    else:
        opening = f"The run is kept in {folder}. Delete that folder to train afresh. To go further:"
        steps = {"Keep another run": "stepwell train --dir runs/slow --set optimizer.lr=1e-3"}
    steps |= {
        "Resume after Ctrl-C or a kill": train,
        "Plot its loss and accuracy": f"stepwell plot {folder}",
        "Start a job of your own": "stepwell init first",
    }
    return "\n".join(["", opening, *(f"  {aim + ':':32}{line}" for aim, line in steps.items())])


def _launch(words: list[str], workers: int, restarts: int) -> None:
    from stepwell.distributed._launch.launcher import launch

    with plain_messages():
        status = launch(["train", *words], workers, restarts=restarts)
    click.get_current_context().exit(status)
