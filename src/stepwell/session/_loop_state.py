"""Where a run stands, and what its hooks and its keeper may ask of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from stepwell._rng import state as rng
from stepwell.data._feed import Feed
from stepwell.hook import Hook
from stepwell.session._buffers import Buffers
from stepwell.session._faults import Faults
from stepwell.session._keeper import Keeper
from stepwell.session._metrics import Metrics
from stepwell.session._minimizer import Minimizer
from stepwell.session._signals import Signals
from stepwell.session.hooks.logging import tell

if TYPE_CHECKING:
    from stepwell.session._session import Session

_T = TypeVar("_T")


@dataclass(slots=True)
class LoopState:
    """The methods suit one process on the CPU. Other loops override those that they must."""

    stop_lag: ClassVar[int] = 0  # steps that may follow a request to stop

    session: Session
    hooks: list[Hook]
    feed: Feed | None
    accumulate: int
    minimizer: Minimizer
    faults: Faults
    early_hooks: list[Hook] = field(init=False)  # those with a before_step
    keeper: Keeper | None = None  # None without a folder
    buffers: Buffers | None = None  # None unless a step may have to be undone
    signals: Signals = field(default_factory=Signals)
    metrics: Metrics = field(default_factory=Metrics)

    rank: int = 0
    ranks: int = 1

    step: int = 0
    epoch: int = 0
    epoch_before_step: int = 0
    stop_reason: str | None = None
    dropped: list[int] = field(default_factory=list)  # steps whose batches a rollback passes over
    owed: list[Hook] = field(default_factory=list)  # those yet to see the step just finished
    busy: bool = True  # starting, or calling after_step: no time for a save
    reader: object = None  # stands for the iterator that began last
    returns: tuple[int, int] = (0, 0)  # a step, and how often its first batch was given back

    # Of the step in progress, or the one just finished.
    batches: int = 0
    batch: Any = None
    fed: dict[str, Any] = field(default_factory=dict)
    loss_names: dict[str, None] = field(default_factory=dict)
    fault: str | None = None  # its non-finite loss
    abandoned: bool = False  # it was begun, and left before any update
    marked_generators: rng.Snapshot | None = None  # as it began, in `run`
    half_made: bool = False  # it was left in a state that must not be saved

    def __post_init__(self) -> None:
        self.early_hooks = [
            hook
            for hook in self.hooks
            if getattr(hook.before_step, "__func__", None) is not Hook.before_step
        ]

    def keeper_kind(self) -> type[Keeper]:
        return Keeper

    def crossed(self, period: int) -> bool:
        """Whether the step just finished reached a multiple of `period`."""
        return self.step % period == 0

    def begin(self) -> None:
        """The session is being entered."""

    def initialised(self) -> None:
        """The run starts afresh, and `init` has been called."""

    def explain(self, error: BaseException) -> Exception | None:
        """An error that says more than the one that is ending the session."""
        return None

    def tell(self, line: str) -> None:
        if self.rank == 0:
            tell(line)

    def stop(self, reason: str) -> None:
        """Stop for a reason that every rank sees at the same moment."""
        if self.stop_reason is None:
            self.stop_reason = reason

    def request_stop(self, reason: str) -> None:
        self.stop(reason)

    def look(self) -> None:
        """Bring the metrics up to date, where they wait on a device. A fault is only noted."""

    def review(self) -> None:
        """Look, and do not return to a hook if training has gone on past a fault."""

    def share(self, hook: Hook) -> None:
        """Make all that was logged so far a mean over the ranks."""

    def share_metric(self, name: str) -> None:
        """See to it that all ranks have the same value of this metric."""

    def objection_to_saving(self, own: str | None) -> str | None:
        """This rank's, or another's."""
        return own

    def evaluating(self) -> contextlib.AbstractContextManager[object]:
        """A block in which ranks may make different numbers of forward passes."""
        return contextlib.nullcontext()

    def despite_signals(self, work: Callable[[], _T]) -> _T:
        """Do a hook's work, in which a signal may kill a loader's workers."""
        return work()
