"""Warm starts. Python has no graph that lists the variables, so the caller gives them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from stepwell._variables import compiled_patterns, required_name
from stepwell.checkpoint._finding import PathLike
from stepwell.checkpoint._reader import open_reader
from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.porting._catalogue import Catalogue
from stepwell.porting._loading import Port
from stepwell.porting._variables import Model, Variable, Variables
from stepwell.porting._vocabulary import VocabInfo

__all__ = ["VocabInfo", "init_from_checkpoint", "warm_start"]


def warm_start(
    ckpt_to_initialize_from: PathLike,
    vars_to_warm_start: str | Sequence[str] | Sequence[Tensor] | Model | None = ".*",
    var_name_to_vocab_info: Mapping[str, VocabInfo] | None = None,
    var_name_to_prev_var_name: Mapping[str, str] | None = None,
    *,
    variables: Model | None = None,
) -> None:
    """Load variables at once. They are `vars_to_warm_start`, or chosen by it from `variables`.

    As in TensorFlow, one regular expression chooses among trainable variables, a list of them
    among all, and None chooses those with a vocabulary. They must match a name's beginning.
    """
    choice: Any = vars_to_warm_start
    if isinstance(choice, Module | Mapping):
        variables, choice = choice, [".*"]
    tensors = isinstance(choice, Sequence) and choice and all(isinstance(c, Tensor) for c in choice)
    if tensors and variables is None:
        variables = {required_name(tensor, "warm_start"): tensor for tensor in choice}
    catalogue, model = _opened(ckpt_to_initialize_from, _required(variables))
    vocabularies, previous = var_name_to_vocab_info or {}, var_name_to_prev_var_name or {}
    if tensors:
        given = set(choice)
        chosen = [v for v in model.all if given.intersection(v.tensors.values())]
    elif choice is None:
        chosen = [variable for name in vocabularies if (variable := model.named(name))]
    else:
        patterns = compiled_patterns("vars_to_warm_start", choice)
        among = _trainable(model.all) if isinstance(choice, str) else model.all
        chosen = [variable for variable in among if _is_matched(variable, patterns)]
    for argument, names in [("vocab_info", vocabularies), ("prev_var_name", previous)]:
        if unused := [name for name in names if model.named(name) not in chosen]:
            raise ValueError(
                f"var_name_to_{argument} has {unused}, but no such variable is being warm-started. "
                "Is it misspelt, or left out by vars_to_warm_start?"
            )
    if not chosen:
        raise ValueError(f"vars_to_warm_start={choice!r} chooses none of {list(model.by_key)[:8]}")
    port = Port(catalogue, model, vocabularies)
    port.read_weights([(old, new) for new, old in previous.items()], chosen=chosen)
    port.assign()


def init_from_checkpoint(
    ckpt_dir_or_file: PathLike,
    assignment_map: Mapping[str, str | Tensor | Module | Sequence[Tensor]],
    *,
    variables: Model | None = None,
) -> None:
    """Load at once each name's value into a tensor, and each scope's into a module.

    A list of tensors is a partitioned variable. Strings are names or scopes in `variables`.
    """
    if not isinstance(assignment_map, Mapping):
        raise TypeError(f"assignment_map must be a dict, got {assignment_map!r}")
    parts: dict[str, Any] = {}
    pairs: list[tuple[str, str]] = []
    partitioned: list[tuple[Tensor, Tensor]] = []
    for index, (source, target) in enumerate(assignment_map.items()):
        if isinstance(target, str):
            _required(variables)
            pairs.append((source, target.removesuffix(":0")))
            continue
        name = f"assignment_map[{index}]"
        parts[name] = target
        pairs.append((source, name))
        if (
            isinstance(target, list | tuple)
            and target
            and all(isinstance(t, Tensor) for t in target)
        ):
            axis = _partition_axis(ckpt_dir_or_file, source, target)
            whole = parts[name] = torch.cat([shard.detach() for shard in target], axis)
            pieces = torch.split(whole, [shard.shape[axis] for shard in target], axis)
            partitioned += zip(target, pieces, strict=True)
    if variables is not None:
        parts |= variables if isinstance(variables, Mapping) else {"": variables}
    if pairs:
        port = Port(*_opened(ckpt_dir_or_file, parts))
        port.read_weights(pairs, only_mapped=True)
        port.assign()
    with torch.no_grad():
        for shard, value in partitioned:
            shard.copy_(value)


def _opened(path: PathLike, given: Model) -> tuple[Catalogue, Variables]:
    reader = open_reader(path)
    foreign = isinstance(reader, TensorFlowReader)
    catalogue = Catalogue(reader, plain=not foreign)
    return catalogue, Variables(given, keras=catalogue.keras, convert=foreign)


def _required(variables: Model | None) -> Model:
    if variables is None:
        raise ValueError(
            "There is no graph in which to look names up. Give the variables themselves, or add "
            "variables=, a module or a dict of tensors by name."
        )
    return variables


def _trainable(variables: list[Variable]) -> list[Variable]:
    """A tensor that was given by name counts, as it was plainly meant."""
    return [v for v in variables if v.layer is None or v.tensors[v.key].requires_grad]


def _is_matched(variable: Variable, patterns: list[re.Pattern[str]]) -> bool:
    names = [*variable.tensors, variable.name, f"{variable.name}:0"]
    return any(pattern.match(name) for pattern in patterns for name in names)


def _partition_axis(path: PathLike, name: str, shards: Sequence[Tensor]) -> int:
    whole = open_reader(path).shapes.get(name) or []
    sizes = zip(whole, shards[0].shape, strict=False)
    return next((axis for axis, (size, own) in enumerate(sizes) if size != own), 0)
