"""A job whose [model] is a TensorFlow run: its module, and how batches feed it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from stepwell import graph
from stepwell.data._records._specs import Spec
from stepwell.errors import GraphError, SettingsError
from stepwell.graph._inputs import describe, prepared, resolve
from stepwell.graph._nodes import Ref
from stepwell.graph._run import imported_graph
from stepwell.graph._subgraph import Subgraph
from stepwell.graph._training import recover
from stepwell.graph._training._optimizers import Recovered
from stepwell.jobs import _schema
from stepwell.jobs._logging import log_line
from stepwell.jobs._problems import Problems, hint
from stepwell.jobs._scoring import Batch, Measure
from stepwell.jobs._values import is_valid, typed


@dataclasses.dataclass
class GraphConfig:
    settings: _schema.Graph
    run: graph.Run
    sources: dict[str, str | int]  # each input, with the feature or the part of a batch for it
    target: str | None
    features: dict[str, Spec]  # those that the graph parses, if they are its inputs

    @property
    def outputs(self) -> list[str]:
        return [*(self.settings.loss or ()), *filter(None, [self.settings.output])]

    @property
    def first_step(self) -> int:
        return 0 if self.settings.restart else self.run.step or 0

    @property
    def takes_names(self) -> bool:
        return any(isinstance(source, str) for source in self.sources.values())

    def specs_for(self, target: str | None) -> dict[str, Spec | None]:
        """What to read from records: each source as the graph parsed it, or as they suggest."""
        specs = {str(source): self.features.get(name) for name, source in self.sources.items()}
        return specs if target is None else {target: None} | specs

    def module(self) -> Module:
        inputs = {
            name: self.features.get(name) for name in [*self.sources, *self.settings.constants]
        }
        with told():
            return self.run.module(inputs, self.outputs).train()

    def optimizers(self) -> list[dict[str, Any]]:
        """The facts of the graph's optimizer that the job means, or of all that share its loss."""
        found = {each["name"]: each for each in recover.describe(imported_graph(self.run))}
        if not found:
            raise ValueError("the graph has no optimizer: give model.loss and optimizer.name")
        if (name := self.settings.optimizer) is not None:
            if name not in found:
                raise ValueError(f"the graph has no optimizer {name!r}. {hint(name, found)}")
            return [found[name]]
        wanted = set(map(Ref.parse, self.settings.loss or ()))
        fitting = [each for each in found.values() if set(map(Ref.parse, each["losses"])) == wanted]
        candidates = fitting or [*found.values()]
        trained = [name for each in candidates for name in each["variables"]]
        if len({each["loss"] for each in candidates}) > 1 or len(set(trained)) < len(trained):
            listed = ", ".join(f"{each['name']!r} (loss {each['loss']})" for each in candidates)
            raise ValueError(
                f"the graph has several optimizers. Name one in model.optimizer: {listed}"
            )
        return candidates

    def count_steps_of(self, optimizer: Optimizer) -> None:
        """A model may read the global step, which only the graph's own optimizer advances."""
        counters = [
            each
            for name, each in self.run.variables.items()
            if name in imported_graph(self.run).roles.steps
        ]

        def advance(*_: object) -> None:
            for counter in counters:
                counter.detach().add_(1)

        for counter in counters if self.settings.restart else ():
            counter.detach().zero_()
        if not isinstance(optimizer, Recovered):
            optimizer.register_step_post_hook(advance)

    def feed(self, values: Any, *, training: bool) -> list[Any]:
        constants = self.settings.constants
        constants = constants if training else constants | self.settings.evaluation_constants
        return [*(_part(values, *each) for each in self.sources.items()), *constants.values()]


class GraphBatch(Batch):
    def __init__(self, config: GraphConfig, model: Module, values: Any) -> None:
        super().__init__(model, values)
        self._config = config

    @functools.cached_property
    def fetched(self) -> list[Any]:
        config, feed = self._config, self._config.feed(self.values, training=self.model.training)
        try:
            results = self.model(*feed)
        except (TypeError, ValueError) as error:  # a value that does not fit its input
            raise SettingsError(f"model.inputs: {error}") from None
        return list(results) if len(config.outputs) > 1 else [results]

    @property
    def loss(self) -> Any:
        """TensorFlow's gradients are those of the sum of all elements."""
        return sum(each.sum() for each in self.fetched[: len(self._config.settings.loss or ())])

    @functools.cached_property
    def output_and_target(self) -> tuple[Any, Any]:
        source: str | int | None = self._config.target if isinstance(self.values, Mapping) else -1
        if source is None:
            names = ", ".join(map(str, self.values))
            raise SettingsError(
                f"data.target: a batch is a dict, so name its target among: {names}"
            )
        return self.fetched[-1], _part(self.values, "the target", source)


class GraphLoss(Measure):
    def __call__(self, batch: Batch) -> Any:
        assert isinstance(batch, GraphBatch)
        return batch.loss


LOSS = GraphLoss("loss", lambda: None, takes_model=False)


