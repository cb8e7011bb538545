"""A module's state under its own names, whatever it is wrapped in."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from stepwell._compat.dtensor import local_tensor
from stepwell._compat.modules import (
    has_own_loader,
    is_extra_state,
    layer_versions,
    own_buffers,
    set_layer_versions,
    unwrapped,
)
from stepwell._messages import listed
from stepwell.checkpoint import _shards
from stepwell.checkpoint._omitted import Omitted
from stepwell.checkpoint._tensors import name_of
from stepwell.errors import CheckpointError


def module_state(module: Module) -> dict[str, Any]:
    """The `state_dict` that `module` would have without wrappers. Its tensors are the live ones."""
    with unwrapped(module) as bare:
        return bare.state_dict()


def parameter_keys(module: Module) -> dict[Tensor, str]:
    """Each parameter's key in `module_state`; of a tied one, the first."""
    keys: dict[Tensor, str] = {}
    with unwrapped(module) as bare:
        for key, value in bare.state_dict(keep_vars=True).items():
            if isinstance(value, torch.nn.Parameter):
                keys.setdefault(value, key)
    return keys


def mismatches(module: Module, saved: Mapping[str, Any]) -> list[str]:
    """Every reason why `saved` does not fit `module`."""
    with unwrapped(module) as bare:
        own = bare.state_dict()
        found = [f"{key} is not in the checkpoint" for key in own if key not in saved]
        found += [
            f"{key} is in the checkpoint, but not in the model" for key in saved if key not in own
        ]
        for key in own:
            if key in saved and (problem := misfit(bare, key, own[key], saved[key])):
                found.append(f"{key} {problem}")
        return found


def load_module(module: Module, saved: Mapping[str, Any]) -> None:
    """Copy `saved` into `module`. If they do not fit, raise and change nothing."""
    if found := mismatches(module, saved):
        raise CheckpointError("\n  ".join(["The checkpoint does not fit the model:", *found]))
    with unwrapped(module) as bare:
        own = bare.state_dict(keep_vars=True)
        warn_if_untied((key, own[key], value) for key, value in saved.items() if key in own)
        load_some(bare, saved, layer_versions(saved))


def load_some(bare: Module, values: Mapping[str, Any], versions: object = None) -> None:
    """Load values that are known to fit. The rest of the module stays as it is."""
    own = bare.state_dict()
    # Some layers' loaders need all their keys, so the rest is loaded onto itself.
    state = OrderedDict((key, value) for key, value in own.items() if not is_extra_state(key))
    state.update((key, value) for key, value in values.items() if not is_lazy(value))
    for key in [key for key, value in state.items() if isinstance(value, Omitted)]:
        del state[key]
    state = _shards.placed(state, own)
    set_layer_versions(state, versions or layer_versions(own))
    bare.load_state_dict(state, strict=False)


def warn_if_untied(assignments: Iterable[tuple[str, object, object]]) -> None:
    """Of names, the model's values and new ones in the order of loading: warn if two differing
    tensors are to fill one."""
    last: dict[int, tuple[str, object]] = {}
    lost = []
    for name, own, value in assignments:
        if isinstance(own, Tensor) and not isinstance(value, Omitted):
            if (before := last.get(id(own))) and _differ(before[1], value):
                lost.append(f"{name} overwrites {before[0]}")
            last[id(own)] = name, value
    if lost:
        warnings.warn(
            f"The model ties tensors that differ in the checkpoint, so {listed(lost, 3)}. Untie "
            "them in the model; or, in a warm start, name the one to keep in assignment_map.",
            stacklevel=4,
        )


def _differ(one: object, other: object) -> bool:
    if one is other or not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return one is not other  # what is still unread is one object if it was saved tied
    if is_lazy(one) or is_lazy(other) or one.is_quantized:
        return False
    one, other = (local_tensor(each).to_dense() for each in (one, other))
    return one.shape != other.shape or bool(((one != other) & ~(one.isnan() & other.isnan())).any())


def misfit(
    bare: Module | None, key: str, own: Any, saved: Any, *, rounding: bool = False
) -> str | None:
    """Why `saved` cannot replace `own`, as words to follow its name.

    `rounding` allows a narrower floating-point type.
    """
    if not isinstance(own, Tensor) or is_extra_state(key):
        return None
    if isinstance(saved, Omitted):
        return saved.misfit(own)
    if not isinstance(saved := _shards.outline(saved), Tensor):
        return f"is a {type(saved).__name__} in the checkpoint, but a tensor in the model"
    if is_lazy(saved):
        return None if is_lazy(own) else "was saved before its lazy layer had made it"
    if not is_lazy(own):
        if own.is_meta:
            return "is on the meta device in the model, where it can hold nothing; use to_empty()"
        if saved.shape != own.shape and not (bare is not None and _resizes_on_loading(bare, key)):
            theirs, ours = list(saved.shape), list(own.shape)
            return f"has shape {theirs} in the checkpoint, but {ours} in the model"
        if saved.layout != own.layout:
            return f"is {saved.layout} in the checkpoint, but {own.layout} in the model"
    rounds = rounding and saved.dtype.is_floating_point and own.dtype.is_floating_point
    if not rounds and not _holds(own.dtype, saved.dtype):
        return (
            f"is {name_of(saved.dtype)} in the checkpoint, which the model's "
            f"{name_of(own.dtype)} cannot hold"
        )
    return None


def _resizes_on_loading(bare: Module, key: str) -> bool:
    """A buffer may, if its layer has its own way to load, as quantization's observers have."""
    path, _, name = key.rpartition(".")
    try:
        owner = bare.get_submodule(path)
    except AttributeError:
        return False
    homes = ("torch.ao.quantization.", "torchao.quantization.")
    if any(kind.__module__.startswith(homes) for kind in type(owner).__mro__):
        return True
    return name in own_buffers(owner) and has_own_loader(owner)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether each value of `narrow` is one of `wide` too."""
    if wide == narrow or narrow == torch.bool:
        return True
    if wide == torch.bool or (narrow.is_complex and not wide.is_complex):
        return False
    wide_is_float, narrow_is_float = (d.is_floating_point or d.is_complex for d in (wide, narrow))
    try:
        if narrow_is_float:
            ours, theirs = torch.finfo(wide), torch.finfo(narrow)
            return ours.eps <= theirs.eps and ours.max >= theirs.max and ours.tiny <= theirs.tiny
        whole = torch.iinfo(narrow)
        if wide_is_float:
            return max(whole.max, -whole.min) <= 2 / torch.finfo(wide).eps
        return torch.iinfo(wide).min <= whole.min and whole.max <= torch.iinfo(wide).max
    except (TypeError, NotImplementedError):  # a float into an integer, or a dtype with no range
        return False
