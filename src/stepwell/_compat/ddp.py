"""Gives `DistributedDataParallel` a new reducer, with buckets and a hook of our choosing.

If torch no longer has all that this takes, `is_steerable` is false and DDP must be left as it is.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Set
from typing import Any

import torch
from torch import Tensor

_OF_THE_WRAPPER = [
    "_build_debug_param_to_name_mapping",
    "_build_params_for_reducer",
    "_comm_hooks",
    "_ddp_init_helper",
    "_delay_all_reduce_all_params",
    "_delay_all_reduce_params",
    "_get_ddp_logging_data",
    "_module_parameters",
    "_register_builtin_comm_hook",
    "_remove_autograd_hooks",
    "_use_python_reducer",
]
_OF_THE_REDUCER = [
    "_get_zeros_like_grad_buckets",
    "_push_all_rebuilt_params",
    "_rebuild_buckets",
    "_reset_state",
    "_set_mixed_precision_param_dtype",
    "_set_static_graph",
]
_OF_THE_EXTENSION = ["BuiltinCommHookType", "_register_comm_hook"]
_INIT_ARGUMENTS = ["parameters", "expect_sparse_gradient", "param_to_name_mapping", "static_graph"]


def is_steerable(ddp: Any) -> bool:
    """Whether the functions here can be called. A half-rebuilt reducer could not be repaired."""
    extension = torch._C._distributed_c10d
    owners = [(extension, _OF_THE_EXTENSION), (extension.Reducer, _OF_THE_REDUCER)]
    # DDP sets no more of its attributes once it knows that it needs no reducer.
    if not getattr(ddp, "_delay_all_reduce_all_params", False):
        owners.append((ddp, _OF_THE_WRAPPER))
    return (
        all(hasattr(owner, name) for owner, names in owners for name in names)
        and list(inspect.signature(ddp._ddp_init_helper).parameters) == _INIT_ARGUMENTS
    )


def new_reducer(ddp: Any, *, without: Set[Tensor], sparse: Set[Tensor]) -> set[Tensor]:
    """Replace DDP's reducer, and return the parameters that DDP then averages.

    DDP needs some parameter, so it keeps those in `without` if it has no others. Those in `sparse`
    have sparse gradients; DDP's own answer overlooks ties.
    """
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
    params = [everything[i] for i in kept]
    hook_name = ddp._get_ddp_logging_data().get("comm_hook")

    ddp._remove_autograd_hooks()
    renumbered = {new: names[old] for new, old in enumerate(kept)}
    ddp._ddp_init_helper(params, [p in sparse for p in params], renumbered, ddp.static_graph)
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


def fix_bucket_order(ddp: Any, *, now: bool) -> None:
    """Spend DDP's one rebuilding of its buckets on the reducer's own order of parameters.

    That is a collective call. Without `now`, it is left to the next forward pass.
    """
    if _has_reducer(ddp):
        ddp.reducer._push_all_rebuilt_params()
        if now:
            ddp.reducer._rebuild_buckets()


def forget_pass(ddp: Any) -> None:
    """Have the reducer stop waiting for a backward pass. This is a collective call."""
    if _has_reducer(ddp):
        ddp.reducer._reset_state()
        fix_bucket_order(ddp, now=True)


def has_one_plain_bucket(ddp: Any) -> bool:
    """Whether DDP has a single bucket, and no communication hook, of which it takes only one."""
    if not _has_reducer(ddp) or ddp._get_ddp_logging_data().get("comm_hook"):
        return False
    return len(ddp.reducer._get_zeros_like_grad_buckets()) == 1


def hook_reducer(ddp: Any, state: object, hook: Callable[..., object]) -> None:
    """As `register_comm_hook`, but DDP keeps no record, so the hook goes with this reducer."""
    torch._C._distributed_c10d._register_comm_hook(ddp.reducer, state, hook)


def _has_reducer(ddp: Any) -> bool:
    return not (ddp._delay_all_reduce_all_params or ddp._use_python_reducer)
