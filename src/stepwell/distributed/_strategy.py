"""Ranks that each hold the model, or a shard of it, and average their gradients in every step."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from stepwell._compat.dtensor import local_tensor
from stepwell._compat.pytree import tree_leaves
from stepwell._compat.scaler import ShardScaler
from stepwell._logging import log_line
from stepwell._strategy import Run, Strategy
from stepwell.distributed._control_group import control_group
from stepwell.distributed._data.iterator import DistributedIterator
from stepwell.distributed._gradients.all_reduce import PiggybackScalars
from stepwell.distributed._gradients.replicas import Replicas
from stepwell.distributed._health import failure_detection
from stepwell.distributed._voting import GroupVoting


class DataParallel(Strategy):
    """Serves bare models, DDP and FSDP2 alike. Making one is a collective call."""

    voting: GroupVoting

    def __init__(self) -> None:
        group = control_group()
        control_group("calls")  # now, so that a rank which later calls total() alone can be told so
        self.rank, self.world_size, self.voting = group.rank, group.size, GroupVoting(group)
        self._iterator: DistributedIterator | None = None
        self._reduced: set[Optimizer] = set()  # whose gradients are means, and not yet applied
        self._has_seen_a_batch = self._must_discard = False

    def iterator(
        self, data: Iterable[Any], epochs: int | None, *, resumable: bool
    ) -> DistributedIterator:
        self._iterator = DistributedIterator(data, epochs, resumable=resumable)
        return self._iterator

    def scaler(self, device: str) -> GradScaler:
        return ShardScaler(device)

    def may_defer_losses(self, on_accelerator: bool) -> bool:
        return all(self.voting.gather("the other ranks' devices", on_accelerator))

    def setup(self, run: Run, cleanup: contextlib.ExitStack) -> None:
        failure_detection.note_failure(None)
        cleanup.callback(PiggybackScalars.clear)
        with failure_detection.waiting_for("the other ranks' models"):
            self._replicas = Replicas(run.models, run.optimizers)
        cleanup.callback(self._replicas.close)
        self.needs_backward = self._replicas.are_wrapped
        for optimizer in run.optimizers.values():
            cleanup.callback(optimizer.register_step_pre_hook(self._reduce_before_step).remove)

    def after_init(self) -> None:
        self._replicas.align()

    def begin_batch(self, step: int, batch: Any, number: int, accumulate: int) -> None:
        if number == 1:
            if self._must_discard:
                self.discard_step(on_all_ranks=True)
            self._reduced.clear()
            failure_detection.note_progress(step)
        if not self._has_seen_a_batch and self._iterator is not None:
            self._has_seen_a_batch = True
            self.voting.compare_batches(_fingerprint(batch))
        if accumulate > 1:
            self._replicas.set_syncing(number == accumulate)

    def total_weight(self, weight: float | Tensor, loss: Tensor, *, read: bool) -> float | Tensor:
        # One dtype on all ranks, whether a rank gave a number or a tensor.
        dtype = torch.float64 if loss.is_cpu else torch.float32
        total = torch.zeros((), dtype=dtype, device=loss.device).add_(weight)
        with failure_detection.waiting_for("the weights of the other ranks' batches"):
            dist.all_reduce(total)
        return total.item() if read else total

    def gradients(self, params: list[Tensor]) -> list[Tensor]:
        own = map(local_tensor, super().gradients(params))
        return [*own, *self._replicas.held_gradients(params)]

    def leaves(self, params: list[Tensor]) -> list[Tensor]:
        return self._replicas.leaves(params)

    def after_backward(self, optimizers: Iterable[Optimizer]) -> None:
        self._reduced.difference_update(optimizers)  # a loss scaler may have skipped their steps

    def reduce_gradients(self, optimizer: Optimizer) -> None:
        if optimizer not in self._reduced:
            self._reduced.add(optimizer)
            self._replicas.average(optimizer)

    def discard_step(self, *, on_all_ranks: bool) -> None:
        # The wrappers' discard takes all ranks. Otherwise it waits for the next step's start.
        self._must_discard = not on_all_ranks
        if on_all_ranks:
            self._replicas.discard()

    def evaluating(self) -> contextlib.AbstractContextManager[object]:
        return self._replicas.evaluating()

    def finish(self) -> None:
        self._replicas.share_buffers()
        if self._iterator is not None and self._iterator.dropped_batches:
            log_line(f"Rank {self.rank} had batches left when another rank's iterator ended.")

    def explain(self, error: BaseException, step: int) -> Exception | None:
        clearer = failure_detection.explain(error, f"step {step + 1}")
        failure_detection.note_failure(clearer or error)
        return clearer

    def _reduce_before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Average the gradients of a program that calls `optimizer.step()` itself."""
        if optimizer in self._reduced:
            return self._reduced.remove(optimizer)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            return self._replicas.average(optimizer)

        def reducing() -> Any:
            loss = closure()
            self._replicas.average(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": reducing}


def _fingerprint(batch: Any) -> int:
    """A checksum of a sample of each tensor in a batch, or 0 if it has none."""
    checksum = 0
    for leaf in tree_leaves(batch):
        if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested:
            flat = leaf.detach().flatten()
            checksum = zlib.crc32(repr(flat[:: len(flat) // 512 + 1].tolist()).encode(), checksum)
    return checksum
