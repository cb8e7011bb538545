"""TensorFlow's `Optimizer` interface, on top of a `stepwell.optim` optimizer."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from stepwell._arguments import choice
from stepwell._variables import Variables, collect, leaves_of, name_of
from stepwell.optim import FusedOptimizer
from stepwell.optim._interface import (
    EXTRAS,
    SlotSpec,
    StepInputs,
    apply_gradients,
    forget_plan,
    state_of,
)
from stepwell.optim._named_slots import SlotOwner, attach, register, waiting_for
from stepwell.schedules._schedule import Schedule
from stepwell.v1._global_step import assert_global_step
from stepwell.v1._optimizers.argument_names import rename_setting
from stepwell.v1._optimizers.gradients import check_aggregation_method
from stepwell.v1._optimizers.own_state import OwnState
from stepwell.v1._optimizers.subclassing import UpdateMethods

# A number, or something that gives one anew for each step.
Live: TypeAlias = float | Tensor | Callable[[], Any]
Loss: TypeAlias = Tensor | Callable[[], Tensor]
Pair: TypeAlias = tuple[Tensor | None, Tensor]


class Optimizer(UpdateMethods, SlotOwner):
    """Computes and applies gradients at once, as in TensorFlow's eager mode.

    `use_locking`, `gate_gradients`, `aggregation_method` and `colocate_gradients_with_ops` are
    accepted, and change no result.

    A subclass gives its own update as in TensorFlow, by `_create_slots`, `_prepare`,
    `_apply_dense`, `_apply_sparse` and `_finish`, or by their `_resource_` spellings.
    """

    GATE_NONE = 0
    GATE_OP = 1
    GATE_GRAPH = 2

    # TensorFlow's name for each slot and ours, in the order in which TensorFlow creates them.
    _slot_keys: ClassVar[dict[str, str]] = {}
    _passed_over: Sequence[str] = ()  # the update's methods that a built-in's subclass defines

    def __init__(self, use_locking: bool, name: str) -> None:
        if not name:
            raise ValueError(f"name must be the optimizer's name, got {name!r}")
        self._name = name
        self._use_locking = use_locking
        self._fused: FusedOptimizer | None = None
        self._live: dict[str, Any] = {}
        if self._overridden():
            self._own = OwnState(name)
            register(self)

    def get_name(self) -> str:
        return self._name

    def minimize(
        self,
        loss: Loss,
        global_step: Tensor | None = None,
        var_list: Variables | None = None,
        gate_gradients: int = GATE_OP,
        aggregation_method: int | None = None,
        colocate_gradients_with_ops: bool = False,
        name: str | None = None,
        grad_loss: Tensor | None = None,
    ) -> None:
        """`compute_gradients`, then `apply_gradients`."""
        pairs = self.compute_gradients(
            loss,
            var_list=var_list,
            gate_gradients=gate_gradients,
            aggregation_method=aggregation_method,
            colocate_gradients_with_ops=colocate_gradients_with_ops,
            grad_loss=grad_loss,
        )
        self.apply_gradients(pairs, global_step=global_step, name=name)

    def compute_gradients(
        self,
        loss: Loss,
        var_list: Variables | None = None,
        gate_gradients: int = GATE_OP,
        aggregation_method: int | None = None,
        colocate_gradients_with_ops: bool = False,
        grad_loss: Tensor | None = None,
    ) -> list[Pair]:
        """A (gradient, variable) pair for each variable; by default, for each leaf of the loss.

        The gradient is None where the loss does not depend on the variable. `.grad` is not used.
        """
        choice("gate_gradients", gate_gradients, [self.GATE_NONE, self.GATE_OP, self.GATE_GRAPH])
        check_aggregation_method(aggregation_method)
        if callable(loss):
            with torch.enable_grad():
                loss = loss()
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss must be a tensor or a function that returns one, got {loss!r}")
        variables = leaves_of(loss) if var_list is None else collect("var_list", var_list)
        if not variables:
            raise ValueError("No variables to optimize. Does the loss require a gradient?")
        found: dict[Tensor, Tensor | None] = {}
        if loss.requires_grad and (trainable := [v for v in variables if v.requires_grad]):
            seed = torch.ones_like(loss)
            if grad_loss is not None:
                seed = torch.as_tensor(grad_loss, dtype=loss.dtype, device=loss.device)
            # The graph stays, as TensorFlow's does, for a second optimizer on the same loss.
            values = torch.autograd.grad(
                loss, trainable, seed, retain_graph=True, allow_unused=True
            )
            found = dict(zip(trainable, values, strict=True))
        return [(found.get(variable), variable) for variable in variables]

    def apply_gradients(
        self,
        grads_and_vars: Iterable[Pair],
        global_step: Tensor | None = None,
        name: str | None = None,
    ) -> None:
        """Update each variable that has a gradient, and add 1 to `global_step`."""
        if global_step is not None:
            assert_global_step(global_step)
        if self._fused is None:
            self._apply_own_update(by_variable(grads_and_vars), name)
        else:
            self._apply_fused_update(by_variable(grads_and_vars))
        if global_step is not None:
            global_step.add_(1)

    def _apply_fused_update(self, gradients: dict[Tensor, Tensor]) -> None:
        assert self._fused is not None
        if self._passed_over:
            self._check_passed_over(gradients.values())
        group = self._fused.param_groups[0]
        known, count = set(group["params"]), len(group["params"])
        new = [variable for variable in gradients if variable not in known]
        if new:
            self._attach(new)
        group["params"] += new
        group["param_names"] += map(name_of, new)
        try:
            if self._live:
                settings = {**group, **{key: _read(value) for key, value in self._live.items()}}
                self._fused.check_settings(settings)
                group.update(settings)
            ordered = list(map(gradients.get, group["params"]))
            apply_gradients(self._fused, StepInputs(ordered, step=self._step()))
        except Exception as error:  # a variable that was refused must not spoil later steps
            del group["params"][count:], group["param_names"][count:]
            rename_setting(error)
            raise

    def _check_passed_over(self, gradients: Iterable[Tensor]) -> None:
        """Refuse to skip a subclass's update. Warn where the subclass may call it by itself."""
        kinds = {"sparse" if each.is_sparse else "dense" for each in gradients}
        updates = [name for name in self._passed_over if any(kind in name for kind in kinds)]
        if not (names := updates or [name for name in self._passed_over if "apply" not in name]):
            return
        kind = type(self)
        message = (
            f"{kind.__name__} defines {names[0]}(), which a built-in optimizer's fused step never "
            "calls. To have it called, subclass v1.Optimizer itself, and write the whole update."
        )
        entries = (kind.minimize, kind.apply_gradients)
        if updates and entries == (Optimizer.minimize, Optimizer.apply_gradients):
            raise TypeError(message)
        self._passed_over = [name for name in self._passed_over if name not in names]
        warnings.warn(message, stacklevel=4)

    def get_slot(self, var: Tensor, name: str) -> Tensor | None:
        """The live slot, or None if there is no such one yet."""
        if self._own is not None:
            return self._own.slots.get(var, {}).get(name)
        if isinstance(var, Tensor) and (restored := waiting_for(self, var)):
            return dict(zip(self._slots_in_use(), restored, strict=True)).get(name)
        state = self._fused.state.get(var, {}) if self._fused else {}
        slot: Tensor | None = state.get(self._slot_keys.get(name, ""))
        return slot

    def get_slot_names(self) -> list[str]:
        """The names of the slots that exist so far, sorted."""
        return sorted({name for name, _ in self._slots()})

    def variables(self) -> list[Tensor]:
        """The optimizer's own state, variable by variable."""
        non_slots = sorted(self._own.non_slots.items()) if self._own else []
        return list(dict.fromkeys(tensor for _, tensor in [*non_slots, *self._slots()]))

    def _slots(self) -> list[tuple[str, Tensor]]:
        if self._own is not None:
            return [each for slots in self._own.slots.values() for each in slots.items()]
        states = self._fused.state.values() if self._fused else ()
        keys = self._slot_keys.items()
        return [(name, state[key]) for state in states for name, key in keys if key in state]

    def _wrap(self, kind: Callable[..., FusedOptimizer], **settings: Any) -> None:
        """Let an optimizer of `kind` do the work. Settings that can change are read each step."""
        self._own, self._passed_over = None, self._overridden()
        for value in settings.values():
            if isinstance(value, Schedule):
                raise TypeError(
                    f"{type(self).__name__} calls a rate without arguments, but {value!r} needs "
                    "the step. Pass lambda: schedule(global_step), or a decay from stepwell.v1."
                )
        self._live = {key: value for key, value in settings.items() if _is_live(value)}
        fixed = {key: value for key, value in settings.items() if key not in self._live}
        try:
            self._fused = kind([{"params": [], "param_names": []}], **fixed)
        except (TypeError, ValueError) as error:
            rename_setting(error)
            raise
        register(self)

    def _slots_in_use(self) -> dict[str, str]:
        """The entries of `_slot_keys` that the settings call for."""
        return self._slot_keys

    def _slot_names(self, variable: Tensor | None = None) -> list[str]:
        return [self._name] * len(self._slots_in_use()) if self._fused else []

    def _known_variables(self) -> Collection[Tensor]:
        if self._fused is None:
            return self._own_state().variables
        return [*self._fused.param_groups[0]["params"], *self._fused.state]

    def _home(self, key: str) -> dict[Tensor, dict[str, Any]]:
        """The table, by variable, in which the slot with our name `key` is kept."""
        assert self._fused is not None
        return state_of(self._fused).extras if key in EXTRAS else self._fused.state

    def _kept(self, variable: Tensor) -> list[Tensor] | None:
        keys = self._slots_in_use().values()
        slots = [self._home(key).get(variable, {}).get(key) for key in keys]
        found = [slot for slot in slots if slot is not None]
        return found if len(found) == len(slots) else None

    @torch.inference_mode(False)
    @torch.no_grad()
    def _keep(self, variable: Tensor, values: Sequence[Tensor] | None) -> None:
        assert self._fused is not None
        for index, key in enumerate(self._slots_in_use().values()):
            state = self._home(key).setdefault(variable, {})
            if values is None:
                state.pop(key, None)
            elif key in state:
                state[key].copy_(values[index])
            else:
                state[key] = SlotSpec(key).conform(variable, values[index], f"The restored {key!r}")
        forget_plan(self._fused)

    def _attach(self, variables: Iterable[Tensor]) -> None:
        """Take the slots that were restored before they existed."""
        attach(self, variables)

    def _step(self) -> int | None:
        """The step that the rule counts with, where that is not the optimizer's own count."""
        return None


