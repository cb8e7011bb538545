"""The live variables of one run, which all its modules share."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from stepwell._compat.modules import convert_tensors, own_buffers, own_parameters
from stepwell.errors import GraphError
from stepwell.graph._devices import CPU
from stepwell.graph._restoring import Restorer
from stepwell.graph._roles import Roles


class Variables:
    def __init__(self, roles: Roles, restorer: Restorer) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.keys: dict[str, str] = {}  # each one's name in a state_dict
        self.faults: dict[str, str] = {}  # why a variable has no value
        self._holders: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        taken = {*dir(nn.Module()), "inputs", "outputs"}
        for name in roles.variables:
            if name in roles.slots:
                continue
            try:
                value = restorer.value(name)
            except GraphError as error:
                if name in restorer.entries:
                    raise
                self.faults[name] = str(error)  # which matters only to a module that reads it
                continue
            if isinstance(value, Tensor):
                self.tensors[name] = nn.Parameter(value) if name in roles.trainable else value
                key = name.replace(".", "_")  # torch takes a dot for a submodule
                while key in taken or not key or (key != name and key in roles.variables):
                    key += "_"
                taken.add(key)
                self.keys[name] = key
        self._float32 = [n for n, each in self.tensors.items() if each.dtype == torch.float32]

    def placement(self) -> tuple[torch.device, torch.dtype]:
        """Where the variables are, and what those that were float32 have been made."""
        if self._float32:
            tensor = self.tensors[self._float32[0]]
            return tensor.device, tensor.dtype
        return next((tensor.device for tensor in self.tensors.values()), CPU), torch.float32

    def lend(self, module: nn.Module, names: Iterable[str]) -> None:
        for name in names:
            tensor = self.tensors[name]
            if isinstance(tensor, nn.Parameter):
                module.register_parameter(self.keys[name], tensor)
            else:
                module.register_buffer(self.keys[name], tensor)
        self.watch(module)

    def watch(self, module: nn.Module) -> None:
        self._holders.add(module)

    def adopt(self, module: nn.Module) -> None:
        """Give every module the tensors that this one now has."""
        held: dict[str, Any] = {**own_parameters(module), **own_buffers(module)}
        self.tensors.update({name: held[key] for name, key in self.keys.items() if key in held})
        for holder in self._holders:
            for name, key in self.keys.items():
                tables: tuple[dict[str, Any], ...] = own_parameters(holder), own_buffers(holder)
                for table in tables:
                    if key in table:
                        table[key] = self.tensors[name]

    def convert(self, function: Callable[[Tensor], Tensor]) -> None:
        """`Module.to` and its like, for all at once, so that no module is left on two devices."""
        everything = nn.Module()
        self.lend(everything, self.tensors)
        before = dict(own_buffers(everything))
        convert_tensors(everything, function)
        for key, old in before.items():  # torch keeps a parameter's identity, but not a buffer's
            new = own_buffers(everything)[key]
            if old is not None and new is not None and old.is_meta == new.is_meta:
                old.data = new
                own_buffers(everything)[key] = old
        self.adopt(everything)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_holders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _holders=weakref.WeakSet())
