"""The five losses: value, slope, conjugate, and the best dual value for one example.

Class labels are -1 and 1 here. At the optimum an example's dual value is minus its loss's slope.
"""

from __future__ import annotations

import math

from stepwell._jit import compiled

NAMES = ("logistic", "squared", "hinge", "smooth_hinge", "poisson")
LOGISTIC, SQUARED, HINGE, SMOOTH_HINGE, POISSON = range(len(NAMES))
CLASSIFIERS = (LOGISTIC, HINGE, SMOOTH_HINGE)
# One over the greatest curvature. Poisson's has no limit, and TensorFlow takes 1 for it.
SMOOTHNESS = (4.0, 1.0, 0.0, 1.0, 1.0)


@compiled
def value(loss: int, score: float, label: float) -> float:
    if loss == SQUARED:
        return 0.5 * (score - label) * (score - label)
    if loss == POISSON:
        return math.exp(score) - score * label
    margin = label * score
    if loss == LOGISTIC:
        return max(-margin, 0.0) + math.log1p(math.exp(-abs(margin)))
    shortfall = max(1 - margin, 0.0)
    if loss == HINGE:
        return shortfall
    return shortfall - 0.5 if shortfall > 1 else 0.5 * shortfall * shortfall


@compiled
def slope(loss: int, score: float, label: float) -> float:
    if loss == SQUARED:
        return score - label
    if loss == POISSON:
        return math.exp(score) - label
    margin = label * score
    if loss == LOGISTIC:
        return -label * _sigmoid(-margin)
    if loss == HINGE:
        return -label if margin < 1 else 0.0
    return -label * min(max(1 - margin, 0.0), 1.0)


@compiled
def conjugate(loss: int, dual: float, label: float) -> float:
    """The loss's convex conjugate at minus `dual`."""
    if loss == SQUARED:
        return dual * (0.5 * dual - label)
    if loss == POISSON:
        rate = label - dual
        return _x_log_x(rate) - rate if rate >= 0 else math.inf
    share = label * dual
    if loss == LOGISTIC:
        return _x_log_x(share) + _x_log_x(1 - share)
    if share < 0 or share > 1:
        return math.inf
    return -share if loss == HINGE else share * (0.5 * share - 1)


@compiled
def best_dual(loss: int, dual: float, label: float, score: float, stiffness: float) -> float:
    """The dual value that raises the dual objective most, with all others held still.

    `stiffness` is how far the example's score moves for each unit that its dual value does.
    """
    if loss == SQUARED:
        return dual + (label - score - dual) / (1 + stiffness)
    if loss == POISSON:
        # Newton's method cannot overflow from above the root, where both of these starts lie.
        start = score + stiffness * (label - dual)
        bound = start + math.log(stiffness)
        if bound > 1:
            start = math.log(bound / stiffness)
        return label - _poisson_rate(label - dual, score, stiffness, start, 50)
    share, margin = label * dual, label * score
    if loss == LOGISTIC:
        if 0 < share < 1:
            start, guess = math.log(share) - math.log(1 - share), share
        else:
            start, guess = -margin, _sigmoid(-margin)
        return label * _logistic_share(share, margin, stiffness, start, guess, 100, 1e-2)
    if loss == SMOOTH_HINGE:
        share += (1 - margin - share) / (1 + stiffness)
    elif margin != 1:  # which would be 0 / 0 for an empty example
        share += (1 - margin) / stiffness
    return label * min(max(share, 0.0), 1.0)


@compiled
def tensorflow_dual(loss: int, dual: float, label: float, score: float, stiffness: float) -> float:
    """`best_dual` as TensorFlow finds it: ten Newton steps, which a stiff example can outlast."""
    if loss == LOGISTIC:
        return label * _logistic_share(label * dual, label * score, stiffness, 0.0, 0.5, 10, 1e-6)
    if loss == POISSON:
        rate = label - dual
        return label - _poisson_rate(rate, score, stiffness, math.log(rate) if rate > 0 else 0, 10)
    return best_dual(loss, dual, label, score, stiffness)


@compiled
def _logistic_share(
    old: float, margin: float, stiffness: float, logit: float, share: float, steps: int, tol: float
) -> float:
    """Solve logit + margin + stiffness (share - old) = 0, where share = sigmoid(logit)."""
    # The curve bends one way on each side of 0, so Newton's method converges on the root's side.
    side = margin + stiffness * (0.5 - old)
    for _ in range(steps):
        rise = share * (1 - share)
        step = -(logit + margin + stiffness * (share - old)) / (1 + stiffness * rise)
        if abs(step) < tol:
            return share + rise * step
        logit = logit + step if (logit + step) * side < 0 else 0.0
        share = _sigmoid(logit)
    return share


@compiled
def _poisson_rate(old: float, score: float, stiffness: float, log_rate: float, steps: int) -> float:
    """Solve log_rate - score + stiffness (rate - old) = 0, where rate = exp(log_rate)."""
    for _ in range(steps):
        rate = math.exp(log_rate)
        step = (score - log_rate - stiffness * (rate - old)) / (1 + stiffness * rate)
        if abs(step) < 1e-7:
            return rate + rate * step
        log_rate += step
    return math.exp(log_rate)


@compiled
def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


@compiled
def _x_log_x(x: float) -> float:
    return x * math.log(x) if x > 0 else 0.0
