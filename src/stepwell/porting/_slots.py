"""What TensorFlow calls each optimizer's slots, and how it counts their updates."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.optim import Optimizer

from stepwell.optim._interface import option_of
from stepwell.optim._sgd import Momentum
from stepwell.porting._catalogue import AVERAGE, Catalogue, Slot

Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer] | None

_MOMENTS = {"exp_avg": "m adam_m", "exp_avg_sq": "v adam_v", "max_exp_avg_sq": "vhat"}
# By class: TF1's name for the optimizer, then the slots in the order that it numbers them, each
# with the names that Keras and others give it.
_TABLE: dict[str, tuple[str, dict[str, str]]] = {
    "Adam": ("Adam", _MOMENTS),
    "SparseAdam": ("Adam", _MOMENTS),
    "LAMB": ("LAMB", _MOMENTS),
    "SGD": ("Momentum", {"momentum_buffer": "momentum"}),
    "LARS": ("LARSOptimizer", {"momentum_buffer": "Momentum"}),
    "RMSprop": ("RMSProp", {"square_avg": "rms", "grad_avg": "mg", "momentum_buffer": "momentum"}),
    "Adagrad": ("Adagrad", {"sum": "accumulator"}),
    "Adadelta": ("Adadelta", {"square_avg": "accum_grad", "acc_delta": "accum_var"}),
    "Ftrl": ("Ftrl", {"sum_of_squares": "accumulator", "linear": "linear"}),
    "AdagradDA": ("AdagradDA", {"sum": "", "sum_of_squares": ""}),
    "ProximalAdagrad": ("ProximalAdagrad", {"sum_of_squares": ""}),
    "ProximalSGD": ("ProximalGradientDescent", {}),
}
_KNOWN = {AVERAGE, *(name for name, _ in _TABLE.values())}
_KNOWN |= {name for _, slots in _TABLE.values() for each in slots.values() for name in each.split()}


class Source(NamedTuple):
    slot: Slot
    factor: float  # TensorFlow's value is the optimizer's times this


def listed(given: Optimizers) -> list[Optimizer]:
    found: Any = list(given.values()) if isinstance(given, Mapping) else given
    found = found if isinstance(found, list | tuple) else [] if found is None else [found]
    for each in found:
        if not isinstance(each, Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer, or several; got {each!r}. "
                "Those of stepwell.v1 are saved and restored by v1.Saver."
            )
    return list(found)


def kind_of(optimizer: Optimizer) -> str | None:
    return next((k.__name__ for k in type(optimizer).__mro__ if k.__name__ in _TABLE), None)


class Slots:
    """The slots that an optimizer keeps for one of its parameter groups."""

    def __init__(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        if (kind := kind_of(optimizer)) is None:
            raise ValueError(
                f"TensorFlow has no optimizer like {type(optimizer).__name__}, so its state cannot "
                f"be ported. These can: {', '.join(_TABLE)}, AdamW."
            )
        if group.get("row_wise"):
            raise ValueError(
                "TensorFlow's Adagrad has no row-wise sums, so this optimizer's state cannot be "
                "ported. Port only the weights, or do without row_wise."
            )
        self._optimizer, self._group, self.kind = optimizer, group, kind
        self.like_tensorflow = bool(option_of(optimizer, "like_tensorflow"))
        self.name, slots = _TABLE[self.kind]
        unused = {"grad_avg": not group.get("centered"), "max_exp_avg_sq": not group.get("amsgrad")}
        if self.kind == "SGD" and not isinstance(optimizer, Momentum):
            unused["momentum_buffer"] = not group["momentum"]
        self._others = {key: names.split() for key, names in slots.items() if not unused.get(key)}

    def suffixes(self, name: str | None = None) -> dict[str, str]:
        """What TF1 puts after a variable's name, by the key in the optimizer's state."""
        name = name or self.name
        return {key: f"{name}_{n}" if n else name for n, key in enumerate(self._others)}

    def named(self, variable: str, taken: Container[str]) -> dict[str, Source]:
        """The slots that TF1 would make. A second optimizer of a kind numbers on."""
        names = (f"{variable}/{self.name}{f'_{n}' if n else ''}" for n in itertools.count())
        free = (name for name in names if name not in taken)
        return {key: Source(Slot(next(free), "", ""), self.factor(key)) for key in self._others}

    def counter(self, updates: int) -> dict[str, Any]:
        """What a parameter's state has beside its slots."""
        if self.kind == "SGD":
            return {}
        is_int = isinstance(self._optimizer, torch.optim.SparseAdam)
        return {"step": updates if is_int else torch.tensor(float(updates), device="cpu")}

    def factor(self, key: str, suffix: str = "") -> float:
        """Some keep the rate inside the momentum."""
        if key == "momentum_buffer" and self.kind == "RMSprop" and not self.like_tensorflow:
            return float(self._group["lr"])
        return -float(self._group["lr"]) if (self.kind, suffix) == ("SGD", "momentum") else 1.0

    def initial(self, key: str, param: Any) -> Any:
        if hasattr(self._optimizer, "initial_slot"):
            return self._optimizer.initial_slot(key, param, self._group)
        return self._group.get("initial_accumulator_value", 0.0)

    def find(self, offered: list[Slot]) -> dict[str, Source] | None:
        """Among a variable's slots in a checkpoint, all that are needed; else None."""
        if not self._others:
            return {}
        own_names = sorted({re.sub(r"_\d+$", "", slot.suffix) for slot in offered} - _KNOWN)
        for scope in sorted({slot.scope for slot in offered}):
            there = {slot.suffix: slot for slot in offered if slot.scope == scope}
            spellings = [self.suffixes(name) for name in (self.name, *own_names)]
            if self.kind == "RMSprop":  # where centring changes what "RMSProp_1" is
                count = len(self._others)
                spellings = [s for s in spellings if f"{s['square_avg']}_{count}" not in there]
            others = {key: [n for n in names if n in there] for key, names in self._others.items()}
            if self.kind == "RMSprop" and not self._group["momentum"]:
                others = {k: v for k, v in others.items() if v or k != "momentum_buffer"}
            spellings.append({key: names[0] if names else "" for key, names in others.items()})
            for suffixes in spellings:
                if all(suffix in there for suffix in suffixes.values()):
                    return {k: Source(there[s], self.factor(k, s)) for k, s in suffixes.items()}
        return None


def power_names(catalogue: Catalogue, scope: str) -> list[str]:
    """Adam's beta1_power and beta2_power: those in its slots' scope, or else the first."""
    firsts = [name for name in catalogue.stored if re.search(r"(^|/)beta1_power(_\d+)?$", name)]
    firsts.sort(key=lambda name: (name.rpartition("/")[0] != scope, name))
    names = [name.replace("beta1_", f"beta{n}_") for name in firsts[:1] for n in (1, 2)]
    return names if all(name in catalogue.stored for name in names) else []


def updates_from(powers: Sequence[float], betas: Sequence[float], step: int | None) -> int | None:
    """How many updates Adam made; None if the powers are not those of these betas."""
    counts, at_least = [], 0.0
    for power, beta in zip(powers, betas, strict=True):
        if not 0 < (beta := float(np.float32(beta))) < 1:
            continue
        if 1e-30 < power < 1:
            counts.append(math.log(power) / math.log(beta) - 1)
        else:  # it has run out of digits
            at_least = max(at_least, math.log(1e-29) / math.log(beta))
    if not counts:
        return max(step or 0, round(at_least))
    if max(counts) - min(counts) > 0.5 or counts[-1] < max(at_least, 0) - 0.5:
        return None
    return round(counts[-1])
