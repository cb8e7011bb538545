"""Makes an optimizer's steps, on the host or on a GPU, and counts them."""

from __future__ import annotations

import math
import threading
from typing import Any

import torch
from torch import Tensor

from stepwell.kernels.cuda.runtime import Unusable
from stepwell.kernels.job import Control
from stepwell.optim._bound_plan import BoundPlan
from stepwell.optim._counts import DeviceCounts
from stepwell.optim._scratch import Memory
from stepwell.optim._state import Gradients, OptimizerState, StepInputs
from stepwell.optim._trace import step_numbers
from stepwell.optim._view import OptimizerView, Subset

_PLANS_PER_PARAMETER = 2
_ON_HOST = {(a, b): Control(a, b) for a in (False, True) for b in (False, True)}


class Stepper:
    """Keeps the last step's plan for as long as it fits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # a plan's tables serve one step at a time
        self._checked: dict[int, dict[str, Any]] = {}  # each group's settings, when last checked
        self._numbers = step_numbers()  # which the plan's traces read
        self._meets_ranks = False  # whether the last plan had parameters that other ranks share
        self.plan: BoundPlan | None = None
        self.device: torch.device | None = None  # set while one GPU runs the whole step
        # The plans of a step that is made in parts, by their parameters. The last used is last.
        self.parts: dict[tuple[Any, ...], BoundPlan] = {}
        self._memory: Memory = {}

    def forget(self) -> None:
        """Have the next step make a new plan."""
        with self._lock:
            self.plan = None
            self.parts.clear()

    def step(self, view: OptimizerView, params: list[Tensor], inputs: StepInputs) -> None:
        """Update `params`, which are all of the optimizer's, in order."""
        state = view.state
        with self._lock:
            self._check_changed_settings(view)
            device = self.device if self.device and _can_read(self.device, inputs) else None
            control = self._prepare(state, inputs, device)
            # On a GPU, another rank may have queued this step, and would await our norms.
            if control.skip and not self._meets_ranks:
                norm: float | Tensor | None = math.inf
            else:
                plan, operands = self._fit(view, params, inputs)
                if device is not None and plan.device != device:  # the host must decide after all
                    control = self._prepare(state, inputs, None)
                    plan, operands = self._fit(view, params, inputs)
                norm = plan.run(operands, control)
            _count(state, control, norm)

    def begin(self, view: OptimizerView) -> None:
        """Begin a step in parts, which takes no global norm and is never skipped."""
        self._check_changed_settings(view)
        self._control = self._prepare(view.state, StepInputs(()), None)

    def update(self, view: OptimizerView, subset: Subset, gradients: Gradients) -> None:
        """Make one part of the step that was begun."""
        params = [member.param for member in subset.members]
        key = (subset.with_buffers, *(member.index for member in subset.members))
        with self._lock:
            plan, part = self.parts.pop(key, None), view.narrowed(subset)
            if plan is None or (operands := plan.operands(part, params, gradients)) is None:
                plan, operands = self._new_plan(plan, part, params, gradients)
            self.parts[key] = plan
            # Where gradients come in another order each time, old plans would pile up.
            if len(self.parts) > _PLANS_PER_PARAMETER * len(view.slots) + 1:
                del self.parts[next(iter(self.parts))]
            plan.run(operands, self._control)

    def end(self, state: OptimizerState) -> None:
        _count(state, self._control, None)

    def _prepare(
        self, state: OptimizerState, inputs: StepInputs, device: torch.device | None
    ) -> Control:
        """Set this step's numbers. A `device` completes those that the host would wait for."""
        options, scale = state.options, inputs.grad_scale
        if device is None:
            counts = state.counts
            made, updates = counts.steps - counts.skipped_steps, counts.updates
            unscale = None if scale is None else 1 / float(scale)
            control = _ON_HOST[options.skip_nonfinite, bool(inputs.found_inf)]
        else:
            counts = state.counts = DeviceCounts.of(state.counts, device)
            if inputs.step:  # which is exact, so the kernel must find no skips to take from it
                counts.settle()
            made, updates = counts.optimistic_counts()
            unscale = None if scale is None else 1.0
            signals: Any = counts.skips, scale, inputs.found_inf
            control = Control(options.skip_nonfinite, False, *signals)
        self._numbers.update(
            unscale=unscale,
            step=inputs.step or (updates + 1 if options.like_tensorflow else None),
            steps_made=made + 1,
            device_scale=control.scale,
        )
        return control

    def _fit(
        self, view: OptimizerView, params: list[Tensor], inputs: StepInputs
    ) -> tuple[BoundPlan, list[Any]]:
        """A plan that fits the tensors as they are now, and its operands."""
        plan, gradients = self.plan, inputs.gradients
        if plan is None or (operands := plan.operands(view, params, gradients)) is None:
            plan, operands = self._new_plan(plan, view, params, gradients)
            self.plan, self.device, self._meets_ranks = plan, plan.device, plan.meets_ranks
        return plan, operands

    def _new_plan(
        self,
        last: BoundPlan | None,
        view: OptimizerView,
        params: list[Tensor],
        gradients: Gradients,
    ) -> tuple[BoundPlan, list[Any]]:
        # State made in inference mode could not be written to outside it.
        with torch.inference_mode(False), torch.no_grad():
            try:
                plan = BoundPlan(view, gradients, self._numbers, last, self._memory)
            except Unusable:
                plan = BoundPlan(view, gradients, self._numbers, last, self._memory)
        operands = plan.operands(view, params, gradients)
        assert operands is not None
        return plan, operands

    def _check_changed_settings(self, view: OptimizerView) -> None:
        for index, group in enumerate(view.groups):
            settings = {**group, "params": None, "lr": None}
            try:
                same = settings == self._checked.get(index)
            except (RuntimeError, ValueError):  # an array took a number's place
                same = False
            if not same:
                view.update_rule.check_group(group)
                self._checked[index] = settings


def _can_read(device: torch.device, inputs: StepInputs) -> bool:
    """Whether a kernel on `device` can read GradScaler's scale and verdict where they are."""
    return all(
        (each.device, each.dtype, each.numel()) == (device, torch.float32, 1)
        if type(each) is Tensor
        else each is None
        for each in (inputs.grad_scale, inputs.found_inf)
    )


def _count(state: OptimizerState, control: Control, norm: Any) -> None:
    state.grad_norm = math.inf if control.skip else norm
    if control.skips is None:
        nonfinite = control.skip_nonfinite and not math.isfinite(norm or 0)
        state.counts.add_step(skipped=control.skip or nonfinite)
    else:
        assert isinstance(state.counts, DeviceCounts)
        may_be_skipped = control.skip_nonfinite or control.found_inf is not None
        state.counts.add_queued_step(may_be_skipped=may_be_skipped)
