"""Finds the traced step of each of an optimizer's parameters, tracing as seldom as it can."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from stepwell.errors import StepwellError
from stepwell.kernels.program import Program
from stepwell.kernels.values import SIZES
from stepwell.optim._extras import MASK
from stepwell.optim._gradient import Kind
from stepwell.optim._master_weights import low_bytes_of
from stepwell.optim._quantised_slots import is_quantised
from stepwell.optim._trace import (
    Form,
    TracedStep,
    Variant,
    step_numbers,
    trace,
    trace_buffer_average,
)
from stepwell.optim._view import Member, OptimizerView

_SIZES = frozenset(SIZES.values())


class Tracer:
    """Parameters of one group and variant share a trace."""

    def __init__(self, view: OptimizerView, numbers: Mapping[str, Any] | None = None) -> None:
        """The traces go on reading `numbers`, which is as from `step_numbers`."""
        self._view = view
        self._numbers = step_numbers() if numbers is None else numbers
        self._known: dict[tuple[int, Variant], list[TracedStep]] = {}

    def trace(self, member: Member, kind: Kind | None = None) -> TracedStep:
        """For a gradient of this `kind`, or a dense one."""
        state, rule = self._view.state, self._view.update_rule
        variant = Variant(
            by_rows=kind is not None and kind.by_rows,
            masked=state.extras.get(member.param, {}).get(MASK) is not None,
            in_float32=state.options.like_tensorflow
            and member.param.dtype.to_real() != torch.float64,
            overrides=tuple(rule.overrides(member.name).items()),
            quantised=state.options.state_dtype is torch.int8
            and is_quantised(member.param, self._view.slots.get(member.param, {}), kind),
            low_bytes=low_bytes_of(member.param, member.label, state.options),
        )
        param = member.param
        form = Form(param.dim(), param.dtype, param.device.type)
        known = self._known.setdefault((id(member.group), variant), [])
        traced = next((each for each in known if each.form in (None, form)), None)
        if traced is None:
            sources = member.group, vars(state.options), self._numbers
            traced = trace(rule.rule, sources, variant, form, always_counts=rule.always_counts)
            known.append(traced)
        _check_fit(member, traced.program)
        return traced

    def trace_buffer_average(self) -> TracedStep:
        return trace_buffer_average([{}, vars(self._view.state.options), self._numbers])


def _check_fit(member: Member, program: Program) -> None:
    param = member.param
    if program.needs_matrices and param.dim() < 2:
        raise StepwellError(
            f"The rule works on rows, columns or matrices, but {member.label} has shape "
            f"{tuple(param.shape)}. Train it with another optimizer, or give the rule a branch "
            "for `w.ndim < 2`."
        )
    if param.is_complex() and (program.calls or not _SIZES.isdisjoint(program.tensors)):
        raise StepwellError(
            f"The rule takes means or works on matrices, which must be real, but {member.label} "
            f"has dtype {param.dtype}. Train it with an element-wise optimizer, such as AdamW."
        )
