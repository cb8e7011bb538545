"""Makes DistributedDataParallel repeatable, and tells what it has averaged."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Set
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stepwell._compat import ddp as internals
from stepwell._compat.compiler import not_traced
from stepwell.distributed._gradients.all_reduce import OneShotAllReduce, suits_one_shot
from stepwell.distributed._gradients.gpus import check_own_gpus
from stepwell.distributed._gradients.rows import sparse_tables
from stepwell.distributed._health import failure_detection
from stepwell.distributed._launch.process_group import joined_several
from stepwell.errors import ClusterError

_PASSES = "_stepwell_passes"


def replicate(model: nn.Module, **ddp_options: Any) -> nn.Module:
    """Wrap a model in `DistributedDataParallel`, so that averaging overlaps the backward pass.

    The buckets stay fixed, so a resumed run has the same bits.

    Args:
        model: The model, on its device.
        **ddp_options: Passed to `DistributedDataParallel`. Unless they say otherwise, each rank
            keeps its own buffers, and gradients are views of the buckets.

    Returns:
        The wrapper, or in a single process `model` itself.

    Example:
        >>> model = sw.distributed.replicate(model, bucket_cap_mb=50)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {model!r}")
    if not joined_several():
        return model
    check_own_gpus(model.parameters())
    options = {"gradient_as_bucket_view": True, **ddp_options}
    with failure_detection.waiting_for("the other ranks to call replicate()"):
        ddp = DistributedDataParallel(model, **options)
        if not options.keys() & {"broadcast_buffers", "forward_sync_buffers"}:
            ddp.broadcast_buffers = False  # the argument's name depends on torch's version
        _fix_buckets(ddp, without=set())
    return ddp


class _Passes:
    """A forward hook that notes the passes which a backward pass may follow."""

    def __init__(self) -> None:
        self.count = 0
        self.synced = False  # whether the last one had DDP average

    @not_traced
    def __call__(self, ddp: Any, *_: object) -> None:
        if torch.is_grad_enabled():
            self.count += 1
            self.synced = ddp.require_backward_grad_sync


class _SmallBucket:
    """A communication hook for a model's only bucket, which has nothing to overlap with."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._exchange: OneShotAllReduce | None = None

    def mean(self, bucket: Any) -> torch.futures.Future[Tensor]:
        gradients = bucket.buffer()
        self._exchange = self._exchange or OneShotAllReduce(gradients, self._group)
        self._exchange.add_up(gradients.div_(self._group.size()))
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(gradients)
        return done


class Replicated:
    """One DDP wrapper, for the length of a session. It gives up `tables`, whose rows we gather."""

    def __init__(self, ddp: DistributedDataParallel, tables: Set[Tensor]) -> None:
        if (ranks := dist.get_world_size(ddp.process_group)) != dist.get_world_size():
            raise ClusterError(
                f"A session keeps one model on all {dist.get_world_size()} ranks, but this "
                f"DistributedDataParallel has a process group of {ranks}"
            )
        self._ddp: Any = ddp
        self.params = _fix_buckets(ddp, without=tables)
        # DDP keeps the tables if it has nothing else, but NCCL cannot add sparse tensors.
        is_idle = bool(self.params) and self.params <= tables and not ddp.static_graph
        if is_idle:
            self.params, ddp.require_backward_grad_sync = set(), False
        self._is_steered = internals.is_steerable(ddp)
        self._is_altered = self._is_steered and any(param in tables for param in ddp.parameters())
        is_dense = bool(self.params) and self.params.isdisjoint(tables)
        if self._is_steered and is_dense and _is_small(ddp, self.params):
            internals.hook_reducer(ddp, _SmallBucket(ddp.process_group), _SmallBucket.mean)
            self._is_altered = True
        if _PASSES not in vars(ddp):
            ddp.register_forward_hook(vars(ddp).setdefault(_PASSES, _Passes()))
        self._passes: _Passes = vars(ddp)[_PASSES]
        self._passes.synced = False
        self._seen: dict[object, int] = {}  # the count of passes at each optimizer's last step

    def set_syncing(self, sync: bool) -> None:
        # With a static graph DDP must average in its first pass, which may be that of any step.
        self._ddp.require_backward_grad_sync = sync or self._ddp.static_graph

    def has_averaged(self, optimizer: object) -> bool:
        """Whether the passes since this optimizer last asked have left its gradients averaged."""
        passes = self._passes
        averaged = passes.synced and self._seen.get(optimizer) != passes.count
        self._seen[optimizer] = passes.count
        if not averaged:
            self._ddp.require_forward_param_sync = True  # as in a run that resumes here
        return averaged

    def discard(self) -> None:
        ddp = self._ddp
        # The reducer may be waiting for a backward pass, and would take the next step's first.
        if self._is_steered:
            internals.forget_pass(ddp)
        ddp.require_forward_param_sync, self._passes.synced = True, False

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Forward passes need no other rank in this block, and leave no trace."""
        ddp, passes = self._ddp, self._passes
        flags = ddp.require_forward_param_sync, ddp.require_backward_grad_sync
        noted = passes.count, passes.synced
        ddp.require_forward_param_sync = ddp.require_backward_grad_sync = False
        try:
            yield
        finally:
            ddp.require_forward_param_sync, ddp.require_backward_grad_sync = flags
            passes.count, passes.synced = noted

    def close(self) -> None:
        self._ddp.require_backward_grad_sync = True
        if self._is_altered:
            internals.new_reducer(
                self._ddp, without=set(), sparse=sparse_tables(self._ddp.modules())
            )
            internals.fix_bucket_order(self._ddp, now=False)


def _fix_buckets(ddp: Any, *, without: Set[Tensor]) -> set[Tensor]:
    """Give DDP buckets that it will keep, and return the parameters that it averages.

    DDP lays its buckets out anew, once, in the order in which the first backward pass ran. Here
    that one time is used up on the parameters in reverse, which is near enough to overlap as well.
    """
    if not internals.is_steerable(ddp):
        _warn_of_stock_buckets()
        named = ddp.module.named_parameters()
        return {p for name, p in named if p.requires_grad and name not in ddp.parameters_to_ignore}
    params = internals.new_reducer(ddp, without=without, sparse=sparse_tables(ddp.modules()))
    internals.fix_bucket_order(ddp, now=True)
    return params


def _warn_of_stock_buckets() -> None:
    warnings.warn(
        f"The buckets of DistributedDataParallel cannot be fixed in torch {torch.__version__}, so "
        "a resumed run may differ in its last bits. For the same bits, give the session the model "
        "without the wrapper.",
        stacklevel=1,  # one place, so that it is shown once
    )


def _is_small(ddp: Any, params: Set[Tensor]) -> bool:
    """Whether DDP's gradients are one small bucket, which a hook of ours may exchange."""
    nbytes = sum(param.nbytes for param in params)
    return suits_one_shot(nbytes, ddp.device) and internals.has_one_plain_bucket(ddp)
