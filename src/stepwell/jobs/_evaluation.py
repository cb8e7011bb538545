"""Evaluates a run's checkpoints from outside it. Nothing is written, and no lock is taken."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from stepwell import _filesystem as fs
from stepwell._rng import state as rng
from stepwell.checkpoint import _modules, checkpoints_iterator
from stepwell.errors import CheckpointError, SettingsError
from stepwell.jobs import _record
from stepwell.jobs._job import Job, opened
from stepwell.jobs._logging import log_line
from stepwell.jobs._run import RESULT, Run
from stepwell.jobs._source import Source
from stepwell.jobs._weights import Weights, read_weights
from stepwell.porting._warm_start import init_from_checkpoint

_LOOK_SECONDS = 0.25


class Evaluated(NamedTuple):
    step: int | None
    metrics: dict[str, float]
    checkpoint: str
    averaged: bool


def evaluations(
    source: Source,
    checkpoints: Iterator[str],
    *,
    job: Path | None,
    overrides: Sequence[str],
    averaged: bool | None,
) -> Generator[Evaluated]:
    """The job is built only at the first checkpoint, as a run that is followed may not have begun.

    Close the iterator: while it is open, the working folder is the job's.
    """
    if (first := next(checkpoints, None)) is None:
        return
    with job_of(source, job, overrides) as checked:
        if checked.evaluation is None:
            raise SettingsError(
                f"{checked.path}: the job had no [evaluation]. Add one, and give the file as --job."
            )
        preferred, run = bool(checked.evaluation.settings.averaged), None
        for path in itertools.chain([first], checkpoints):
            # Read first: a live run may prune it while the model and the data are being built.
            with fs.waiting_out():
                weights = read_weights(path, averaged=averaged, prefer_averaged=preferred)
            run = run or Run(checked)
            yield Evaluated(weights.step, _metrics(run, weights), weights.path, weights.averaged)


def followed(source: Source, timeout: float) -> Iterator[str]:
    """Each new checkpoint, until the run is finished or `timeout` seconds bring none."""
    deadline, was_finished = time.monotonic() + timeout, False

    def give_up() -> bool:
        # One more look after the result has appeared, as the last checkpoint is just before it.
        nonlocal was_finished
        with fs.waiting_out():
            seen, was_finished = was_finished, is_finished(source)
        return seen if was_finished else time.monotonic() >= deadline

    for path in checkpoints_iterator(source.path, timeout=_LOOK_SECONDS, timeout_fn=give_up):
        yield path
        deadline = time.monotonic() + timeout


def is_finished(source: Source) -> bool:
    return fs.is_file(fs.at(source.path) / RESULT)


def _metrics(run: Run, weights: Weights) -> dict[str, float]:
    if weights.values is None:
        log_line(str(init_from_checkpoint(weights.path, run.model, averaged=weights.averaged)))
    else:
        _modules.load_module(run.model, weights.values)
    run.instances.load_state_dict(weights.buffers or {})
    if weights.generators is not None:
        rng.restore(weights.generators)
    run.model.eval()
    with torch.no_grad():
        return run.evaluate()


@contextlib.contextmanager
def job_of(source: Source, given: Path | None, overrides: Sequence[str]) -> Iterator[Job]:
    if given is not None:
        with opened(given, overrides) as job:
            _compare(job, source, ("model", "loss", "precision"), "The file's are used.")
            yield job
        return
    if (saved := _record.read(source.folder)) is None:
        raise CheckpointError(
            f"{source.path} is not of a job's run: {source.folder} has no {_record.NAME}. Name the "
            "job that builds its model, with --job."
        )
    if source.job is not None:
        with opened(source.job, overrides) as job:
            _compare(job, source, ("evaluation",), "The run's are used; --job takes the file's.")
    if (file := source.job or saved.job) is not None and not file.exists():
        raise SettingsError(f"{file}: the run's job is no longer there. Name it with --job.")
    with opened(file, overrides, saved.settings) as job:
        yield job


def _compare(job: Job, source: Source, sections: Sequence[str], outcome: str) -> None:
    """Say where the file's settings are not those that the run had, unless --set made them so."""
    with contextlib.suppress(SettingsError):  # --job is also the way past a damaged record
        if (saved := _record.read(source.folder)) is None:
            return
        now = _record.resolved(job.settings)
        overridden = {
            k.partition(".")[0] for k, by in job.problems.origins.items() if by == "--set"
        }
        differing = [s for s in sections if s not in overridden and now[s] != saved.settings.get(s)]
        if differing:
            log_line(
                f"The run had other {', '.join(differing)} settings than {job.path}. {outcome}"
            )
