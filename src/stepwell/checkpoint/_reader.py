"""What the public functions need of a checkpoint format, and stepwell's own answer to it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from stepwell._arguments import flag
from stepwell.checkpoint import _finding, _omitted, _plain, _pretrained, _tensors, _tree
from stepwell.checkpoint._averages import averaged_entries
from stepwell.checkpoint._checkpoint_reader import CheckpointReader
from stepwell.checkpoint._finding import PathLike
from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.errors import CheckpointError


class Reader(Protocol):
    path: str
    metrics: Mapping[str, float]
    # Every value by name, with its shape. A value that is not a tensor has None.
    shapes: Mapping[str, list[int] | None]
    dtypes: Mapping[str, str]  # of the tensors

    @property
    def step(self) -> int | None:
        """The number of steps that were finished when it was saved, if that is known."""

    def read(self, name: str) -> Any:
        """A new, verified copy of one of the values in `shapes`."""


def open_reader(path: PathLike, *, averaged: bool = False) -> Reader:
    """The one place that tells formats apart."""
    averaged = flag("averaged", averaged)
    path = _finding.absolute("The checkpoint", path)
    if _plain.is_plain(path):
        if averaged:
            raise CheckpointError(f"{path} holds no averaged weights, as it is a plain file.")
        return _plain.PlainReader(path)
    if file := _pretrained.weights_file(path):
        if averaged:
            raise CheckpointError(f"{path} holds no averaged weights, as save_pretrained wrote it.")
        return _pretrained.PretrainedReader(file)
    if file := _pretrained.weights_file(path, _pretrained.PICKLED):
        raise CheckpointError(f"{file} is of pickles, which only stepwell.checkpoint.adopt reads.")
    found = _finding.find(path)
    if isinstance(found, CheckpointReader):
        return _OwnReader(found, averaged)
    return TensorFlowReader(found.path, averaged=True) if averaged else found


def omitted_in(reader: Reader) -> Mapping[str, _omitted.Omitted]:
    """The frozen tensors that the checkpoint has only a checksum of."""
    return reader.omitted if isinstance(reader, _OwnReader) else {}


class _OwnReader:
    """The models' state. With several, names are as if the models were in a ModuleDict."""

    def __init__(self, folder: CheckpointReader, averaged: bool) -> None:
        self._folder = folder
        self.path = str(folder.path)
        self.step: int | None = folder.manifest.step
        self.metrics: Mapping[str, float] = folder.manifest.metrics
        with folder.explained():
            state = _tree.children(folder.tree())
            models = {k: _tree.children(v) for k, v in _tree.children(state.get("models")).items()}
            if averaged:
                self._put_averages(state, models)
            self._nodes = {
                (f"{model}.{key}" if len(models) > 1 else key): node
                for model, nodes in models.items()
                for key, node in nodes.items()
            }
            self.omitted = {
                name: _omitted.Omitted.from_json(node["omitted"])
                for name, node in self._nodes.items()
                if isinstance(node, dict) and "omitted" in node
            }
            self.shapes: Mapping[str, list[int] | None] = {
                name: _tensors.shape_of(node) for name, node in self._nodes.items()
            }
            self.dtypes: Mapping[str, str] = {
                name: _tensors.dtype_of(node)
                for name, node in self._nodes.items()
                if self.shapes[name] is not None
            }

    def read(self, name: str) -> Any:
        return self._folder.decode(self._nodes[name])

    def unread(self, name: str) -> Any:
        """As `read`, but a dense tensor is left for `_shards.placed` to read a part of."""
        return self._folder.decode(self._nodes[name], leave=lambda _: True)

    def _put_averages(self, state: dict[Any, Any], models: dict[Any, dict[Any, Any]]) -> None:
        owners = self._folder.decode(_tree.children(state.get("session")).get("parameter_names"))
        averages = {}  # by the weight's node, which tied weights share
        for name, optimizer in _tree.children(state.get("optimizers")).items():
            own_part = _tree.children(_tree.children(optimizer).get("stepwell"))
            weights, buffers = (
                _tree.children(own_part.get(key)) for key in ("averages", "buffer_averages")
            )
            if weights:
                for model, key, node in averaged_entries(weights, buffers, owners[name], models):
                    averages[model, str(models[model][key])] = node
        if not averages:
            raise CheckpointError(
                f"{self.path} holds no averaged weights. They are kept by an optimizer with "
                "ema_decay, from its first step on."
            )
        for model, nodes in models.items():
            nodes.update({k: averages.get((model, str(v)), v) for k, v in nodes.items()})
