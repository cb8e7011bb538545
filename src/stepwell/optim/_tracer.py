"""Finds the traced step of each of an optimizer's parameters, tracing as seldom as it can."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from stepwell.optim._extras import MASK
from stepwell.optim._trace import TracedStep, Variant, step_numbers, trace, trace_buffer_average
from stepwell.optim._view import Member, OptimizerView


class Tracer:
    """Parameters of one group and variant share a trace."""

    def __init__(self, view: OptimizerView, numbers: Mapping[str, Any] | None = None) -> None:
        """The traces go on reading `numbers`, which is as from `step_numbers`."""
        self._view = view
        self._numbers = step_numbers() if numbers is None else numbers
        self._known: dict[tuple[int, Variant], TracedStep] = {}

    def trace(self, member: Member, *, by_rows: bool = False) -> TracedStep:
        state, rule = self._view.state, self._view.update_rule
        variant = Variant(
            by_rows,
            masked=state.extras.get(member.param, {}).get(MASK) is not None,
            in_float32=state.options.like_tensorflow
            and member.param.dtype.to_real() != torch.float64,
            overrides=tuple(rule.overrides(member.name).items()),
        )
        if (key := (id(member.group), variant)) not in self._known:
            sources = member.group, vars(state.options), self._numbers
            self._known[key] = trace(rule.rule, sources, variant, always_counts=rule.always_counts)
        return self._known[key]

    def trace_buffer_average(self) -> TracedStep:
        return trace_buffer_average([{}, vars(self._view.state.options), self._numbers])
