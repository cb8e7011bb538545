"""Writes a model and its optimizers as TensorFlow would have."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwell import _filesystem as fs
from stepwell._arguments import as_text, integer, number
from stepwell.checkpoint import _tensorflow
from stepwell.checkpoint._finding import PathLike
from stepwell.checkpoint._reader import open_reader
from stepwell.errors import CheckpointError
from stepwell.optim._interface import AVERAGE as OWN_AVERAGE
from stepwell.optim._interface import raw_weights_of, slots_of, state_of
from stepwell.porting import _matching, _report, _slots
from stepwell.porting._catalogue import AVERAGE, Catalogue
from stepwell.porting._flatten import Stated
from stepwell.porting._report import Report
from stepwell.porting._slots import Optimizers, Slots
from stepwell.porting._variables import Model, Variable, Variables


class Export(NamedTuple):
    """A variable, or a slot or average of it, with the tensors that it is made from."""

    name: str
    variable: Variable
    tensors: list[Tensor]
    slot: bool = False
    factor: float = 1.0

    def value(self, tensors: Sequence[Tensor]) -> Tensor:
        value = self.variable.join([tensor.detach() for tensor in tensors], slot=self.slot)
        if self.slot:  # TensorFlow's graph has no place for one that is narrower than its variable
            weight = self.variable.tensors[self.variable.key]
            value = value.to(torch.promote_types(value.dtype, weight.dtype))
        return value if self.factor == 1 else value * self.factor


def save(
    prefix: PathLike,
    model: Model,
    optimizer: Optimizers = None,
    *,
    step: int | None = None,
    like: PathLike | None = None,
    assignment_map: Mapping[str, str] | None = None,
    example: object = None,
    flatten: Stated | None = None,
    forget_bias: float = 1.0,
) -> Report:
    """Write a torch model as a TensorFlow checkpoint, and name it in the `checkpoint` file.

    Args:
        prefix: What the files' names begin with, such as "out/model.ckpt".
        model: A module, or a dict of modules and tensors by their names in the checkpoint.
        optimizer: An optimizer, or a list or a dict of them, whose slots and averages to write.
        step: The global step. By default it is the optimizer's.
        like: A checkpoint of the graph that is to restore this one. Names are matched against it as
            `load` matches them, and whatever the model lacks is copied from it.
        assignment_map: Takes names or scopes in the checkpoint to those in the model. By default
            the names are the layers' own, as in "conv1/kernel".
        example: An input for the model, or a tuple or a dict of keywords. It shows which dense
            layers take a flattened feature map, where the model's structure does not.
        flatten: The same, stated: the (C, H, W) that each such layer takes, or None, by its name.
        forget_bias: That of TensorFlow 1's LSTM cells.

    Returns:
        A report of the names that were written.

    Raises:
        ValueError: If two variables would get the same name.

    Example:
        >>> report = sw.porting.save("out/model.ckpt", model, optimizer)
        >>> report.matched["0.weight"]
        '0/kernel'
    """
    optimizers, target = _slots.listed(optimizer), as_text("prefix", prefix)
    folder, base = os.path.split(target)
    if not base or base == "checkpoint" or fs.is_dir(target):
        example_prefix = os.path.join(target if fs.is_dir(target) else folder, "model.ckpt")
        raise ValueError(f"prefix must begin the files' names, as {example_prefix!r}: {target!r}")
    if step is None and optimizers:
        step = max(counts_of(each)[0] for each in optimizers)
    step = None if step is None else integer("step", step)
    catalogue = None if like is None else _template(like)
    options: dict[str, Any] = dict(forget_bias=number("forget_bias", forget_bias), example=example)
    keras = catalogue is not None and catalogue.keras
    variables = Variables(model, flatten=flatten, keras=keras, **options)
    entries = _matching.entries_of(assignment_map, variables)
    names = (
        _own_names(variables, entries) if not catalogue else _like(variables, catalogue, entries)
    )
    _matching.settle_doubts(list(names))
    raw = raw_weights_of(optimizers)
    weights = [Export(n, v, [raw.get(t, t) for t in v.tensors.values()]) for v, n in names.items()]
    companions, values = optimizer_exports(optimizers, names, catalogue, complete=True)
    for export in [*weights, *companions]:
        if export.name in values:
            raise ValueError(f"Two variables would be named {export.name!r}. Use assignment_map.")
        values[export.name] = export.value(export.tensors)
    if step is not None and (name := catalogue.step()[1] if catalogue else "global_step"):
        values.setdefault(name, torch.tensor(step, device="cpu"))
    stored = catalogue.stored if catalogue else {name: name for name in values}
    written = _as_in(catalogue, values) if catalogue else values
    _tensorflow.write_checkpoint(target, written)
    _name_in_state_file(folder or ".", target)
    slots: dict[str, list[str]] = {}
    for export in companions:
        slots.setdefault(export.variable.key, []).append(stored[export.name])
    left_over = [full for name, full in stored.items() if name not in values]
    notes = ["What is left over was copied unchanged."] * bool(left_over)
    matched = {key: stored[name] for variable, name in names.items() for key in variable.tensors}
    notes += _report.settings(names)
    return Report(target, step, False, matched, slots, {}, left_over, notes)


def counts_of(optimizer: Optimizer) -> tuple[int, int]:
    """The steps that its schedule has counted, and those in its bias correction."""
    own = max((int(s["step"]) for s in optimizer.state.values() if "step" in s), default=0)
    if (state := state_of(optimizer)) is None:
        return own, own
    return state.counts.steps, state.counts.updates if state.options.like_tensorflow else own


def optimizer_exports(
    optimizers: list[Optimizer],
    names: Mapping[Variable, str],
    like: Catalogue | None = None,
    *,
    complete: bool,
) -> tuple[list[Export], dict[str, Any]]:
    """The slots and averages, and the beta powers. `complete` adds those not yet made."""
    exports: dict[str, Export] = {}
    powers: dict[str, Any] = {}
    owners = {variable.tensors[variable.key]: variable for variable in names}
    for optimizer in optimizers:
        scope = None
        for group in optimizer.param_groups:
            kind = Slots(optimizer, group)
            for variable in filter(None, map(owners.get, group["params"])):
                name = names[variable]
                sources = kind.find(like.slots[name]) or {} if like else kind.named(name, exports)
                for key, (slot, factor) in sources.items():
                    scope = slot.scope
                    if tensors := _slot(optimizer, kind, key, variable, complete):
                        exports[slot.name] = Export(slot.name, variable, tensors, True, factor)
                average = like.average(name) if like else f"{name}/{AVERAGE}"
                if average and (tensors := list(_average(optimizer, variable, complete))):
                    exports[average] = Export(average, variable, tensors)
        if scope is not None and (betas := optimizer.param_groups[0].get("betas")):
            ending = f"_{len(powers) // 2}" * bool(powers)
            own = [f"beta1_power{ending}", f"beta2_power{ending}"]
            exponent = counts_of(optimizer)[1] + 1
            for name, beta in zip(_slots.power_names(like, scope) if like else own, betas):  # noqa: B905
                power = float(np.float32(beta)) ** exponent
                powers[name] = torch.tensor(power, dtype=torch.float32, device="cpu")
    return list(exports.values()), powers


def _slot(
    optimizer: Optimizer, kind: Slots, key: str, variable: Variable, complete: bool
) -> list[Tensor]:
    tensors = []
    for param in variable.tensors.values():
        # A session's checkpoint has 8-bit slots as they are, so it needs no decoded copies.
        slots = slots_of(optimizer, param) if complete else optimizer.state.get(param, {})
        value = slots.get(key)
        if value is None and complete:
            value = torch.zeros_like(param) + kind.initial(key, param)
        tensors += [] if value is None else [value]
    return tensors if len(tensors) == len(variable.tensors) else []


def _average(optimizer: Any, variable: Variable, complete: bool) -> Iterator[Tensor]:
    if (state := state_of(optimizer)) and state.options.ema_decay is not None:
        params = variable.tensors.values()
        kept = [state.extras.get(param, {}).get(OWN_AVERAGE) for param in params]
        if complete or all(each is not None for each in kept):
            yield from (p if each is None else each for p, each in zip(params, kept, strict=True))


def _template(like: PathLike) -> Catalogue:
    if not isinstance(reader := open_reader(like), _tensorflow.TensorFlowReader):
        raise CheckpointError(f"like must be one of TensorFlow's checkpoints, got {reader.path}")
    return Catalogue(reader)


def _own_names(model: Variables, entries: list[_matching.Entry]) -> dict[Variable, str]:
    names = {variable: variable.name for variable in model.all}
    for entry in entries:
        for variable in entry.variables:
            names[variable] = entry.theirs + variable.name[len(entry.ours) :]
    return names


def _like(
    model: Variables, catalogue: Catalogue, entries: list[_matching.Entry]
) -> dict[Variable, str]:
    matches = _matching.match(model, catalogue, entries)
    problems = list(matches.problems.values())
    for variable in matches.absent:
        if (variable.tensors[variable.key] != (neutral := int(variable.role == "gamma"))).any():
            problems.append(f"{variable.key} is not {neutral}, but has no {variable.role} to go to")
    if problems:
        heading = f"Nothing was written, as the model does not fit {catalogue.reader.path}:"
        raise CheckpointError("\n  ".join([heading, *problems]))
    return matches.found


def _as_in(like: Catalogue, values: Mapping[str, Tensor]) -> dict[str, Any]:
    """All that `like` holds, with `values` in their places, types and shapes."""
    own = {like.stored[name]: value for name, value in values.items()}
    result = {}
    for name, shape in like.reader.shapes.items():
        if shape is not None:
            old = like.reader.read(name)
            result[name] = own[name].to(old).reshape(shape) if name in own else old
    return result


def _name_in_state_file(folder: str, prefix: str) -> None:
    state = _tensorflow.read_state(folder)
    listed = state.all_model_checkpoint_paths if state else []
    others = [p for p in listed if _tensorflow.exists(p) and Path(p).name != Path(prefix).name]
    _tensorflow.write_state(folder, prefix, others)