def configure(
    settings: _schema.Graph, whole: _schema.Settings, problems: Problems
) -> GraphConfig | None:
    before, run = len(problems), None
    with problems.catching("model.graph"), torch.random.fork_rng([]), told():
        torch.manual_seed(whole.seed % 2**64 if is_valid(whole.seed) else 0)  # for initializers
        run = graph.import_run(settings.graph, assets=settings.assets)
    if run is None:
        return None
    features = _features(settings, run, problems)
    sources: dict[str, str | int]
    if isinstance(settings.inputs, dict):
        sources = settings.inputs
    else:
        names = list(features) if settings.inputs is None else settings.inputs
        sources = {name: name if features else at for at, name in enumerate(names)}
        if len(sources) < len(names):
            problems.add("model.inputs", "this names an input twice")
    for name in sources if not features else ():
        with problems.catching("model.inputs"):
            resolve(imported_graph(run).graph, name)
    _check_constants(settings, run, sources, problems)
    target = whole.data.target if is_valid(whole.data) else None
    made = GraphConfig(settings, run, sources, target, features)
    _check_outputs(made, whole.loss is None, problems)
    if len(problems) == before:
        _check_complete(made, problems)
    return made if len(problems) == before else None


def _features(settings: _schema.Graph, run: graph.Run, problems: Problems) -> dict[str, Spec]:
    """The graph's features that the job feeds by name: all, unless it lists its inputs."""
    try:
        features = run.features
    except GraphError:
        if settings.inputs is None:
            have = f" Its placeholders: {'; '.join(map(str, run.inputs.values()))}" * bool(
                run.inputs
            )
            why = imported_graph(run).pipeline
            problems.add(
                "model.inputs", f"this is required, as the graph has no features. {why}{have}"
            )
        return {}
    if (
        settings.inputs is not None
        and set(settings.inputs) <= imported_graph(run).graph.nodes.keys()
    ):
        return {}
    return {
        n: spec for n, spec in features.items() if settings.inputs is None or n in settings.inputs
    }


@contextlib.contextmanager
def told(*, quietly: bool = False) -> Iterator[None]:
    """What the import warns of is a remark on the job, and not on a line of our code."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    for warning in () if quietly else caught:
        log_line(str(warning.message))


def _check_outputs(made: GraphConfig, takes_graphs_loss: bool, problems: Problems) -> None:
    settings = made.settings
    if not takes_graphs_loss and settings.loss:
        problems.add("loss", "this and model.loss set the same thing. Keep one of them.")
    elif not takes_graphs_loss and settings.output is None:
        problems.add("model.output", "this is required with a loss of your own, but missing")
    elif takes_graphs_loss and not settings.loss:
        with problems.catching("model.loss"):
            settings.loss = made.optimizers()[0]["losses"]
            if not settings.loss:
                raise ValueError("the graph does not tell what it minimises: name that tensor")
    for name in made.outputs:
        with problems.catching("model.output" if name == settings.output else "model.loss"):
            resolve(imported_graph(made.run).graph, name)


def _check_constants(
    settings: _schema.Graph, run: graph.Run, sources: Mapping[str, object], problems: Problems
) -> None:
    """Each takes the type of its input, so that "0.5" and "false" mean what they say."""
    for table in ("constants", "evaluation_constants"):
        values = getattr(settings, table)
        for name, value in values.items():
            with problems.catching(key := f"model.{table}.{name}"):
                wanted = describe(
                    imported_graph(run).graph, resolve(imported_graph(run).graph, name)
                )
                if name in sources:
                    raise ValueError("this is in model.inputs too")
                if name not in settings.constants:
                    raise ValueError("give its value for training too, in model.constants")
                if isinstance(wanted.dtype, torch.dtype) and not isinstance(value, list):
                    kind = type(torch.zeros((), dtype=wanted.dtype).item())
                    value = values[name] = typed(value, kind, key, problems)
                if is_valid(value):
                    prepared(value, wanted, torch.device("cpu"), torch.float32)


def _check_complete(made: GraphConfig, problems: Problems) -> None:
    run, names = made.run, [*made.sources, *made.settings.constants]
    if not made.features:
        imported = imported_graph(run)
        fed, wanted = ([resolve(imported.graph, n) for n in each] for each in (names, made.outputs))
        if missing := Subgraph(imported.roles, wanted, fed).missing():
            needs = "; ".join(str(describe(imported.graph, Ref(name))) for name in missing)
            cause = f"the graph also needs, here or in model.constants: {needs}"
            problems.add("model.inputs", cause)
            return
    with problems.catching("model"), told(quietly=True):
        run.module({name: made.features.get(name) for name in names}, made.outputs)


def _part(values: Any, name: str, source: str | int) -> Any:
    if isinstance(values, Mapping):
        if source in values:
            return values[source]
        if isinstance(source, str):
            cause = f"a batch has no {source!r}. {hint(source, values)}"
        else:
            first = next(iter(values), "feature")
            cause = f'a batch is a dict, so write a table such as {{ "{name}" = "{first}" }}'
    else:
        parts = values if isinstance(values, list | tuple) else [values]
        if isinstance(source, int) and -len(parts) <= source < len(parts):
            return parts[source]
        cause = f"{name} takes part {source!r}, but a batch has parts 0 to {len(parts) - 1}"
    raise SettingsError(f"model.inputs: {cause}")
