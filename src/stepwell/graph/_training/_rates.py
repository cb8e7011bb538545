"""Recognises tf.train's learning-rate decays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from stepwell import schedules
from stepwell.graph._nodes import Graph, Ref
from stepwell.graph._patterns import literal, matches, source
from stepwell.graph._training._findings import Training
from stepwell.graph._training._values import Formula, Values
from stepwell.schedules import Schedule

_DONE = "(Minimum(step, decay_steps) / decay_steps)"
_LINE = "((decay_steps - Minimum(step, decay_steps)) / decay_steps)"
_WAVES = f"(0.5 * (1 + Cos({math.pi} * (2 * num_periods * {_DONE}))))"
_NOISE = (
    "(RandomStandardNormal() * Sqrt(initial_variance"
    " / Pow(1 + Minimum(step, decay_steps), variance_decay)) + 0)"
)
_RESTARTS = "Merge(Floor(Log(1 - step / first_decay_steps * (1 - t_mul)) / _))"
_POLYNOMIAL = "(lr - end_learning_rate) * Pow(1 - {}, power) + end_learning_rate"
_NATURAL = "Pow(Exp(Neg(decay_rate)), {0}) | Exp(Neg(decay_rate) * {0})"
_PERIODIC = {
    schedules.natural_exp_decay: f"lr * ({_NATURAL})",
    schedules.exponential_decay: "lr * Pow(decay_rate, {})",
    schedules.inverse_time_decay: "lr / (1 + decay_rate * {})",
}
# The names in a formula are the schedule's arguments. A match is then checked against the graph.
_DECAYS: list[tuple[Callable[..., Schedule], str, dict[str, bool]]] = [
    *((make, text.format("(step / decay_steps)"), {}) for make, text in _PERIODIC.items()),
    *(
        (make, text.format("Floor(step / decay_steps)"), {"staircase": True})
        for make, text in _PERIODIC.items()
    ),
    (schedules.polynomial_decay, _POLYNOMIAL.format(_DONE), {}),
    (
        schedules.polynomial_decay,
        _POLYNOMIAL.format("step / (decay_steps * (Merge() | Ceil()))"),
        {"cycle": True},
    ),
    (schedules.cosine_decay, f"lr * (_ * (0.5 * (1 + Cos({math.pi} * {_DONE}))) + alpha)", {}),
    (
        schedules.cosine_decay_restarts,
        f"lr * ((1 - alpha) * (0.5 * Pow(m_mul, {_RESTARTS}) * (1 + Cos())) + alpha)",
        {},
    ),
    (schedules.linear_cosine_decay, f"lr * ((alpha + {_LINE}) * {_WAVES} + beta)", {}),
]
_NOISY = f"lr * ((alpha + ({_LINE} + {_NOISE})) * {_WAVES} + beta)"
_COMPARISONS = {"Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"}


class RateReader:
    def __init__(self, graph: Graph, values: Values, training: Training) -> None:
        self._graph, self._values, self._training = graph, values, training

    def read(self, ref: Ref) -> tuple[Callable[[int], float], str] | None:
        """The schedule, and the variable whose value it is a function of."""
        ref = source(self._graph, ref)
        for noisy in self._matching(schedules.noisy_linear_cosine_decay, _NOISY, {}, ref):
            self._training.note("the noise in its learning rate is drawn by another generator")
            return noisy
        needs = self._values.needs(ref)
        if needs.obstacle or len(needs.counters) != 1:
            return None
        self._values.note_assumptions(ref, self._training)
        return self._named(ref, needs.counters[0]) or self._values.formula(ref), needs.counters[0]

    def _named(self, ref: Ref, counter: str) -> Schedule | None:
        formula = self._values.formula(ref)
        for make, text, flags in _DECAYS:
            for schedule, _ in self._matching(make, text, flags, ref):
                if _agree(schedule, formula):
                    return schedule
        for found in matches(self._graph, "Maximum(decay, minimum)", ref):
            minimum = self._values.number(found["minimum"], self._training)
            if minimum is not None and minimum >= 0:
                decay = self._named(found["decay"], counter)
                return decay and schedules.floor(decay, minimum)
        return self._piecewise(ref, counter, formula)

    def _matching(
        self, make: Callable[..., Schedule], text: str, flags: dict[str, bool], ref: Ref
    ) -> Iterator[tuple[Schedule, str]]:
        for found in matches(self._graph, text, ref):
            step = found.pop("step")
            if self._values.needs(step).counters == [step.node]:
                numbers = {k: self._values.number(v, self._training) for k, v in found.items()}
                try:
                    yield make(**numbers, **flags), step.node
                except (TypeError, ValueError):  # one is no number, or is out of range
                    continue

    def _piecewise(self, ref: Ref, counter: str, formula: Formula) -> Schedule | None:
        """The schedule for a rate that only compares the step with numbers."""
        graph, edges = self._graph, {0}
        for node in self._values.needs(ref).nodes.values():
            others = [each for each in node.inputs if source(graph, each).node != counter]
            if others == node.inputs or source(graph, Ref(node.name)).node == counter:
                continue
            edge = literal(graph, others[0]) if node.op in _COMPARISONS and others else None
            if edge is None or not math.isfinite(edge):
                return None
            edges |= {max(math.floor(edge), 0), max(math.floor(edge) + 1, 0)}
        pieces = [(rate, next(steps)) for rate, steps in itertools.groupby(sorted(edges), formula)]
        if len(pieces) < 2 or not all(0 <= rate < math.inf for rate, _ in pieces):
            return None
        boundaries = [start - 1 for _, start in pieces[1:]]
        return schedules.piecewise_constant(boundaries, [rate for rate, _ in pieces])


def _agree(schedule: Schedule, formula: Formula) -> bool:
    arguments: dict[str, Any] = schedule._arguments
    period = arguments.get("decay_steps") or arguments["first_decay_steps"]
    steps = [0, *(int(period * share) for share in (0.37, 0.81, 1.63))]
    slack = 1e-5 * arguments["lr"]
    return all(math.isclose(schedule(n), formula(n), rel_tol=1e-3, abs_tol=slack) for n in steps)
