"""Random draws that come out the same on every rank, so that all shuffle alike."""

from __future__ import annotations

import base64
import contextlib
import copy
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from stepwell._rng import mt19937
from stepwell._rng import state as rng
from stepwell.distributed._control_group import control_group
from stepwell.distributed._health.failure_detection import is_distributed_run


class CommonDraws:
    """Stand-ins for the global generators, and the data's `own`, all set to the chief's states.

    They are plain attributes, which is how a session finds and saves them with the data. Making
    one is a collective call.
    """

    def __init__(self, own: Sequence[Any]) -> None:
        numpy = copy.deepcopy(rng.GLOBAL[1])  # whose bit generator may be of any kind
        self._stand_ins: list[Any] = [random.Random(), numpy, torch.Generator()]
        self._own = list(own)
        _copy(rng.GLOBAL, self._stand_ins)
        if is_distributed_run():
            _take_the_chiefs([*self._stand_ins, *self._own])
        self._at_first = copy.deepcopy([*self._stand_ins, *self._own])

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """The rank's own global generators go on afterwards as if nothing had been drawn."""
        python, numpy, cpu = self._stand_ins
        own = rng.capture()[:3]
        _set(
            rng.GLOBAL,
            (mt19937.python_state(python), mt19937.numpy_state(numpy), cpu.get_state()),
        )
        try:
            yield
        finally:
            _set(self._stand_ins, rng.capture()[:3])
            _set(rng.GLOBAL, own)

    def rewind(self) -> None:
        _copy(self._at_first, [*self._stand_ins, *self._own])


def _set(generators: Sequence[Any], states: Sequence[Any]) -> None:
    """Set Python's, NumPy's and torch's generator: quicker than `_copy`, for each batch."""
    mt19937.set_python_state(generators[0], states[0])
    mt19937.set_numpy_state(generators[1], states[1])
    generators[2].set_state(states[2])


def _copy(sources: Sequence[Any], targets: Sequence[Any]) -> None:
    for source, target in zip(sources, targets, strict=True):
        rng.stateful(target).load_state_dict(rng.stateful(source).state_dict())


def _take_the_chiefs(generators: Sequence[Any]) -> None:
    ranks, holders = control_group("calls"), [rng.stateful(each) for each in generators]
    states = [_to_json(each.state_dict()) for each in holders] if ranks.is_chief else None
    chiefs = ranks.gather("the other ranks to call split()", states)[0]
    if len(chiefs) != len(holders):
        raise ValueError(
            f"split() needs the same data on all ranks, but rank {ranks.rank}'s differs"
        )
    for holder, state in zip(holders, chiefs, strict=True):
        holder.load_state_dict(_from_json(state))


def _to_json(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return ["dict", {name: _to_json(each) for name, each in value.items()}]
    if isinstance(value, tuple | list):
        return ["tuple", [_to_json(each) for each in value]]
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, np.ndarray):
        return [value.dtype.name, value.tolist()]
    return ["plain", value]


def _from_json(pair: list[Any]) -> Any:
    kind, value = pair
    if kind == "dict":
        return {name: _from_json(each) for name, each in value.items()}
    if kind == "tuple":
        return tuple(map(_from_json, value))
    if kind == "bytes":
        return base64.b64decode(value)
    return value if kind == "plain" else np.array(value, dtype=kind)
