"""Measures the speed of training."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stepwell._arguments import integer
from stepwell.hook import PeriodicHook
from stepwell.session._hook_context import context_of

if TYPE_CHECKING:
    from stepwell.hook import Session


class Throughput(PeriodicHook):
    """Logs `steps_per_second` and `examples_per_second`, over the time since it last did.

    Args:
        every_steps: The period in steps. If no period is given, it is 100.
        every_seconds: The period in seconds.
        every_epochs: The period in epochs.
        examples_per_step: The number of examples in a step. By default a batch has as many as its
            first tensor has rows.

    Example:
        >>> hook = sw.hooks.Throughput(every_seconds=30)
    """

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        every_epochs: int | None = None,
        examples_per_step: int | None = None,
    ) -> None:
        if every_steps is None and every_seconds is None and every_epochs is None:
            every_steps = 100
        super().__init__(
            every_steps=every_steps, every_seconds=every_seconds, every_epochs=every_epochs
        )
        self._per_step = None
        if examples_per_step is not None:
            self._per_step = integer("examples_per_step", examples_per_step, at_least=1)
        self._restart(0)

    def after_restore(self, session: Session) -> None:
        self._restart(session.step)

    def after_step(self, session: Session) -> None:
        if session.step > self._since_step:  # or it was made before a restart
            accumulate = context_of(session).accumulate
            self._examples += self._per_step or _size(session.batch) * accumulate
        super().after_step(session)

    def fire(self, session: Session) -> None:
        steps, seconds = session.step - self._since_step, time.perf_counter() - self._since_time
        if steps and seconds:
            session.log(steps_per_second=steps / seconds)
            if self._examples:
                session.log(examples_per_second=self._examples / seconds)
            self._restart(session.step)

    def _restart(self, step: int) -> None:
        self._since_step, self._since_time, self._examples = step, time.perf_counter(), 0


def _size(batch: Any) -> int:
    """The number of examples in `batch`, or 0 if that cannot be told."""
    if isinstance(batch, list | tuple):
        if batch and isinstance(batch[0], str | bytes):
            return len(batch)
        return next(filter(None, map(_size, batch)), 0)
    if isinstance(batch, Mapping):
        return next(filter(None, map(_size, batch.values())), 0)
    if getattr(batch, "is_nested", False):  # which may have no shape
        return int(batch.size(0))
    shape = getattr(batch, "shape", None)
    return int(shape[0]) if shape else 0
