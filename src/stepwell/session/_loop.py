"""The order of things within and between steps.

Three parts are passed in: `losses` says when a loss is known, `strategy` who else trains (and
`consensus` how they agree), and `recovery` where the run goes back to.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stepwell._rng import state as rng
from stepwell._strategy import Occasion, Strategy
from stepwell.data._iterator import END
from stepwell.errors import ClusterError, NonFiniteError, StepwellError
from stepwell.session._batches import Batches
from stepwell.session._buffers import Buffers
from stepwell.session._checkpoint_manager import Recovery
from stepwell.session._consensus import Consensus
from stepwell.session._faults import FaultHandler
from stepwell.session._hook_runner import HookRunner
from stepwell.session._losses import LossMonitor
from stepwell.session._minimizer import Loss, Minimizer
from stepwell.session._nan_weights import NanCheck, PoisonedWeights, refusal
from stepwell.session._retries import RECOVERABLE
from stepwell.session._schedulers import Schedulers
from stepwell.session._signals import Signals
from stepwell.session._train_state import StepState, TrainState

_T = TypeVar("_T")
_FLUSH_STEPS = 100  # the summaries' period too, so that one wait for the device serves both


class _StepUndone(BaseException):
    """Leaves the hooks of a step that should not have been made, past any `except Exception`."""


@dataclass(slots=True, kw_only=True)
class Loop:
    """Drives a session's steps. docs/internals/internals.md has its states."""

    state: TrainState
    current: StepState
    losses: LossMonitor
    strategy: Strategy
    consensus: Consensus
    recovery: Recovery
    hooks: HookRunner
    minimizer: Minimizer
    schedulers: Schedulers
    faults: FaultHandler
    signals: Signals
    buffers: Buffers
    nan_check: NanCheck
    batches: Batches | None  # None without data
    models: Mapping[str, Module]
    accumulate: int
    marks_generators: bool  # whether they may be drawn from in a step that is then given up
    resumable: bool  # whether the run has a folder
    step_limits: Sequence[int]
    log_line: Callable[[str], None]

    has_started: bool = False
    save_requested: bool = False  # for when the step in progress has ended
    reader: object = None  # stands for the iterator that began last
    _has_base: bool = False
    _is_plain: bool = field(init=False)  # one process and optimizer, with its losses at hand

    def __post_init__(self) -> None:
        at_hand = not self.losses.is_deferred and not self.consensus.needs_votes
        self._is_plain = at_hand and self.minimizer.is_plain

    # Entering and leaving

    def start(self, init: Callable[[], int], *, announce: bool) -> bool:
        """Restore the run, or else call `init` for the step to begin at. Say if the run is new."""
        self.hooks.begin()
        if (path := self.recovery.restore()) is not None:
            self.consensus.reset()
            if announce:
                self.log_line(f"Resuming from {path}")
        elif self.strategy.owns_state:
            self.state.start_at(init())
            self.schedulers.catch_up_unless_loaded(self.state.step)
            self.recovery.after_init()
            self.strategy.after_init()
        if self.recovery.saves:
            self.nan_check.start()
        if self.faults.policy == "skip" or (self.accumulate > 1 and self.resumable):
            self.buffers.track(self.models.values())
        self._after_restore()
        if self.resumable:
            self.recovery.check()
            self.signals.install()
        self.has_started = True
        self.finish_pending()
        return path is None and self.strategy.owns_state

    def end(self) -> None:
        """The `with` block is being left without an exception."""
        self._leave_step()
        self.catch_up()
        self.finish_pending()
        self.sync("the end of the run")
        self.exit_if_signalled()
        if (late := self.faults.late) is not None:
            self.faults.late = None
            raise NonFiniteError(
                f"{late.message}. That showed only when the loop was left, too late to train "
                "those steps again, and they were not saved. Leave it with session.request_stop()."
            )
        self.state.step = self.strategy.stop(self.state.step)
        try:
            self.hooks.end()
        except Exception as error:
            if not self.hooks.has_failed_last:
                self._save_before_raising(error, "end")
            raise
        self.exit_if_signalled()
        finish_reason = self.state.finish_reason
        self.sync("the end of the run")  # for what the hooks have logged or requested
        if self.state.finish_reason != finish_reason:
            self.save_now()
        self.strategy.finish()

    def exit_if_signalled(self) -> None:
        """After a signal, save the last finished step and raise `SystemExit`."""
        if self.signals.received is None:
            return
        self.catch_up()
        self._act_on_late_fault()
        self.save_now()
        self.log_line(f"{self.signals.received.name}: saved step {self.recovery.saved_step}.")
        raise self.signals.exit()

    def explain(self, error: BaseException) -> Exception | None:
        """An error that says more than the one that is ending the session, if there is one."""
        clearer = self.strategy.explain(error, self.state.step)
        if clearer is None and isinstance(error, Exception):
            with contextlib.suppress(RuntimeError):  # the device itself may be what has failed
                self.losses.flush()
            if self.faults.late is not None:
                return NonFiniteError(self.faults.late.message)
        return clearer

    def is_between_steps(self) -> bool:
        """Whether the program itself has control, with no step in progress."""
        return self.has_started and not (self.current.micro_batches or self.hooks.running)

    # The two ways to make steps

    def iterate(self, batches: Batches) -> Generator[Any, None, None]:
        state, current, data = self.state, self.current, batches.data
        self._take_over()
        self.reader = reader = object()
        try:
            while current.micro_batches or state.stop_reason is None:
                if self.resumable and not current.micro_batches:
                    self._mark_step(batches)
                if self.resumable and (data.may_draw or state.skipped_batches):
                    batch = batches.fetch(self.exit_if_signalled)
                else:  # with no workers to lose, and nothing to leave out
                    batch = data.next()
                if batch is not END:
                    current.batch = batch
                    try:
                        self._start_batch()
                    except Exception as error:
                        self._leave_step()
                        self._save_before_raising(error, "before_step")
                        raise
                    yield batch
                    if current.micro_batches == self.accumulate:
                        self._finish_step()
                elif current.micro_batches:
                    self._finish_step()  # a short one, which may also be rolled back
                else:
                    self.catch_up()
                    if not self._act_on_late_fault():
                        state.epoch, state.skipped_batches = data.finished_epochs, []
                        state.reach_limit(f"finished epoch {state.epoch}")
        except GeneratorExit:
            # A break, or an exception on its way out. Hooks wait until it is clear which.
            # An older iterator may be collected at any time, and the step is not its own.
            if self.reader is reader:
                self._leave_step()
            raise

    def run(self, function: Callable[..., _T], args: Any, kwargs: dict[str, Any]) -> _T:
        state, current = self.state, self.current
        if self.hooks.pending or self.batches is not None:
            self._prepare_run()
        if state.stop_reason is not None and not current.micro_batches:
            raise StepwellError(
                f"The session has stopped: {state.stop_reason}. Check should_stop() before run()."
            )
        while True:
            if self.resumable and not current.micro_batches:
                self._mark_step(None)
            try:
                self._start_batch()
                result = function(*args, **kwargs, **current.fed)
            except BaseException as error:
                if isinstance(error, RECOVERABLE) and self._recover(error):
                    continue
                current.unsafe_to_save |= current.stepped or self.minimizer.is_half_made
                self._abandon_step()
                raise
            if current.micro_batches == self.accumulate:
                self._finish_step()
            return result

    def _take_over(self) -> None:
        """Training goes on after the loop was left."""
        self.finish_pending()
        if self.current.unsafe_to_save and self._must_roll_back():
            self._finish_step()
        self._act_on_late_fault()

    def _prepare_run(self) -> None:
        if self.batches is not None and self.current.micro_batches and self.reader is not None:
            raise StepwellError(
                "session.run() is a step of its own, so it cannot be used inside `for batch in "
                "session`. Call the function directly, or loop over your data without data=."
            )
        if not self.current.micro_batches:
            self._take_over()
            self.reader = None
            if self.batches is not None and not self.batches.data.returned:
                self.batches.data.mark()

    # One step

    def _mark_step(self, batches: Batches | None) -> None:
        """Mark the moment before a step, which a save records if the step is abandoned."""
        current = self.current
        if self.signals.received is not None:
            self.exit_if_signalled()
        if current.abandoned:
            current.abandoned = False
            if batches is not None and batches.data.returned:
                return  # the mark is still from before this batch
        if not self._has_base and (not batches or self.faults.policy == "rollback"):
            self._save_base()
        if batches is not None:
            batches.data.mark(generators=batches.data.may_draw or self.marks_generators)
        elif self.accumulate > 1:
            current.start_rng = rng.capture()

    def _save_base(self) -> None:
        """Have a checkpoint to go back to, with what the program has set up since a restore."""
        recovery, self._has_base = self.recovery, True
        is_first = recovery.saved_step is None
        if is_first or self.consensus.on_any_rank(recovery.is_outdated()):
            self.save(background=False)
        if is_first:
            # Lazy layers cannot be made lazy again, so the first step's result is needed too.
            states = (model.state_dict() for model in self.models.values())
            self.save_requested = any(is_lazy(v) for each in states for v in each.values())

    def _start_batch(self) -> None:
        state, current = self.state, self.current
        current.micro_batches = count = current.micro_batches + 1
        if count > self.accumulate:
            raise StepwellError("session.run() cannot be called within another step")
        self.strategy.begin_batch(state.step, current.batch, count, self.accumulate)
        if count == 1:
            current.begin()
            state.epoch_before_step = state.epoch
            if state.metrics.provisional:
                state.metrics.retract_provisional()
            if self.buffers.are_tracked:
                self.buffers.keep()
            self.hooks.before_step()

    def minimize(self, loss: Loss, optimizer: Optimizer | str | None, weight: object) -> None:
        current, minimizer, faults = self.current, self.minimizer, self.faults
        if not current.micro_batches:
            raise StepwellError(
                "minimize() belongs inside `for batch in session` or session.run(). To call next() "
                "yourself, keep the iterator: `batches = iter(session)`."
            )
        if (  # the usual case, without the calls that the others need
            self._is_plain
            and optimizer is None
            and weight is None
            and not current.is_weighted
            and current.fault is None
            and type(loss) is Tensor
            and loss.is_cpu
            and not loss.ndim
            and type(number := loss.item()) is float
            and math.isfinite(number)
        ):
            self.state.metrics.record(self.state.step + 1, "loss", number)
            current.loss_names["loss"], current.is_weighted = None, False
            minimizer.backward_and_step(loss)
            return
        chosen, parts, total = minimizer.read(loss, optimizer)
        weight = minimizer.admit(chosen, weight, total)
        self.losses.record(parts, weight)
        if faults.late is not None:
            self._check_late_fault()
            return  # the step will be rolled back
        if is_last := current.micro_batches == self.accumulate:
            self.consensus.start_vote()
        # Ranks go on even after a fault, since the others will wait for their gradients.
        if faults.allows_update or self.consensus.needs_votes:
            minimizer.backward(total, chosen, weight, alone=optimizer is not None)
        if is_last:
            minimizer.reduce(chosen)
            self.consensus.finish_vote()
            if faults.allows_update:
                minimizer.apply(chosen, current.micro_batches)

    def _finish_step(self) -> None:
        current = self.current
        if self.consensus.needs_votes:
            self.consensus.end_step()
        if self.losses.is_deferred and self._must_catch_up():
            self.catch_up()
        if self.faults.late is not None:
            self._act_on_late_fault()
        elif current.fault is not None and self._must_roll_back():
            # NaN weights come from the step before, whose loss was still finite.
            were_nan = self.consensus.on_any_rank(self.nan_check.has_nan_weight())
            self._roll_back(current.fault.message, bad_step=self.state.step - were_nan)
        else:
            self._count_step()
            self._after_step()
        if self.signals.received is not None:
            self.exit_if_signalled()

    def _count_step(self) -> None:
        state, current, faults, losses = self.state, self.current, self.faults, self.losses
        if losses.is_deferred:
            losses.end_step(counted=True)
        if self.minimizer.pending and faults.allows_update:  # as when the data ran out in mid-step
            self.minimizer.apply(self.minimizer.optimizers, current.micro_batches)
        step = self.strategy.next_step(state.step)
        if self.schedulers.named:
            self.schedulers.step(step - state.step)
        state.advance_to(step)
        if current.fault is not None:
            self._undo_step()
        elif faults.retries.count and not (losses.has_unread_losses or self.consensus.is_behind):
            faults.retries.note_progress(state.step)
        current.micro_batches, current.unsafe_to_save = 0, faults.needs_rollback
        self.hooks.note_step()
        if self.batches is not None:
            state.epoch = epoch = self.batches.data.finished_epochs
            if epoch != state.epoch_before_step:  # so that hooks know the last step
                self._note_limits()
        if self.strategy.stop_reason is not None:
            state.stop(self.strategy.stop_reason)

    def _after_step(self) -> None:
        """Show the step to the hooks, unless it turns out that it must be undone."""
        state, strategy, consensus = self.state, self.strategy, self.consensus
        if consensus.needs_votes and consensus.before_hooks():
            self.sync("the metrics")
        if self.losses.is_deferred and (due := list(self.hooks.due())):
            self.catch_up(together=any(map(consensus.is_shared, due)))
        if self.faults.late is None and strategy.interruption is None:
            self._call_hooks()
            strategy.after_step(state.step, state.previous_step)
        if state.stop_reason is not None:
            self.catch_up()
        if self.faults.late is not None:
            self._act_on_late_fault()
        elif strategy.interruption is not None:
            self._rejoin(strategy.interruption)

    def _call_hooks(self) -> None:
        state, reason = self.state, self.state.stop_reason
        try:
            self.hooks.after_step()
        except _StepUndone:
            pass
        except PoisonedWeights as error:
            if self.faults.policy != "rollback" or not self.faults.retries.may_retry(state.step):
                raise
            state.stop_reason = reason
            self._roll_back(str(error).partition(",")[0], bad_step=state.step - 1)
        except Exception as error:
            if self.hooks.has_failed_last:
                raise
            self.hooks.pending = self.hooks.cut_short  # which a resumed run calls
            self._undo_hook()
            if not self.consensus.needs_votes and self.signals.explain_failure():
                self.exit_if_signalled()  # as a rule, it has killed an evaluation's workers
            self._save_before_raising(error, "after_step")
            self.hooks.pending = []
            raise

    def _undo_hook(self) -> None:
        """Take back what a failed hook has left half done, or else refuse to save it."""
        self.current.is_left = True
        if not self.hooks.guard.undo():
            self.current.unsafe_to_save = True

    def _save_before_raising(self, error: Exception, moment: str) -> None:
        """A hook has failed between two steps, which is no reason to lose the finished ones."""
        self._undo_hook()
        recovery, step = self.recovery, self.state.step
        is_at_stake = recovery.saves and (recovery.saved_step or 0) != step
        if not is_at_stake or isinstance(error, NonFiniteError | ClusterError):
            return
        if self.current.unsafe_to_save:
            error.add_note(f"Step {step} was not saved, since the weights have changed after it.")
            return
        try:
            if self.consensus.all_failed(moment):
                self.save_now()
        except Exception as later:
            error.add_note(f"Step {step} could not be saved either: {later!r}")
        else:
            if recovery.saved_step == step:
                error.add_note(f"Step {step} was saved, and the run resumes from it.")

    # A step that the program leaves

    def finish_pending(self) -> None:
        """Do what a `break`, or the end of the last process, left undone."""
        self._leave_step()
        self.flush_and_check()
        if self.hooks.pending and self.faults.late is None:
            self._after_step()

    def _leave_step(self) -> None:
        """The loop was left in mid-step. The step counts if an optimizer has acted on it."""
        current = self.current
        current.is_left = True
        self.losses.flush()
        if not current.micro_batches:
            return
        if self._must_roll_back() or self.minimizer.is_half_made:
            current.unsafe_to_save = True
        if (current.stepped or self._ran_out()) and not current.unsafe_to_save:
            self._count_step()
            self._note_limits()
            return
        unused = current.micro_batches == 1 and not current.minimized_batch
        self._abandon_step()
        # Without an optimizer there is no telling whether the batch was trained on.
        if unused and self.batches is not None and self.reader and self.minimizer.optimizers:
            self.batches.give_back()

    def _ran_out(self) -> bool:
        """Whether this is a short last step, and `minimize` has had its last batch."""
        if self.consensus.needs_votes:  # finishing it takes all ranks; this one may leave alone
            return False
        current, is_last = self.current, self.batches is not None and self.batches.data.exhausted
        return is_last and current.minimized_batch == current.micro_batches and not current.fault

    def _abandon_step(self) -> None:
        with contextlib.suppress(RuntimeError):  # the device itself may be what has failed
            self.losses.flush()
        self.losses.end_step(counted=False)
        self._undo_step()
        self.current.micro_batches, self.current.abandoned = 0, True

    def _undo_step(self) -> None:
        self._discard_gradients()
        self.buffers.put_back()

    def _discard_gradients(self) -> None:
        self.minimizer.discard()
        self.consensus.discard_step()
        self.strategy.discard_step(on_all_ranks=self.current.fault is not None)

    def _note_limits(self) -> None:
        """Let `should_stop` know of the end without another pass through the loop."""
        for limit in self.step_limits:
            if self.state.step >= limit:
                self.state.reach_limit(f"reached step {limit}")
        if self.batches is not None and self.batches.data.exhausted:
            self.state.reach_limit(f"finished epoch {self.batches.data.finished_epochs}")

    # Losses that are read late

    def sync(self, occasion: Occasion, objection: str | None = None) -> str | None:
        """Read all values from the device, and agree on them with the other ranks."""
        self.losses.flush()
        return self.consensus.sync(occasion, objection)

    def flush_and_check(self) -> None:
        """Read all values from the device, and do not return to a hook past a fault."""
        self.losses.flush()
        self._check_late_fault()

    def catch_up(self, *, together: bool = True) -> None:
        """Read every loss so far. Ranks judge them too, if all of them call this `together`."""
        self.losses.flush()
        if together and self.consensus.is_behind:
            self.consensus.sync("the metrics")

    def _must_catch_up(self) -> bool:
        if (self.state.step + 1) % _FLUSH_STEPS == 0 or self.current.fault is not None:
            return True
        # A rollback needs the batches that are drawn meanwhile to come again.
        can_rewind = self.reader is not None and self.batches and self.batches.data.can_rewind
        return self.faults.policy == "rollback" and not can_rewind

    def _check_late_fault(self) -> None:
        if (late := self.faults.late) is not None:
            if self.hooks.running:
                raise _StepUndone
            if late.bad_step is None:
                self._act_on_late_fault()

    def _act_on_late_fault(self) -> bool:
        """Raise the fault or roll back to before it, if there is one."""
        if (late := self.faults.late) is None:
            return False
        self.faults.late, self.hooks.pending = None, []
        if late.bad_step is None:
            raise NonFiniteError(late.message)
        self.state.stop_reason = None  # it comes from a step that is undone
        self._roll_back(late.message, bad_step=late.bad_step)
        return True

    # Saving, and going back

    def save(self, *, background: bool) -> None:
        """Save the last finished step, unless that would store a spoilt state."""
        state, recovery = self.state, self.recovery
        self.catch_up()
        self._check_late_fault()
        recovery.wait()
        self.save_requested = False
        if not recovery.saves or (step := self.strategy.prepare_save(state.step)) is None:
            return
        state.step = step
        if self.current.unsafe_to_save:
            if recovery.saved_step != step:
                self.log_line(f"Step {step} is not saved, since the next one was left half made.")
            return
        own = None if self.faults.policy == "ignore" else self.nan_check.objection()
        if objection := self.sync("a save", own):
            raise refusal(objection, step)
        recovery.before_save()
        self.losses.flush()  # for what the listener has logged
        recovery.save(in_loop=not self.current.is_left)
        if not background:
            recovery.wait_patiently()

    def save_now(self) -> None:
        """Have the last finished step on disk."""
        state, recovery = self.state, self.recovery
        recovery.wait()
        if (recovery.saved_step, recovery.saved_finish) != (state.step, state.finish_reason):
            self.save(background=False)

    def _must_roll_back(self) -> bool:
        return self.current.fault is not None and self.faults.policy == "rollback"

    def _recover(self, error: Exception) -> bool:
        """Go back after a recoverable error, or else add to it why not."""
        self.flush_and_check()
        retries = self.faults.retries
        if self.consensus.needs_votes:
            error.add_note("One rank cannot go back alone. Start all again, and the run resumes.")
        elif not self.resumable:
            error.add_note("A Session needs a folder to recover from this.")
        elif not retries.may_retry(self.state.step):
            error.add_note(retries.given_up())
        else:
            retries.pause()
            self._roll_back(f"Step {self.state.step + 1} failed with {error!r}", bad_step=None)
            return True
        return False

    def _rejoin(self, cause: Exception) -> None:
        """Go back after the loss of state that other processes held."""
        if self.signals.received is not None:  # which has as a rule reached them too
            raise self.signals.exit()
        if self.strategy.owns_state and not self.resumable:
            cause.add_note("A Session needs a folder to recover from this.")
            raise cause
        if not self.faults.retries.may_retry(self.state.step):
            cause.add_note(self.faults.retries.given_up())
            raise cause
        self.hooks.pending, self.state.stop_reason = [], None
        self._roll_back(str(cause), bad_step=None)

    def _roll_back(self, cause: str, *, bad_step: int | None) -> None:
        """Go back to the last checkpoint. The batches that follow `bad_step` are left out."""
        state, current = self.state, self.current
        self.losses.flush()
        self.losses.end_step(counted=False)
        self.strategy.before_rollback()
        current.micro_batches, current.unsafe_to_save = 0, True
        self._discard_gradients()
        for optimizer in self.minimizer.optimizers.values():
            optimizer.zero_grad()
        skipped = state.skipped_batches + ([] if bad_step is None else [bad_step])
        self.recovery.rollback()
        self.consensus.reset()
        state.skipped_batches = [] if self.batches is None else skipped
        current.abandoned = current.unsafe_to_save = self.faults.needs_rollback = False
        self.faults.late = None
        self.log_line(f"{cause}. Going back to step {state.step}.")
        self._after_restore()

    def _after_restore(self) -> None:
        state, strategy = self.state, self.strategy
        state.start_at(strategy.join(state.step))
        self.schedulers.after_restore()
        self.hooks.after_restore()
        if strategy.needs_checkpoint and self.recovery.saved_step is None:
            self.save(background=False)
        strategy.start(state.step)
        if strategy.stop_reason is not None:
            state.stop(strategy.stop_reason)
        self.sync("the start")
        self._note_limits()
