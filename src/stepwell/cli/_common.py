"""What all commands share: how they report mistakes, warnings and results."""

import contextlib
import json
import math
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from stepwell import _urls
from stepwell._logging import describe
from stepwell._messages import listed
from stepwell.errors import StepwellError


class _Local(click.Path):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if _urls.is_url(value):
            self.fail(f"{_urls.redacted(value)} is a URL, and this must be a local path.")
        return super().convert(self._spelt(value), param, ctx)

    def _spelt(self, value: Any) -> Any:
        return value


class _Absolute(_Local):
    """A job runs in its own folder, so a path is fixed where it was typed."""

    def _spelt(self, value: Any) -> Any:
        return Path(os.path.expanduser(value)).absolute()


class _Run(_Absolute):
    """A run may also be at a URL."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if not _urls.is_url(text := _urls.parse(os.fsdecode(value))):
            return super().convert(text, param, ctx)
        from stepwell import _filesystem as fs

        with plain_messages(ValueError):
            return fs.location("The run", text)


RUN = _Run(path_type=Path)
PATH = _Absolute(path_type=Path)
FOLDER = _Absolute(file_okay=False, path_type=Path)
FILE = _Absolute(dir_okay=False, path_type=Path)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
job_argument = click.argument("job", required=False, type=_Local(path_type=Path))
dir_option = click.option(
    "--dir",
    "directory",
    type=_Run(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The run's folder, or its URL. The default is runs/NAME beside the job file.",
)
best_option = click.option(
    "--best", is_flag=True, help="Take the best checkpoint, by the job's checkpoints.keep_best."
)
averaged_option = click.option(
    "--averaged/--raw",
    default=None,
    help="Take the weights' moving averages, or not. The default is what the job evaluates.",
)
set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a setting, such as optimizer.lr=0.01. May be repeated.",
)


@contextlib.contextmanager
def plain_messages(*also: type[Exception], own_output: bool = False) -> Iterator[None]:
    """Our errors become one message and status 1, and warnings a line without a source location.

    An error that passed through the user's code keeps its traceback. With `own_output`, what that
    code prints goes to standard error, which leaves standard output to the result.
    """
    from stepwell.jobs._problems import from_users_code

    with (
        warnings.catch_warnings(),
        contextlib.redirect_stdout(sys.stderr if own_output else sys.stdout),
    ):
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
        try:
            yield
        except BrokenPipeError:  # as from `| head`; click ends quietly on it
            raise
        except Exception as error:
            if not isinstance(error, (StepwellError, OSError, *also)) or from_users_code(error):
                raise
            lines = [str(error), *getattr(error, "__notes__", ())]
            raise click.ClickException(_urls.redacted("\n".join(lines))) from error


def print_result(step: int | None, metrics: Mapping[str, float], *, as_json: bool) -> None:
    if as_json:
        print_json({"step": step, "metrics": dict(metrics)})
    else:
        click.echo(f"After {step} steps: {describe(metrics)}".removesuffix(": "))


def print_left_out(reasons: Mapping[str, str]) -> None:
    """A line for each reason, as a frozen base has hundreds of tensors with the same."""
    for reason in dict.fromkeys(reasons.values()):
        names = (name for name, own in reasons.items() if own == reason)
        click.echo(f"Left out {listed(names, 3)}: {reason}.", err=True)


def shown(path: str | Path, here: Path | None = None) -> str:
    """Relative, if it is in the folder where the command was typed."""
    if _urls.is_url(path):
        return str(path)
    path, here = Path(path), here or Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def aligned(rows: list[list[str]]) -> Iterator[str]:
    # Names come from the file, and must not reach the terminal as control codes.
    rows = [[c if c.isprintable() else repr(c) for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def print_json(result: object) -> None:
    """JSON has no NaN or infinity, so they are null."""
    click.echo(json.dumps(_finite(result), allow_nan=False))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
