"""A part of an imported graph as an `nn.Module`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from stepwell._compat.compiler import not_traced, outside_the_trace
from stepwell._messages import listed
from stepwell.errors import GraphError
from stepwell.graph._devices import moved
from stepwell.graph._forward import NamedInputs
from stepwell.graph._functions import is_inlined, starts_training
from stepwell.graph._inputs import describe, prepared
from stepwell.graph._nodes import Ref
from stepwell.graph._ops.lookups import wants_rows
from stepwell.graph._program import Program
from stepwell.graph._roles import Roles
from stepwell.graph._subgraph import Subgraph
from stepwell.graph._tracing import Known, traced
from stepwell.graph._variables import Variables

_AS_FOR_INFERENCE = (
    "{}, so they are computed as for inference in both modes: any dropout is off, and any batch "
    "norm keeps its saved statistics."
)
_NOT_TRAINING = (
    "A module of a SavedModel starts in eval() mode, and this one is being trained so. Call "
    "train() for the saved training function, with its dropout and batch norm, or eval() to go on."
)


class GraphModule(NamedInputs):
    """A part of a graph, which takes `inputs` in order or by name, and returns `outputs`."""

    def __init__(
        self,
        roles: Roles,
        variables: Variables,
        inputs: Mapping[str, Ref],
        outputs: Sequence[tuple[str, Ref]],
        fixed: Callable[[str], Any],
    ) -> None:
        super().__init__()
        self.outputs = tuple(name for name, _ in outputs)
        self._roles, self._variables = roles, variables
        self._fed = {ref: describe(roles.graph, ref) for ref in inputs.values()}
        self._fetched = tuple(ref for _, ref in outputs)
        self._take(list(inputs), [name for name, ref in inputs.items() if self._fed[ref].optional])
        self._programs: dict[tuple[bool, tuple[Ref, ...]], Program] = {}
        self._warnings: dict[str, str] = {}  # by what is to bring each on
        self._in_training, lack = self._find_training_function()
        if roles.is_object_based:
            self.training = False
            self._warnings["train()"] = lack and _AS_FOR_INFERENCE.format(lack)
            self._warnings["backward"] = self._warnings["train()"] or _NOT_TRAINING
        read = set(self._program(self.training, tuple(self._fed)).variables)
        required = tuple(ref for ref, each in self._fed.items() if not each.optional)
        read.update(*(self._part(training, required)[0].nodes for training in (False, True)))
        self._lent = [name for name in variables.tensors if name in read]
        variables.lend(self, self._lent)
        # Slots, strings and tables are neither parameters nor buffers.
        fixable = [*roles.variables, *sorted(roles.tables)]
        self._fixed = {n: fixed(n) for n in fixable if n in read and n not in variables.tensors}
        self.register_load_state_dict_post_hook(_share)  # type: ignore[no-untyped-call]

    def forward(self, /, *values: Any, **named: Any) -> Any:
        given = self._in_order(values, named)
        if torch.compiler.is_dynamo_compiling() and self._takes_tensors() and _are_numbers(given):
            from stepwell.graph._compiling import call

            held = [getattr(self, self._variables.keys[name]) for name in self._lent]
            outputs = call(self._token, self.training, len(given), *given, *held)
        else:
            outputs = self._run(self.training, given, None, torch.compiler.is_exporting())
        return self._returned(outputs)

    @not_traced
    def _run(
        self, training: bool, values: Sequence[Any], held: Sequence[Tensor] | None, tracing: bool
    ) -> tuple[Any, ...]:
        """The outputs. `held` stands in for the module's own parameters and buffers."""
        own = {} if held is None else dict(zip(self._lent, held, strict=True))
        device, floats = self._variables.placement()
        fed = self._traced_feed(values) if tracing else self._feed(values)
        program = self._program(training, tuple(fed))
        if self._warnings:
            self._warn("training call" if training else "evaluating call")
        state = [self._read(name, own, device) for name in program.variables]
        if tracing:
            self._check_traceable(program)
            outputs, news = traced(program, list(fed.values()), state, device, floats)
        else:
            outputs, news = program(list(fed.values()), state, device, floats)
        if training and news:
            with torch.no_grad():
                for name, new in zip(program.written, news, strict=True):
                    self._held(name, own).copy_(new)
        if "backward" in self._warnings and not tracing:
            for each in outputs:
                if isinstance(each, Tensor) and each.grad_fn is not None:
                    each.register_hook(lambda _: self._warn("backward"))
        return tuple(outputs)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._warnings.pop("backward", None)
        if mode:
            self._warn("train()")
        return self

    def extra_repr(self) -> str:
        return f"inputs={list(self.inputs)}, outputs={list(self.outputs)}"

    def _returned(self, outputs: Sequence[Any]) -> Any:
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _takes_tensors(self) -> bool:
        return not self._fixed

    def _feed(self, values: Sequence[Any]) -> dict[Ref, Any]:
        given = zip(self._fed, values, strict=True)
        return self._prepared({ref: value for ref, value in given if value is not None})

    def _prepared(self, given: Mapping[Ref, Any]) -> dict[Ref, Any]:
        device, floats = self._variables.placement()
        return {
            ref: prepared(value, self._fed[ref], device, floats) for ref, value in given.items()
        }

    def _traced_feed(self, values: Sequence[Any]) -> dict[Ref, Any]:
        """An input that is a plain number, such as a flag for training, can choose a branch."""
        if not self._takes_tensors():
            raise GraphError("A module with features, strings or tables cannot be traced.")
        fed = self._feed([each if isinstance(each, Tensor) else None for each in values])
        numbers = [_number(each) for each in values]
        with outside_the_trace():
            fed |= {ref: Known(value) for ref, value in self._feed(numbers).items()}
        return {ref: fed[ref] for ref in self._fed if ref in fed}

    def _check_traceable(self, program: Program) -> None:
        """The backward pass of a traced program has neither sparse nor custom gradients."""
        if torch.is_grad_enabled() and not torch.compiler.is_exporting():
            tensors = (self._variables.tensors[name] for name in self._lent)
            if program.replaces_gradients or any(map(wants_rows, tensors)):
                raise GraphError("This module's gradients cannot be traced.")

    def _find_training_function(self) -> tuple[dict[Ref, Ref], str]:
        """Where the module's tensors are in a SavedModel's graph for training; or why nowhere."""
        none = "This SavedModel holds no function for training these outputs"
        if (roles := self._roles.for_training) is None:
            return {}, none
        calls = {now: before for before, now in self._roles.graph.moved.items()}
        named = {ref: calls.get(ref, ref) for ref in (*self._fed, *self._fetched)}
        twins = {ref: roles.graph.moved.get(name, name) for ref, name in named.items()}
        if any(is_inlined(ref.node) or ref.node not in roles.graph.nodes for ref in named.values()):
            return {}, none
        subgraph = Subgraph(
            roles, map(twins.__getitem__, self._fetched), [twins[r] for r in self._fed]
        )
        if not any(map(starts_training, subgraph.nodes)):
            return {}, none
        if ops := ", ".join(subgraph.unsupported()):
            return {}, f"Training these outputs needs ops that are not supported ({ops})"
        return twins, ""

    def _part(self, training: bool, given: Sequence[Ref]) -> tuple[Subgraph, Sequence[Ref]]:
        """The nodes that a call runs, and its outputs among them."""
        roles, fetched = self._roles, self._fetched
        if training and self._in_training and roles.for_training:
            roles, twins = roles.for_training, self._in_training
            fetched, given = tuple(twins[ref] for ref in fetched), [twins[ref] for ref in given]
        subgraph = Subgraph(roles, fetched, given)
        if training:
            subgraph.add_updates()
        return subgraph, fetched

    def _program(self, training: bool, given: tuple[Ref, ...]) -> Program:
        if (training, given) not in self._programs:
            subgraph, fetched = self._part(training, given)
            program = self._programs[training, given] = Program(subgraph, fetched)
            if skipped := subgraph.skipped:
                targets = sorted({self._roles.targets[name] for name in skipped})
                needs = sorted({need for each in skipped.values() for need in each})
                self._warnings["training call"] = (
                    f"This module does not update {', '.join(targets)}, as that needs inputs or "
                    f"ops that it lacks: {', '.join(needs)}. Add them, or call eval()."
                )
            if program.fixed_dropouts and not training:
                self._warnings["evaluating call"] = (
                    f"eval() cannot switch off the dropout at {listed(program.fixed_dropouts, 3)}, "
                    "so the outputs are random. Make its rate or its flag an input, and feed that."
                )
        return self._programs[training, given]

    def _warn(self, occasion: str) -> None:
        if message := self._warnings.pop(occasion, ""):
            warnings.warn(message, stacklevel=8 if occasion.endswith("call") else 3)

    def _held(self, name: str, own: Mapping[str, Tensor]) -> Any:
        return own[name] if own else getattr(self, self._variables.keys[name])

    def _read(self, name: str, own: Mapping[str, Tensor], device: torch.device) -> Any:
        if name in self._fixed:
            return moved(self._fixed[name], device)
        # A later call may write the variable before this one's backward pass has used it.
        trained = self._roles.for_training if self._in_training else None
        value = self._held(name, own)
        return value.clone() if name in (trained or self._roles).changing else value

    def _convert_tensors(self, function: Callable[[Tensor], Tensor]) -> None:
        self._variables.adopt(self)
        self._variables.convert(function)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_programs": {}}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_lent" not in state:  # pickled by the first release
            keys, own = self._variables.keys, self.state_dict()
            self._lent = [name for name in self._variables.tensors if keys[name] in own]
            self._warnings, self._in_training = {}, {}
            fed = zip(self.inputs, self._fed.values(), strict=True)
            self._optional = frozenset(name for name, each in fed if each.optional)
        self._take(self.inputs, self._optional)
        self._variables.watch(self)


class SignatureModule(GraphModule):
    """A SavedModel's signature, which returns its outputs by key."""

    def _returned(self, outputs: Sequence[Any]) -> Any:
        return dict(zip(self.outputs, outputs, strict=True))


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(each is None or isinstance(each, (Tensor, float, int)) for each in values)


def _number(value: Any) -> Any:
    """An input that is no tensor. A tracer's symbol gives way to the number that it stands for."""
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return None if isinstance(value, Tensor) else value


def _share(module: GraphModule, incompatible_keys: object) -> None:
    module._variables.adopt(module)  # `assign=True` has put other tensors there
