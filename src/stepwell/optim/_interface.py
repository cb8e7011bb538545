"""The one way in for other packages: an optimizer's own state, and steps with given gradients.

Nothing outside `optim` reads a `FusedOptimizer`'s private attributes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, overload

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from stepwell.optim._base import FusedOptimizer
from stepwell.optim._counts import Counts
from stepwell.optim._extras import AVERAGE, EXTRAS, LAST_UPDATE, checked_mask
from stepwell.optim._gradient import GradientReader, Noise, Reach
from stepwell.optim._master_weights import full_precision, part_of_weight
from stepwell.optim._options import FusedOptions, Options
from stepwell.optim._quantised_slots import dequantised_state
from stepwell.optim._rates import Group
from stepwell.optim._slots import SlotSpec
from stepwell.optim._state import Gradients, OptimizerState, StepInputs
from stepwell.optim._state_dict import BUFFERS, BYTE_TABLES, KEY
from stepwell.optim._tensors import unwrap
from stepwell.optim._trace import STEP
from stepwell.optim._tracer import Tracer
from stepwell.optim._view import members_of, parameters_in

__all__ = [
    "AVERAGE",
    "BUFFERS",
    "BYTE_TABLES",
    "EXTRAS",
    "KEY",
    "LAST_UPDATE",
    "STEP",
    "Counts",
    "FusedOptions",
    "GradientReader",
    "Gradients",
    "Group",
    "Noise",
    "OptimizerState",
    "Options",
    "Reach",
    "SlotSpec",
    "StepInputs",
    "apply_gradients",
    "backends_of",
    "checked_mask",
    "forget_parameters",
    "forget_plan",
    "full_precision",
    "is_half_made",
    "live_statistics",
    "members_of",
    "option_of",
    "parameters_in",
    "part_of_weight",
    "raw_weights_of",
    "set_replicas",
    "skip_step",
    "slots_of",
    "state_of",
    "steps_in_backward",
    "unwrap",
    "updates_rows_apart",
]


@overload
def state_of(optimizer: FusedOptimizer) -> OptimizerState: ...
@overload
def state_of(optimizer: object) -> OptimizerState | None: ...
def state_of(optimizer: object) -> OptimizerState | None:
    """The optimizer's options, counts, rates and extras, or None if it is not one of ours."""
    return getattr(optimizer, "_fused_state", None)


def option_of(optimizer: object, name: str) -> Any:
    """One of the `FusedOptions`, or None for an optimizer that is not ours."""
    state = state_of(optimizer)
    return None if state is None else getattr(state.options, name)


def raw_weights_of(optimizers: Iterable[Optimizer]) -> dict[Tensor, Tensor]:
    """What training goes on from, for each tensor that `averaged()` has replaced for now."""
    states = filter(None, map(state_of, optimizers))
    return {tensor: raw for state in states for tensor, raw in (state.raw_weights or {}).items()}


def live_statistics(optimizers: Iterable[Optimizer], models: Iterable[Module]) -> list[str]:
    """The names of the layers whose running statistics `averaged()` would leave as they are."""
    states = filter(None, map(state_of, optimizers))
    averaged = {each.live for state in states for each in state.buffer_averages.buffers.values()}
    return [
        name
        for model in models
        for name, layer in model.named_modules()
        if layer.training
        and isinstance(mean := getattr(layer, "running_mean", None), Tensor)
        and getattr(layer, "track_running_stats", False)
        and mean not in averaged
    ]


def apply_gradients(optimizer: FusedOptimizer, inputs: StepInputs) -> None:
    """Make a step from `inputs` and not from `.grad`, without the step hooks."""
    optimizer._apply(parameters_in(optimizer.param_groups), inputs)


def skip_step(optimizer: Optimizer) -> None:
    """Count a step without an update, as `found_inf` would, so that schedules move on."""
    if (state := state_of(optimizer)) is not None:
        state.counts.add_step(skipped=True)
        state.rates.move_to(optimizer.param_groups, state.counts.steps)


def forget_parameters(optimizer: Optimizer, params: Iterable[Tensor]) -> None:
    """Drop what any optimizer keeps for parameters whose group is being removed."""
    state = state_of(optimizer)
    for param in params:
        optimizer.state.pop(param, None)
        if state is not None:
            state.extras.pop(param, None)


def forget_plan(optimizer: FusedOptimizer) -> None:
    """Call this after adding or removing an entry of `OptimizerState.extras`."""
    optimizer._stepper.forget()


def set_replicas(optimizer: Optimizer, group: Any) -> None:
    """Say which process group has the same parameters and gradients, and steps in lockstep.

    Its ranks then share out the work on whole matrices. None takes that back.
    """
    if isinstance(optimizer, FusedOptimizer) and optimizer._fused_state.replicas is not group:
        optimizer._fused_state.replicas = group
        forget_plan(optimizer)


def updates_rows_apart(optimizer: FusedOptimizer, index: int) -> bool:
    """Whether no row of this parameter needs another for its update, as in LARS it does."""
    member = list(members_of(optimizer.param_groups))[index]
    program = Tracer(optimizer._view()).trace(member).program
    return program.norm_columns == 1 and not program.couples_rows


def backends_of(optimizer: FusedOptimizer) -> set[str]:
    """The names of the back ends that ran the optimizer's last step."""
    stepper = optimizer._stepper
    plans = stepper.parts.values() if stepper.plan is None else [stepper.plan]
    return {backend for plan in plans for backend in plan.executor.backends}


def steps_in_backward(optimizer: object) -> bool:
    """Whether the optimizer updates weights during the backward pass."""
    return isinstance(optimizer, FusedOptimizer) and optimizer._in_backward is not None


def is_half_made(optimizer: object) -> bool:
    """Whether a backward pass has begun a step that `step()` has not closed."""
    in_backward = optimizer._in_backward if isinstance(optimizer, FusedOptimizer) else None
    return in_backward is not None and in_backward.is_half_made


def slots_of(optimizer: Optimizer, param: Tensor) -> Mapping[str, Any]:
    """A parameter's entries in `optimizer.state`, with decoded copies of any 8-bit slots."""
    return dequantised_state(param, optimizer.state.get(param, {}), "a parameter")
