"""Scores the model from time to time, without changing the training."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from stepwell._arguments import flag
from stepwell._compat.dtensor import local_tensor
from stepwell.hook import Hook, PeriodicHook
from stepwell.optim._interface import option_of
from stepwell.session._diagnostics import averaging_gaps
from stepwell.session._hook_context import context_of
from stepwell.session._minimizer import parameters
from stepwell.session.hooks.stopping import EarlyStopping

if TYPE_CHECKING:
    from stepwell.hook import Session


class Evaluation(PeriodicHook):
    """Logs the dict of numbers that `evaluate(session)` returns, with `prefix` before each name.

    It runs in eval mode and without gradients, and leaves the global random generators, and
    those of the session's data, as they were. An optimizer that has `eval()` and `train()`, as
    schedule-free ones do, is switched too.

    Args:
        evaluate: A function that takes the session and returns a dict of numbers by name.
        every_steps: The period in steps.
        every_seconds: The period in seconds.
        every_epochs: The period in epochs.
        averaged: Whether to score the weight averages of the optimizers that have `ema_decay`.
        prefix: What is put before each name.
        at_start: Whether to evaluate also before the first step of a new run. That value counts
            for `EarlyStopping` and `keep_best`.

    Raises:
        TypeError: If no period is given.
        ValueError: On entering the session, if `averaged` is set and no optimizer has `ema_decay`.

    Example:
        >>> def evaluate(session):
        ...     return {"loss": F.cross_entropy(model(x), y)}
        >>> hook = sw.hooks.Evaluation(evaluate, every_steps=500, at_start=True)
    """

    _at_start = _has_checked_averages = False

    def __init__(
        self,
        evaluate: Callable[[Session], Mapping[str, Any]],
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        every_epochs: int | None = None,
        averaged: bool = False,
        prefix: str = "eval/",
        at_start: bool = False,
    ) -> None:
        super().__init__(
            every_steps=every_steps, every_seconds=every_seconds, every_epochs=every_epochs
        )
        if not callable(evaluate):
            raise TypeError(f"evaluate must be a function that takes the session, got {evaluate!r}")
        self._evaluate, self._prefix = evaluate, prefix
        self._averaged, self._at_start = flag("averaged", averaged), flag("at_start", at_start)

    def begin(self, session: Session) -> None:
        if self._averaged and not _averaging(session):
            raise ValueError("averaged=True needs an optimizer made with ema_decay, such as 0.999")

    def fire(self, session: Session) -> None:
        context = context_of(session)
        context.flush_and_check(self)
        if self._averaged and not self._has_checked_averages:
            self._has_checked_averages = True
            for message in averaging_gaps(session.models, session.optimizers):
                warnings.warn(message, stacklevel=2)
        with contextlib.ExitStack() as stack:
            stack.enter_context(context.preserving_generators())
            stack.enter_context(torch.no_grad())
            # The weights first, since a layer may fold its adapter into a buffer on `eval()`.
            for optimizer in session.optimizers.values():
                stack.enter_context(_optimizer_in_eval_mode(optimizer))
            for optimizer in _averaging(session) if self._averaged else ():
                stack.enter_context(optimizer.averaged())
            stack.enter_context(_exact_afterwards(_switched_tensors(session.models.values())))
            stack.enter_context(_eval_mode(session.models.values()))
            stack.enter_context(context.evaluating())
            results = context.despite_signals(lambda: self._evaluate(session))
            if not isinstance(results, Mapping):
                raise TypeError(f"evaluate must return a dict of numbers by name, got {results!r}")
            session.log({self._prefix + name: value for name, value in results.items()})
        context.reduce_metrics(self)


def evaluate_at_start(session: Session, hooks: Iterable[Hook]) -> None:
    """Give a new run its baseline."""
    hooks = list(hooks)
    due = [hook for hook in hooks if isinstance(hook, Evaluation) and hook._at_start]
    for evaluation in due:
        evaluation.fire(session)
    for hook in hooks:
        if due and isinstance(hook, EarlyStopping):
            hook.after_step(session)


def _averaging(session: Session) -> list[Any]:
    optimizers = session.optimizers.values()
    return [o for o in optimizers if option_of(o, "ema_decay") is not None]


@contextlib.contextmanager
def _eval_mode(models: Iterable[Module]) -> Iterator[None]:
    """Each module gets its own mode back, since a frozen part may train in eval mode."""
    models = list(models)
    modes = [(module, module.training) for model in models for module in model.modules()]
    try:
        for model in models:
            model.eval()
        yield
    finally:
        for module, training in modes:  # parents first, as train() also sets the children
            if module.training != training:
                module.train(training)


@contextlib.contextmanager
def _optimizer_in_eval_mode(optimizer: Optimizer) -> Iterator[None]:
    """A schedule-free optimizer trains at one point, and moves the weights to another to score."""
    switched: Any = optimizer
    has_modes = all(callable(getattr(optimizer, name, None)) for name in ("eval", "train"))
    if not has_modes or not optimizer.param_groups[0].get("train_mode", True):
        yield
        return
    with _exact_afterwards(parameters(optimizer)):
        switched.eval()
        try:
            yield
        finally:
            switched.train()


def _switched_tensors(models: Iterable[Module]) -> Iterator[Tensor]:
    """Those of the layers that have a `train` of their own, which may merge and unmerge weights."""
    for layer in (layer for model in models for layer in model.modules()):
        if type(layer).train is not Module.train:
            own = (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
            yield from filter(_is_plain, own)


def _is_plain(tensor: Tensor) -> bool:
    is_whole = type(local_tensor(tensor)) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
    return is_whole and tensor.is_contiguous() and not tensor.is_inference()


@contextlib.contextmanager
def _exact_afterwards(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Undo the rounding of a change to these tensors that the block makes and takes back."""
    kept = [(own := local_tensor(t).detach(), own.to("cpu", copy=True)) for t in tensors]
    try:
        yield
    finally:
        for tensor, copy in kept:
            tensor.copy_(copy)
