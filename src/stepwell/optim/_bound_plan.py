"""Binds an optimizer's tensors to a kernel plan, and notices when that plan no longer fits.

Users may replace or reshape any tensor, group or state entry between two steps. So each step
gathers them all afresh and compares, and nothing here is trusted because it was true last time.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from stepwell.kernels.blockwise import row_width
from stepwell.kernels.cpu.merging import RowMerger
from stepwell.kernels.cuda.abi import DeviceScalar, DeviceScalars
from stepwell.kernels.cuda.plan import DevicePlan, fits_one_device
from stepwell.kernels.job import Control, Executor, Job
from stepwell.kernels.layout_guard import NONE, LayoutGuard
from stepwell.kernels.plan import Plan
from stepwell.optim import _tensors
from stepwell.optim._extras import AVERAGE
from stepwell.optim._gradient import GradientReader, Kind, Noise, Prepared, Reach
from stepwell.optim._operands import PersistentOperands
from stepwell.optim._scratch import Memory, Scratch
from stepwell.optim._state import Gradients
from stepwell.optim._trace import GRADIENT, STEP_NUMBERS, TracedStep
from stepwell.optim._tracer import Tracer
from stepwell.optim._view import OptimizerView, members_of

# The numbers that a GPU completes, from GradScaler's scale and its own count of skipped steps.
_COMPLETED_ON_DEVICE = {
    "unscale": DeviceScalar.OVER_SCALE,
    "step": DeviceScalar.LESS_SKIPS,
    "steps_made": DeviceScalar.LESS_SKIPS,
}


class BoundPlan:
    """A kernel plan, with what it assumes of the optimizer.

    Its operands are the persistent ones, a gradient for each parameter, one that is always absent
    for each averaged buffer, sparse gradients' rows, and scratch space.
    """

    def __init__(
        self,
        view: OptimizerView,
        gradients: Gradients,
        numbers: Mapping[str, Any],
        previous: BoundPlan | None,
        memory: Memory,
    ) -> None:
        """`numbers` is as from `step_numbers`, and the caller updates it before each step."""
        everyone = list(members_of(view.groups))
        members = self._members = everyone if view.subset is None else view.subset.members
        params = self._params = [member.param for member in members]
        self._step_numbers = numbers
        self._reaches: dict[int, Reach] = {}  # of sparse gradients, as the rule's trace has them
        samples = self._sample_gradients(view, gradients, previous)
        self._kinds: dict[int, Kind] = {index: sample.kind for index, sample in samples.items()}

        tracer = Tracer(view, numbers)
        traces = {index: tracer.trace(members[index], kind) for index, kind in self._kinds.items()}
        self._persistent = persistent = PersistentOperands(view, members, traces)
        buffers = persistent.buffer_positions
        for_buffers = [tracer.trace_buffer_average()] if buffers else []
        self._traces = [*dict.fromkeys(traces.values()), *for_buffers]  # each has a row of settings
        settings_rows = {traced: row for row, traced in enumerate(self._traces)}

        self._gates = len(params) + len(buffers)
        by_rows = [index for index, kind in self._kinds.items() if kind.by_rows]
        self._rows_at = {i: persistent.count + self._gates + n for n, i in enumerate(by_rows)}
        self._last_operands: list[Any] = [None] * (len(buffers) + len(by_rows))
        operands = [
            *(persistent.gather(view, params) or ()),
            *[None] * len(params),
            *self._last_operands,
        ]
        stand_ins, jobs = operands.copy(), {}
        for index, traced in traces.items():
            gate = persistent.count + index
            stand_ins[gate] = samples[index].values
            positions = {**persistent.positions[index], GRADIENT: gate}
            jobs[index] = Job(
                traced.program,
                positions,
                gate,
                settings_rows[traced],
                self._rows_at.get(index, 0),
                _tensors.shard_groups(params[index]),
                _tensors.shard_dims(params[index]),
                tuple(_tensors.unwrap(params[index]).shape),
                row_width(_tensors.unwrap(params[index])),
            )
        for index, positions in enumerate(buffers, len(params)):
            gate, (traced,) = persistent.count + index, for_buffers
            stand_ins[gate], positions = operands[positions[AVERAGE]], {**positions, GRADIENT: gate}
            jobs[index] = Job(traced.program, positions, gate, settings_rows[traced])
        scratch = Scratch(len(operands), memory)
        jobs = scratch.added_to(jobs, members, everyone, view.state.replicas)
        for each in (self._last_operands, operands, stand_ins):
            each += scratch.tensors
        self.meets_ranks = any(job.meets_ranks for job in jobs.values())
        self.executor = self._executor(jobs, stand_ins)
        self.device: torch.device | None = self.executor.device
        self._settings: list[list[float] | None] = [None] * len(self._traces)  # as last written
        self._merger = RowMerger()

        self._guard = LayoutGuard(self.executor.addresses)
        self._guard.read(operands)
        # For a gradient, the last layout that was found fit to use as it came.
        self._fit_layouts = self._guard.layouts.copy()
        self._last_fit = b""
        self._moving: list[Tensor] = []  # the parameters that have a gradient

    def operands(
        self, view: OptimizerView, params: list[Tensor], gradients: Gradients
    ) -> list[Any] | None:
        """The plan's operands, with its tables brought up to date; None if it no longer fits."""
        operands = self._persistent.gather(view, params)
        if operands is None:
            return None
        for row, traced in enumerate(self._traces):
            numbers = traced.reads.numbers()
            if numbers is None:
                return None
            if numbers != self._settings[row]:
                self.executor.settings[row, : len(numbers)] = self._settings[row] = numbers
        operands += gradients
        operands += self._last_operands
        layouts = self._guard.read(operands)
        if layouts == self._last_fit:
            return operands

        self._last_fit = b""
        found, first = self._guard.layouts, self._persistent.count
        changed = found != self._fit_layouts
        if changed[:first].any():
            return None
        present = found[first : first + len(params)] != NONE
        self._moving = list(compress(self._params, present.tolist()))
        if not self._persistent.wrapped:
            present &= changed[first : first + len(params)]
        as_given, unmerged = True, {}
        for index in np.flatnonzero(present).tolist():
            if index not in self._kinds:
                return None
            prepared = self._prepare(view, index, gradients[index])
            if prepared.kind != self._kinds[index]:
                return None
            operands[first + index] = prepared.values
            if prepared.rows is not None and prepared.has_repeats:
                unmerged[index] = prepared.rows, prepared.values
            elif prepared.rows is not None:
                operands[self._rows_at[index]] = prepared.rows
            if prepared.values is gradients[index] and self._kinds[index].plain:
                self._fit_layouts[first + index] = found[first + index]
            else:
                as_given = False
        if unmerged:  # all in one launch, which threads can share
            for index, sums in zip(unmerged, self._merger.merge([*unmerged.values()]), strict=True):
                operands[self._rows_at[index]], operands[first + index] = sums
        if as_given:
            self._last_fit = layouts
        else:
            self._guard.read(operands)
        return operands

    def run(self, operands: list[Any], control: Control) -> float | Tensor | None:
        """Make the step, or queue it. Return the global norm, if a program takes one."""
        # Raw writes bypass autograd, which must still catch a backward pass over changed weights.
        # This comes first, while the tensors' objects are still in the cache.
        increment_version(self._moving)
        return self.executor.run(operands, control)

    def _sample_gradients(
        self, view: OptimizerView, gradients: Gradients, previous: BoundPlan | None
    ) -> dict[int, Prepared]:
        """A gradient to plan with for each parameter that gets a job, by the parameter's index."""
        # A parameter keeps its job through steps without a gradient, so gaps cost no new plan.
        known: dict[int, Kind | None] = {
            id(param): None for param, extras in view.state.extras.items() if AVERAGE in extras
        }
        if previous is not None:
            known.update((id(previous._params[i]), kind) for i, kind in previous._kinds.items())
        self._readers: dict[int, GradientReader] = {}
        samples = {}
        for index, (member, gradient) in enumerate(zip(self._members, gradients, strict=True)):
            if gradient is not None or id(member.param) in known:
                _tensors.check_parameter(member.param, member.label)
                reader = self._readers[index] = GradientReader(member.param, member.label)
                if gradient is None:
                    samples[index] = reader.stand_in(known[id(member.param)])
                else:
                    samples[index] = self._prepare(view, index, gradient)
        return samples

    def _executor(self, jobs: Mapping[int, Job], operands: list[Any]) -> Executor:
        lengths = [len(traced.reads.numbers() or ()) for traced in self._traces]
        if not fits_one_device(list(jobs.values()), operands):
            return Plan(list(jobs.values()), operands, lengths)
        scalars = {row: _device_scalars(traced) for row, traced in enumerate(self._traces)}
        return DevicePlan(jobs, self._gates, operands, lengths, scalars)

    def _prepare(self, view: OptimizerView, index: int, gradient: Any) -> Prepared:
        options, noise = view.state.options, None
        if options.gradient_noise:  # which is added before the gradient is unscaled
            unscale = self._step_numbers["unscale"] or 1
            if (scale := self._step_numbers["device_scale"]) is not None:
                unscale = scale.double().reciprocal()
            key = options.seed, view.state.counts.steps, self._members[index].index
            noise = Noise(options.gradient_noise / unscale, key)
        reach = Reach.ALL if gradient.layout == torch.strided else self._reach(view, index)
        return self._readers[index].prepare(gradient, reach=reach, noise=noise)

    def _reach(self, view: OptimizerView, index: int) -> Reach:
        member = self._members[index]
        if view.update_rule.moves_all_rows(member.group):
            return Reach.ALL
        if index not in self._reaches:
            program = Tracer(view, self._step_numbers).trace(member).program
            apart = Reach.ROWS if program.needs_matrices else Reach.ENTRIES
            self._reaches[index] = Reach.ALL if program.couples_rows else apart
        return self._reaches[index]


def _device_scalars(traced: TracedStep) -> DeviceScalars:
    names = traced.reads.names(STEP_NUMBERS)
    return tuple((position, _COMPLETED_ON_DEVICE[name]) for position, name in names.items())
