"""Reads a TensorFlow checkpoint onto a model and its optimizers, all or nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwell._arguments import flag, number
from stepwell.checkpoint import _modules
from stepwell.checkpoint._finding import PathLike
from stepwell.checkpoint._names import suggestion
from stepwell.checkpoint._reader import open_reader
from stepwell.checkpoint._shards import placed
from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.errors import CheckpointError
from stepwell.optim._interface import KEY, option_of, state_of
from stepwell.porting import _matching, _report, _slots
from stepwell.porting._catalogue import Catalogue, Slot
from stepwell.porting._flatten import Stated
from stepwell.porting._report import Report
from stepwell.porting._slots import Optimizers, Slots
from stepwell.porting._variables import Model, Variable, Variables
from stepwell.porting._vocabulary import Remapping, VocabInfo


def load(
    path: PathLike,
    model: Model,
    optimizer: Optimizers = None,
    *,
    assignment_map: Mapping[str, str] | None = None,
    example: object = None,
    flatten: Stated | None = None,
    vocabularies: Mapping[str, VocabInfo] | None = None,
    forget_bias: float = 1.0,
    partial: bool = False,
    averaged: bool = False,
) -> Report:
    """Move a TensorFlow checkpoint onto a torch model, converting each layer's layout.

    Args:
        path: A training folder, a checkpoint's prefix or one of its files, or a SavedModel.
        model: A module, or a dict from the checkpoint's scopes to modules and from its names to
            tensors. Such bare tensors are copied unchanged.
        optimizer: An optimizer, or a list or a dict of them, to get the slots, the moving averages
            and the step.
        assignment_map: Takes names or scopes in the checkpoint to those in the model. The narrowest
            entry decides, and the rest is guessed.
        example: An input for the model, or a tuple or a dict of keywords. It shows which dense
            layers take a flattened feature map, where the model's structure does not.
        flatten: The same, stated: the (C, H, W) that each such layer takes, or None, by its name.
        vocabularies: A `VocabInfo` for each variable whose vocabulary has changed, by its name in
            the model.
        forget_bias: That of TensorFlow 1's LSTM cells.
        partial: Whether to leave a variable as it is if it is missing or does not fit.
        averaged: Whether to load the moving averages as the weights. It takes no optimizer.

    Returns:
        A report. Returned from a session's `init`, it starts the session at the checkpoint's step,
        if an optimizer was loaded.

    Raises:
        CheckpointError: If a variable or a slot is missing or does not fit. Nothing is changed
            then.

    Example:
        >>> report = sw.porting.load("old_run", model, optimizer)
    """
    optimizers, partial = _slots.listed(optimizer), flag("partial", partial)
    if flag("averaged", averaged) and optimizers:
        raise ValueError("averaged=True is for inference: the slots belong to the raw weights.")
    reader = open_reader(path, averaged=averaged)
    if not isinstance(reader, TensorFlowReader):
        raise CheckpointError(
            f"{reader.path} is stepwell's own checkpoint, and needs no porting. Resume it with a "
            "Session, or take its weights with stepwell.init_from_checkpoint."
        )
    catalogue = Catalogue(reader)
    options: dict[str, Any] = dict(example=example, flatten=flatten, keras=catalogue.keras)
    variables = Variables(model, forget_bias=number("forget_bias", forget_bias), **options)
    port = Port(catalogue, variables, vocabularies)
    port.read_weights(assignment_map, partial=partial)
    port.read_optimizers(optimizers, partial=partial)
    return port.assign()


class Port:
    """Reads and checks everything first. Only `assign` changes anything."""

    def __init__(
        self,
        catalogue: Catalogue,
        model: Variables,
        vocabularies: Mapping[str, VocabInfo] | None = None,
    ) -> None:
        self._catalogue, self._model, self._path = catalogue, model, catalogue.reader.path
        self._remappings: dict[Variable, Remapping] = {}
        self._weights: dict[Tensor, Tensor] = {}
        self._states: list[tuple[Optimizer, dict[str, Any]]] = []
        self._slots: dict[str, list[str]] = {}
        self._notes: list[str] = []
        self._step, step_name = catalogue.step()
        self._used = {step_name}
        if not isinstance(vocabularies, Mapping | None):
            raise TypeError(f"vocabularies must map names to VocabInfos, got {vocabularies!r}")
        for name, info in (vocabularies or {}).items():
            if not (variable := model.named(name)):
                raise ValueError(
                    f"A vocabulary is given for {name!r}, which the model does not have"
                    f"{suggestion(name, model.by_key)}"
                )
            remapping = self._remappings[variable] = Remapping(name, info, variable.shape)
            variable.free_axis = remapping.axis

    def read_weights(
        self,
        assignment_map: _matching.NameMap,
        *,
        partial: bool = False,
        only_mapped: bool = False,
        chosen: Collection[Variable] | None = None,
    ) -> None:
        entries = _matching.entries_of(assignment_map, self._model)
        matches = _matching.match(self._model, self._catalogue, entries, only_mapped=only_mapped)
        self._matches = matches = matches if chosen is None else matches.of(chosen)
        self._catalogue.keep_torch_order(matches.found)
        for variable, name in list(matches.found.items()):
            value = self._catalogue.read(name)
            own = variable.tensors[variable.key]
            sample = torch.empty_like(own, dtype=value.dtype, device="meta")
            if problem := _modules.misfit(variable.key, own, sample, rounding=True):
                matches.problems[variable] = f"{variable.key} (from {name}) {problem}"
                del matches.found[variable]
                continue
            if remapping := self._remappings.get(variable):
                value = remapping.apply(value)
            self._weights.update(zip(variable.tensors.values(), variable.split(value), strict=True))
        if not matches.found or (matches.problems and not partial):
            rest = ", or partial=True to load the rest" * bool(matches.found and chosen is None)
            reasons = list(matches.problems.values()) or ["the model has no variables"]
            heading = f"Nothing was loaded from {self._path}, which does not fit:"
            advice = f"\nUse assignment_map for other names{rest}."
            raise CheckpointError("\n  ".join([heading, *reasons]) + advice)
        _matching.settle_doubts(list(matches.found))
        for variable in matches.absent:
            own = variable.tensors[variable.key]
            self._weights[own] = torch.full_like(own, float(variable.role == "gamma"))

    def read_optimizers(self, optimizers: list[Optimizer], *, partial: bool) -> None:
        for optimizer in optimizers:
            if (state := state_of(optimizer)) and state.raw_weights is not None:
                raise CheckpointError("Loading inside averaged() would be undone on leaving it.")
            self._states.append((optimizer, self._state_for(optimizer, partial)))

    def is_neutral(self, variable: Variable) -> bool:
        """Whether it is a gamma or beta that TensorFlow's layer did without."""
        return variable in self._matches.absent

    @torch.no_grad()
    def assign(self) -> Report:
        for optimizer, state in self._states:
            optimizer.load_state_dict(state)
        for tensor, value in self._weights.items():
            tensor.copy_(placed(value, tensor))
        matches, stored = self._matches, self._catalogue.stored
        layers = {variable.layer for variable in matches.found}
        for layer, counter in self._model.batch_counters.items():
            if layer in layers:
                counter.fill_(self._step or 0)
        used = {*self._used, *matches.found.values()}
        notes = [*_report.guesses(matches), *_report.strays(matches, self._catalogue.variables)]
        return Report(
            path=self._path,
            step=self._step,
            resumes=bool(self._states),
            matched={key: stored[name] for v, name in matches.found.items() for key in v.tensors},
            slots=self._slots,
            missing={key: why for v, why in matches.problems.items() for key in v.tensors},
            left_over=[full for name, full in stored.items() if name not in used],
            notes=[*notes, *_report.settings(matches.found), *self._notes],
        )

    def _state_for(self, optimizer: Optimizer, partial: bool) -> dict[str, Any]:
        state, catalogue = optimizer.state_dict(), self._catalogue
        slots, averages = dict(state["state"]), dict(state.get(KEY, {}).get("averages", {}))
        keeps_average = option_of(optimizer, "ema_decay") is not None
        owners = {tensor: v for v in self._matches.found for tensor in v.tensors.values()}
        lacking: dict[str, list[str]] = {"slots": [], "average": []}
        counts, ported = [], []
        for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
            kind = Slots(optimizer, group)
            for param, index in zip(group["params"], saved["params"], strict=True):
                if (variable := owners.get(param)) is None:
                    continue
                ported.append(name := self._matches.found[variable])
                slots.pop(index, None)
                averages.pop(index, None)
                if keeps_average and (average := catalogue.average(name)):
                    averages[index] = self._companion(variable, param, average, None)
                elif keeps_average:
                    lacking["average"].append(variable.key)
                if (sources := kind.find(catalogue.slots[name])) is None:
                    lacking["slots"].append(variable.key)
                    continue
                for key, (slot, factor) in sources.items():
                    start = kind.initial(key, param) if variable in self._remappings else 0.0
                    value = self._companion(variable, param, slot.name, start)
                    slots.setdefault(index, {})[key] = value / (factor or torch.inf)
                if sources:
                    counts.append(self._updates(group, next(iter(sources.values())).slot))
                    slots[index].update(kind.counter(counts[-1]))
        self._check_slots(optimizer, ported, lacking["slots"], partial)
        if self._step is None:
            self._step = max(counts, default=0)
            self._note(f"The checkpoint has no step, so it is taken to be {self._step}.")
        for note in self._remarks(optimizer, ported, lacking, keeps_average):
            self._note(note)
        state["state"] = slots
        if KEY in state:
            updates = max(counts, default=0 if lacking["slots"] else self._step)
            state[KEY].update(steps=self._step, skipped_steps=0, updates=updates, averages=averages)
        return state

    def _companion(self, variable: Variable, param: Tensor, name: str, start: Any) -> Tensor:
        """`param`'s part of a slot; or, without `start` for new words, of an average."""
        value = self._catalogue.read(name)
        if remapping := self._remappings.get(variable):
            weights = [self._weights[tensor] for tensor in variable.tensors.values()]
            rest = start
            if start is None or isinstance(start, Tensor):
                rest = variable.join(weights if start is None else [start.cpu()] * len(weights))
            value = remapping.apply(value, rest)
        parts = variable.split(value, slot=start is not None)
        key, part = next(
            (key, part)
            for (key, tensor), part in zip(variable.tensors.items(), parts, strict=True)
            if tensor is param
        )
        self._used.add(name)
        self._slots.setdefault(key, []).append(self._catalogue.stored[name])
        # torch's fused optimizers need slots that are laid out like their parameters.
        dtype = torch.promote_types(param.dtype, torch.float32)
        return torch.empty_like(param, dtype=dtype).copy_(placed(part, param))

    def _updates(self, group: dict[str, Any], slot: Slot) -> int:
        step = self._step
        if "betas" not in group:
            return step or 0
        if not (names := _slots.power_names(self._catalogue, slot.scope)):
            own = (f"{slot.scope}/{leaf}" for leaf in ("iter", "_iterations", "iterations"))
            name = next(filter(self._catalogue.known, own), None)
            return int(self._catalogue.read(name)) if name else step or 0
        self._used.update(names)
        powers = [float(self._catalogue.read(name)) for name in names]
        if (count := _slots.updates_from(powers, group["betas"], step)) is None:
            self._note(
                f"beta1_power {powers[0]:g} and beta2_power {powers[1]:g} do not come from betas "
                f"{group['betas']}: the run had others. The bias correction goes by the step."
            )
        return step or 0 if count is None else count

    def _check_slots(
        self, optimizer: Optimizer, ported: list[str], lacking: list[str], partial: bool
    ) -> None:
        kind = type(optimizer).__name__
        if not ported:
            raise CheckpointError(f"Nothing was loaded: {kind} has none of the loaded parameters.")
        if len(lacking) == len(ported) and not partial:
            wanted = Slots(optimizer, optimizer.param_groups[0]).suffixes().values()
            slots = (slot for name in ported for slot in self._catalogue.slots[name])
            offered = ", ".join(sorted({slot.suffix for slot in slots}))
            raise CheckpointError(
                f"Nothing was loaded from {self._path}: this {kind} needs the slots "
                f"{', '.join(wanted)}, but the variables have {offered or 'none'}. "
                "Give the optimizer that was used; or none, to load the weights alone; or "
                "partial=True, to go on from the step with new slots."
            )

    def _remarks(
        self, optimizer: Optimizer, ported: list[str], lacking: dict[str, list[str]], average: bool
    ) -> Iterator[str]:
        for what, keys in lacking.items():
            if keys:
                yield f"The checkpoint has no {what} for {_report.some(keys)}, which start afresh."
        if not average and any(map(self._catalogue.average, ported)):
            yield "To keep the moving averages, use a stepwell optimizer with ema_decay."
        kind = Slots(optimizer, optimizer.param_groups[0])
        if kind.kind in ("Adam", "SparseAdam", "RMSprop", "Adagrad") and not kind.like_tensorflow:
            yield (
                f"This {type(optimizer).__name__} has torch's arithmetic, so its steps differ. "
                'stepwell.optim\'s has convention="tensorflow".'
            )
        if "initial_lr" in optimizer.param_groups[0]:
            yield f"One of torch's schedulers sets the rate. Advance it to step {self._step}."

    def _note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)
