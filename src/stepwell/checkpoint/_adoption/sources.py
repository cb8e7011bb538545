"""Reads each trainer's checkpoint into one form."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from stepwell import _filesystem as fs
from stepwell._filesystem import Location
from stepwell.checkpoint import _finding, _manifest, _plain, _pretrained, _run
from stepwell.checkpoint._adoption import pickles
from stepwell.checkpoint._checkpoint_reader import CheckpointReader
from stepwell.checkpoint._retention import SESSION_MANIFEST
from stepwell.checkpoint._tensorflow.session_state import read_state
from stepwell.errors import CheckpointError

_DATA = "the position in the data"
_GENERATORS = "the random generators"
_SCALE = "the loss scale"
_STEP_KEYS = ("global_step", "step", "steps", "iter_num", "iteration", "iter", "num_updates")
_TRAINER_STATE = "trainer_state.json"
_TRAINERS_FOLDER = re.compile(r"checkpoint-([0-9]+)")
_ACCELERATES = re.compile(
    r"(model|pytorch_model|optimizer|scheduler)(?:_([0-9]+))?\.(?:bin|safetensors)"
)
_SHARDED = re.compile(r".*_fsdp(_[0-9]+|\.bin)|global_step[0-9]+|\.metadata|zero_to_fp32\.py")


@dataclasses.dataclass
class Source:
    path: str
    trainer: str
    weights: dict[str, Any]  # of several models, each under its name
    optimizers: dict[str, Any] = dataclasses.field(default_factory=dict)
    schedulers: dict[str, Any] = dataclasses.field(default_factory=dict)
    step: int | None = None
    not_carried: list[str] = dataclasses.field(default_factory=lambda: [_DATA, _GENERATORS])
    is_adapter: bool = False
    # By optimizer: each parameter's key in its model, where the checkpoint tells.
    parameter_keys: dict[str, list[str | None]] = dataclasses.field(default_factory=dict)


def read(path: str) -> Source:
    place = fs.at(path)
    if _plain.is_plain(path):
        return Source(path, "a safetensors file", _values(place))
    if (
        fs.is_file(place)
        and not _run.is_checkpoint(place.parent)
        and not _finding.is_tensorflows(path)
    ):
        return _from_file(place)
    names = _run.names_in(place)
    if any(map(_SHARDED.fullmatch, names)):
        raise CheckpointError(
            f"{path} holds each rank's shards, as FSDP or DeepSpeed saves them. Join them first, "
            "with `accelerate merge-weights`, zero_to_fp32.py or torch's dcp_to_torch_save."
        )
    weights = _pretrained.weights_file(path, _pretrained.WEIGHTS + _pretrained.PICKLED)
    if steps := [int(found[1]) for found in map(_TRAINERS_FOLDER.fullmatch, names) if found]:
        # A Trainer's output folder. It writes that file last, so a folder without it is cut short.
        folders = (place / f"checkpoint-{step}" for step in sorted(steps, reverse=True))
        if newest := next((each for each in folders if fs.is_file(each / _TRAINER_STATE)), None):
            return read(str(newest))
    if weights is None:
        return _from_ours(path)
    if any(name.startswith(("random_states_", "optimizer.bin")) for name in names):
        return _from_accelerate(place, names)
    return _from_transformers(weights, names)


def _from_transformers(weights: Location, names: list[str]) -> Source:
    folder = weights.parent
    source = Source(str(folder), "save_pretrained", _values(weights))
    source.is_adapter = weights.name.startswith("adapter")
    if _TRAINER_STATE in names:
        source.trainer = "transformers' Trainer"
        try:
            source.step = _step(json.loads(fs.read_bytes(folder / _TRAINER_STATE))["global_step"])
        except _manifest.MALFORMED as error:
            raise CheckpointError(f"{folder / _TRAINER_STATE} is damaged: {error!r:.200}") from None
        source.not_carried += [_SCALE] * ("scaler.pt" in names) + ["the callbacks' state"]
        source.not_carried.append("the gradient clipping (by default to a norm of 1)")
    for states, name in [(source.optimizers, "optimizer"), (source.schedulers, "scheduler")]:
        if f"{name}.pt" in names:
            states[name] = pickles.load(folder / f"{name}.pt")
    return source


def _from_accelerate(folder: Location, names: list[str]) -> Source:
    source, models = Source(str(folder), "Accelerate", {}), {}
    found = filter(None, map(_ACCELERATES.fullmatch, names))
    for file in sorted(found, key=lambda each: int(each[2] or 0)):
        name = file[0].rpartition(".")[0]
        if file[1].endswith("model"):
            models[name] = _values(folder / file[0])
        else:
            states = source.optimizers if file[1] == "optimizer" else source.schedulers
            states[name] = pickles.load(folder / file[0])
    source.weights = _joined(models)
    source.not_carried += [_SCALE] * ("scaler.pt" in names)
    source.not_carried += [name for name in names if name.startswith("custom_checkpoint")]
    return source


def _from_file(file: Location) -> Source:
    saved = pickles.load(file)
    if not isinstance(saved, Mapping):
        raise CheckpointError(f"{file} holds a {type(saved).__name__}, not a dict of states.")
    if "pytorch-lightning_version" in saved and "state_dict" in saved:
        return _from_lightning(str(file), saved)
    source = Source(str(file), "torch.save", {})
    if _is_weights(saved) and not any(isinstance(value, Mapping) for value in saved.values()):
        source.weights = dict(saved)
        return source
    step_key = next((key for key in _STEP_KEYS if _step(saved.get(key)) is not None), None)
    source.step = None if step_key is None else _step(saved[step_key])
    for key, value in saved.items():
        if key != step_key and not _sort_into(source, str(key), value):
            source.not_carried.append(f"the entry {key!r:.80}")
    return source


def _sort_into(source: Source, name: str, value: Any, depth: int = 0) -> bool:
    """Add an entry of a user's dict, which is known by its contents. False if it is of no use."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return False
    if {"state", "param_groups"} <= value.keys():
        source.optimizers[name] = value
    elif "last_epoch" in value or "_schedulers" in value:
        source.schedulers[name] = value
    elif _is_weights(value) and all(isinstance(key, str) for key in value):
        source.weights |= {f"{name}.{key}": each for key, each in value.items()}
    else:
        inside = value.items() if depth < 2 else ()
        return sum(_sort_into(source, f"{name}.{key}", each, depth + 1) for key, each in inside) > 0
    return True


