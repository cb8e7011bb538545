"""One pass over a minibatch whose state the caller keeps, as TensorFlow's SDCA op makes it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwell._farmhash import fingerprints128
from stepwell._jit import compiled
from stepwell.linear import _inputs, _losses
from stepwell.linear._rows import Integers, Rows, Vector, add, dot, fetch, fetch_sums, multiply

# The columns of an example's state.
DUAL, PRIMAL_LOSS, DUAL_LOSS, WEIGHT = range(4)
# An adaptive draw is kept with this chance for each time that its example was kept before.
_KEEP_AGAIN = 0.1


class Minibatch(NamedTuple):
    rows: Rows
    norms: Vector
    labels: Vector
    weights: Vector


def example_keys(ids: list[bytes]) -> Integers:
    """Fingerprints whose first word is never 0 or 1, which a hash table may keep for itself."""
    keys = fingerprints128(ids).view(np.int64)
    keys[(keys[:, 0] == 0) | (keys[:, 0] == 1), 0] -= 2
    return keys


def read_state(given: Any, count: int) -> NDArray[np.float32]:
    """A checked copy of the examples' state."""
    state = _inputs.array("example_state_data", given, 2).astype(np.float32, order="C")
    if state.shape != (count, 4):
        raise ValueError(f"example_state_data must have shape {(count, 4)}, got {state.shape}")
    duals = state[:, DUAL]
    _inputs.require("example_state_data[:, 0]", duals, np.isfinite(duals), "finite")
    return state


def step(
    batch: Minibatch,
    sums: Vector,
    state: NDArray[np.float32],
    *,
    loss: int,
    l1: float,
    l2: float,
    partitions: int,
    adaptive: bool,
    seed: int,
) -> Vector:
    """Update `state`, and return the change that this partition proposes for `sums`."""
    count = len(state)
    random = np.random.default_rng(seed)
    scores = np.empty(count)
    multiply(batch.rows, sums, l1 / l2, scores)
    if adaptive:
        residues = np.empty(count)
        _residues(loss, scores, batch.labels, state, residues)
        reach = np.sqrt(batch.norms + l2 * _losses.SMOOTHNESS[loss])
        with np.errstate(all="ignore"):  # a Poisson rate can overflow
            order = adaptive_order(batch.weights * reach * residues, random)
    else:
        order = random.permutation(count)
    # Each partition acts as if all the others made its change too (CoCoA+), so that changes add.
    moved = sums.copy()
    _visit(batch, order, scores, moved, state, loss, l1 / l2, partitions / l2)
    return (moved - sums) / partitions


def adaptive_order(priorities: Vector, random: np.random.Generator) -> Integers:
    """An order of visits: drawn by priority, then the undrawn, the most urgent first."""
    count = len(priorities)
    order, times = np.empty(count, np.int64), np.zeros(count, np.int64)
    total = priorities.sum()
    filled = 0
    if 0 < total < np.inf:
        # Drawing stops after `count` are kept or `count` refused, so twice that is enough.
        draws = np.repeat(np.arange(count), random.multinomial(2 * count, priorities / total))
        filled = _keep(random.permutation(draws), random.random(2 * count), times, order)
    undrawn = np.flatnonzero(times == 0)
    order[filled:] = undrawn[np.argsort(-priorities[undrawn], kind="stable")[: count - filled]]
    return order


@compiled
def _keep(draws: Integers, chances: Vector, times: Integers, order: Integers) -> int:
    filled = 0
    for tried in range(len(draws)):
        if filled == len(order) or tried - filled == len(order):
            break
        row = draws[tried]
        if chances[tried] < _KEEP_AGAIN ** times[row]:
            times[row] += 1
            order[filled] = row
            filled += 1
    return filled


@compiled
def _residues(loss: int, scores: Vector, labels: Vector, state: Any, residues: Vector) -> None:
    for row in range(len(scores)):
        residues[row] = abs(state[row, DUAL] + _losses.slope(loss, scores[row], labels[row]))


@compiled
def _visit(
    batch: Minibatch,
    order: Integers,
    old_scores: Vector,
    sums: Vector,
    state: Any,
    loss: int,
    limit: float,
    rate: float,
) -> None:
    rows, norms, labels, weights = batch
    for position in range(len(order)):
        if position + 3 < len(order):
            fetch(rows, order[position + 3])
            fetch_sums(rows, order[position + 1], sums)
        row = order[position]
        old, label, weight = np.float64(state[row, DUAL]), labels[row], weights[row]
        score = dot(rows, row, sums, limit)
        new = _losses.tensorflow_dual(loss, old, label, score, rate * weight * norms[row])
        if new != old:
            add(rows, row, rate * weight * (new - old), sums)
        conjugate = _losses.conjugate(loss, old, label)
        state[row, DUAL] = new
        state[row, PRIMAL_LOSS] = weight * _losses.value(loss, old_scores[row], label)
        state[row, DUAL_LOSS] = conjugate if conjugate == np.inf else weight * conjugate
        state[row, WEIGHT] = weight
