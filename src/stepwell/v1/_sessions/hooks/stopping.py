from __future__ import annotations

import logging
from typing import Any

import torch

from stepwell._arguments import flag, integer
from stepwell.errors import NonFiniteError
from stepwell.v1._sessions.hooks._timer import StepHook
from stepwell.v1._sessions.run_hook import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)

_log = logging.getLogger("stepwell")


class StopAtStepHook(StepHook):
    """Stops after a run that reaches `last_step`, or `num_steps` past the restored step."""

    def __init__(self, num_steps: int | None = None, last_step: int | None = None) -> None:
        if num_steps is None and last_step is None:
            raise ValueError("One of num_steps or last_step must be specified.")
        if num_steps is not None and last_step is not None:
            raise ValueError("Only one of num_steps or last_step can be specified.")
        self._num_steps = 0 if num_steps is None else integer("num_steps", num_steps)
        self._last_step = None if last_step is None else integer("last_step", last_step)

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._last_step is None:  # so that a recovery does not move it
            self._last_step = self._step_in(session) + self._num_steps

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        last = self._last_step or 0
        if self._expected_step >= last and self._step_in(run_context.session) >= last:
            run_context.request_stop()


class NanLossDuringTrainingError(NonFiniteError):
    """What `NanTensorHook` raises."""

    def __str__(self) -> str:
        return "NaN loss during training."


class NanTensorHook(SessionRunHook):
    """Raises `NanLossDuringTrainingError`, or only stops, after a run whose loss is NaN."""

    def __init__(self, loss_tensor: Any, fail_on_nan_loss: bool = True) -> None:
        if not (callable(loss_tensor) or isinstance(loss_tensor, torch.Tensor)):
            raise TypeError(
                f"loss_tensor must be an op, a callable or a tensor, got {loss_tensor!r}"
            )
        self._loss_tensor = loss_tensor
        self._fail_on_nan_loss = flag("fail_on_nan_loss", fail_on_nan_loss)

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs:
        return SessionRunArgs(self._loss_tensor)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if not torch.as_tensor(run_values.results).isnan().any():
            return
        level = logging.ERROR if self._fail_on_nan_loss else logging.WARNING
        _log.log(level, "Model diverged with loss = NaN.")
        if self._fail_on_nan_loss:
            raise NanLossDuringTrainingError
        run_context.request_stop()
