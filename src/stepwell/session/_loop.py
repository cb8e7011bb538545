"""The order of things within and between steps."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator
from typing import Any, NoReturn, TypeVar

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stepwell._rng import state as rng
from stepwell.data._feed import END, Feed
from stepwell.errors import NonFiniteError, StepwellError
from stepwell.hook import PeriodicHook
from stepwell.session._faults import RECOVERABLE, PoisonedWeights, first_nan_weight
from stepwell.session._keeper import Keeper
from stepwell.session._loop_state import LoopState
from stepwell.session._minimizer import Loss
from stepwell.session.hooks.stopping import StopAtStep

_T = TypeVar("_T")
# A loop that fails on one batch and starts over must get past it in the end.
_MOST_RETURNS = 100


class Loop(LoopState):
    """The loop of one process. Subclasses override what an accelerator or several ranks need."""

    __slots__ = ()

    def iterate(self, feed: Feed) -> Generator[Any, None, None]:
        self._take_over()
        self.reader = reader = object()
        try:
            while self.batches or self.stop_reason is None:
                batch = self._fetch(feed)
                if batch is not END:
                    self.batch = batch
                    self._start_batch()
                    yield batch
                    if self.batches == self.accumulate:
                        self._finish_step()
                elif self.batches:
                    self._finish_step()  # a short one, which may also be rolled back
                else:
                    self.epoch, self.dropped = feed.finished_epochs, []
                    self.stop_reason = f"finished epoch {self.epoch}"
        except GeneratorExit:
            # A break, or an exception on its way out. Hooks wait until it is clear which.
            # An older iterator may be collected at any time, and the step is not its own.
            if self.reader is reader:
                self._leave_step()
            raise

    def run(self, function: Callable[..., _T], args: Any, kwargs: dict[str, Any]) -> _T:
        if self.owed or self.feed is not None:
            self._prepare_run()
        if self.stop_reason is not None and not self.batches:
            raise StepwellError(
                f"The session has stopped: {self.stop_reason}. Check should_stop() before run()."
            )
        while True:
            if not self.batches and self.keeper is not None:
                self._approach_step(self.keeper, None)
            try:
                self._start_batch()
                result = function(*args, **kwargs, **self.fed)
            except BaseException as error:
                if isinstance(error, RECOVERABLE) and self._recover(error):
                    continue
                self.half_made = self.half_made or self.minimizer.stepped
                self._abandon_step()
                raise
            if self.batches == self.accumulate:
                self._finish_step()
            return result

    def minimize(self, loss: Loss, optimizer: Optimizer | str | None) -> None:
        if not self.batches:
            self._require_step()
        minimizer, faults = self.minimizer, self.faults
        if (  # the usual case, without the calls that the others need
            optimizer is None
            and minimizer.is_plain
            and self.fault is None
            and type(loss) is Tensor
            and loss.is_cpu
            and not loss.ndim
            and type(number := loss.item()) is float
            and math.isfinite(number)
        ):
            self.metrics.record(self.step + 1, "loss", number)
            self.loss_names["loss"] = None
            minimizer.backward_and_step(loss)
            return
        chosen, parts = minimizer.read(loss, optimizer)
        for name, part in parts.items():
            value: float | Tensor = part if faults.policy == "ignore" else part.item()
            if type(value) is float and not math.isfinite(value):
                self._note_fault(loss_fault(name, value, self.step + 1))
            elif self.fault is None:
                self.metrics.record(self.step + 1, name, value)
                self.loss_names[name] = None
        if self.fault is None or faults.optimizers_skip:
            minimizer.backward(part, chosen, alone=optimizer is not None)  # the last is the total
            if self.batches == self.accumulate:
                minimizer.apply(chosen, self.batches)

    def end(self) -> None:
        self.settle()
        self.exit_if_signalled()
        for hook in self.hooks:
            hook.end(self.session)
        self.exit_if_signalled()

    def settle(self) -> None:
        """Do what a `break` left undone."""
        self._leave_step()
        if self.owed:
            self._call_after_step()

    def exit_if_signalled(self) -> None:
        if self.signals.received is not None:
            self._save_and_exit()

    def is_at_rest(self) -> bool:
        """Whether the state is just what the last finished step left."""
        return not (self.batches or self.abandoned or self.half_made)

    def announce_restore(self) -> None:
        for hook in self.hooks:
            if isinstance(hook, PeriodicHook):  # even if a subclass does not call its parent
                PeriodicHook.after_restore(hook, self.session)
            hook.after_restore(self.session)

    def note_limits(self) -> None:
        """Let `should_stop` know of the end without another pass through the loop."""
        for hook in self.hooks:
            if type(hook) is StopAtStep:
                hook.after_step(self.session)
        if self.feed is not None and self.feed.exhausted:
            self.stop(f"finished epoch {self.feed.finished_epochs}")

    def _require_step(self) -> None:
        if not self.batches:
            raise StepwellError(
                "minimize() belongs inside `for batch in session` or session.run(). To call next() "
                "yourself, keep the iterator: `batches = iter(session)`."
            )

    def _take_over(self) -> None:
        """Training goes on after the loop was left."""
        self.settle()
        if self.half_made and self.fault is not None and self.faults.policy == "rollback":
            self._finish_step()

    def _prepare_run(self) -> None:
        if self.feed is not None and self.batches and self.reader is not None:
            raise StepwellError(
                "session.run() is a step of its own, so it cannot be used inside `for batch in "
                "session`. Call the function directly, or loop over your data without data=."
            )
        if not self.batches:
            self._take_over()
            self.reader = None
            if self.feed is not None and not self.feed.returned:
                self.feed.mark()

    def _approach_step(self, keeper: Keeper, feed: Feed | None) -> None:
        """Mark this moment, which a save records if the step is abandoned."""
        if self.signals.received is not None:
            self._save_and_exit()
        if self.abandoned:
            self.abandoned = False
            if feed is not None and feed.returned:
                return  # the mark is still from before this batch
        if keeper.saved_step is None and (feed is None or self.faults.policy == "rollback"):
            keeper.save(background=False)  # to have one to go back to
            # Lazy layers cannot be made lazy again, so the first step's result is needed too.
            models = self.session.models.values()
            keeper.requested = any(is_lazy(v) for m in models for v in m.state_dict().values())
        if feed is not None:
            feed.mark(generators=feed.may_draw or self.accumulate > 1)
        elif self.accumulate > 1:
            self.marked_generators = rng.capture()

    def _fetch(self, feed: Feed) -> Any:
        if self.keeper is None:
            return feed.next()
        if not self.batches:
            self._approach_step(self.keeper, feed)
        if not feed.may_draw and not self.dropped:  # a list, which has no workers to lose
            return feed.next()
        try:
            if self.dropped and not self.batches and not feed.returned:
                for _ in range(self.dropped.count(self.step) * self.accumulate):
                    self.signals.fetching(feed.next)
            return self.signals.fetching(feed.next)
        except Exception:
            self.abandoned = not self.batches
            if not self.signals.explain_failure():
                raise
        # The signal has killed the loader's workers. A step that was begun must still be finished.
        if not self.batches and self.signals.received is not None:
            self._save_and_exit()
        self.abandoned = False
        feed.restart()
        return self.signals.fetching(feed.next)

    def _start_batch(self) -> None:
        self.batches += 1
        if self.batches == 1:
            self.minimizer.stepped, self.fault = False, None
            self.loss_names.clear()
            self.fed.clear()
            self.epoch_before_step = self.epoch
            if self.buffers is not None:
                self.buffers.keep()
            for hook in self.early_hooks:
                if self.step >= hook._early_step:
                    hook.before_step(self.session)
        elif self.batches > self.accumulate:
            raise StepwellError("session.run() cannot be called within another step")

    def _finish_step(self) -> None:
        if self.fault is not None and self.faults.policy == "rollback":
            # NaN weights come from the step before, whose loss was still finite.
            poisoned = first_nan_weight(self.session.models) is not None
            self._roll_back(self.fault, culprit=self.step - poisoned)
        else:
            self._count_step()
            self._call_after_step()
        if self.signals.received is not None:
            self._save_and_exit()

    def _count_step(self) -> None:
        if self.minimizer.pending and (self.fault is None or self.faults.optimizers_skip):
            self.minimizer.apply(self.session.optimizers, self.batches)
        self.step += 1
        if self.fault is not None:
            self._undo_step()
        elif self.faults.count:
            self._note_progress()
        self.batches, self.half_made = 0, False
        self.owed = self.hooks
        if self.feed is not None:
            self.epoch = self.feed.finished_epochs

    def _note_progress(self) -> None:
        self.faults.note_progress(self.step)

    def _call_after_step(self) -> None:
        hooks, self.owed, reason = self.owed, [], self.stop_reason
        step, now, self.busy = self.step, time.monotonic(), True
        try:
            for hook in hooks:
                if (
                    step >= hook._wake_step
                    or now >= hook._wake_time
                    or self.stop_reason is not None
                ):
                    hook.after_step(self.session)
        except PoisonedWeights as error:
            if self.faults.policy != "rollback" or not self.faults.may_retry(self.step):
                raise
            self.stop_reason = reason
            self._roll_back(str(error).partition(",")[0], culprit=self.step - 1)
        except Exception:
            if hook is hooks[-1] or self.ranks > 1 or not self.signals.explain_failure():
                raise
            # As a rule, an evaluation whose workers the signal killed. It is repeated on resume.
            self.owed = hooks[hooks.index(hook) :]
            self._save_and_exit()
        finally:
            self.busy = False

    def _leave_step(self) -> None:
        """The loop was left in mid-step. The step counts if an optimizer has acted on it."""
        if not self.batches:
            return
        if self.fault is not None and self.faults.policy == "rollback":
            self.half_made = True
        if (self.minimizer.stepped or self._ran_out()) and not self.half_made:
            self._count_step()
            self.note_limits()
            return
        unused = self.batches == 1 and not self.loss_names and self.fault is None
        self._abandon_step()
        # Without an optimizer there is no telling whether the batch was trained on.
        if unused and self.feed is not None and self.reader and self.session.optimizers:
            self._give_back(self.feed)

    def _ran_out(self) -> bool:
        """Whether this is a short last step, and `minimize` has had each of its batches."""
        counts = (self.metrics.entry(name)[2] for name in self.loss_names)
        return self.feed is not None and self.feed.exhausted and self.batches in counts

    def _give_back(self, feed: Feed) -> None:
        """The next loop starts with the unused batch, just as a resumed run would."""
        count = self.returns[1] + 1 if self.returns[0] == self.step else 1
        if count <= _MOST_RETURNS:
            feed.give_back(self.batch)
        else:
            self.tell(
                f"The loop was left {count} times in step {self.step + 1}. Its batch is dropped."
            )
            count = 0
        self.returns = self.step, count

    def _abandon_step(self) -> None:
        self._undo_step()
        self.batches, self.abandoned = 0, True

    def _discard_gradients(self) -> None:
        self.minimizer.discard()

    def _undo_step(self) -> None:
        self._discard_gradients()
        if self.buffers is not None:
            self.buffers.put_back()

    def _note_fault(self, fault: str) -> None:
        if self.fault is not None:
            return
        self.fault = fault
        if (message := self.faults.fatal(fault, self.step)) is not None:
            self.half_made = True  # the forward pass may have spoilt running statistics
            raise NonFiniteError(message)
        if self.faults.policy == "skip":
            self.tell(f"{fault}. The step is skipped.")

    def _recover(self, error: Exception) -> bool:
        if self.keeper is None:
            error.add_note("A Session needs a folder to recover from this.")
            return False
        if not self.faults.may_retry(self.step):
            error.add_note(self.faults.given_up())
            return False
        self.faults.pause()
        self._roll_back(f"Step {self.step + 1} failed with {error!r}", culprit=None)
        return True

    def _roll_back(self, cause: str, *, culprit: int | None) -> None:
        """Go back to the last checkpoint. The batches that follow step `culprit` are left out."""
        assert self.keeper is not None
        self.batches, self.half_made = 0, True
        self._discard_gradients()
        for optimizer in self.session.optimizers.values():
            optimizer.zero_grad()
        dropped = self.dropped if culprit is None else [*self.dropped, culprit]
        self.keeper.roll_back()
        self.dropped = dropped if self.feed is not None else []
        self.abandoned = self.half_made = False
        self.tell(f"{cause}. Going back to step {self.step}.")
        self.announce_restore()

    def _save_and_exit(self) -> NoReturn:
        assert self.keeper is not None
        assert self.signals.received is not None
        self.keeper.save_now()
        self.tell(f"{self.signals.received.name}: saved step {self.keeper.saved_step}.")
        raise self.signals.exit()


def loss_fault(name: str, value: float, step: int) -> str:
    label = "loss" if name == "loss" else f"loss {name!r}"
    return f"The {label} is {value} in step {step}"
