"""The loop on several ranks, which must all take the same turns.

They vote once in a step. The vote is cast before backward and read after it, when the gradients
have made the ranks wait for each other anyway. It carries the metrics, the clocks, and notes of
faults, signals and wishes to stop. A round that does wait is held only beside slower work.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeVar

from torch.optim import Optimizer

from stepwell.distributed._control_group import Answer, team
from stepwell.distributed._data.iterator import TeamFeed
from stepwell.distributed._gradients.all_reduce import Exchange, Rider
from stepwell.distributed._gradients.replicas import Replicas
from stepwell.distributed._gradients.scaler import ShardScaler
from stepwell.distributed._health import failure_detection
from stepwell.hook import Hook
from stepwell.session._loop import Loop, loss_fault
from stepwell.session._minimizer import Loss
from stepwell.session._team_hooks import Roster, fingerprint
from stepwell.session._team_metrics import TeamMetrics
from stepwell.session.hooks.logging import tell

_T = TypeVar("_T")
_OCCASIONS = ("a step", "the start", "the metrics", "a save", "the end of the run")


class TeamLoop(Loop):
    metrics: TeamMetrics
    feed: TeamFeed | None
    stop_lag = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.team, self.metrics = team(), TeamMetrics()
        team("calls")  # now, so that a rank which later calls total() alone can be told so
        self.rank, self.ranks = self.team.rank, self.team.size
        self.signals.needs_agreement = True
        self.minimizer.reduce = self._average
        if (precision := self.session._precision).scaler is not None:
            precision.scaler = self.minimizer._scaler = ShardScaler(precision.device)
        self._note: dict[str, Any] = {}  # for the next round
        self._round: Callable[[], Answer] | None = None
        self._voted = self._summary_due = self._left_a_step = False
        self._averaged: set[Optimizer] = set()
        self._can_ride = False  # whether the last vote could have gone with the gradients
        self._exchanges_at_vote: int | None = None

    def begin(self) -> None:
        session = self.session
        failure_detection.note_failure(None)
        session.on_close(Rider.dismiss)
        self._roster = Roster(self.team, session._state.hooks)
        session.on_close(self._roster.release)
        with failure_detection.explained("the other ranks' models"):
            self._replicas = Replicas(session.models, session.optimizers)
        session.on_close(self._replicas.close)
        self.minimizer.leaves = self._replicas.leaves
        for optimizer in session.optimizers.values():
            session.on_close(optimizer.register_step_pre_hook(self._before_update).remove)
        self._first_batch = self.feed is not None

    def initialised(self) -> None:
        self._replicas.align()

    def announce_restore(self) -> None:
        super().announce_restore()
        self._meet("the start")

    def end(self) -> None:
        self.settle()
        self._meet("the end of the run")
        super().end()
        self._meet("the end of the run")  # for what the hooks have logged
        self._replicas.share_buffers()
        if self.feed is not None and self.feed.dropped_batches:
            tell(f"Rank {self.rank} had batches left when another rank's iterator ended.")

    def explain(self, error: BaseException) -> Exception | None:
        clearer = failure_detection.explanation(f"step {self.step + 1}", error)
        failure_detection.note_failure(clearer or error)
        return clearer

    def request_stop(self, reason: str) -> None:
        if self.stop_reason is None:
            self._note.setdefault("stop", reason)

    def share(self, hook: Hook) -> None:
        if hook not in self._roster.solo:
            self._meet("the metrics")

    def share_metric(self, name: str) -> None:
        if not (name in self.loss_names or self._roster.is_evaluated(name)):
            self._meet("the metrics")

    def objection_to_saving(self, own: str | None) -> str | None:
        if own is not None:
            self._note["objection"] = own
        objection: str | None = self._meet("a save").get("objection")
        return objection

    def evaluating(self) -> contextlib.AbstractContextManager[object]:
        return self._replicas.evaluating()

    def despite_signals(self, work: Callable[[], _T]) -> _T:
        try:
            return work()
        except Exception:
            if not self.signals.explain_failure():
                raise
        return work()  # with new loader workers, since this rank cannot save and leave alone

    def minimize(self, loss: Loss, optimizer: Optimizer | str | None) -> None:
        self._require_step()
        chosen, parts = self.minimizer.read(loss, optimizer)
        for name, part in parts.items():
            value = part.item()
            if not math.isfinite(value) and self.faults.policy != "ignore":
                fault = loss_fault(name, value, self.step + 1)
                self._note.setdefault("fault", f"{fault} on rank {self.rank}")
            self.metrics.record(self.step + 1, name, value)
            self.loss_names[name] = None
        if is_last := self.batches == self.accumulate:
            self._cast_vote()
        # Even after a fault, since the others will wait for this rank's gradients.
        self.minimizer.backward(part, chosen, alone=optimizer is not None)
        if is_last:
            for each in chosen.values():
                self._averaged.discard(each)  # a loss scaler may have skipped its last step
                self._average(each)
            self._hear()
            if self.fault is None or self.faults.optimizers_skip:
                self.minimizer.apply(chosen, self.batches)

    def _start_batch(self) -> None:
        if not self.batches:
            if self._left_a_step:
                self._replicas.discard()
            self._voted = self._left_a_step = False
            self._averaged.clear()
            failure_detection.note_progress(self.step)
        if self._first_batch:
            self._first_batch, self._note["batch"] = False, fingerprint(self.batch)
        super()._start_batch()
        if self.accumulate > 1:
            self._replicas.set_syncing(self.batches == self.accumulate)

    def _finish_step(self) -> None:
        if not self._voted:
            self._cast_vote()
        self._hear()
        super()._finish_step()

    def _call_after_step(self) -> None:
        self._hear()
        if self._summary_due:
            self._summary_due = False
            self._meet("the metrics")
        super()._call_after_step()

    def _ran_out(self) -> bool:
        return False  # finishing the step takes all ranks, and this one may be leaving alone

    def _discard_gradients(self) -> None:
        super()._discard_gradients()
        # Discarding takes all ranks. Without an agreed fault, this one may be leaving alone.
        self._left_a_step = self.fault is None
        if self.fault is not None:
            self._replicas.discard()
        self._note.pop("fault", None)

    def _recover(self, error: Exception) -> bool:
        error.add_note("One rank cannot go back alone. Start all again, and the run resumes.")
        return False

    def _average(self, optimizer: Optimizer) -> None:
        if optimizer not in self._averaged:
            self._averaged.add(optimizer)
            self._replicas.average(optimizer)

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Serves those who call `optimizer.step()` themselves."""
        if optimizer in self._averaged:
            return self._averaged.remove(optimizer)
        if self.batches == self.accumulate and not self._voted:
            self._cast_vote()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            return self._replicas.average(optimizer)

        def averaged() -> Any:
            loss = closure()
            self._replicas.average(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": averaged}

    def _cast_vote(self) -> None:
        self._voted = True
        self._speak("a step", self._roster.wishes(), ride=self._can_ride)
        self._exchanges_at_vote = Exchange.count

    def _meet(self, occasion: str) -> dict[str, Any]:
        self._speak(occasion, self._roster.no_wishes)
        return self._hear()

    def _speak(self, occasion: str, wishes: list[float], *, ride: bool = False) -> None:
        self._hear()
        numbers, new_names = self.metrics.send()
        note, self._note = self._note, {}
        if new_names:
            note["metrics"] = new_names
        if self.signals.noticed is not None and self.signals.received is None:
            note["signal"] = int(self.signals.noticed)
        what = f"step {self.step + 1}" if occasion == "a step" else occasion
        mark = self.step * len(_OCCASIONS) + _OCCASIONS.index(occasion)
        self._round = self.team.start(what, wishes + numbers, note or None, mark=mark, ride=ride)

    def _hear(self) -> dict[str, Any]:
        """Finish the round under way. Return its notes as one, the lowest rank's word standing."""
        if (finish := self._round) is None:
            return {}
        self._round = None
        if self._exchanges_at_vote is not None:
            self._can_ride, self._exchanges_at_vote = Exchange.count > self._exchanges_at_vote, None
        sums, by_rank = finish()
        notes = list(by_rank.values())
        said = {key: value for note in reversed(notes) for key, value in note.items()}
        count = len(self._roster.no_wishes)
        new_names = (note["metrics"] for note in notes if "metrics" in note)
        self.metrics.receive(sums[count:], new_names, finite="fault" in said)
        self._summary_due |= self._roster.grant(sums[:count])
        if said:
            self._act_on(said, notes)
        return said

    def _act_on(self, said: dict[str, Any], notes: list[dict[str, Any]]) -> None:
        if "stop" in said:
            self.stop(said["stop"])
        if "signal" in said:
            self.signals.agree(said["signal"])
        if said.get("batch") and all(note.get("batch") == said["batch"] for note in notes):
            self.tell(
                "All ranks drew the same first batch. To give each its own part, pass "
                "data=stepwell.distributed.split(data)."
            )
        if "fault" in said:
            step = self.step + 1
            self.loss_names = {n: None for n in self.loss_names if self.metrics.is_of_step(n, step)}
            self._note_fault(said["fault"])
