import click

from stepwell.cli._common import json_option, plain_messages, print_json, print_left_out


@click.command(short_help="Copy a checkpoint into another format.")
@click.argument("source")
@click.argument("target")
@click.option(
    "--to",
    type=click.Choice(["stepwell", "tensorflow", "safetensors"], case_sensitive=False),
    help="The format to write. A TARGET that ends in .safetensors or .ckpt implies it.",
)
@click.option("--averaged", is_flag=True, help="Take the moving averages in the weights' place.")
@click.option("--force", is_flag=True, help="Write even if TARGET already holds a checkpoint.")
@json_option
def convert(
    source: str, target: str, to: str | None, averaged: bool, force: bool, as_json: bool
) -> None:
    """Copy a checkpoint's variables into another format: TensorFlow's, stepwell's or safetensors.

    Names and layouts stay as they are, since only a model can tell what layer a tensor is of.
    From a stepwell run, the models' weights and buffers are taken.

    \b
    Examples:
      stepwell convert old_run/model.ckpt-5000 weights.safetensors
      stepwell convert runs/first exported/ --to tensorflow
    """
    from stepwell.checkpoint import _conversion

    with plain_messages(ValueError, TypeError):
        done = _conversion.convert(source, target, to=to, averaged=averaged, replace=force)
    if as_json:
        print_json(done._asdict())
        return
    click.echo(f"Wrote {done.variables} variables from {done.source} to {done.target}")
    print_left_out(done.left_out)
