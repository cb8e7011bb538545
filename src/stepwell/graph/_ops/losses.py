"""Losses, and the test for being among the best guesses."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwell.graph._ops.table import op


class _WithSlope(torch.autograd.Function):
    """Gives a loss per row the gradient that its op has already worked out as a second output."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient.unsqueeze(-1) * ctx.saved_tensors[0], None


_with_slope: Callable[[Tensor, Tensor, Tensor], Tensor] = _WithSlope.apply


def _log_softmax(logits: Tensor) -> Tensor:
    """A log-softmax, which under autocast is in full precision as for torch's own losses."""
    widen = logits.element_size() < 4 and torch.is_autocast_enabled(logits.device.type)
    return torch.log_softmax(logits, -1, torch.float32 if widen else None)


@op("SoftmaxCrossEntropyWithLogits")
def softmax_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Cross-entropy, whose gradient is `softmax - labels` even if labels do not sum to 1."""
    logits, labels = torch.broadcast_tensors(logits, labels)
    log_chances = _log_softmax(logits)
    slope = log_chances.exp() - labels.detach()
    return _with_slope(-(labels * log_chances.detach()).sum(-1), logits, slope), slope


@op("SparseSoftmaxCrossEntropyWithLogits")
def sparse_softmax_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    if labels.shape != logits.shape[:1]:
        raise ValueError(f"{len(logits)} rows of logits got labels of shape {list(labels.shape)}")
    index, log_chances = labels.long().unsqueeze(1), _log_softmax(logits)
    loss = -log_chances.detach().gather(1, index).squeeze(1)
    slope = log_chances.exp().scatter_add(1, index, log_chances.new_full(index.shape, -1))
    return _with_slope(loss, logits, slope), slope


@op("L2Loss")
def l2_loss(x: Tensor) -> Tensor:
    return (x * x).sum() / 2


@op("InTopK")
def in_top_k(predictions: Tensor, targets: Tensor, *, k: int) -> Tensor:
    """Whether each target is in the top k. Ties are in, and a row that is not finite is out."""
    index = targets.long().clamp(0, predictions.shape[1] - 1)
    better = (predictions > predictions.gather(1, index.unsqueeze(1))).sum(1)
    return (better < k) & (index == targets) & predictions.isfinite().all(1)


@op("InTopKV2")
def in_top_k_v2(predictions: Tensor, targets: Tensor, k: Tensor) -> Tensor:
    return in_top_k(predictions, targets, k=int(k))


@op("CTCLoss")
def ctc_loss(
    logits: Tensor,
    indices: Tensor,
    values: Tensor,
    lengths: Tensor,
    *,
    preprocess_collapse_repeated: bool = False,
    ctc_merge_repeated: Literal[True] = True,
    ignore_longer_outputs_than_inputs: bool = False,
) -> tuple[Tensor, Tensor]:
    """The last class is the blank. Labels that no alignment gives have an infinite loss."""
    blank, steps = logits.shape[2] - 1, lengths.tolist()
    rows: list[list[int]] = [[] for _ in steps]
    for row, label in zip(indices[:, 0].tolist(), values.tolist(), strict=True):
        rows[row].append(label)
    counted = [count >= len(row) for count, row in zip(steps, rows, strict=True)]
    for count, row in zip(steps, rows, strict=True):
        if count < len(row) and not ignore_longer_outputs_than_inputs:
            raise ValueError(f"{count} steps are too few for {len(row)} labels")
    rows = [_ctc_labels(row, blank, preprocess_collapse_repeated) for row in rows]
    with torch.inference_mode(False), torch.enable_grad():
        leaf = logits.detach().clone().requires_grad_()
        labels = torch.tensor([*itertools.chain(*rows)], dtype=torch.int64, device=leaf.device)
        sizes = labels.new_tensor(steps), labels.new_tensor([len(row) for row in rows])
        loss = F.ctc_loss(_log_softmax(leaf), labels, *sizes, blank, reduction="none")
        (slope,) = torch.autograd.grad(loss.sum(), leaf)
    loss = loss.detach()
    kept = torch.tensor(counted, device=loss.device)
    running = torch.arange(len(logits), device=loss.device).unsqueeze(1) < lengths.to(loss.device)
    slope = torch.where(loss.isinf().unsqueeze(1), logits.detach().softmax(2), slope)
    slope = torch.where((kept & running).unsqueeze(2), slope, 0)
    return _with_slope(torch.where(kept, loss, 0), logits, slope), slope


def _ctc_labels(row: list[int], blank: int, collapse: bool) -> list[int]:
    """Blanks may pad the end."""
    labels = list(itertools.takewhile(lambda label: label < blank, row))
    if min(row, default=0) < 0 or any(label < blank for label in row[len(labels) :]):
        raise ValueError(f"labels must be from 0 to {blank - 1}, and then only blanks: {row}")
    return [label for label, _ in itertools.groupby(labels)] if collapse else labels
