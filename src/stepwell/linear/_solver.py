"""The public solver: checks the arguments, solves, and reports."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import numpy as np

from stepwell import _arguments
from stepwell.linear import _inputs, _losses
from stepwell.linear._problem import Problem
from stepwell.linear._rows import Vector, squared_norms


class ConvergenceWarning(UserWarning):
    """`fit` ran out of epochs before the duality gap was small enough."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Fit:
    """A fitted linear model, whose scores are `features @ weights + intercept`.

    Attributes:
        weights: A float64 array. For a tensor of features it is a tensor on the same device:
            float64 if they are, and otherwise float32.
        intercept: The intercept, or 0.0 if none was fitted.
        objective: The value of what was minimized.
        gap: The duality gap. No model's objective is lower by more than this.
        epochs: The visits to examples, over their number. Those that have settled are visited less.
        converged: Whether the gap met `tol`.
    """

    weights: Any
    intercept: float
    objective: float
    gap: float
    epochs: int
    converged: bool


def fit(
    features: Any,
    labels: Any,
    *,
    loss: str = "logistic",
    l1: float = 0.0,
    l2: float = 1.0,
    example_weights: Any = None,
    intercept: bool = False,
    tol: float = 1e-4,
    max_epochs: int = 1000,
    seed: int = 0,
) -> Fit:
    """Fit a linear model by stochastic dual coordinate ascent, which needs no learning rate.

    It minimizes `sum(c * loss(x @ w + b, y)) + l1 * |w|_1 + l2 / 2 * |w|^2`. The method is by
    Shalev-Shwartz and Zhang, "Stochastic Dual Coordinate Ascent Methods for Regularized Loss
    Minimization" (2013).

    Args:
        features: A row for each example: a SciPy sparse matrix, a NumPy array, or a dense or sparse
            tensor.
        labels: 0 and 1, or -1 and 1, for a classifier. Counts or rates for "poisson".
        loss: "logistic", "hinge", "smooth_hinge", "squared" or "poisson".
        l1: The L1 penalty, which makes weights exactly zero.
        l2: The L2 penalty, which must be positive. It is scikit-learn's 1 / C.
        example_weights: Each example's c, by default 1.
        intercept: Whether to fit b, which is not penalized.
        tol: Stop when the duality gap is at most this fraction of the objective.
        max_epochs: Stop with a `ConvergenceWarning` after the work of this many passes.
        seed: Sets the order of the examples. The same seed gives the same bits.

    Raises:
        ValueError: If there are no examples, or the labels do not suit the loss.

    Example:
        >>> fitted = sw.linear.fit(x, (y == 0).float(), l2=10.0, intercept=True)
        >>> scores = x @ fitted.weights + fitted.intercept
    """
    code = _losses.NAMES.index(_arguments.choice("loss", loss, _losses.NAMES))
    l1 = _arguments.number("l1", l1, at_least=0)
    l2 = _arguments.number("l2", l2, above=0)
    intercept = _arguments.flag("intercept", intercept)
    tol = _arguments.number("tol", tol, at_least=0)
    max_epochs = _arguments.integer("max_epochs", max_epochs, at_least=1)
    seed = _arguments.integer("seed", seed)

    rows, width = _inputs.matrix(features)
    count = len(rows.dense)
    if count == 0:
        raise ValueError(f"features must have at least one row, got shape {(count, width)}")
    norms, _ = squared_norms(rows, width)
    _inputs.require_finite("features", norms)
    weights = _example_weights(example_weights, count)
    targets = _targets(code, _inputs.vector("labels", labels, count))
    if intercept:
        _require_finite_intercept(code, targets[weights > 0])

    problem = Problem(
        rows,
        width,
        norms,
        targets,
        weights,
        loss=code,
        l1=l1,
        l2=l2,
        intercept=intercept,
        seed=seed,
    )
    converged = problem.solve(tol, max_epochs)
    if not converged:
        warnings.warn(
            f"After max_epochs={max_epochs} the duality gap is {problem.gap:.3g}, more than "
            f"tol={tol:g} of the objective, {problem.objective:.6g}. Raise max_epochs or l2, or "
            "center and scale the features.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return Fit(
        weights=_like(features, problem.weights),
        intercept=problem.intercept,
        objective=problem.objective,
        gap=problem.gap,
        epochs=problem.epochs,
        converged=converged,
    )


def _example_weights(given: Any, count: int) -> Vector:
    if given is None:
        return np.ones(count)
    weights = _inputs.vector("example_weights", given, count)
    _inputs.require("example_weights", weights, weights >= 0, ">= 0")
    if not weights.any():
        raise ValueError("example_weights must hold a positive weight, got only zeros")
    return weights


def _targets(loss: int, labels: Vector) -> Vector:
    if loss == _losses.POISSON:
        _inputs.require("labels", labels, labels >= 0, ">= 0 for the Poisson loss")
    if loss not in _losses.CLASSIFIERS:
        return labels
    negative = -1 if (labels == -1).any() else 0
    allowed = f"0 and 1, or -1 and 1, for the {_losses.NAMES[loss]} loss"
    _inputs.require("labels", labels, (labels == 1) | (labels == negative), allowed)
    return np.where(labels == 1, 1.0, -1.0)


def _require_finite_intercept(loss: int, targets: Vector) -> None:
    if loss in _losses.CLASSIFIERS and targets.min() == targets.max():
        raise ValueError("With intercept=True, labels must hold both classes, got only one")
    if loss == _losses.POISSON and not targets.any():
        raise ValueError("With intercept=True, labels must hold a positive count, got only zeros")


def _like(features: Any, weights: Vector) -> Any:
    if not _inputs.is_tensor(features):
        return weights
    import torch

    dtype = torch.promote_types(features.dtype, torch.float32)
    return torch.from_numpy(weights).to(features.device, dtype)
