"""Applies gradients while the backward pass is still making others, and frees them."""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stepwell._compat.autograd import after_backward
from stepwell._compat.compiler import not_traced
from stepwell._compat.dtensor import is_distributed
from stepwell.errors import StepwellError
from stepwell.kernels import layout
from stepwell.kernels.job import overlaps
from stepwell.optim._extras import AVERAGE
from stepwell.optim._rates import Group
from stepwell.optim._scratch import stack_keys
from stepwell.optim._state import OptimizerState, StepInputs
from stepwell.optim._stepper import Stepper
from stepwell.optim._tracer import Tracer
from stepwell.optim._view import Member, OptimizerView, Subset, members_of, parameters_in

# How many elements are gathered before they are applied: enough to hide the cost of a launch.
_BUCKET_ON_CPU, _BUCKET_ELSEWHERE = 1 << 18, 1 << 22
_TO_THE_END = object()  # of the backward pass, in the place of a stack's key
_WHOLE_STEP_OPTIONS = {
    "clip_norm": "Use update_clip_norm, which limits each tensor's update, or clip_value.",
    "skip_nonfinite": "Look at the loss before calling backward(), as a session does.",
}
_NOT_CLOSED = "with step_in_backward(), backward() has begun it. Call step() first."
_FAILED = (
    "backward() did not finish, and step_in_backward() has updated only some of the weights. Load "
    "the last checkpoint. To go on from these weights instead, call step_in_backward(False)."
)

# Checks that a step may begin, and begins it.
Begin = Callable[[], tuple[Stepper, OptimizerView]]
_ACTIVE: weakref.WeakSet[InBackward] = weakref.WeakSet()


class InBackward:
    """The hooks on an optimizer's parameters, and how far its present step has come."""

    def __init__(self, view: OptimizerView, begin: Begin) -> None:
        """`begin` is a method of the optimizer. Once nobody else needs that, the hooks go."""
        _check_options(view.state)
        check_alone(view.state, is_sharded=any(map(is_distributed, parameters_in(view.groups))))
        _check_unclaimed(view.groups)
        self._begin = weakref.WeakMethod(begin)
        self._lock = threading.Lock()  # each device's backward pass has its own thread
        self._handles: dict[Tensor, Any] = {}
        weakref.finalize(self, _remove, self._handles)
        self._followed: list[tuple[int, bool]] = []
        self.abandon_step()
        self._follow(view)
        _ACTIVE.add(self)

    @property
    def is_half_made(self) -> bool:
        """Whether some weights may have been updated in a step that is not yet closed."""
        return self._open is not None

    @property
    def has_failed(self) -> bool:
        """Between backward passes: whether the last one updated weights, and never ended."""
        return self._is_in_pass and self._has_updated

    def check_between_steps(self, what: str) -> None:
        if self.is_half_made:
            cause = _FAILED if self.has_failed else _NOT_CLOSED
            raise StepwellError(f"{what} is refused in the middle of a step: {cause}")

    def abandon_step(self) -> None:
        self._is_in_pass = self._has_updated = False
        self._open: tuple[Stepper, OptimizerView] | None = None
        self._settings: list[Group] = []  # as they were when the step began
        self._applied: set[int] = set()
        self._waiting: dict[Hashable, set[int]] = {}  # for their stack of matrices, or the end
        self._bucket: set[int] = set()
        self._elements = 0

    def hooks(self, param: Tensor) -> bool:
        return param in self._handles

    def remove(self) -> None:
        _remove(self._handles)

    def close_step(self, inputs: StepInputs) -> None:
        """Do what no gradient has set off, and count the step."""
        if inputs.grad_scale is not None or inputs.found_inf is not None:
            raise StepwellError(
                "step_in_backward() cannot work with a GradScaler, which must see every gradient "
                "before any is applied. This step's were applied with the scale still in them. "
                "Train in bfloat16, which needs no scaler."
            )
        if self.has_failed:
            self.check_between_steps("step()")
        stepper, view = self._opened()
        if (settings := _settings(view.groups)) != self._settings:
            raise StepwellError(_changed_settings(self._settings, settings))
        rest, extras = {}, view.state.extras
        for member, gradient in zip(self._members, inputs.gradients, strict=True):
            if member.index in self._applied:
                if gradient is not None:
                    raise StepwellError(_second_gradient(member))
            elif gradient is not None or AVERAGE in extras.get(member.param, ()):
                rest[member.index] = gradient
        if rest or view.state.buffer_averages.buffers:
            subset = Subset([self._members[index] for index in rest], with_buffers=True)
            stepper.update(view, subset, list(rest.values()))
            for member in subset.members:  # like the others, so that no loop needs zero_grad()
                member.param.grad = None
        stepper.end(view.state)
        self.abandon_step()

    def _follow(self, view: OptimizerView) -> None:
        """Keep up with groups that were loaded or changed, and with weights that came to life.

        A gradient that came before its hook did is left for `step()`.
        """
        params = parameters_in(view.groups)
        followed = [(id(group), True) for group in view.groups]
        followed += [(id(param), _is_trained(param)) for param in params]
        if followed == self._followed:
            return
        self._followed, self._members = followed, list(members_of(view.groups))
        self._indices = {member.param: member.index for member in self._members}
        self._stacks: dict[int, Hashable] | None = None
        hook = functools.partial(_call, weakref.WeakMethod(self._arrived))
        for param in params:
            if _is_trained(param) and param not in self._handles:
                self._handles[param] = param.register_post_accumulate_grad_hook(hook)

    def _arrived(self, param: Tensor) -> None:
        with self._lock:
            self._opened()
            if (index := self._indices.get(param)) is None:  # its group has been removed
                return
            if index in self._applied:
                raise StepwellError(_second_gradient(self._members[index]))
            self._is_in_pass = True
            after_backward(self._end_pass)
            ready = self._with_its_stack(index)
            if not self._aliased.isdisjoint(ready):  # the pass may still need the old values
                self._waiting.setdefault(_TO_THE_END, set()).update(ready)
                return
            self._bucket.update(ready)
            self._elements += len(ready) * param.numel()
            if self._elements >= (_BUCKET_ON_CPU if param.is_cpu else _BUCKET_ELSEWHERE):
                self._apply_bucket()

    def _with_its_stack(self, index: int) -> Collection[int]:
        """A function of matrices gets the stacks of an ordinary step, which may decide its bits."""
        if self._stacks is None:
            self._stacks = self._find_stacks(self._opened()[1])
            self._stack_sizes = Counter(self._stacks.values())
            self._aliased = _sharing_memory(self._members)
        if (stack := self._stacks.get(index)) is None:
            return (index,)
        (arrived := self._waiting.setdefault(stack, set())).add(index)
        return self._waiting.pop(stack) if len(arrived) == self._stack_sizes[stack] else ()

    def _find_stacks(self, view: OptimizerView) -> dict[int, Hashable]:
        tracer = Tracer(view)
        stacked = [
            m for m in self._members if _is_trained(m.param) and tracer.trace(m).program.calls
        ]
        keys = stack_keys(self._members, None) if stacked else []
        return {member.index: keys[member.index] for member in stacked}

    def _end_pass(self) -> None:
        with self._lock:
            while self._waiting:
                self._bucket |= self._waiting.popitem()[1]
            if self._bucket:
                self._apply_bucket()
            self._is_in_pass = False

    @not_traced
    def _apply_bucket(self) -> None:
        stepper, view = self._opened()
        members = [self._members[index] for index in sorted(self._bucket)]
        self._has_updated = True
        stepper.update(view, Subset(members), [member.param.grad for member in members])
        for member in members:
            member.param.grad = None
            self._applied.add(member.index)
        self._bucket, self._elements = set(), 0

    def _opened(self) -> tuple[Stepper, OptimizerView]:
        if self._open is None:
            begin = self._begin()
            assert begin is not None
            self._open = begin()
            self._settings = _settings(self._open[1].groups)
            self._follow(self._open[1])
        return self._open


