"""What a fused optimizer keeps beside torch's `param_groups` and `state`, and what a step takes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from stepwell.optim._buffer_averages import BufferAverages
from stepwell.optim._counts import Counts
from stepwell.optim._options import FusedOptions
from stepwell.optim._rates import Rates

Gradients: TypeAlias = Sequence[Tensor | None]
TensorTable: TypeAlias = dict[Tensor, dict[str, Any]]  # by parameter, then by name


class StepInputs(NamedTuple):
    """All that one step takes from its caller."""

    gradients: Gradients  # one for each parameter, in order
    grad_scale: Tensor | float | None = None  # what GradScaler has multiplied them by
    found_inf: Tensor | bool | None = None  # GradScaler's verdict: if true, the step is skipped
    step: int | None = None  # replaces the rule's `s.step`


@dataclasses.dataclass(eq=False)
class OptimizerState:
    """The one owner of all that torch's `Optimizer` does not hold."""

    options: FusedOptions
    rates: Rates
    counts: Counts = dataclasses.field(default_factory=Counts)
    # Each parameter's average, mask and last update. `optimizer.state` has only torch's keys.
    extras: TensorTable = dataclasses.field(default_factory=dict)
    buffer_averages: BufferAverages = dataclasses.field(default_factory=BufferAverages)
    grad_norm: float | Tensor | None = None  # of the last step; a tensor while it is on a GPU
    raw_weights: dict[Tensor, Tensor] | None = None  # the live weights, inside `averaged()`
    # Whether a CPU multiplies matrices in bfloat16, if the machine decided that. It decides bits.
    cpu_bfloat16: bool | None = None
    is_in_zero: bool = False  # whether it is a rank's part of a `ZeroRedundancyOptimizer`
    # On a parameter server: each part's parameter and first element in the workers' optimizer.
    rng_offsets: Sequence[tuple[int, int]] | None = None
    # On a worker: sends the step to the parameter servers.
    remote_step: Callable[[StepInputs], None] | None = None
    # The process group whose ranks have the same unsharded parameters and gradients, if known.
    replicas: Any = None

    def for_copy(self) -> OptimizerState:
        """The state without what holds only in this process or inside a `with` block."""
        return dataclasses.replace(self, raw_weights=None, remote_step=None, replicas=None)

    def move_schedule(self, groups: list[dict[str, Any]], step: int) -> None:
        """Make `step` the number of the next step, and give `groups` its rates."""
        self.counts.steps = step
        self.rates.move_to(groups, step)

    @classmethod
    def from_attributes(cls, pickled: dict[str, Any], *, like_tensorflow: bool) -> OptimizerState:
        """Take the state out of a pickle from 0.1, where the optimizer itself held each part."""
        known = {field.name for field in dataclasses.fields(FusedOptions)}
        given: Mapping[str, Any] = pickled.pop("_options")
        options = {name: value for name, value in given.items() if name in known}
        del pickled["_raw_weights"]
        return cls(
            FusedOptions(**options, like_tensorflow=like_tensorflow),
            **{
                name: pickled.pop(f"_{name}") for name in ("rates", "counts", "extras", "grad_norm")
            },
        )
