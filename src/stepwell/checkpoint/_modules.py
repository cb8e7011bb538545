"""A module's state under its own names, whatever it is wrapped in."""

from __future__ import annotations

import contextlib
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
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
    own_children,
    own_parameters,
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
        shared = {key: saved[key] for key in own if key in saved}
        return found + [f"{key} {problem}" for key, problem in misfits(bare, shared).items()]


def takes_shapes_from(module: Module, saved: Mapping[str, Any]) -> bool:
    """Whether loading `saved`, which fits, gives one of the module's parameters its shape."""
    return any(
        is_lazy(param) or getattr(_shards.outline(saved[key]), "shape", None) != param.shape
        for param, key in parameter_keys(module).items()
    )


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


def misfits(bare: Module, values: Mapping[str, Any], *, rounding: bool = False) -> dict[str, str]:
    """The `misfit` of each of these values for a module's keys, where there is one."""
    own = bare.state_dict()
    resized = _resized_on_loading(bare, values)
    found = {
        key: misfit(key, own[key], value, rounding=rounding, any_shape=key in resized)
        for key, value in values.items()
    }
    return {key: problem for key, problem in found.items() if problem}


def misfit(
    key: str, own: Any, saved: Any, *, rounding: bool = False, any_shape: bool = False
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
        if saved.shape != own.shape and not any_shape:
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


def _resized_on_loading(bare: Module, values: Mapping[str, Any]) -> set[str]:
    """The keys whose tensors the module itself gives the shapes of `values`, as observers do.

    Only its own code can tell, so the layers in question are loaded, and then put back.
    """
    own = bare.state_dict(keep_vars=True)
    theirs = {key: _shards.outline(v) for key, v in values.items() if not is_extra_state(key)}
    plain = [key for key in theirs if _is_plain(own[key]) and _is_plain(theirs[key])]
    shapes = {key: theirs[key].shape for key in plain if theirs[key].shape != own[key].shape}
    if not shapes or not any(map(has_own_loader, bare.modules())):
        return set()
    layers = {key.rpartition(".")[0] for key in shapes}
    tried = [key for key in plain if key.rpartition(".")[0] in layers]
    with _put_back(bare, {key: own[key] for key in tried}):
        with contextlib.suppress(Exception):  # torch goes on past a misfit, and raises at the end
            load_some(bare, {key: values[key] for key in tried})
        now = bare.state_dict(keep_vars=True)
        # A new parameter in the place of one would not be the one that an optimizer trains.
        kept = (key for key in shapes if now[key] is own[key] or not own[key].requires_grad)
        return {key for key in kept if now[key].shape == shapes[key]}


@contextlib.contextmanager
def _put_back(bare: Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Undo a load of some of a module's `tensors`, whether it replaces or changes them."""
    kinds = own_parameters, own_buffers, own_children
    tables: list[Any] = [kind(layer) for layer in bare.modules() for kind in kinds]
    entries = [dict(table) for table in tables]
    copies = {key: tensor.detach().clone() for key, tensor in tensors.items()}
    try:
        yield
    finally:
        with contextlib.suppress(Exception):  # for the attributes that a loader keeps in step
            load_some(bare, copies)
        for table, before in zip(tables, entries, strict=True):
            table.update(before)
        for key, tensor in tensors.items():
            if tensor.shape == copies[key].shape:
                tensor.data.copy_(copies[key])
            else:
                tensor.data = copies[key]


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and not _shards.is_split(value)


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
