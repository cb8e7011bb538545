"""A checkpoint's weights under torch's names and in its layouts, whichever format the run has."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch

from stepwell.checkpoint import _finding, _plain, _tree
from stepwell.checkpoint._averages import averaged_entries
from stepwell.checkpoint._checkpoint_reader import CheckpointReader
from stepwell.checkpoint._pretrained import PretrainedReader
from stepwell.checkpoint._reader import Reader, open_reader
from stepwell.checkpoint._retention import SESSION_MANIFEST
from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.checkpoint._tensorflow.session_state import read_state
from stepwell.errors import CheckpointError
from stepwell.optim._interface import BUFFERS, BYTE_TABLES, KEY, full_precision

Values = dict[str, Any]
_BUFFERS = "Instances"  # the hook that holds them


@dataclasses.dataclass(frozen=True)
class Weights:
    path: str
    step: int | None
    averaged: bool
    values: Values | None  # None where TensorFlow saved them: only a model tells their layouts
    generators: Values | None = None  # the random generators, as the run's evaluation met them
    buffers: Values | None = None  # of the job's loss and transform


def read_weights(
    path: str, *, averaged: bool | None, prefer_averaged: bool, in_full: bool = False
) -> Weights:
    """A checkpoint's weights: with `averaged=None`, any averages if they are preferred.

    With `in_full`, half-precision ones are float32, with all the bits that an optimizer kept.
    """
    reader = open_reader(path)
    wanted = prefer_averaged if averaged is None else averaged
    raw: Values | None = None
    averages: Values = {}
    generators = buffers = None
    if is_plain := isinstance(reader, _plain.PlainReader | PretrainedReader):
        raw = _everything(reader)
    elif not isinstance(reader, TensorFlowReader):
        raw, generators = _everything(reader), _part(reader.path, "session", "generators")
        buffers = _part(reader.path, "hooks", _BUFFERS)
        if wanted and _has_averages(reader.path):
            averages = _everything(open_reader(reader.path, averaged=True))
    elif SESSION_MANIFEST in reader.shapes:
        state = read_state(reader)
        raw, generators = _joined(state["models"]), state["session"].get("generators")
        buffers = state["hooks"].get(_BUFFERS)
        averages = _joined(_with_averages(state)) if wanted else {}
    found = bool(averages) if raw is not None else wanted and _has_averages(reader.path)
    if averaged and not found:
        raise CheckpointError(
            f"{reader.path} holds no averaged weights. A job keeps them with optimizer.ema_decay."
        )
    if raw is not None and in_full:
        state = {} if is_plain else whole_state(reader.path)[1]
        tables = [_by_weight(state, table) for table in BYTE_TABLES]
        raw = {
            name: full_precision(value, [each.get(name) for each in tables])
            if _is_half(value)
            else value
            for name, value in raw.items()
        }
    if raw is not None and averages:
        # An average may be wider than its weight, and is rounded as optimizer.averaged() does.
        raw = {
            name: averages[name].to(value.dtype) if isinstance(value, torch.Tensor) else value
            for name, value in raw.items()
        }
    return Weights(reader.path, reader.step, found, raw, generators, buffers)


def whole_state(path: str) -> tuple[int | None, Any]:
    """The checkpoint's step, and all that a session saved in it."""
    found = _finding.find(path)
    if isinstance(found, TensorFlowReader):
        return found.step, read_state(found)
    with contextlib.closing(found):
        return found.manifest.step, found.decode(found.tree())


def _everything(reader: Reader) -> Values:
    return {name: reader.read(name) for name in reader.shapes}


def _has_averages(path: str) -> bool:
    try:
        open_reader(path, averaged=True)
    except CheckpointError:
        open_reader(path)  # which fails too, if something else is wrong
        return False
    return True


def _part(path: str, section: str, name: str) -> Any:
    folder = _finding.find(path)
    assert isinstance(folder, CheckpointReader)
    with folder.explained():
        node = _tree.children(_tree.children(folder.tree()).get(section)).get(name)
    return node and folder.decode(node)


def _with_averages(state: Any) -> dict[str, Values]:
    """The models' states, or nothing if there is no average. Tied weights are one tensor."""
    models, averages = state["models"], {}
    for name, optimizer in state["optimizers"].items():
        if weights := optimizer.get(KEY, {}).get("averages"):
            buffers, owners = optimizer[KEY].get(BUFFERS, {}), state["session"]["parameter_names"]
            for model, key, average in averaged_entries(weights, buffers, owners[name], models):
                averages[id(models[model][key])] = average
    return {
        name: {key: averages.get(id(value), value) for key, value in values.items()}
        for name, values in models.items()
        if averages
    }


def _by_weight(state: Any, table: str) -> Values:
    """The tensors in one of the optimizers' tables, under each of their weights' names."""
    models, found = state.get("models", {}), {}
    for name, optimizer in state.get("optimizers", {}).items():
        for number, low in optimizer.get(KEY, {}).get(table, {}).items():
            if owner := state["session"]["parameter_names"][name][number]:
                found[id(models[owner[0]][owner[1]])] = low
    return {name: found.get(id(value)) for name, value in _joined(models).items()}


def _is_half(value: Any) -> bool:
    return getattr(value, "dtype", None) in (torch.bfloat16, torch.float16)


def _joined(models: dict[str, Values]) -> Values:
    """The models' weights in one dict. Several models are named as in a ModuleDict."""
    return {
        f"{name}.{key}" if len(models) > 1 else key: value
        for name, values in models.items()
        for key, value in values.items()
    }
