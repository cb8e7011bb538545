"""Scores the model from time to time, without changing the training."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from stepwell._arguments import flag
from stepwell._rng import state as rng
from stepwell.hook import PeriodicHook
from stepwell.optim._interface import option_of
from stepwell.session._hook_context import context_of

if TYPE_CHECKING:
    from stepwell.hook import Session


class Evaluation(PeriodicHook):
    """Logs the dict of numbers that `evaluate(session)` returns, with `prefix` before each name.

    It runs in eval mode and without gradients, and leaves the random generators as they were.
    """

    def __init__(
        self,
        evaluate: Callable[[Session], Mapping[str, Any]],
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        every_epochs: int | None = None,
        averaged: bool = False,
        prefix: str = "eval/",
    ) -> None:
        super().__init__(
            every_steps=every_steps, every_seconds=every_seconds, every_epochs=every_epochs
        )
        if not callable(evaluate):
            raise TypeError(f"evaluate must be a function that takes the session, got {evaluate!r}")
        self._evaluate, self._prefix = evaluate, prefix
        self._averaged = flag("averaged", averaged)

    def begin(self, session: Session) -> None:
        if self._averaged and not _averaging(session):
            raise ValueError("averaged=True needs an optimizer made with ema_decay, such as 0.999")

    def fire(self, session: Session) -> None:
        context = context_of(session)
        context.flush_and_check(self)
        with contextlib.ExitStack() as stack:
            stack.enter_context(rng.preserved())
            stack.enter_context(_eval_mode(session.models.values()))
            stack.enter_context(torch.no_grad())
            for optimizer in _averaging(session) if self._averaged else ():
                stack.enter_context(optimizer.averaged())
            stack.enter_context(context.evaluating())
            results = context.despite_signals(lambda: self._evaluate(session))
            if not isinstance(results, Mapping):
                raise TypeError(f"evaluate must return a dict of numbers by name, got {results!r}")
            session.log({self._prefix + name: value for name, value in results.items()})
        context.reduce_metrics(self)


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
