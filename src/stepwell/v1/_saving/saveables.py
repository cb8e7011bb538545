"""Tensors as checkpoints hold them: by name, and in TensorFlow's layout for their layer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from stepwell._compat.modules import unwrapped
from stepwell._variables import (
    collect,
    module_of,
    name_if_unnamed,
    name_of,
    remember_module,
    required_name,
)
from stepwell.checkpoint._modules import misfit
from stepwell.checkpoint._tensors import why_unsavable
from stepwell.porting._layouts import Layout, layouts_of

VarList: TypeAlias = Module | Mapping[str, Tensor | Module] | Iterable[Tensor]
Parts: TypeAlias = dict[str, Tensor | Module]  # a module that is given alone is named ""

BATCH_COUNT = "num_batches_tracked"  # TensorFlow's batch norm has no such variable

_layouts = WeakIdKeyDictionary()  # by module


class Saveable(NamedTuple):
    tensor: Tensor
    layout: Layout = Layout()

    def to_file(self, value: Tensor | None = None) -> Tensor:
        """The tensor, or a slot or average of it, as TensorFlow lays it out."""
        value = self.tensor if value is None else value
        value = value.detach()
        return self.layout.to_tensorflow(value) if value.shape == self.tensor.shape else value

    def from_file(self, value: Any, *, reshape: bool = False, is_slot: bool = False) -> Tensor:
        """The reverse. If it does not fit, a ValueError with words to follow its name."""
        if not isinstance(value, Tensor):
            raise ValueError("holds strings in the checkpoint, but numbers in the model")
        own = self.tensor
        if not is_lazy(own):
            shape = own.shape if self.layout.shape is None else self.layout.shape
            if reshape and value.numel() == own.numel():
                value = value.reshape(shape)
            if value.shape != shape:
                raise ValueError(
                    f"has shape {list(value.shape)} in the checkpoint, but {list(shape)} is needed"
                )
            value = self.layout.from_tensorflow(value)
        if problem := misfit("", own, value, rounding=is_slot):
            raise ValueError(problem)
        return cast(Tensor, value).contiguous()


def parts_of(var_list: VarList) -> Parts:
    """A checked copy of `var_list`, by name."""
    if isinstance(var_list, Module):
        return {"": var_list}
    parts: Parts = {}
    if isinstance(var_list, Mapping):
        for name, part in var_list.items():
            if not isinstance(name, str) or not name:
                raise TypeError(f"var_list's keys must be names, got {name!r}")
            if not isinstance(part, Tensor | Module):
                raise TypeError(f"var_list[{name!r}] must be a tensor or a module, got {part!r}")
            parts[name] = part
        return parts
    for tensor in collect("var_list", var_list):
        if parts.setdefault(name := required_name(tensor, "Saver"), tensor) is not tensor:
            raise ValueError(f"Two variables are named {name!r}. Give var_list as a dict.")
    return parts


def saveables_of(parts: Parts) -> dict[str, Saveable]:
    """Each tensor as it is now: a module may have replaced some since the last call."""
    found: dict[str, Saveable] = {}
    bare: dict[Tensor, str] = {}
    layouts = _layouts_for_averages(parts)
    for prefix, part in parts.items():
        if isinstance(part, Module):
            own = saveables_in(part)
            remember_module(part, (each.tensor for each in own.values()))
            own = {f"{prefix}.{key}" if prefix else key: each for key, each in own.items()}
        elif bare.setdefault(part, prefix) != prefix:
            raise ValueError(f"One tensor is listed as both {bare[part]!r} and {prefix!r}")
        else:
            own = {prefix: Saveable(part, layouts.get(part, Layout()))}
        for name, saveable in own.items():
            if found.setdefault(name, saveable) is not saveable:
                raise ValueError(f"Two variables are named {name!r}")
            name_if_unnamed(saveable.tensor, name)
    return found


def saveables_in(module: Module) -> dict[str, Saveable]:
    """A module's parameters and buffers, by their keys in its state."""
    with unwrapped(module) as bare:
        state, live = bare.state_dict(keep_vars=True), {*bare.parameters(), *bare.buffers()}
    for key, value in state.items():
        if not isinstance(value, Tensor) or value not in live:
            raise TypeError(
                f"{key} of {type(module).__name__} is neither a parameter nor a buffer, and has no "
                "place in TensorFlow's format. Register it as a buffer, or use stepwell.Session."
            )
    # Finding the layouts may trace forward(), which is too slow and intrusive for every save.
    form = [(key, is_lazy(value) or value.shape) for key, value in state.items()]
    if _layouts.get(module, [None])[0] != form:
        _layouts[module] = form, layouts_of(module)
    layouts = _layouts[module][1]
    return {key: Saveable(value, layouts[key]) for key, value in state.items()}


def is_average_name(name: str, tensor: Tensor) -> bool:
    """Whether the tensor is listed under its average's name, to be restored from that."""
    return name.startswith(f"{name_of(tensor)}/")


def check_ready(name: str, tensor: Tensor, *, saving: bool) -> None:
    problem = why_unsavable(tensor) if saving else None
    if is_lazy(tensor):
        problem = "its lazy layer has not made it yet; run one forward pass first"
    elif tensor.layout != torch.strided or tensor.is_quantized:
        problem = "it is sparse or quantized, and TensorFlow's variables are plain dense tensors"
    elif not tensor.is_leaf:
        problem = "it is computed from other tensors, and is no variable"
    if problem:
        raise ValueError(f"{name} cannot be {'saved' if saving else 'restored'}: {problem}.")


def one_number(value: Any, *, whole: bool = False) -> Tensor:
    """A counter from a file. If it is none, a ValueError with words to follow its name."""
    if not isinstance(value, Tensor) or value.numel() != 1 or value.is_complex():
        raise ValueError("must be one number")
    if whole and not (float(value).is_integer() and 0 <= float(value) < 2**63):
        raise ValueError(f"must be a whole number >= 0, but is {value.item()}")
    return value.reshape(())


def assign(tensor: Tensor, value: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(value)


def _layouts_for_averages(parts: Parts) -> dict[Tensor, Layout]:
    """A dict that asks for a module's weights by their averages' names stands for that module.

    `ema.variables_to_restore()` is such a dict, and reads what `Saver(module)` wrote.
    """
    modules = {
        module: None
        for name, part in parts.items()
        if isinstance(part, Tensor) and is_average_name(name, part)
        if (module := module_of(part)) is not None
    }
    return {
        each.tensor: each.layout for module in modules for each in saveables_in(module).values()
    }