def _from_lightning(path: str, saved: Mapping[str, Any]) -> Source:
    # Under its WeightAveraging, "state_dict" is the average, and not what was being trained.
    source = Source(path, "Lightning", dict(saved.get("current_model_state", saved["state_dict"])))
    source.not_carried += ["the averaged weights"] * ("current_model_state" in saved)
    source.optimizers = {str(n): s for n, s in enumerate(saved.get("optimizer_states", ()))}
    source.schedulers = {str(n): s for n, s in enumerate(saved.get("lr_schedulers", ()))}
    source.step = _step(saved.get("global_step"))
    if len(source.optimizers) > 1:  # then its global step counts each optimizer's
        epochs = saved.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress", {})
        source.step = _step(epochs.get("total", {}).get("processed"))
    source.not_carried += [_SCALE] * ("MixedPrecision" in saved)
    source.not_carried += ["the callbacks' state"] * bool(saved.get("callbacks"))
    return source


def _from_ours(path: str) -> Source:
    found = _finding.find(path)
    if isinstance(found, CheckpointReader):
        state, step = found.decode(found.tree()), found.manifest.step
    elif SESSION_MANIFEST in found.shapes:
        state, step = read_state(found), found.step or 0
    else:
        raise CheckpointError(
            f"{found.path} is TensorFlow's own. Use stepwell.porting.load, which takes the same "
            "arguments and changes the layouts."
        )
    source = Source(str(found.path), "stepwell", _joined(state["models"]), state["optimizers"])
    source.step = step
    for name, value in state["state"].items():
        if isinstance(value, Mapping) and ("last_epoch" in value or "_schedulers" in value):
            source.schedulers[name] = value
        else:
            source.not_carried.append(f"state[{name!r}]")
    source.not_carried += ["the hooks' state"] * any(state["hooks"].values())
    source.not_carried += list(state["session"].get("loose_parameters", ()))
    for name, owners in state["session"].get("parameter_names", {}).items():
        source.parameter_keys[name] = [owner and owner[1] for owner in owners]
    return source


def _values(file: Location) -> dict[str, Any]:
    """The tensors of a file, or of the shards that it is the index of."""
    values: dict[str, Any] = {}
    for shard in _pretrained.shards_of(file):
        if shard.name.endswith(_plain.SUFFIX):
            reader = _plain.PlainReader(str(shard))
            values |= {name: reader.read(name) for name in reader.shapes}
        else:
            values |= pickles.load(shard)
    return values


def _joined(models: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    named: Callable[[str, str], str] = "{}.{}".format if len(models) > 1 else "{1}".format
    return {named(name, key): v for name, state in models.items() for key, v in state.items()}


def _is_weights(value: Mapping[Any, Any]) -> bool:
    """Mostly tensors, since a layer may add state of any kind."""
    return 2 * sum(isinstance(each, Tensor) for each in value.values()) > len(value)


def _step(value: object) -> int | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    is_count = type(value) is int or (type(value) is float and value.is_integer())
    return int(value) if is_count and value >= 0 else None  # type: ignore[call-overload,operator]
