"""Checks that another trainer's optimizer and scheduler states fit ours, and loads them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stepwell.checkpoint import _shards

# How a step is computed, which is this program's choice and may suit another device.
_EXECUTION = ("foreach", "fused", "capturable", "differentiable")
_SHOWN = ("lr", "weight_decay")


def misfits(
    optimizer: Optimizer,
    saved: Mapping[str, Any],
    own_keys: Mapping[Tensor, str],
    saved_keys: Sequence[str | None] | None,
) -> Iterator[str]:
    """Why `saved` is not a state of this optimizer. The keys name parameters in their models."""
    ours, theirs = optimizer.param_groups, saved["param_groups"]
    if [len(group["params"]) for group in ours] != [len(group["params"]) for group in theirs]:
        yield "its parameter groups are not the original's"
        return
    for group, old in zip(ours, theirs, strict=True):
        settings = (k for k, v in optimizer.defaults.items() if not isinstance(v, bool | None))
        if lacking := [key for key in settings if key not in old and key != "weight_decay"]:
            yield f"the original was of another kind, without {', '.join(lacking)}"
            return
        decays = (each.get("decoupled_weight_decay") for each in (group, old))
        if old.get("weight_decay") and set(decays) == {True, False}:
            yield "only one of the two decouples its weight decay, as AdamW does and Adam does not"
            return
    params = _numbered(optimizer, saved)
    if saved_keys is None and all("param_names" in group for group in theirs):
        saved_keys = [name for group in theirs for name in group["param_names"]]
    for position, (number, param) in enumerate(params.items()):
        key, old_key = own_keys.get(param), saved_keys and saved_keys[position]
        slots = [v for v in saved["state"].get(number, {}).values() if isinstance(v, Tensor)]
        if key and old_key and not f".{old_key}".endswith(f".{key}"):
            yield f"parameter {position} is {key}, but was {old_key}"
            return
        if (slots := [v for v in slots if v.ndim]) and not any(_fits(v, param) for v in slots):
            shapes = list(param.shape), list(slots[0].shape)
            yield f"parameter {position} ({key}) has shape {shapes[0]}, but had {shapes[1]}"
            return


def described(groups: Sequence[Mapping[str, Any]]) -> str:
    def one(group: Mapping[str, Any]) -> str:
        settings = "".join(f", {key} {float(group[key]):g}" for key in _SHOWN if key in group)
        return f"[{len(group['params'])} tensors{settings}]"

    return " ".join(map(one, groups))


def count_in(saved: Mapping[str, Any]) -> int | None:
    """The most steps that any parameter has had, if the optimizer counts them."""
    counts = (slots.get("step") for slots in saved["state"].values() if isinstance(slots, Mapping))
    return max((int(count) for count in counts if count is not None), default=None)


def load(optimizer: Optimizer, saved: Mapping[str, Any], step: int | None) -> None:
    params, state = _numbered(optimizer, saved), dict(saved)
    state["state"] = {
        number: {key: _shards.placed_slot(slot, params.get(number)) for key, slot in slots.items()}
        for number, slots in saved["state"].items()
    }
    state["param_groups"] = [
        {**own, **old, **{key: own[key] for key in _EXECUTION if key in own}}
        for own, old in zip(optimizer.param_groups, saved["param_groups"], strict=True)
    ]
    for own, group in zip(optimizer.param_groups, state["param_groups"], strict=True):
        for key in {"param_names", *_EXECUTION} - own.keys():
            group.pop(key, None)
        if "param_names" in own:  # the original's may have a wrapper's prefix
            group["param_names"] = own["param_names"]
    if "stepwell" in saved:
        like = {"stepwell": dict.fromkeys(saved["stepwell"], params)}
        state["stepwell"] = _shards.placed({"stepwell": saved["stepwell"]}, like)["stepwell"]
    optimizer.load_state_dict(state)
    # One of ours follows its schedule by its own count, which torch's SGD, for one, does not keep.
    counts = (loaded := optimizer.state_dict()).get("stepwell")
    if counts and "stepwell" not in saved and step is not None and counts["steps"] != step:
        counts.update(steps=step, updates=counts["updates"] or step)
        optimizer.load_state_dict(loaded)


def scheduler_misfit(scheduler: Any, saved: Mapping[str, Any]) -> str | None:
    settings = [key for key in scheduler.state_dict() if key[0] != "_" and key != "verbose"]
    if lacking := [key for key in settings if key not in saved]:
        return f"the original was of another kind, without {', '.join(lacking)}"
    return None


def load_scheduler(scheduler: Any, saved: Mapping[str, Any]) -> None:
    scheduler.load_state_dict(copy.deepcopy(dict(saved)))


def _numbered(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[Any, Tensor]:
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    params = (param for group in optimizer.param_groups for param in group["params"])
    return dict(zip(numbers, params, strict=True))


def _fits(slot: Tensor, param: Tensor) -> bool:
    """A factored slot has 1 for a dimension, or lacks one. A packed one is flat."""
    if slot.ndim != param.ndim:
        return not slot.is_floating_point() or set(slot.shape) <= {1, *param.shape}
    return all(size in (1, own) for size, own in zip(slot.shape, param.shape, strict=True))
