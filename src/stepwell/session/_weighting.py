"""Makes a step's gradient the weighted mean over its batches and ranks.

The gradients hold a running mean: before each backward pass, those so far are scaled down to their
part of the new total. So they stay the size of an unweighted step's, whatever the weights' size,
and the loss scale is not affected. Equal weights give an unweighted step's bits.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwell._arguments import number
from stepwell._compat.scaler import takes_found_inf
from stepwell._compat.sparse import uncoalesced_values
from stepwell.optim._interface import state_of
from stepwell.session._devices import is_on_accelerator

Weight = float | Tensor  # a tensor only while it waits on an accelerator


class RunningMean(NamedTuple):
    """What an optimizer's waiting gradients are the mean of."""

    batches: int = 0
    total: Weight = 0.0  # of those batches' weights, on all ranks

    def adding(self, total: Weight) -> RunningMean:
        return RunningMean(self.batches + 1, self.total + total)

    def share_of(self, weight: Weight) -> Weight:
        """`weight` as a multiple of the mean batch's; 0 while there is no weight at all."""
        if isinstance(self.total, Tensor):
            return torch.where(self.total == 0, 0, weight * self.batches / self.total)
        return weight * self.batches / self.total if self.total else 0.0


def checked_weight(weight: object, loss: Tensor, *, may_wait: bool) -> Weight:
    """With `may_wait`, a tensor stays on its accelerator, and a bad value there becomes NaN."""
    if isinstance(weight, Tensor):
        if weight.numel() != 1 or weight.is_complex():
            raise ValueError(
                f"weight must be one number, got a tensor of shape {tuple(weight.shape)}. To count "
                "the items of a mask, take its sum()."
            )
        if may_wait and is_on_accelerator(weight):
            wide = torch.promote_types(loss.dtype, torch.float32)
            own = weight.detach().reshape(()).to(loss.device, wide)
            return torch.where((own >= 0) & (own < math.inf), own, math.nan)
        weight = float(weight.item())
    return number("weight", weight, at_least=0)


def rescale(gradients: Iterable[Tensor], factor: Weight) -> None:
    if isinstance(factor, Tensor) or factor != 1:
        for gradient in gradients:
            gradient.mul_(factor.to(gradient.device) if isinstance(factor, Tensor) else factor)


@contextlib.contextmanager
def dropping_gradients(leaves: Iterable[Tensor], when: Tensor) -> Iterator[None]:
    """Replace the new gradients with zeros `when` that is true. A factor of 0 would keep NaN."""

    def drop(gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if not gradient.is_sparse:
            return gradient.masked_fill(when.to(gradient.device), 0)
        gradient = gradient.clone()
        uncoalesced_values(gradient).masked_fill_(when.to(gradient.device), 0)
        return gradient

    with contextlib.ExitStack() as stack:
        for leaf in leaves:
            stack.enter_context(leaf.register_hook(drop))
        yield


def can_skip_on_device(optimizer: Optimizer) -> bool:
    return state_of(optimizer) is not None or takes_found_inf(optimizer)


@contextlib.contextmanager
def skipping_update(optimizer: Any, when: Tensor) -> Iterator[None]:
    """Have the device skip the update `when` that is true, as it does after an overflow."""

    def add_flag(*_: object) -> None:  # in a hook, since a loss scaler sets its own just before
        found = getattr(optimizer, "found_inf", None)
        optimizer.found_inf = when.float() if found is None else found + when.to(found)

    try:
        with optimizer.register_step_pre_hook(add_flag):
            yield
    finally:
        vars(optimizer).pop("found_inf", None)
