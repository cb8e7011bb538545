"""A part of an imported graph as an `nn.Module`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell._compat.modules import SelfConverting
from stepwell.graph._devices import moved
from stepwell.graph._inputs import describe, prepared
from stepwell.graph._nodes import Ref
from stepwell.graph._program import Program
from stepwell.graph._roles import Roles
from stepwell.graph._subgraph import Subgraph
from stepwell.graph._variables import Variables


class GraphModule(SelfConverting):
    """A part of a graph, which takes `inputs` in order or by name, and returns `outputs`."""

    def __init__(
        self,
        roles: Roles,
        variables: Variables,
        inputs: dict[str, Ref],
        outputs: Sequence[tuple[str, Ref]],
        fixed: Callable[[str], Any],
    ) -> None:
        super().__init__()
        self.inputs, self.outputs = tuple(inputs), tuple(name for name, _ in outputs)
        self._roles, self._variables = roles, variables
        self._fed = {ref: describe(roles.graph, ref) for ref in inputs.values()}
        self._fetched = tuple(ref for _, ref in outputs)
        self._programs: dict[tuple[bool, tuple[Ref, ...]], Program] = {}
        self._warning = ""
        given = tuple(self._fed)
        required = tuple(ref for ref in given if not self._fed[ref].optional)
        program = self._program(True, given)
        read = {*program.variables, *self._subgraph(True, required).nodes}
        variables.lend(self, [name for name in variables.tensors if name in read])
        # Slots and strings are neither parameters nor buffers.
        self._fixed = {
            name: fixed(name)
            for name in roles.variables
            if name in read and name not in variables.tensors
        }
        self.register_load_state_dict_post_hook(_share)  # type: ignore[no-untyped-call]

    def forward(self, *values: Any, **named: Any) -> Any:
        given = self._given(values, named)
        program = self._program(self.training, tuple(given))
        if self._warning and self.training:
            warning, self._warning = self._warning, ""
            warnings.warn(warning, stacklevel=4)
        device, floats = self._variables.placement()
        fed = [prepared(value, self._fed[ref], device, floats) for ref, value in given.items()]
        state = [self._read(name, device) for name in program.variables]
        outputs, news = program(fed, state, device, floats)
        if self.training and news:
            with torch.no_grad():
                for name, new in zip(program.written, news, strict=True):
                    self._held(name).copy_(new)
        return outputs[0] if len(outputs) == 1 else outputs

    def extra_repr(self) -> str:
        return f"inputs={list(self.inputs)}, outputs={list(self.outputs)}"

    def _given(self, values: tuple[Any, ...], named: dict[str, Any]) -> dict[Ref, Any]:
        if len(values) > len(self.inputs):
            raise TypeError(f"The module takes {list(self.inputs)}, but got {len(values)} inputs")
        if wrong := named.keys() - self.inputs[len(values) :]:
            raise TypeError(
                f"The input {min(wrong)!r} is unknown or given twice: the module takes "
                f"{list(self.inputs)}"
            )
        given = {}
        for place, (name, ref) in enumerate(zip(self.inputs, self._fed, strict=True)):
            value = values[place] if place < len(values) else named.get(name)
            if value is not None:
                given[ref] = value
            elif not self._fed[ref].optional:
                raise TypeError(f"The input {name!r} is missing, of {list(self.inputs)}")
        return given

    def _subgraph(self, training: bool, given: tuple[Ref, ...]) -> Subgraph:
        subgraph = Subgraph(self._roles, self._fetched, given)
        if training:
            subgraph.add_updates()
        return subgraph

    def _program(self, training: bool, given: tuple[Ref, ...]) -> Program:
        if (training, given) not in self._programs:
            subgraph = self._subgraph(training, given)
            self._programs[training, given] = Program(subgraph, self._fetched)
            if skipped := subgraph.skipped:
                targets = sorted({self._roles.targets[name] for name in skipped})
                needs = sorted({need for each in skipped.values() for need in each})
                self._warning = (
                    f"This module does not update {', '.join(targets)}, as that needs inputs or "
                    f"ops that it lacks: {', '.join(needs)}. Add them, or call eval()."
                )
        return self._programs[training, given]

    def _held(self, name: str) -> Any:
        if name in self._fixed:
            return self._fixed[name]
        return getattr(self, self._variables.keys[name])

    def _read(self, name: str, device: torch.device) -> Any:
        value = self._held(name)
        if name in self._fixed:
            return moved(value, device)
        # A later call may write the variable before this one's backward pass has used it.
        return value.clone() if name in self._roles.changing else value

    def _convert_tensors(self, function: Callable[[Tensor], Tensor]) -> None:
        self._variables.adopt(self)
        self._variables.convert(function)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_programs": {}}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._variables.watch(self)


def _share(module: GraphModule, incompatible_keys: object) -> None:
    module._variables.adopt(module)  # `assign=True` has put other tensors there
