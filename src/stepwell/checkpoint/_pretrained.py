"""The weights in a folder that transformers' or peft's `save_pretrained` has written."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from stepwell import _filesystem as fs
from stepwell._compat.modules import unwrapped
from stepwell._filesystem import Location
from stepwell.checkpoint import _manifest, _run, _tensorflow
from stepwell.checkpoint._plain import PlainReader
from stepwell.checkpoint._tensors import name_of
from stepwell.errors import CheckpointError

WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin")
INDEX = ".index.json"


class ValuesReader:
    """A `Reader` of values that are in memory."""

    def __init__(self, path: str, values: Mapping[str, Any], step: int | None = None) -> None:
        self.path, self.step, self._values = path, step, values
        self.metrics: Mapping[str, float] = {}
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        self.shapes: Mapping[str, list[int] | None] = {
            name: list(tensors[name].shape) if name in tensors else None for name in values
        }
        self.dtypes: Mapping[str, str] = {n: name_of(t.dtype) for n, t in tensors.items()}

    def read(self, name: str) -> Any:
        return self._values[name]


class PretrainedReader:
    """The safetensors file of such a folder, or all the shards that its index names."""

    def __init__(self, file: Location) -> None:
        self.path, self.is_adapter = str(file.parent), file.name.startswith("adapter")
        self.step: int | None = None
        self.metrics: Mapping[str, float] = {}
        shards = [PlainReader(str(each)) for each in shards_of(file)]
        self._shards = {name: shard for shard in shards for name in shard.shapes}
        self.shapes: Mapping[str, list[int] | None] = {
            name: shard.shapes[name] for name, shard in self._shards.items()
        }
        self.dtypes: Mapping[str, str] = {n: shard.dtypes[n] for n, shard in self._shards.items()}

    def read(self, name: str) -> Any:
        return self._shards[name].read(name)


def weights_file(path: str, names: tuple[str, ...] = WEIGHTS) -> Location | None:
    """The first of `names` in the folder `path`, unless that holds a checkpoint too."""
    place = fs.at(path)
    if place.name in names and place.name.endswith(INDEX) and fs.is_file(place):
        return place
    present = set(_run.names_in(place))
    if not (found := [name for name in names if name in present]):
        return None
    is_ours = {fs.LOCK, fs.GENERATIONS, _manifest.NAME, _manifest.TREE} & present
    is_other = is_ours or _run.entries(place) or _tensorflow.find_prefix(path)
    return None if is_other else place / found[0]


def shards_of(file: Location) -> list[Location]:
    """The files that an index names, which must lie beside it. Any other file is its own shard."""
    if not file.name.endswith(INDEX):
        return [file]
    try:
        names = sorted(set(json.loads(fs.read_bytes(file))["weight_map"].values()))
    except _manifest.MALFORMED as error:
        raise CheckpointError(f"{file} is not an index of shards ({error!r:.200}).") from None
    present = set(_run.names_in(file.parent))
    if missing := [name for name in names if name not in present]:
        raise CheckpointError(
            f"{file} names the shard {missing[0]!r:.200}, which is not beside it."
        )
    return [file.with_name(name) for name in names]


def adapter_names(model: object, saved: Mapping[str, Any]) -> dict[str, str] | None:
    """The model's name for each of an adapter's, from which peft takes the adapter's own name."""
    if not isinstance(model, Module):
        return None
    with unwrapped(model) as bare:
        if not getattr(bare, "peft_config", None):
            return None
        from peft import get_peft_model_state_dict

        state = bare.state_dict(keep_vars=True)
        active: Any = bare.active_adapters  # peft's is a list, and transformers' a method
        adapter = (active() if callable(active) else active)[0]
        # With its default for the embeddings, peft would ask the Hub about the base.
        theirs = get_peft_model_state_dict(bare, dict(state), adapter, save_embedding_layers=False)
    keys = {id(value): key for key, value in state.items()}
    known = {key: key for key in state} | {
        n: keys[id(v)] for n, v in theirs.items() if id(v) in keys
    }
    names = {n: known.get(n) or known.get(n.removeprefix("base_model.model.")) for n in saved}
    if unknown := [name for name, own in names.items() if own is None]:
        raise CheckpointError(
            f"The saved adapter has {unknown[0]}, which the model's lacks. Give the model the same "
            "adapter configuration."
        )
    if lacking := [n for n in theirs if n in known and known[n] not in names.values()]:
        raise CheckpointError(
            f"The model's adapter has {lacking[0]}, which the saved one lacks. Give the model the "
            "same adapter configuration."
        )
    return {name: own for name, own in names.items() if own}


def as_transformers_reads(
    model: object, reader: PretrainedReader | ValuesReader
) -> ValuesReader | None:
    """The weights under the model's own names, if it is of transformers and the file has others.

    transformers renames and merges tensors as it loads, by rules that are each architecture's own.
    """
    if not isinstance(model, Module) or not fs.is_file(f"{reader.path}/config.json"):
        return None
    with unwrapped(model) as bare:
        is_of_transformers = any(c.__name__ == "PreTrainedModel" for c in type(bare).__mro__)
        if not is_of_transformers or reader.shapes.keys() <= bare.state_dict().keys():
            return None
    kind: Any = next(c for c in type(bare).__mro__ if not c.__name__.startswith("FSDP"))
    saved = {name: reader.read(name) for name in reader.shapes}
    options = dict(output_loading_info=True, ignore_mismatched_sizes=True, dtype=bare.dtype)
    with torch.random.fork_rng(devices=[]):  # it initialises whatever the file lacks
        copy, found = kind.from_pretrained(None, config=bare.config, state_dict=saved, **options)
    made_up = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
    values = {key: value for key, value in copy.state_dict().items() if key not in made_up}
    return ValuesReader(reader.path, values | dict.fromkeys(found["unexpected_keys"]))
