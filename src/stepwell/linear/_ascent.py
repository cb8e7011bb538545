"""The solver's compiled passes over the examples."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwell._jit import compiled, inlined
from stepwell.linear import _losses
from stepwell.linear._intrinsics import prefetch
from stepwell.linear._rows import Integers, Rows, Vector, add, dot, fetch, fetch_sums

# The columns of `Dual.examples`. Side by side, an example's numbers cost one cache miss.
DUAL, LABEL, WEIGHT, STIFFNESS = range(4)
# The entries of `Dual.intercept`. The imbalance is the weighted sum of the dual values.
VALUE, IMBALANCE = range(2)

# An example sits out the round once its part of the gap is below this fraction of the mean part.
_NEGLIGIBLE = 0.01
# The round ends when those that remain hold this fraction of the gap that it began with.
_ENOUGH = 0.03


class Dual(NamedTuple):
    loss: int
    l2: float
    limit: float
    intercept_rate: float  # how far the intercept moves for each unit of imbalance
    examples: Vector
    sums: Vector
    intercept: Vector
    order: Integers
    random: NDArray[np.uint64]


@compiled
def ascend(rows: Rows, dual: Dual, budget: int) -> tuple[float, int]:
    """A round: one pass over all examples, then passes over those that still hold a gap.

    Returns the gap as the first pass met it, and the number of visits, which is within `budget`.
    """
    count = len(dual.order)
    gap, active = _sweep(rows, dual, count, 0.0)
    visits, left = count, gap
    while left > _ENOUGH * gap and 0 < active <= budget - visits:
        visits += active
        left, active = _sweep(rows, dual, active, _NEGLIGIBLE * left / count)
    return gap, visits


@inlined
def _sweep(rows: Rows, dual: Dual, count: int, negligible: float) -> tuple[float, int]:
    """Visit the first `count` examples of the order, shuffled. Those worth another go first."""
    loss, l2, limit, intercept_rate, examples, sums, _, order, random = dual
    intercept, imbalance = dual.intercept[VALUE], dual.intercept[IMBALANCE]
    _shuffle(order, count, random)
    gap, kept = 0.0, 0
    for position in range(count):
        if position + 8 < count:
            prefetch(examples, 4 * order[position + 8])
            prefetch(rows.starts, order[position + 8])
            fetch(rows, order[position + 3])
            fetch_sums(rows, order[position + 1], sums)
        row = order[position]
        old, label, weight = examples[row, DUAL], examples[row, LABEL], examples[row, WEIGHT]
        score = dot(rows, row, sums, limit) + intercept
        own_gap = _losses.value(loss, score, label) + _losses.conjugate(loss, old, label)
        own_gap = weight * (own_gap + old * score)
        gap += own_gap
        new = _losses.best_dual(loss, old, label, score, examples[row, STIFFNESS])
        if new != old:
            examples[row, DUAL] = new
            change = weight * (new - old)
            add(rows, row, change / l2, sums)
            intercept += intercept_rate * change
            imbalance += change
            if own_gap > negligible:
                order[position], order[kept] = order[kept], row
                kept += 1
    # A free intercept is the multiplier of "imbalance = 0": this is the augmented Lagrangian step.
    dual.intercept[VALUE] = intercept + intercept_rate * imbalance
    dual.intercept[IMBALANCE] = imbalance
    return gap, kept


@inlined
def _shuffle(order: Integers, count: int, random: NDArray[np.uint64]) -> None:
    """Fisher and Yates's shuffle, on the high bits of Knuth's 64-bit linear generator."""
    state: Any = random[0]
    for last in range(count - 1, 0, -1):
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        other = int(np.int64(state >> np.uint64(16)) * 2.0**-48 * (last + 1))
        order[last], order[other] = order[other], order[last]
    random[0] = state


@compiled
def total_loss(loss: int, scores: Vector, examples: Vector) -> float:
    total = 0.0
    for row in range(len(scores)):
        if examples[row, WEIGHT] > 0:  # or an overflow would count, as 0 x inf
            total += examples[row, WEIGHT] * _losses.value(loss, scores[row], examples[row, LABEL])
    return total


@compiled
def total_conjugate(loss: int, duals: Vector, examples: Vector) -> float:
    total = 0.0
    for row in range(len(duals)):
        if examples[row, WEIGHT] > 0:
            conjugate = _losses.conjugate(loss, duals[row], examples[row, LABEL])
            total += examples[row, WEIGHT] * conjugate
    return total
