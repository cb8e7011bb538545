"""The tables in which a module keeps its own tensors and children, and the wrappers around it."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase

RunningNorm = _NormBase  # the base of every batch norm and instance norm

# Where each wrapper is defined, its name, and its child. Some take seconds to import, and none
# can be in use unless it was imported.
_WRAPPERS = [
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
]


def own_parameters(module: Module) -> dict[str, Any]:
    """The live table of a module's parameters, without its children's. A value may be None."""
    return module._parameters


def own_buffers(module: Module) -> dict[str, Tensor | None]:
    """The live table of a module's buffers, without its children's."""
    return module._buffers


def own_children(module: Module) -> dict[str, Module | None]:
    """The live table of a module's children. Unlike `named_children`, it keeps repeats."""
    return module._modules


def non_persistent_buffers(module: Module) -> set[str]:
    """The names of a module's own buffers that `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def has_forward_hook(module: Module, hook: object) -> bool:
    """Whether `hook` is registered to run after the module's forward pass."""
    return hook in module._forward_hooks.values()


def has_own_loader(module: Module) -> bool:
    """Whether code from outside `torch.nn` runs before a module's tensors are loaded."""
    methods = type(module)._load_from_state_dict, type(module).load_state_dict
    is_torchs = all(method.__module__.startswith("torch.nn.") for method in methods)
    return bool(module._load_state_dict_pre_hooks) or not is_torchs


def layer_versions(state: Mapping[str, Any]) -> Any:
    """The layers' versions, which `state_dict` attaches to its result; or None."""
    return getattr(state, "_metadata", None)


def set_layer_versions(state: Mapping[str, Any], versions: object) -> None:
    """Attach the layers' versions to an `OrderedDict`, for `load_state_dict` to find."""
    vars(state)["_metadata"] = versions


def is_extra_state(key: str) -> bool:
    """Whether a key of a `state_dict` holds what a layer's `get_extra_state` returned."""
    return key.rpartition(".")[2] == "_extra_state"


def convert_tensors(module: Module, function: Callable[[Tensor], Tensor]) -> None:
    """Replace a module's tensors with what `function` makes of them, as `Module.to` does."""
    module._apply(function)


class SelfConverting(Module):
    """A module that does the work of `to`, `cuda`, `half` and their like by its own method."""

    def _convert_tensors(self, function: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._convert_tensors(fn)
        return self


def detach_tables(double: Module) -> None:
    """Give a shallow copy of a module its own tables, without forward hooks or compiled code."""
    own = vars(double)
    for name, value in own.items():
        if isinstance(value, dict | list | set):
            own[name] = type(value)() if "forward" in name and "hooks" in name else copy.copy(value)
    own["_compiled_call_impl"] = None
    if hasattr(own.get("forward"), "_torchdynamo_orig_callable"):
        del own["forward"]


def without_wrapper_names(key: str) -> str:
    """A key of a `state_dict` that was taken with `torch.compile` or a like wrapper in place."""
    inner = {child for _, _, child in _WRAPPERS if child.startswith("_")}
    return ".".join(part for part in key.split(".") if part not in inner)


@contextlib.contextmanager
def unwrapped(module: Module) -> Iterator[Module]:
    """For the length of a block, put each wrapped module in the place of its wrapper.

    Unlike renaming keys, this gives the layers' own hooks and versions the names they expect.
    """
    if not isinstance(module, Module):
        raise TypeError(f"Expected a torch.nn.Module, got {type(module).__name__}")
    wrappers = {
        kind: child
        for home, name, child in _WRAPPERS
        if (kind := getattr(sys.modules.get(home), name, None))
    }
    kinds = tuple(wrappers)

    def inner(outer: Any) -> Any:
        while isinstance(outer, kinds):
            own = vars(outer)
            if own["_parameters"] or own["_buffers"] or len(own["_modules"]) != 1:
                break  # a subclass with state of its own, which must not be dropped
            outer = own["_modules"][next(c for k, c in wrappers.items() if isinstance(outer, k))]
        return outer

    root = inner(module)
    replaced, waiting, seen = [], [root], set()
    try:
        while waiting:
            parent = waiting.pop()
            if parent is None or id(parent) in seen:
                continue
            seen.add(id(parent))
            for name, child in list(parent._modules.items()):
                waiting.append(bare := inner(child))
                if bare is not child:
                    replaced.append((parent, name, child))
                    parent._modules[name] = bare
        yield root
    finally:
        for parent, name, child in replaced:
            parent._modules[name] = child
