"""Makes the optimizer that was found, and gives it the checkpoint's state."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from torch import Tensor

from stepwell.graph._imported import ImportedGraph
from stepwell.graph._training._findings import Stage, Training
from stepwell.graph._training._optimizers import CLASSES, Recovered
from stepwell.optim._drop_in import DropIn
from stepwell.optim._interface import KEY, state_of
from stepwell.porting._slots import Slots


def build(imported: ImportedGraph, training: Training, options: dict[str, Any]) -> Recovered:
    stages = training.stages
    if options.keys() & {"clip_norm", "clip_value"}:
        stages = {name: [s for s in own if s.kind == "multiplier"] for name, own in stages.items()}
    fused = _fused(stages, training.sparse)
    multipliers, clipping = fused or (dict.fromkeys(stages, 1.0), {})
    by_multiplier = defaultdict(list)
    for name, multiplier in multipliers.items():
        by_multiplier[multiplier].append(name)
    groups = [
        {"params": [(name, imported.tensor(name)) for name in names]}
        | ({} if multiplier == 1 else {"grad_multiplier": multiplier})
        for multiplier, names in by_multiplier.items()
    ]
    names = [name for each in by_multiplier.values() for name in each]

    kind: Any = CLASSES[training.kind or ""]
    settings = {**training.settings, **clipping}
    if issubclass(kind, DropIn):
        settings["convention"] = "tensorflow"
    if training.average and options.get("ema_decay", True) is not None:
        settings.update(ema_decay=training.average.decay, ema_warmup=training.average.warmup)
    optimizer: Recovered = kind(groups, **{**settings, **options})
    _restore(optimizer, imported, training, names)
    optimizer.losses = list(training.losses)
    optimizer._stages = [] if fused else [stages[name] for name in names]
    optimizer._counters = [imported.tensor(name) for name in training.advances]
    if training.kind != "Adam" or not fused:  # Adam moves every row, so dense does as well
        optimizer._sparse = [imported.tensor(name) for name in training.sparse]
        optimizer._ask_for_rows()
    return optimizer


def _fused(
    stages: dict[str, list[Stage]], sparse: list[str]
) -> tuple[dict[str, float], dict[str, float]] | None:
    """Each variable's multiplier and the clipping options, if the fused step can do it all."""
    multipliers, rests = {}, set()
    for name, own in stages.items():
        first = next((n for n, stage in enumerate(own) if stage.kind != "multiplier"), len(own))
        multipliers[name] = math.prod(stage.amount for stage in own[:first])
        rests.add(tuple(own[first:]))
    rest, options = list(rests.pop()), {}
    if rests or (rest and sparse):
        return None
    if rest and rest[0].kind == "global_norm" and rest[0].amount > 0:
        options["clip_norm"] = rest.pop(0).amount
    if rest and rest[0].kind == "value" and rest[0].amount == -rest[0].lowest > 0:
        options["clip_value"] = rest.pop(0).amount
    return None if rest else (multipliers, options)


def _restore(
    optimizer: Recovered, imported: ImportedGraph, training: Training, names: list[str]
) -> None:
    state, updates = optimizer.state_dict(), {each.variable: each for each in training.updates}
    counter = Slots(optimizer, optimizer.param_groups[0]).counter
    keeps_average = training.average and state_of(optimizer).options.ema_decay is not None
    shadows = training.average.shadows if training.average and keeps_average else {}
    averages: dict[int, Tensor] = {}
    for index, name in enumerate(names):
        saved = {key: imported.restorer.saved(slot) for key, slot in updates[name].slots.items()}
        if slots := {key: value for key, value in saved.items() if value is not None}:
            state["state"][index] = {**slots, **counter(training.updates_made)}
        if name in shadows and (average := imported.restorer.saved(shadows[name])) is not None:
            averages[index] = average
    state[KEY].update(steps=training.step, updates=training.updates_made, averages=averages)
    optimizer.load_state_dict(state)
