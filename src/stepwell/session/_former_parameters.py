"""Lets a run resume when tensors that it trained as parameters have since become buffers."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from stepwell._compat.modules import unwrapped
from stepwell._messages import listed
from stepwell.optim._interface import KEY


def drop_their_slots(saved: dict[str, Any], models: Mapping[str, Module]) -> list[str]:
    """Take those tensors out of the saved optimizers, and return their keys."""
    buffers = set()
    for name, model in models.items():
        with unwrapped(model) as bare:
            buffers |= {(name, key) for key, _ in bare.named_buffers()}
    dropped: list[str] = []
    for name, keys in saved["session"].get("parameter_names", {}).items():
        state = saved["optimizers"].get(name, {})
        numbers = [number for group in state.get("param_groups", ()) for number in group["params"]]
        pairs = list(zip(numbers, keys, strict=False))
        if gone := {number: key[1] for number, key in pairs if key and tuple(key) in buffers}:
            saved["optimizers"][name] = _without(state, gone)
            keys[:] = [key for number, key in pairs if number not in gone]
            dropped += gone.values()
    return dropped


def warn_of(dropped: list[str], source: object) -> None:
    if dropped:
        warnings.warn(
            f"{source} trained {listed(dropped, 5)} as parameters, and they are now buffers. They "
            "keep their saved values and train no further, and their optimizer slots are dropped.",
            stacklevel=3,
        )


def _without(state: Mapping[str, Any], gone: Mapping[int, str]) -> dict[str, Any]:
    def kept(table: Any) -> Any:
        return {k: v for k, v in table.items() if k not in gone} if type(table) is dict else table

    groups = []
    for group in state["param_groups"]:
        places = [at for at, number in enumerate(group["params"]) if number not in gone]
        lists = group.keys() & {"params", "param_names"}
        groups.append({**group, **{key: [group[key][at] for at in places] for key in lists}})
    own = {KEY: {key: kept(table) for key, table in state[KEY].items()}} if KEY in state else {}
    return {**state, **own, "state": kept(state["state"]), "param_groups": groups}
