"""A TensorFlow run or model: its graph, and the values of its variables."""

from __future__ import annotations

import os
import types
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from stepwell._arguments import PathLike
from stepwell._messages import did_you_mean, listed
from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.data._records._specs import Spec
from stepwell.errors import GraphError
from stepwell.graph import _files
from stepwell.graph._assets import Assets, Named
from stepwell.graph._features import FeatureModule, specs_of
from stepwell.graph._from_torch import is_torch_diagram
from stepwell.graph._imported import ImportedGraph
from stepwell.graph._inputs import Input, describe, resolve
from stepwell.graph._module import GraphModule, SignatureModule
from stepwell.graph._nodes import Ref
from stepwell.graph._pipeline import Pipeline
from stepwell.graph._signatures import Signature, signatures_of
from stepwell.graph._subgraph import PLACEHOLDERS
from stepwell.graph._tables import Tables
from stepwell.graph._training import recover


def import_run(path: PathLike, *, assets: Named = None) -> Run:
    """Open a TensorFlow graph with its checkpoint, to make torch modules of it.

    Args:
        path: A training or Estimator folder (its newest checkpoint), a checkpoint's prefix or one
            of its files, a SavedModel, or the file of a GraphDef.
        assets: Where the graph's vocabulary files are, if not in the `assets` folder beside it: a
            file or a folder, a list of those, or a dict from each file's name in the graph to its
            path. A path that is stored in the graph is never followed.

    Raises:
        GraphError: There is no graph at `path`, or it is damaged.
        CheckpointError: Its checkpoint is missing or damaged.

    Example:
        >>> run = sw.graph.import_run("old_run")
        >>> model = run.module(["x", "labels"], run.losses)
    """
    graph, prefix = _files.locate(path)
    found = Assets(os.path.dirname(graph), assets)
    if is_torch_diagram(meta := _files.read_meta_graph(graph)):
        raise GraphError(
            f"{graph} shows a torch model, not a TensorFlow graph. If you trust its author, "
            "v1.import_meta_graph(path, trusted=True) loads the model."
        )
    run = run_from(meta, prefix, found)
    if lacking := [name for name in run.missing if name in run._imported.roles.trainable]:
        where = f"{prefix} lacks" if prefix else f"There is no checkpoint beside {graph} to give"
        warnings.warn(
            f"{where} these weights, so they come from their initializers: {listed(lacking, 10)}",
            stacklevel=2,
        )
    return run


def run_from(meta: Any, prefix: str | None, assets: Assets | None = None) -> Run:
    run = Run(meta, None if prefix is None else TensorFlowReader(prefix))
    run._imported.tables.assets = assets or Assets()
    return run


