"""Which hooks all ranks have alike, and the flags by which they agree on when those are due."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stepwell._strategy import Voting
from stepwell._timer import Timer
from stepwell.errors import ClusterError
from stepwell.hook import Hook, timer_of
from stepwell.session._hook_runner import HookRunner
from stepwell.session.hooks.checkpointing import Checkpointer
from stepwell.session.hooks.evaluation import Evaluation
from stepwell.session.hooks.stopping import EarlyStopping, StopAtStep
from stepwell.session.hooks.summaries import Summaries

_NEEDED_ON_ALL = (Checkpointer, EarlyStopping, Evaluation, StopAtStep)


class HookSync:
    """A hook that some rank lacks is not shared: it keeps its own time, and waits for nobody."""

    def __init__(self, runner: HookRunner) -> None:
        self._runner = runner
        self._shared: list[Hook] = []
        self._timed: list[tuple[Hook, Timer]] = []
        self._summaries = [hook for hook in runner.named.values() if isinstance(hook, Summaries)]
        self.no_flags = [0.0]

    def compare(self, voting: Voting) -> None:
        """Find the shared hooks, and refuse a run whose ranks would stop or save apart."""
        hooks = self._runner.named
        own = {name: _description(hook) for name, hook in hooks.items()}
        by_rank = voting.gather("the other ranks' hooks", own)
        common = [name for name in own if all(each.get(name) == own[name] for each in by_rank)]
        for rank, each in enumerate(by_rank):
            for name, (needed, *_) in each.items():
                if needed and name not in common:
                    raise ClusterError(
                        f"Rank {rank} has a {name} that another rank lacks, or has with other "
                        "settings. Give the Session the same folder, limits and hooks on all ranks."
                    )
        self._shared = [hooks[name] for name in sorted(common)]
        for hook in self._shared:
            if (timer := timer_of(hook)) is not None and timer.seconds is not None:
                timer.agreed_due = False
                self._timed.append((hook, timer))
        self.no_flags = [0.0] * (1 + len(self._timed))

    def release(self) -> None:
        """Give the timers their own clocks back, for the hooks' next session."""
        for _, timer in self._timed:
            timer.agreed_due = None

    def due_flags(self) -> list[float]:
        """Whether summaries are due in this step, and whether each timed hook's time is up."""
        due = any(hook._due for hook in self._summaries)
        return [due, *(timer.time_is_up() for _, timer in self._timed)]

    def apply_due_flags(self, sums: Sequence[float]) -> bool:
        """Have each hook fire whose time is up on any rank. Return whether summaries are due."""
        for (hook, timer), votes in zip(self._timed, sums[1:], strict=True):
            if votes:
                timer.agreed_due = True
                self._runner.wake(hook)
        return sums[0] > 0

    def is_shared(self, hook: Hook) -> bool:
        # One that the session was not given is fired by a shared one, or by the program.
        known = any(hook is each for each in self._runner.named.values())
        return not known or any(hook is each for each in self._shared)

    def is_evaluated(self, metric: str) -> bool:
        """Whether an `Evaluation` logs this metric, and so has reduced it."""
        evaluations = (hook for hook in self._shared if isinstance(hook, Evaluation))
        return any(hook._prefix and metric.startswith(hook._prefix) for hook in evaluations)


def _description(hook: Hook) -> list[Any]:
    """Whether all ranks need the hook, and the settings that decide when it acts."""
    needed = isinstance(hook, _NEEDED_ON_ALL)
    if (timer := timer_of(hook)) is not None:
        return [needed, timer.steps, timer.epochs, timer.seconds]
    return [needed, hook._step] if isinstance(hook, StopAtStep) else [needed]
