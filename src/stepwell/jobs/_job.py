"""Reads a job, and checks all that can be checked without calling the user's functions."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from stepwell import _filesystem as fs
from stepwell._arguments import integer, number
from stepwell.errors import SettingsError
from stepwell.hook import Hook
from stepwell.jobs import (
    _code,
    _data,
    _graph,
    _graph_optimizer,
    _hooks,
    _layers,
    _measures,
    _optimizer,
    _schedule,
    _scoring,
    _workers,
)
from stepwell.jobs._logging import log_line
from stepwell.jobs._problems import Problems, below
from stepwell.jobs._schema import Call, Evaluation, GraphSettings, Settings
from stepwell.jobs._values import is_valid, typed

DIGITS = Path(__file__).parent / "digits" / "job.toml"
_NAMES = ("job.toml", "job.yaml", "job.yml", "job.json")
_LEAST = {"steps": 0, "epochs": 0, "accumulate": 1, "seed": 0, "threads": 1, "retries": 0}


@dataclasses.dataclass
class EvaluationConfig:
    settings: Evaluation
    data: _data.DataConfig | None
    metrics: list[_scoring.Measure]
    function: Callable[..., Any] | None


@dataclasses.dataclass
class Job:
    path: Path  # absolute
    settings: Settings
    problems: Problems
    device: torch.device
    model: Callable[[], Any]
    loss: _scoring.Measure
    data: _data.DataConfig
    optimizer: _optimizer.OptimizerConfig
    schedule: _schedule.ScheduleConfig
    evaluation: EvaluationConfig | None
    hooks: list[Callable[[], Hook]]
    checkpointer: Callable[[], Hook]
    summaries: Callable[[], Hook]
    cluster: _workers.ClusterConfig
    graph: _graph.GraphConfig | None = None  # where the model is a TensorFlow run

    @property
    def directory(self) -> fs.Location | None:
        """Where the run goes unless the command says. The built-in job is not saved unasked."""
        if self.settings.dir is None and self.path == DIGITS:
            return None
        if fs.is_url(self.settings.dir):
            return self.settings.dir
        return self.path.parent / (self.settings.dir or Path("runs", self.path.stem))


@contextlib.contextmanager
def opened(
    path: str | os.PathLike[str] | None,
    overrides: Iterable[str] = (),
    recorded: _layers.Table | None = None,
) -> Iterator[Job]:
    """The checked job, from a file, a folder with one, or for None the built-in one.

    Inside the block the working folder is the job's: make other paths absolute beforehand.
    A run's `recorded` settings take the place of what the file says now.
    """
    file = DIGITS if path is None else _job_file(Path(path).expanduser())
    problems = Problems(str(file))
    table = _layers.combined(file, overrides, problems, recorded)
    evaluation = table.get("evaluation")
    if isinstance(evaluation, dict) and all(
        isinstance(each.get("data"), dict) for each in (table, evaluation)
    ):
        evaluation["data"] = _data.for_evaluation(table["data"], evaluation["data"])
    file = file.absolute()
    kind = (
        GraphSettings
        if isinstance(model := table.get("model"), dict) and "graph" in model
        else Settings
    )
    with _code.working_in(file.parent):
        yield _checked(file, typed(table, kind, "", problems), problems)


def _job_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    if len(found := [path / name for name in _NAMES if (path / name).is_file()]) != 1:
        raise SettingsError(f"{path}: this folder must hold exactly one of {', '.join(_NAMES)}")
    return found[0]


def _checked(path: Path, settings: Settings, problems: Problems) -> Job:
    """A section that holds a mistyped value is not looked into any further."""

    def part(section: Any, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if section is None or not is_valid(section):
            return None
        return make(section, *args, problems=problems, **kwargs)

    _check_numbers(settings, "", _LEAST, problems)
    hooks = settings.hooks if isinstance(settings.hooks, list) else []
    if settings.steps is None and settings.epochs is None and not hooks:
        problems.add("steps", "give steps or epochs, or else a hook that stops the run")
    graph: Any = None
    device = part(settings.device, _device)
    if isinstance(settings, GraphSettings):
        graph = part(settings.model, _graph.configure, settings)
        model = graph and graph.module
    else:
        model = part(settings.model, _code.with_arguments, "model")

    def optimizer() -> Any:
        if isinstance(settings, GraphSettings) and _graph_optimizer.is_wanted(settings.optimizer):
            return graph and part(
                settings.optimizer, _graph_optimizer.configure, graph, settings.schedule
            )
        return part(settings.optimizer, _optimizer.configure)

    job = Job(
        path,
        settings,
        problems,
        device=device,
        model=model,
        loss=part(settings.loss, _scoring.measure, _measures.LOSSES, "loss") or _graph.LOSS,
        data=part(settings.data, _data.configure, "data", training=True),
        optimizer=optimizer(),
        schedule=part(settings.schedule, _schedule.configure, "schedule"),
        evaluation=part(settings.evaluation, _evaluation, settings.loss),
        hooks=[
            part(hook, _hooks.listed, settings.evaluation, f"hooks.{at}")
            for at, hook in enumerate(hooks)
        ],
        checkpointer=part(settings.checkpoints, _hooks.checkpointer, settings.evaluation),
        summaries=part(settings.summaries, _hooks.summaries),
        cluster=part(settings.cluster, _workers.configure),
        graph=graph,
    )
    if graph is not None:
        _check_graph(job, graph)
    if job.evaluation is not None and job.optimizer is not None:
        averages = job.optimizer.averages
        if job.evaluation.settings.averaged is None:
            job.evaluation.settings.averaged = averages
        elif job.evaluation.settings.averaged and not averages:
            problems.add("evaluation.averaged", "this needs optimizer.ema_decay, such as 0.999")
    if job.optimizer is not None and job.schedule is not None:
        _check_rates(job)
    if job.cluster and job.cluster.settings.overlap and job.loss and job.loss.takes_model:
        problems.add("cluster.overlap", "this needs a loss of (output, target), not of the model")
    problems.raise_any()
    return job


def _evaluation(settings: Evaluation, loss: Call, problems: Problems) -> EvaluationConfig:
    least = dict.fromkeys(("every_steps", "every_epochs", "batches"), 1)
    _check_numbers(settings, "evaluation", least, problems)
    with problems.catching("evaluation.every_seconds"):
        number("every_seconds", settings.every_seconds or 0, at_least=0)
    data = function = None
    if settings.data is not None:
        data = _data.configure(settings.data, "evaluation.data", problems, training=False)
    elif settings.function is None or settings.metrics:
        problems.add("evaluation.data", "this is required, but missing")
    if settings.function is not None:
        takes = ("model", "batches") if data else ("model",)
        function = _code.with_arguments(
            settings.function, "evaluation.function", problems, takes=takes
        )
        if settings.batches is not None and not settings.metrics:
            problems.add("evaluation.batches", "this limits metrics, and there is only a function")
    metrics: dict[str, _scoring.Measure] = {}
    for at, call in enumerate(settings.metrics):
        key = f"evaluation.metrics.{at}"
        if metric := _scoring.measure(call, _measures.METRICS, key, problems):
            if metric.name in (*metrics, "loss"):
                problems.add(key, f"another result is called {metric.name!r}: rename the function")
            metrics[metric.name] = _scoring.in_step_with(loss, metric)
    return EvaluationConfig(settings, data, list(metrics.values()), function)


def _check_graph(job: Job, graph: _graph.GraphConfig) -> None:
    settings, evaluation = job.settings, job.evaluation
    for data in filter(None, [job.data, evaluation.data if evaluation else None]):
        data.keeps_names = graph.takes_names
        if graph.features and data.features is None and not data.transform:
            data.features = graph.specs_for(data.settings.target)
    names = [each.name for each in evaluation.metrics if not each.takes_model] if evaluation else []
    if names and graph.settings.output is None:
        job.problems.add("model.output", f"this is required for {names[0]}, but missing")
    if settings.warm_start is not None:
        job.problems.add("warm_start", "the weights come from model.graph already")
    if isinstance(settings.steps, int) and 0 < settings.steps <= graph.first_step:
        job.problems.add(
            "steps",
            f"the graph's run is at step {graph.first_step} already, and steps counts those too. "
            "Give more, or set model.restart = true to begin at 0.",
        )


def _check_rates(job: Job) -> None:
    """A schedule with rates of its own takes none from the optimizer."""
    settings, cause = job.settings.optimizer, "this has no effect, as the schedule gives the rates"
    if job.schedule.takes_lr:
        return
    for at, group in enumerate(settings.groups):
        if "lr" in group.rest:
            job.problems.add(f"optimizer.groups.{at}.lr", cause)
    if "lr" in settings.rest and not job.problems.written_as:  # a base file may well have one
        log_line(f"optimizer.lr: {cause}")


def _check_numbers(section: object, key: str, least: dict[str, int], problems: Problems) -> None:
    for name, limit in least.items():
        if isinstance(value := getattr(section, name), int):
            with problems.catching(below(key, name)):
                integer(name, value, at_least=limit)


def _device(name: str, problems: Problems) -> torch.device | None:
    name = name.lower().replace("gpu", "cuda")
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        # A tensor there would cost each worker a context on the first GPU, before it has its own.
        if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
            torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        problems.add("device", f"{name!r} cannot be used ({reason}). Try 'auto' or 'cpu'.")
        return None
    return device