class Run:
    """What `import_run` returns. All modules and optimizers made from it share its variables."""

    resumes = True  # a Session whose `init` returns this goes on from `step`

    def __init__(self, meta: Any, reader: TensorFlowReader | None) -> None:
        self._imported = ImportedGraph(meta, reader)

    @property
    def step(self) -> int | None:
        """The number of steps that the checkpoint had finished, if that is known."""
        return self._imported.step

    @property
    def inputs(self) -> dict[str, Input]:
        """The placeholders by name, each with its `dtype`, `shape` and whether it is `optional`."""
        kinds = PLACEHOLDERS | {"PlaceholderWithDefault"}
        graph, meta = self._imported.graph, self._imported.meta
        found = (describe(graph, Ref(node.name)) for node in graph if node.op in kinds)
        # The names of the saver's and the assets' files are placeholders too.
        files = {Ref.parse(each.tensor_info.name).node for each in meta.asset_file_def}
        files.add(Ref.parse(meta.saver_def.filename_tensor_name).node)
        return {
            each.name: each
            for each in found
            if each.name not in files and not (each.optional and each.dtype == "string")
        }

    @property
    def features(self) -> dict[str, Spec]:
        """The features that the graph parses from Examples, as `TFRecordDataset` takes them.

        Their names can be the inputs of a module. If the graph parses none, this is a GraphError
        that says where its input pipeline was lost.
        """
        return specs_of(self._pipeline())

    @property
    def signatures(self) -> dict[str, Signature]:
        """A SavedModel's signatures by name. Each has its `inputs` and `outputs` by key."""
        return signatures_of(self._imported.meta)

    @property
    def variables(self) -> Mapping[str, Tensor]:
        """The parameters and buffers, by their names in the graph."""
        return types.MappingProxyType(self._imported.variables.tensors)

    @property
    def missing(self) -> list[str]:
        """The variables that the checkpoint lacks, which come from their initializers."""
        known = self._imported.restorer.entries.keys() | self._imported.roles.slots
        return [name for name in self._imported.roles.variables if name not in known]

    @property
    def losses(self) -> list[str]:
        """The tensors that the graph's optimizers minimise."""
        return recover.losses(self._imported)

    def module(self, inputs: str | Iterable[str], outputs: str | Iterable[str]) -> nn.Module:
        """The part of the graph between these tensors, which are named as "node" or "node:1".

        In `train()` mode a call also runs the graph's state updates, such as batch norm's averages.

        Args:
            inputs: What the module takes, in order or by name: tensors, or names from `features`.
            outputs: What it returns: one as a tensor, several as a tuple.

        Raises:
            GraphError: A name is unknown, or the outputs need other inputs or unsupported ops.

        Example:
            >>> run = sw.graph.import_run("old_estimator")
            >>> model = run.module(run.features, run.losses)
            >>> data = sw.data.TFRecordDataset("train.tfrecord", batch_size=8,
            ...                                features=run.features)
            >>> loss = model(**next(iter(data)))
        """
        imported, names = self._imported, _names("inputs", inputs)
        fetched = [(name, resolve(imported.graph, name)) for name in _names("outputs", outputs)]
        if not fetched:
            raise ValueError("outputs must name at least one tensor")
        features = self._features_among(inputs if isinstance(inputs, Mapping) else names, fetched)
        fed = {name: resolve(imported.graph, name) for name in names if name not in features}
        if len(set(fed.values())) + len(features) < len(names):
            raise ValueError(f"inputs must name each tensor once, got {names}")
        if features:
            pipeline = self._pipeline()
            return FeatureModule(pipeline, imported.variables, names, fed, fetched, imported.value)
        try:
            return GraphModule(imported.roles, imported.variables, fed, fetched, imported.value)
        except GraphError as error:
            if "IteratorGetNext" in str(error) and not isinstance(imported.pipeline, str):
                advice = (
                    "Give run.features as the inputs, to feed the graph by its features' names."
                )
                raise GraphError(f"{advice} {error}") from None
            raise

    def signature(self, name: str = "serving_default") -> nn.Module:
        """One of a SavedModel's signatures, as a module that takes keywords and returns a dict.

        A TensorFlow 2 model's starts in `eval()` mode, and `train()` switches to the saved
        function for training.

        Args:
            name: A key of `signatures`.

        Raises:
            GraphError: There is no such signature, or it needs unsupported ops.

        Example:
            >>> model = sw.graph.import_run("saved_model").signature("serving_default")
            >>> y = model(x=torch.randn(4, 6, 6, 2))["y"]
        """
        imported, signatures = self._imported, self.signatures
        if name not in signatures:
            have = f"It has {listed(map(repr, signatures), 20)}."
            none = "It has none: name its tensors with run.module()."
            raise GraphError(f"The model has no signature {name!r}. {have if signatures else none}")
        fed, fetched = (
            {key: resolve(imported.graph, each.name) for key, each in side.items()}
            for side in (signatures[name].inputs, signatures[name].outputs)
        )
        if len(set(fed.values())) < len(fed):
            raise GraphError(
                f"The signature {name!r} has two keys for one input. Use run.module()."
            )
        outputs = list(fetched.items())
        return SignatureModule(imported.roles, imported.variables, fed, outputs, imported.value)

    def optimizer(self, *, name: str | None = None, strict: bool = True, **options: Any) -> Any:
        """The graph's own optimizer, with its settings, slots and step.

        Args:
            name: The name of a train op, to choose among several.
            strict: Whether what cannot be recovered is an error. Otherwise it is left out, with a
                warning.
            **options: Arguments for the optimizer's constructor, in place of what was found.

        Raises:
            GraphError: If training would differ from the graph's. It names the cause.
        """
        return recover.optimizer(self._imported, name=name, strict=strict, **options)

    def optimizers(self, *, strict: bool = True, **options: Any) -> dict[str, Any]:
        """Each of the graph's optimizers, by name. Its `losses` are the tensors it minimises.

        Args:
            strict: As for `optimizer`.
            **options: As for `optimizer`. They apply to all.
        """
        return recover.optimizers(self._imported, strict=strict, **options)

    def __repr__(self) -> str:
        weights = [each for each in self.variables.values() if isinstance(each, nn.Parameter)]
        lines = [
            f"checkpoint: {self._imported.reader.path if self._imported.reader else None}",
            f"step: {self.step}",
            f"inputs: {'; '.join(map(str, self.inputs.values())) or 'no placeholders'}",
            f"parameters: {len(weights)}, with {sum(each.numel() for each in weights):,} values",
            f"buffers: {len(self.variables) - len(weights)}",
        ]
        if self.signatures:
            lines.append(f"signatures: {listed(self.signatures, 10)}")
        if self.missing:
            lines.append(f"missing: {listed(self.missing, 10)}")
        return "\n  ".join(["Run(", *lines]) + "\n)"

    def _pipeline(self) -> Pipeline:
        if isinstance(pipeline := self._imported.pipeline, str):
            raise GraphError(
                f"The graph has no features by name. {pipeline} Give module() no inputs, and its "
                "error lists the tensors to feed."
            )
        return pipeline

    def _features_among(self, names: Iterable[str], fetched: list[tuple[str, Ref]]) -> set[str]:
        """A name means a node that the outputs need, unless it comes with a feature's spec."""
        graph = self._imported.graph
        specs = names if isinstance(names, Mapping) else {}
        needed = graph.ancestors(ref.node for _, ref in fetched)
        names = [
            name
            for name in names
            if isinstance(specs.get(name), Spec)
            or (isinstance(name, str) and Ref.parse(name).node not in needed)
        ]
        if not names or isinstance(pipeline := self._imported.pipeline, str):
            return set()
        keys = {each.feature.key for each in pipeline.parsed}
        for name in (n for n in names if n not in keys and Ref.parse(n).node not in graph.nodes):
            hint = did_you_mean(name, keys, f"Its features are {listed(sorted(keys), 30)}.")
            raise GraphError(f"The graph has no feature or node {name!r}. {hint}")
        return keys.intersection(names)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_imported" not in state:  # the first release kept these on the run itself
            imported = state["_imported"] = ImportedGraph.__new__(ImportedGraph)
            for name in ("meta", "reader", "roles", "restorer", "variables", "step"):
                setattr(imported, name, state.pop(f"_{name}"))
            imported.graph, imported.tables = imported.roles.graph, Tables(imported.roles)
        vars(self).update(state)


def imported_graph(run: Run) -> ImportedGraph:
    """What a run wraps, for the other packages."""
    return run._imported


def _names(what: str, names: str | Iterable[str]) -> list[str]:
    if not isinstance(names, Iterable) or isinstance(names, set | frozenset):
        raise TypeError(f"{what} must be a list of tensors' names, got {names!r}")
    return [names] if isinstance(names, str) else list(names)
