"""The losses and metrics that a job can name. Each takes the model's output and the target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepwell.errors import SettingsError


def cross_entropy(
    output: Tensor, target: Tensor, label_smoothing: float = 0.0, ignore_index: int = -100
) -> Tensor:
    options: dict[str, Any] = dict(label_smoothing=label_smoothing, ignore_index=ignore_index)
    return functional.cross_entropy(output, _classes(output, target), **options)


def binary_cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(output, _like(output, target))


def mean_squared_error(output: Tensor, target: Tensor) -> Tensor:
    return functional.mse_loss(output, _like(output, target))


def mean_absolute_error(output: Tensor, target: Tensor) -> Tensor:
    return functional.l1_loss(output, _like(output, target))


def accuracy(
    output: Tensor, target: Tensor, multi_label: bool = False, ignore_index: int = -100
) -> Tensor:
    """The share of targets predicted by the largest logit or, with one logit each, by its sign."""
    return hits(output, target, multi_label, ignore_index).cpu().double().mean()


def hits(
    output: Tensor, target: Tensor, multi_label: bool = False, ignore_index: int = -100
) -> Tensor:
    """Whether each target that counts was predicted."""
    if multi_label or output.ndim == 1 or output.shape[1] == 1:
        return (output > 0) == (_like(output, target) > 0.5)
    if (target := _classes(output, target)).is_floating_point():
        return output.argmax(1) == target.argmax(1)
    return (output.argmax(1) == target)[target != ignore_index]


def auc(output: Tensor, target: Tensor) -> Tensor:
    """The area under the ROC curve, in which a tie counts as half."""
    if output.ndim == 2 and output.shape[1] == 2 and target.numel() == len(output):
        output = output[:, 1] - output[:, 0]
    positive = _like(output, target).flatten().cpu() > 0.5
    _, places, counts = output.flatten().cpu().unique(return_inverse=True, return_counts=True)
    ranks: Tensor = (counts.cumsum(0) - (counts.double() - 1) / 2)[places]
    ones = positive.sum().double()
    return (ranks[positive].sum() - ones * (ones + 1) / 2) / (ones * (len(ranks) - ones))


LOSSES: dict[str, Callable[..., Tensor]] = {
    each.__name__: each
    for each in (cross_entropy, binary_cross_entropy, mean_squared_error, mean_absolute_error)
}
METRICS = {**LOSSES, "accuracy": accuracy, "auc": auc}
ALIASES = {"mse": "mean_squared_error", "mae": "mean_absolute_error", "bce": "binary_cross_entropy"}
OF_THE_WHOLE_SET = ("auc",)  # these are no mean over batches
HIGHER_IS_BETTER = ("accuracy", "auc")


def targets_counted(name: str, output: Tensor, target: Tensor, **options: Any) -> int | None:
    """The number of targets in a measure's mean, if it leaves some out, as it does padding."""
    if name == "accuracy":
        return hits(output, target, **options).numel()
    if name == "cross_entropy":
        return hits(output, target, ignore_index=options.get("ignore_index", -100)).numel()
    return None


def _classes(output: Tensor, target: Tensor) -> Tensor:
    if target.is_floating_point() and target.shape == output.shape:
        return target  # probabilities
    classes = target.squeeze(1) if target.ndim == output.ndim > 1 else target
    if (
        output.ndim < 2
        or output.shape[1] < 2
        or classes.shape != output.shape[:1] + output.shape[2:]
    ):
        raise SettingsError(
            f"loss: the model's output has shape {tuple(output.shape)}, and the target "
            f"{tuple(target.shape)}. They must be (batch, classes, ...) and (batch, ...). For one "
            "logit a target, use binary_cross_entropy."
        )
    return classes.long()


def _like(output: Tensor, target: Tensor) -> Tensor:
    """Broadcasting [n] against [n, 1] would train on all pairs without a word."""
    if output.squeeze().shape != target.squeeze().shape:
        raise SettingsError(
            f"loss: the model's output has shape {tuple(output.shape)}, but the target "
            f"{tuple(target.shape)}"
        )
    return target.reshape(output.shape).to(torch.promote_types(output.dtype, torch.float32))
