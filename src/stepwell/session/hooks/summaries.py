"""Writes a session's metrics, rates, norms and histograms for TensorBoard."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from stepwell._arguments import integer, number
from stepwell._compat.dtensor import is_distributed
from stepwell.checkpoint._modules import parameter_keys
from stepwell.errors import StepwellError
from stepwell.hook import Hook
from stepwell.session._hook_context import HookContext, context_of
from stepwell.session.hooks._gradient_stats import GradientStats
from stepwell.session.hooks._summary_throttle import SummaryThrottle
from stepwell.session.hooks._writer_group import WriterGroup
from stepwell.summary import Writer

if TYPE_CHECKING:
    from stepwell.hook import Session


class Summaries(Hook):
    """Writes the losses, metrics, learning rates and gradient norms for TensorBoard.

    A session with a folder makes one by itself. The periods apply to what every step has; a metric
    that is logged now and then is always written, at its step.

    Args:
        every_steps: The period in steps. If no period is given, it is 100.
        every_seconds: The period in seconds.
        every_epochs: The period in epochs.
        histograms_every_steps: The period for histograms of weights and gradients. By default there
            are none.
        writers: Other loggers, which get the same values. With one, no folder is needed.

    Raises:
        StepwellError: On entering the session, if there is neither a folder nor a writer.

    Example:
        >>> hook = sw.hooks.Summaries(every_steps=20, histograms_every_steps=500)
    """

    _output: WriterGroup
    _throttle: SummaryThrottle
    _context: HookContext

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        every_epochs: int | None = None,
        histograms_every_steps: int | None = None,
        writers: Iterable[Writer] = (),
    ) -> None:
        if every_steps is None and every_seconds is None and every_epochs is None:
            every_steps = 100
        self._steps = _period("every_steps", every_steps)
        self._epochs = _period("every_epochs", every_epochs)
        self._histogram_steps = _period("histograms_every_steps", histograms_every_steps)
        self._seconds = None
        if every_seconds is not None:
            self._seconds = number("every_seconds", every_seconds, at_least=0)
        self._writers = _checked_writers(writers)
        self._session: Session | None = None  # from when its state is in place until it closes
        self._loaded: dict[str, Any] | None = None
        self._probes: dict[tuple[str, str], GradientStats] = {}  # by optimizer and subject
        self._due = self._late = self._histograms_due = False
        self._epoch, self._time = 0, 0.0
        self._seen_step = 0  # the last that `after_step` was called for

    def image(self, name: str, image: Any) -> None:
        """Write a picture at the session's current step. On other ranks than 0 this does nothing.

        Args:
            name: Its tag.
            image: A tensor or an array, as `stepwell.summary.EventWriter.image` takes it.

        Example:
            >>> summaries = sw.hooks.Summaries()  # give it to the session in hooks=
            >>> summaries.image("samples", torch.rand(16, 3, 8, 8))
        """
        if self._session is not None:
            self._output.image(name, image, self._session.step)

    def begin(self, session: Session) -> None:
        if session.directory is None and not self._writers:
            raise StepwellError(
                "Summaries has nowhere to write. Give the Session a folder, or the hook writers=."
            )
        others = (self._seconds, self._epochs, self._histogram_steps)
        self._goes_by_steps = type(self) is Summaries and others == (None, None, None)
        self._output = WriterGroup(session.directory, self._writers)
        self._context = context = context_of(session)
        self._throttle = SummaryThrottle(context, self._output)
        context.metrics.watch(self._wake)
        context.metrics.follow(self._take_in)
        session.on_close(self._output.close)
        session.on_close(self._close)
        self._output.open()

    def after_restore(self, session: Session) -> None:
        self._remove_probes(unused_too=True)
        state, self._loaded = self._loaded or {}, None
        self._session, self._epoch, self._time = session, session.epoch, time.monotonic()
        # After a signal, the session may still owe this hook the step that it has restored.
        step, self._late = session.step, False
        self._seen_step, self._next_sample = step, 0  # before which no step can be due
        self._due = self._steps is not None and step % self._steps == 0
        self._histograms_due = bool(self._histogram_steps and step % self._histogram_steps == 0)
        self._throttle.restart(state.get("averages", {}))
        self._output.written = {tag: min(at, step) for tag, at in state.get("written", {}).items()}
        for name, subject in state.get("waiting", ()):
            if name in session.optimizers:
                self._add_probe(session, name, subject)
        # When a run starts afresh, even the values of step 0 are an earlier attempt's.
        self._output.rewind(step + 1 if state or step else 0)

    def before_step(self, session: Session) -> None:
        step = session.step + 1
        if self._throttle.started:  # logged between steps, or by a hook that comes after this one
            self._throttle.write_started(step - 1)
        self._due = (
            step == 1
            or (self._steps is not None and step % self._steps == 0)
            or (self._seconds is not None and time.monotonic() - self._time >= self._seconds)
            or (self._epochs is not None and self._is_due(self._context.epochs_drawn()))
        )
        if self._due or self._late:
            self._add_probes(session, "norms")
        if self._histogram_steps is not None:
            self._histograms_due = step == 1 or step % self._histogram_steps == 0
            if self._histograms_due:
                self._add_probes(session, "gradients")
        if self._goes_by_steps and self._steps is not None and not self._due:
            self._context.sleep_before_steps(self, step - step % self._steps + self._steps - 1)

    def after_step(self, session: Session) -> None:
        context, throttle = self._context, self._throttle
        step = self._seen_step = session.step
        throttle.add_losses(step, context.loss_names())
        if throttle.started:
            throttle.write_started(session.step)
        if self._probes:
            self._remove_probes(unused_too=False)
        if step < self._next_sample and not (self._due or self._late):
            return
        if self._goes_by_steps and self._steps is not None:
            self._next_sample = step - step % self._steps + self._steps
        # An epoch's end, or a jump of the step, may show only now. Then the optimizers are looked
        # at in the next step.
        self._late = not self._due and (context.crossed(self._steps) or self._is_due(session.epoch))
        self._due, self._epoch = self._due or self._late, session.epoch
        if self._histograms_due or (
            self._histogram_steps and context.crossed(self._histogram_steps)
        ):
            self._write_weights(session)
        if self._due:
            self._context.flush_and_check(self)
            throttle.write_latest(session.step)
            self._time = time.monotonic()

    def end(self, session: Session) -> None:
        self._context.flush_and_check(self)
        self._throttle.write_started(session.step)
        self._throttle.write_latest(session.step)
        if self._histogram_steps is not None:
            self._write_weights(session)

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None or self._session is None:
            return self._loaded or {}
        self._catch_up(self._session)  # a checkpoint must not get ahead of the summaries
        self._output.flush()
        return {
            "averages": self._throttle.averages(),
            "written": dict(self._output.written),
            "waiting": [key for key, probe in self._probes.items() if not probe.done],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def _wake(self, *_: object) -> None:
        self._context.sleep_before_steps(self, 0)

    def _is_due(self, epoch: int) -> bool:
        return self._epochs is not None and epoch // self._epochs > self._epoch // self._epochs

    def _take_in(self, step: int, losses: Iterable[str]) -> None:
        """Do what `after_step` could not, while this step's values were still on a device."""
        if step <= self._seen_step:
            self._throttle.add_losses(step, losses)
            self._throttle.write_started(step)

    def _catch_up(self, session: Session) -> None:
        """Write all but the values that the next step may follow with new ones."""
        self._context.flush()
        self._throttle.write_started(session.step)
        self._throttle.write_latest(session.step - 1)

    def _write_rates_and_norms(self, session: Session, name: str, probe: GradientStats) -> None:
        values = dict(zip(("grad_norm", "grad_norm_clipped"), probe.norms(), strict=True))
        owner = f"/{name}" if len(session.optimizers) > 1 else ""
        for group, rate in probe.rates.items():
            part = f"/{group}" if len(probe.optimizer.param_groups) > 1 else ""
            self._throttle.write_own(f"learning_rate{owner}{part}", rate, session.step + 1)
        for tag, norm in values.items():
            self._throttle.write_own(tag + owner, norm, session.step + 1)

    def _write_gradients(self, session: Session, _: str, probe: GradientStats) -> None:
        names = _parameter_names(session)
        for param, gradient in probe.gradients(probe.clipping()):
            self._output.histogram(f"gradients/{names[param]}", gradient, session.step + 1)

    def _write_weights(self, session: Session) -> None:
        self._context.flush_and_check(self)
        for param, name in _parameter_names(session).items():
            if not is_distributed(param) and not is_lazy(param) and not param.is_meta:
                self._output.histogram(f"weights/{name}", param.detach(), session.step)

    def _add_probes(self, session: Session, subject: str) -> None:
        self._context.flush()  # so that no update is made, and reported, after a fault
        for name in session.optimizers:
            self._add_probe(session, name, subject)

    def _add_probe(self, session: Session, name: str, subject: str) -> None:
        if (name, subject) not in self._probes:
            write = self._write_gradients if subject == "gradients" else self._write_rates_and_norms
            report = functools.partial(write, session, name)
            self._probes[name, subject] = GradientStats(session.optimizers[name], report)

    def _remove_probes(self, *, unused_too: bool) -> None:
        """An optimizer that sat out a due step keeps its probe for its next one."""
        for key in [key for key, probe in self._probes.items() if unused_too or probe.done]:
            self._probes.pop(key).remove()

    def _close(self) -> None:
        self._remove_probes(unused_too=True)
        session, self._session, self._loaded = self._session, None, None
        if session is not None:
            self._catch_up(session)


def _parameter_names(session: Session) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    for owner, model in session.models.items():
        for param, name in parameter_keys(model).items():
            names.setdefault(param, f"{owner}.{name}" if len(session.models) > 1 else name)
    for owner, optimizer in session.optimizers.items():
        for index, param in enumerate(p for g in optimizer.param_groups for p in g["params"]):
            names.setdefault(param, f"{owner}.{index}")
    return names


def _period(name: str, value: int | None) -> int | None:
    return None if value is None else integer(name, value, at_least=1)


def _checked_writers(writers: Iterable[Writer]) -> list[Writer]:
    listed = list(writers) if isinstance(writers, Iterable) else None
    if listed is None or not all(isinstance(writer, Writer) for writer in listed):
        raise TypeError(f"writers must be a list of stepwell.summary.Writer, got {writers!r}")
    return listed
