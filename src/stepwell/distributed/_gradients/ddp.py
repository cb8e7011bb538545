"""Makes DistributedDataParallel repeatable, and tells what it has averaged."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Set
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from stepwell.distributed._gradients.all_reduce import Exchange, suits_exchange
from stepwell.distributed._gradients.rows import sparse_tables
from stepwell.distributed._health import failure_detection
from stepwell.distributed._launch.process_group import joined_several
from stepwell.errors import ClusterError

_PASSES = "_stepwell_passes"


def replicate(model: nn.Module, **ddp_options: Any) -> nn.Module:
    """Wrap `model` in `DistributedDataParallel`, so that averaging overlaps the backward pass.

    The buckets stay fixed, so a resumed run has the same bits. Each rank keeps its own buffers,
    and gradients are views of the buckets, unless `ddp_options` say otherwise. In a single process
    `model` is returned as it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {model!r}")
    if not joined_several():
        return model
    options = {"gradient_as_bucket_view": True, **ddp_options}
    with failure_detection.explained("the other ranks to call replicate()"):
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

    @_disable_dynamo
    def __call__(self, ddp: Any, *_: object) -> None:
        if torch.is_grad_enabled():
            self.count += 1
            self.synced = ddp.require_backward_grad_sync


class _SmallBucket:
    """A communication hook for a model's only bucket, which has nothing to overlap with."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._exchange: Exchange | None = None

    def mean(self, bucket: Any) -> torch.futures.Future[Tensor]:
        gradients = bucket.buffer()
        self._exchange = self._exchange or Exchange(gradients, self._group)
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
        self._is_altered = any(param in tables for param in ddp.parameters())
        if self.params.isdisjoint(tables) and _has_one_small_bucket(ddp, self.params):
            torch._C._distributed_c10d._register_comm_hook(
                ddp.reducer, _SmallBucket(ddp.process_group), _SmallBucket.mean
            )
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
        if _has_reducer(ddp):
            ddp.reducer._reset_state()
            _use_up_rebuilding(ddp)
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
            _new_reducer(self._ddp, without=set())
            if _has_reducer(self._ddp):  # the next forward pass lays the buckets out in this order
                self._ddp.reducer._push_all_rebuilt_params()


def _fix_buckets(ddp: Any, *, without: Set[Tensor]) -> set[Tensor]:
    """Give DDP buckets that it will keep, and return the parameters that it averages.

    DDP lays its buckets out anew, once, in the order in which the first backward pass ran. Here
    that one time is used up on the parameters in reverse, which is near enough to overlap as well.
    """
    params = _new_reducer(ddp, without=without)
    _use_up_rebuilding(ddp)
    return params


def _new_reducer(ddp: Any, *, without: Set[Tensor]) -> set[Tensor]:
    """DDP needs some parameter, so it keeps those in `without` if it has no others."""
    delayed = set(ddp._delay_all_reduce_params)
    if not _has_reducer(ddp):
        return {param for param in ddp._module_parameters if param.requires_grad}
    everything, _ = ddp._build_params_for_reducer()
    if not everything:  # all were frozen after wrapping
        return delayed
    names = ddp._build_debug_param_to_name_mapping(everything)
    kept = [i for i, param in enumerate(everything) if param not in without] or list(names)
    if ddp.static_graph or not ddp.find_unused_parameters:  # else DDP reverses them, for good
        kept.reverse()
    params, tables = [everything[i] for i in kept], sparse_tables(ddp.modules())
    expects_sparse = [param in tables for param in params]  # DDP's own answer overlooks ties
    hook_name = ddp._get_ddp_logging_data().get("comm_hook")

    ddp._remove_autograd_hooks()
    renumbered = {new: names[old] for new, old in enumerate(kept)}
    ddp._ddp_init_helper(params, expects_sparse, renumbered, ddp.static_graph)
    if ddp.static_graph:
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
        ddp._static_graph_delay_allreduce_enqueued = False
    if ddp.mixed_precision is not None:
        ddp.reducer._set_mixed_precision_param_dtype(ddp.mixed_precision.param_dtype)
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    for builtin in torch._C._distributed_c10d.BuiltinCommHookType.__members__.values():
        if hook_name == str(builtin):
            ddp._register_builtin_comm_hook(builtin)
    return delayed.union(params)


def _use_up_rebuilding(ddp: Any) -> None:
    if _has_reducer(ddp):
        ddp.reducer._push_all_rebuilt_params()
        ddp.reducer._rebuild_buckets()


def _has_one_small_bucket(ddp: Any, params: Set[Tensor]) -> bool:
    """And no communication hook of the user's, since DDP takes only one."""
    if not _has_reducer(ddp) or ddp._get_ddp_logging_data().get("comm_hook"):
        return False
    if not suits_exchange(sum(param.nbytes for param in params), ddp.device):
        return False
    return len(ddp.reducer._get_zeros_like_grad_buckets()) == 1


def _has_reducer(ddp: Any) -> bool:
    return not (ddp._use_python_reducer or ddp._delay_all_reduce_all_params)
