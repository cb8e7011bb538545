"""Shares out a stack of matrices among ranks, so that each matrix is worked on whole, and once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepwell._compat.dtensor import is_distributed


def ranks_sharing(param: Any, replicas: Any) -> int:
    """How many ranks share the work. `replicas` is the process group of a replicated `param`."""
    if is_distributed(param):
        return int(param.device_mesh.size())
    return 1 if replicas is None else int(replicas.size())


def on_one_rank(
    param: Tensor, replicas: Any, function: Callable[[Tensor], Tensor], stack: Tensor
) -> Tensor:
    """`function` of a stack of tensors that are each sharded or replicated as `param` is."""
    if is_distributed(param):
        return _on_shards(param, function, stack)
    if ranks_sharing(param, replicas) == 1:
        return function(stack)
    share = -(-len(stack) // replicas.size())
    results = stack.new_empty(replicas.size(), share, *stack.shape[1:])
    own = stack[replicas.rank() * share :][:share]
    results[replicas.rank(), : len(own)] = function(own)
    torch.distributed.all_gather(list(results), results[replicas.rank()], group=replicas)
    return results.flatten(0, 1)[: len(stack)]


def _on_shards(param: Any, function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard

    mesh = param.device_mesh
    as_given = [_one_dimension_on(place) for place in param.placements]
    by_matrix = [Shard(0)] * mesh.ndim
    whole = torch.empty(len(stack), *param.shape, device="meta")

    def moved(local: Tensor, source: list[Any], target: list[Any]) -> Tensor:
        form: dict[str, Any] = {"shape": whole.shape, "stride": whole.stride()}
        spread = DTensor.from_local(local.contiguous(), mesh, source, **form)
        return spread.redistribute(placements=target).to_local()

    return moved(function(moved(stack, as_given, by_matrix)), by_matrix, as_given)


def _one_dimension_on(place: Any) -> Any:
    """The placement of a stack of tensors that each have this one."""
    if place.is_replicate():
        return place
    factor = getattr(place, "split_factor", None)  # of FSDP2 over tensor parallelism
    return type(place)(place.dim + 1, **({} if factor is None else {"split_factor": factor}))
