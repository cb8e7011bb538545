"""Follows one metric, for the hooks that act on its best value."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

from stepwell._arguments import choice, number
from stepwell.session._hook_context import context_of
from stepwell.session._metrics import mean

if TYPE_CHECKING:
    from stepwell.hook import Session


class BestValue:
    """A metric's best value so far, and how many values have come since."""

    _count = 1
    _runners_up: tuple[float, ...] = ()  # the `count - 1` next best values, best first

    def __init__(self, metric: str, best_is: str, min_delta: float = 0.0, count: int = 1) -> None:
        if not isinstance(metric, str):
            raise TypeError(f"A metric's name must be a string, such as 'loss', got {metric!r}")
        self.metric = metric
        self._sign = 1 if choice("best_is", best_is, ("min", "max")) == "min" else -1
        self._min_delta = number("min_delta", min_delta, at_least=0)
        self._count = count
        self.reset()

    def reset(self) -> None:
        self.value: float | None = None
        self.stale = 0  # values since the best
        self._seen_step = -1
        self._runners_up = ()

    def update(self, session: Session) -> bool:
        """Take in the metric's value if it is new, and say whether it is among the `count` best."""
        entry = context_of(session).reduced_entry(self.metric)
        if entry is None or entry[0] <= self._seen_step:
            return False
        self._seen_step, value = entry[0], mean(entry)
        better = not math.isnan(value) and (
            self.value is None or self._sign * (self.value - value) > self._min_delta
        )
        second = self.value if better else value
        self.value, self.stale = (value, 0) if better else (self.value, self.stale + 1)
        return self._add_runner_up(second) or better

    def _add_runner_up(self, value: float | None) -> bool:
        if value is None or math.isnan(value):
            return False
        before = self._runners_up
        ranking = sorted((*before, value), key=lambda each: self._sign * each)
        self._runners_up = tuple(ranking[: self._count - 1])
        return self._runners_up != before

    def warn_if_never_logged(self, session: Session, who: str) -> None:
        if self.metric not in session.metrics and session.step:
            warnings.warn(
                f"{who} follows the metric {self.metric!r}, which was never logged. "
                f"The metrics are: {', '.join(session.metrics) or 'none'}.",
                stacklevel=2,
            )

    def state_dict(self) -> dict[str, Any]:
        state = dict(value=self.value, stale=self.stale, seen_step=self._seen_step)
        runners_up = {"runners_up": self._runners_up} if self._runners_up else {}
        return {self.metric: {**state, "sign": self._sign, **runners_up}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # What was saved for another metric, or the other direction, says nothing of this one.
        if (own := state.get(self.metric)) and own["sign"] == self._sign:
            self.value, self.stale, self._seen_step = own["value"], own["stale"], own["seen_step"]
            self._runners_up = tuple(own.get("runners_up", ()))[: self._count - 1]


Best = BestValue  # the name under which 0.1 pickled it
