"""Looks at one step of an optimizer: the rates that it used, and its gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwell.optim._interface import state_of
from stepwell.optim._tensors import is_distributed
from stepwell.session._devices import read


class Clipping(NamedTuple):
    factor: float = 1.0
    limit: float | None = None


class GradientStats:
    """Calls `report` in the optimizer's next step. Step hooks cost time, so `remove` it then."""

    def __init__(self, optimizer: Optimizer, report: Callable[[GradientStats], None]) -> None:
        self.optimizer = optimizer
        self.done = False
        self.rates: dict[str, float] = {}  # by the group's name or position
        self._report = report
        self._own = state_of(optimizer)  # None unless the optimizer is one of ours
        self._handles = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def norms(self) -> tuple[float | None, float | None]:
        """The global norm before and after the optimizer's clipping; None where there is none."""
        before = self._norm_before()
        clipping = self.clipping(before)
        if before is None or clipping is None:
            return before, None
        return before, before * clipping.factor if clipping.limit is None else self._norm(clipping)

    def clipping(self, norm: float | None = None) -> Clipping | None:
        """What the optimizer did to the gradients, if it clips. `norm` saves asking it."""
        if self._own is None:
            return None
        options = self._own.options
        clip_norm, limit = options.clip_norm, options.clip_value
        if clip_norm is None:
            return None if limit is None else Clipping(limit=limit)
        norm = (self._norm_before() if norm is None else norm) or 0.0
        norm += options.clip_epsilon
        return Clipping(1.0 if norm <= clip_norm else clip_norm / norm, limit)

    def gradients(self, clipping: Clipping | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter with its gradient as the update rule gets it. `.grad` is not changed."""
        scale = getattr(self.optimizer, "grad_scale", None)  # GradScaler left the unscaling to it
        factor, limit = clipping or Clipping()
        factor /= 1.0 if scale is None else float(scale)
        for group in self.optimizer.param_groups:
            multiplier = group.get("grad_multiplier") if self._own else None
            for param in group["params"]:
                if param.grad is not None and not is_distributed(param.grad):
                    times = factor if multiplier is None else factor * float(multiplier)
                    yield param, _adjusted(param.grad.detach(), times, limit)

    def _norm_before(self) -> float | None:
        # The number behind `grad_norm`, which would make a tensor of it.
        known = None if self._own is None else self._own.grad_norm
        return self._norm(None) if known is None else float(known)

    def _norm(self, clipping: Clipping | None) -> float | None:
        # A sharded norm needs every rank, and the others may not be writing summaries.
        if any(is_distributed(p) for g in self.optimizer.param_groups for p in g["params"]):
            return None
        norms = [_norm_of(gradient) for _, gradient in self.gradients(clipping)]
        return math.hypot(*read(norms)) if norms else None

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.done:
            return None
        self.rates = {
            str(group.get("name", index)): float(group["lr"])
            for index, group in enumerate(optimizer.param_groups)
            if group.get("lr") is not None
        }
        if self._own:  # ours leave the gradients alone, and may compute their norm
            return None
        # Others may overwrite them, so they are read now, or as soon as a closure has made them.
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watched(closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(args[1]), *args[2:]), kwargs
        self._after()
        return None

    def _watched(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._after()
            return loss

        return watched

    def _after(self, *_: object) -> None:
        if not self.done:
            self.done = True
            self._report(self)


def _norm_of(gradient: Tensor) -> Tensor:
    narrowest = torch.float32 if gradient.is_mps else torch.float64  # where no square overflows
    norm: Tensor = torch.linalg.vector_norm(
        gradient, dtype=torch.promote_types(gradient.dtype, narrowest)
    )
    return norm


def _adjusted(gradient: Tensor, times: float, limit: float | None) -> Tensor:
    wide = torch.promote_types(gradient.dtype, torch.float32)
    if gradient.layout != torch.strided:
        gradient = gradient.to_sparse_coo().to(wide).coalesce().values()
    if times != 1 or limit is not None:
        gradient = gradient.to(wide) * times
    if limit is not None:
        (torch.view_as_real(gradient) if wide.is_complex else gradient).clamp_(-limit, limit)
    return gradient
