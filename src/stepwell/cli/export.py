from pathlib import Path

import click

from stepwell.cli._common import (
    PATH,
    RUN,
    averaged_option,
    best_option,
    json_option,
    plain_messages,
    print_json,
    print_left_out,
    shown,
)


@click.command()
@click.argument("path", metavar="RUN", type=RUN)
@click.argument("target")
@best_option
@averaged_option
@click.option(
    "--full-precision",
    is_flag=True,
    help="Write half-precision weights as float32, with the bits that master_bits kept.",
)
@click.option("--force", is_flag=True, help="Replace TARGET if it exists.")
@click.option("--job", type=PATH, metavar="JOB", help="Build the model by this job, not the run's.")
@json_option
def export(
    path: Path,
    target: str,
    best: bool,
    averaged: bool | None,
    full_precision: bool,
    force: bool,
    job: Path | None,
    as_json: bool,
) -> None:
    """Write a run's weights as plain safetensors, for load_state_dict.

    RUN is a run's folder, one checkpoint, or a job that stands for its run. TARGET is a
    .safetensors file, or a folder to put model.safetensors in. If the job's model has
    save_pretrained, a folder is written by that, for from_pretrained.

    \b
    Example:
      stepwell export runs/job model.safetensors --best
    """
    from stepwell.checkpoint._finding import absolute
    from stepwell.jobs import _export
    from stepwell.jobs._source import located

    with plain_messages(ValueError, own_output=True):
        target = absolute("TARGET", target)
        done = _export.export(
            located(path),
            target,
            best=best,
            averaged=averaged,
            in_full=full_precision,
            replace=force,
            job=job,
        )
    print_left_out(done.left_out)
    if as_json:
        print_json(done._asdict())
        return
    kind = "averaged" if done.averaged else "raw"
    click.echo(f"Wrote the {kind} weights of {shown(done.checkpoint)} to {shown(done.target)}")