def by_variable(pairs: Iterable[Pair]) -> dict[Tensor, Tensor]:
    """The gradients that are not None, as tensors."""
    gradients: dict[Tensor, Tensor] = {}
    pairs = list(pairs)
    if not pairs:
        raise ValueError("No variables provided.")
    for pair in pairs:
        if not (isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[1], Tensor)):
            raise TypeError(f"grads_and_vars must hold (gradient, tensor) pairs, got {pair!r}")
        gradient, variable = pair
        if gradient is None:
            continue
        if not variable.is_leaf:
            raise ValueError(f"{_describe(variable)} is computed from others, and is no variable")
        if variable in gradients:
            raise ValueError(f"{_describe(variable)} is listed twice. Add its gradients first.")
        if not isinstance(gradient, Tensor):
            gradient = torch.tensor(gradient, dtype=variable.dtype, device=variable.device)
        gradients[variable] = gradient
    if not gradients:
        names = ", ".join(_describe(variable) for _, variable in pairs[:8])
        raise ValueError(f"No gradients provided for any variable: {names}")
    return gradients


def _describe(variable: Tensor) -> str:
    return repr(name) if (name := name_of(variable)) else f"shape {tuple(variable.shape)}"


def _is_live(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_live, value))
    return callable(value) or isinstance(value, Tensor)


def _read(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_read, value))
    value = value() if callable(value) else value
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
