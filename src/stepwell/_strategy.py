"""Who else trains: the interface between a session's loop and `stepwell.distributed`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from stepwell.data._iterator import ResumableIterator
from stepwell.hook import Hook

Entry = tuple[int, Any, float]  # of a metric: the step, its values' weighted sum, their weight
Occasion = Literal["a step", "the start", "the metrics", "a save", "the end of the run"]


class Fault(NamedTuple):
    """A loss that was not finite."""

    message: str
    step: int
    weights_were_nan: bool = False  # known only of a loss that was read late


@dataclass(slots=True)
class StepStatus:
    """What one rank brings to a vote, or what all ranks have then agreed on."""

    due: Sequence[float] = ()  # flags of hooks' timers, each of which is set if any rank's is
    metrics: Mapping[str, Entry] = field(default_factory=dict)
    faults: Sequence[Fault] = ()  # at most one for each step, in order
    provisional: Sequence[str] = ()  # names of metrics, which any rank may have marked so
    stop: str | None = None
    finish: str | None = None
    signal: int | None = None
    objection: str | None = None  # to a save: which tensor holds NaN


class Voting(Protocol):
    """How ranks that step together agree. Each method is a collective call."""

    def propose(self, occasion: Occasion, step: int, status: StepStatus) -> None:
        """Begin a vote, without waiting. Ranks that differ in `occasion` or `step` are told so."""

    def decide(self) -> StepStatus:
        """Wait for the vote's outcome, which is the same on all ranks."""

    def reduce_metrics(self, rows: Sequence[Mapping[str, Entry]]) -> list[dict[str, Entry]]:
        """Add up each row over the ranks, which must give equally many."""

    def all_true(self, flag: Tensor) -> Tensor:
        """Whether `flag` is true on every rank, without waiting for its device."""

    def all_arrive(self, place: str, seconds: float) -> bool:
        """Whether all ranks make this call within `seconds`. No other rank need make it."""

    def gather(self, what: str, value: Any) -> list[Any]:
        """Each rank's `value`, which is any JSON. `what` follows "waiting for" in an error."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Run(NamedTuple):
    """What a strategy may know of its session."""

    models: Mapping[str, Module]
    optimizers: Mapping[str, Optimizer]
    resumable: bool  # whether the run has a folder
    last_step: int | None
    worker_state: Stateful  # what is this process's own, and decides its next gradients


class Strategy:
    """The loop calls these in the order in which they stand. The defaults suit a lone process."""

    rank = 0
    world_size = 1  # of the ranks that make each step together
    voting: Voting | None = None  # where there are several such
    needs_backward = False  # whether other ranks wait within each backward pass
    owns_state = True  # False where another process initialises, saves and restores the run
    needs_checkpoint = False  # whether training must not start without one to go back to
    stop_reason: str | None = None  # set when another process has ended the run
    interruption: Exception | None = None  # set when state that other processes held is lost

    def iterator(
        self, data: Iterable[Any], epochs: int | None, *, resumable: bool
    ) -> ResumableIterator:
        """What draws this process's batches."""
        return ResumableIterator(data, epochs, resumable=resumable)

    def scaler(self, device: str) -> GradScaler:
        """The loss scaler for float16."""
        return GradScaler(device)

    def check(self, optimizers: Mapping[str, Optimizer], on_nonfinite: str) -> None:
        """Refuse settings that the strategy cannot serve."""

    def may_defer_losses(self, on_accelerator: bool) -> bool:
        """Whether to leave losses on their device, given where this process's weights are."""
        return on_accelerator

    def hooks(self) -> list[Hook]:
        """Hooks that put the strategy's own state into checkpoints."""
        return []

    def setup(self, run: Run, cleanup: contextlib.ExitStack) -> None:
        """The session is being entered."""

    def after_init(self) -> None:
        """The run starts afresh, and `init` has been called."""

    def join(self, step: int) -> int:
        """The state is restored as of `step`. Return the step at which training goes on."""
        return step

    def start(self, step: int) -> None:
        """The hooks have seen the restored state, and training is about to go on."""

    def begin_batch(self, step: int, batch: Any, number: int, accumulate: int) -> None:
        """After `step` finished steps, batch `number` of `accumulate` is about to be used."""

    def total_weight(self, weight: float | Tensor, loss: Tensor, *, read: bool) -> float | Tensor:
        """The sum of a batch's weights over the ranks. Without `read`, no device is waited for."""
        return weight

    def gradients(self, params: list[Tensor]) -> list[Tensor]:
        """The tensors in which this process has accumulated these parameters' gradients."""
        return [param.grad for param in params if param.grad is not None]

    def leaves(self, params: list[Tensor]) -> list[Tensor]:
        """What `backward(inputs=...)` must be given for these parameters to get gradients."""
        return params

    def after_backward(self, optimizers: Iterable[Optimizer]) -> None:
        """These optimizers have new gradients, which no rank has reduced."""

    def reduce_gradients(self, optimizer: Optimizer) -> None:
        """Make the optimizer's gradients means over the ranks, unless they are already."""

    def next_step(self, step: int) -> int:
        """The number of finished steps, now that this process has made one more after `step`."""
        return step + 1

    def after_step(self, step: int, previous_step: int) -> None:
        """The hooks have seen the step."""

    def discard_step(self, *, on_all_ranks: bool) -> None:
        """The step's gradients are given up. Unless `on_all_ranks`, no other rank is waited for."""

    def before_rollback(self) -> None:
        """A checkpoint is about to be restored in mid-run."""

    def prepare_save(self, step: int) -> int | None:
        """Fetch all that a checkpoint holds. Return its step, or None if it cannot be had."""
        return step

    def evaluating(self) -> contextlib.AbstractContextManager[object]:
        """A block in which ranks may make different numbers of forward passes."""
        return contextlib.nullcontext()

    def stop(self, step: int) -> int:
        """Training is over, and the hooks are about to end. Return the last step."""
        return step

    def finish(self) -> None:
        """The hooks have ended, and the last checkpoint is saved."""

    def explain(self, error: BaseException, step: int) -> Exception | None:
        """An error that says more than the one that is ending the session, if there is one."""
        return None


class SingleProcess(Strategy):
    """A process that trains on its own."""