def _is_trained(param: Tensor) -> bool:
    return param.requires_grad and not is_lazy(param)


def _sharing_memory(members: list[Member]) -> set[int]:
    """The parameters that are tied to another by their memory, as by `b.data = a.data`."""
    plain = [m for m in members if not is_lazy(m.param) and layout.is_plain(m.param)]
    starts = np.array([m.param.data_ptr() for m in plain], np.int64)
    lengths = np.array([layout.span(m.param) * m.param.element_size() for m in plain], np.int64)
    return {plain[place].index for place in overlaps(starts, lengths)}


def _call(method: Callable[[], Any], param: Tensor) -> None:
    if (arrived := method()) is not None:
        arrived(param)


def _remove(handles: dict[Tensor, Any]) -> None:
    while handles:
        handles.popitem()[1].remove()


def _check_unclaimed(groups: list[Group]) -> None:
    def claimed() -> Member | None:
        return next((m for m in members_of(groups) if any(a.hooks(m.param) for a in _ACTIVE)), None)

    if claimed() is not None:
        gc.collect()  # an optimizer that was dropped lingers in a cycle
    if (member := claimed()) is not None:
        raise StepwellError(
            f"Another optimizer already steps {member.label} in backward, and would take its "
            "gradient. Call that one's step_in_backward(False) first."
        )


def _check_options(state: OptimizerState) -> None:
    for name, advice in _WHOLE_STEP_OPTIONS.items():
        if getattr(state.options, name):
            raise StepwellError(
                f"step_in_backward() cannot work with {name}, which needs every gradient before "
                f"any is applied. {advice}"
            )


def check_alone(state: OptimizerState, *, is_sharded: bool = False) -> None:
    dist = torch.distributed
    has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if has_ranks or is_sharded or state.remote_step is not None:
        raise StepwellError(
            "step_in_backward() works in a single process only: it would apply each gradient "
            "before the ranks have averaged it. To save that memory on several ranks, use "
            "stepwell.distributed.shard(), which splits the gradients among them."
        )


def _settings(groups: list[Group]) -> list[Group]:
    """A scheduler may write into a tensor, so those are read."""
    return [
        {k: v.tolist() if hasattr(v, "tolist") else v for k, v in group.items() if k != "params"}
        for group in groups
    ]


def _changed_settings(before: list[Group], now: list[Group]) -> str:
    changes = (
        f"{key} of parameter group {index}"
        for index, (old, new) in enumerate(zip(before, now, strict=False))
        for key in new
        if old.get(key) != new[key]
    )
    return (
        f"{next(changes, 'param_groups')} changed between backward() and step(), but with "
        "step_in_backward() the weights were already updated. Set it before backward()."
    )


def _second_gradient(member: Member) -> str:
    return (
        f"A second gradient for {member.label} came before step(), but step_in_backward() has "
        "already applied its first. Call step() after each backward(), and add up losses instead "
        "of accumulating gradients. Other causes are checkpointing with use_reentrant=True, "
        "DistributedDataParallel, and an earlier backward() that failed."
    )
