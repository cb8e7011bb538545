"""Serves `get_optimizer_state_dict` and its kin in `torch.distributed.checkpoint.state_dict`.

They assume two things that do not hold here: that a step with zero gradients and `lr=0` only
creates state, and that a state dict has nothing but "state" and "param_groups". Such a step can
also be a real one, so `_compat.distributed_state_dict` finds their calls.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from stepwell.optim._extras import AVERAGE, EXTRAS
from stepwell.optim._master_weights import kept_bytes
from stepwell.optim._operands import prepare_slots
from stepwell.optim._state import OptimizerState
from stepwell.optim._tracer import Tracer
from stepwell.optim._view import OptimizerView, members_of, parameters_in

_PREFIX = "stepwell_"


@torch.inference_mode(False)
@torch.no_grad()
def create_state(view: OptimizerView) -> None:
    """Make the slots of the parameters that have a gradient, and no step."""
    # The caller has set each rate to zero, and a slot may start from the rate.
    groups = [{**g, "lr": view.state.rates.initial(index)} for index, g in enumerate(view.groups)]
    tracer = Tracer(view)
    for member in members_of(groups):
        if member.param.grad is not None:
            prepare_slots(view, member, tracer.trace(member))


def needs_own_part(state: OptimizerState) -> bool:
    """Whether torch's keys cannot resume the run. If they can, torch's own checkpoints load too."""
    options = state.options
    counts_steps = options.skip_nonfinite or options.like_tensorflow or state.rates.has_schedule
    draws = options.gradient_noise or options.stochastic_rounding or options.state_dtype
    keeps_tensors = options.ema_decay is not None or options.master_bits or options.track_updates
    return bool(counts_steps or draws or keeps_tensors or state.extras)


def fold(
    view: OptimizerView, saved: dict[str, Any], part: dict[str, Any], tables: Mapping[str, str]
) -> None:
    """Put our own part's `tables` among the parameters' state, and the rest in the groups."""
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    trained = {
        n: p for n, p in zip(numbers, parameters_in(view.groups), strict=True) if p.requires_grad
    }
    # Only what a new optimizer's state dict has room for is read from a checkpoint.
    options = view.state.options
    for number, param in trained.items():
        if options.ema_decay is not None and number not in part[tables[AVERAGE]]:
            part[tables[AVERAGE]][number] = EXTRAS[AVERAGE].create(param, param)
        for key in kept_bytes(options) if param.dtype is torch.bfloat16 else ():
            if number not in part[tables[key]]:
                part[tables[key]][number] = EXTRAS[key].create(param, 0)
    for name, entry in part.items():
        if name not in tables.values():
            for group in saved["param_groups"]:
                group[_PREFIX + name] = entry
            continue
        for number, value in entry.items():
            saved["state"][number] = {**saved["state"].get(number, {}), _PREFIX + name: value}
    if saved["state"] and not view.slots:  # torch wants state for all parameters or for none
        saved["state"] = {number: {} for number in trained} | saved["state"]


def unfold(
    saved: dict[str, Any], tables: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Undo `fold`: torch's part of the state dict, and ours, which is empty if there is none."""
    part = _ours(saved["param_groups"][0]) if saved["param_groups"] else {}
    if not part:
        return saved, {}
    for table in tables.values():
        key = _PREFIX + table
        part[table] = {n: state[key] for n, state in saved["state"].items() if key in state}
    states = {number: _torchs(state) for number, state in saved["state"].items()}
    return {
        "state": {number: state for number, state in states.items() if state},
        "param_groups": [_torchs(group) for group in saved["param_groups"]],
    }, part


def _ours(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(_PREFIX): v for k, v in entries.items() if str(k).startswith(_PREFIX)}


def _torchs(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in entries.items() if not str(k).startswith(_PREFIX)}
