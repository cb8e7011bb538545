"""The [optimizer] of a job that keeps the one which its TensorFlow graph has."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from stepwell.errors import GraphError
from stepwell.graph._training._optimizers import CLASSES
from stepwell.jobs import _graph, _optimizer, _schema, _values
from stepwell.jobs._problems import Problems, plain
from stepwell.jobs._schedule import Rate
from stepwell.optim._interface import Counts, state_of


@dataclasses.dataclass
class GraphOptimizerConfig(_optimizer.OptimizerConfig):
    graph: _graph.GraphConfig
    name: str  # in the graph
    keeps_rate: bool
    is_shared: bool = False  # whether the loss has other optimizers too
    others: list[GraphOptimizerConfig] = dataclasses.field(default_factory=list)

    def parts(self) -> dict[str, _optimizer.OptimizerConfig]:
        return {each.name: each for each in (self, *self.others)}

    def build(
        self, model: Module, rate_for: Callable[[float], Rate], problems: Problems, step: int
    ) -> tuple[Optimizer, _optimizer.ApplyJobSettings] | None:
        before = len(problems)
        self._groups(model, problems)  # which freezes what is to be frozen
        masks = self._masks(model, problems)
        if len(problems) > before:
            return None
        options = _optimizer.arguments_of(self.settings.rest)
        if not self.keeps_rate:
            options["lr"] = rate_for(self.lr)
        with _graph.told():
            optimizer = self.graph.run.optimizer(name=self.name, **options)
        state, own = state_of(optimizer), {p for g in optimizer.param_groups for p in g["params"]}
        masks = {param: mask for param, mask in masks.items() if param in own or not self.is_shared}
        if self.graph.settings.restart:
            optimizer.reset_state()
            state.extras, state.counts = {}, Counts()
        _optimizer.move_schedule(optimizer, state.counts.steps if self.keeps_rate else step)
        rates = [state.rates.default] * len(optimizer.param_groups)
        return optimizer, self._settings_hook(model, optimizer, rates, masks, problems)


def is_wanted(settings: Any) -> bool:
    return _values.is_valid(settings) and plain(settings.name) == "graph"


def configure(
    settings: _schema.Optimizer, graph: _graph.GraphConfig, schedule: Any, problems: Problems
) -> GraphOptimizerConfig | None:
    """The job's keys go to each of the optimizers that share the loss."""
    settings.name, configs = "graph", []
    with problems.catching("optimizer"):
        for found in graph.optimizers():
            if (config := _configure_one(found, settings, graph, schedule, problems)) is None:
                return None
            configs.append(config)
    if not configs:
        return None
    for config in configs:
        config.is_shared = len(configs) > 1
    return dataclasses.replace(configs[0], others=configs[1:])


def _configure_one(
    found: dict[str, Any],
    settings: _schema.Optimizer,
    graph: _graph.GraphConfig,
    schedule: Any,
    problems: Problems,
) -> GraphOptimizerConfig | None:
    before = len(problems)
    kind = CLASSES.get(found["kind"])
    parameters = (kind and _values.parameters_of(kind, skip=1)) or {}
    parameters.pop("**", None)
    parameters |= _optimizer.OPTIONS | {"strict": _values.Parameter(bool)}
    parameters["lr"] = _values.Parameter(float)
    parameters = {name: _values.Parameter(each.hint) for name, each in parameters.items()}
    settings.rest = _values.bound(
        parameters, settings.rest, "optimizer", problems, others=_optimizer.OWN_KEYS
    )
    for at, group in enumerate(settings.groups):
        if group.rest or not group.frozen:
            cause = (
                "the graph's optimizer takes only frozen groups. For others, give optimizer.name."
            )
            problems.add(f"optimizer.groups.{at}", cause)
    masks = _optimizer.mask_functions(settings, problems, is_ours=True)
    if len(problems) > before:
        return None
    trial = None
    with problems.catching("optimizer"), _graph.told(quietly=True):
        try:
            options = _optimizer.arguments_of(settings.rest)
            trial = graph.run.optimizer(name=found["name"], **options)
        except GraphError as error:
            advice = "In a job, those are keys of [optimizer], where name can also choose another."
            raise GraphError(f"{error}\n  {advice}") from None
    if trial is None:
        return None
    if graph.settings.restart:
        _optimizer.move_schedule(trial, 0)
    keeps_rate = "lr" not in settings.rest and schedule == _schema.Schedule()
    lr = float(trial.param_groups[0]["lr"])
    averages = state_of(trial).options.ema_decay is not None
    return GraphOptimizerConfig(
        settings, kind, lr, masks, averages, graph, found["name"], keeps_rate
    )
