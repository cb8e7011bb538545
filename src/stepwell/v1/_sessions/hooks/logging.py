from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell._arguments import flag
from stepwell._variables import name_of
from stepwell.v1._global_step import get_global_step
from stepwell.v1._sessions.hooks._timer import SecondOrStepTimer
from stepwell.v1._sessions.run_hook import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)

_log = logging.getLogger("stepwell")


class LoggingTensorHook(SessionRunHook):
    """Logs values at level INFO: in the first run and every `every_n_iter` runs, or by time.

    `tensors` is a dict of ops, callables and tensors by tag, or a list of them. `formatter` turns
    the dict of their values into the line.
    """

    def __init__(
        self,
        tensors: Mapping[Any, Any] | Iterable[Any],
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
        formatter: Callable[[dict[Any, Any]], str] | None = None,
    ) -> None:
        periods = (every_n_iter is not None) + (every_n_secs is not None)
        if periods == 2 or not (periods or at_end):
            raise ValueError(
                "either at_end and/or exactly one of every_n_iter and every_n_secs must be "
                "provided."
            )
        if every_n_iter is not None and every_n_iter <= 0:
            raise ValueError(f"invalid every_n_iter={every_n_iter}.")
        if isinstance(tensors, Mapping):
            self._tensors = {tag: tensors[tag] for tag in sorted(tensors)}
        elif callable(tensors) or isinstance(tensors, str | Tensor):
            raise TypeError(f"tensors must be a dict or a list, got {tensors!r:.80}")
        else:
            self._tensors = {each: each for each in tensors}
        self._timer = SecondOrStepTimer(every_n_secs, every_n_iter) if periods else None
        self._log_at_end, self._formatter = flag("at_end", at_end), formatter

    def begin(self) -> None:
        if self._timer is not None:
            self._timer.reset()
        self._iter_count = 0
        self._current_tensors = {tag: _fetchable(each) for tag, each in self._tensors.items()}

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        timer = self._timer
        self._should_trigger = timer is not None and timer.should_trigger_for_step(self._iter_count)
        return SessionRunArgs(self._current_tensors) if self._should_trigger else None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if self._should_trigger:
            self._log_tensors(run_values.results)
        self._iter_count += 1

    def end(self, session: Any) -> None:
        if self._log_at_end:
            self._log_tensors(session.run(self._current_tensors))

    def _log_tensors(self, tensor_values: dict[Any, Any]) -> None:
        seconds = None
        if self._timer is not None:
            seconds, _ = self._timer.update_last_triggered_step(self._iter_count)
        with np.printoptions(suppress=True):
            if self._formatter is not None:
                line = self._formatter(tensor_values)
            else:
                line = ", ".join(f"{_label(tag)} = {_text(v)}" for tag, v in tensor_values.items())
                line += "" if seconds is None else f" ({seconds:.3f} sec)"
        _log.info("%s", line)


def _fetchable(source: Any) -> Any:
    if not isinstance(source, str):
        return source
    if source.removesuffix(":0") == "global_step" and (step := get_global_step()) is not None:
        return step
    raise ValueError(
        f"There is no graph in which to look up {source!r}. Give LoggingTensorHook the op or "
        f"tensor itself, as in {{{source!r}: op}}."
    )


def _label(tag: Any) -> str:
    if isinstance(tag, Tensor):
        return name_of(tag) or "tensor"
    return str(getattr(tag, "name", None) or getattr(tag, "__name__", tag))


def _text(value: Any) -> str:
    if isinstance(value, Tensor):
        value = value.detach().to_dense().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()[()]
    return str(value)
