"""Reaches into the state that FSDP2 keeps for each unit between a forward and a backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def stays_gathered_by_default(root: Any) -> bool:
    """Whether the user left `reshard_after_forward` to FSDP2, which keeps the root gathered."""
    return bool(root._get_fsdp_state()._auto_reshard_after_forward)


class UnitStates:
    """The states and parameter groups of some units. Units may share a state."""

    def __init__(self, units: Iterable[Any]) -> None:
        self._states = list(dict.fromkeys(unit._get_fsdp_state() for unit in units))
        self._groups = [group for state in self._states for group in _groups(state)]

    def gathered_parameters(self) -> dict[Tensor, Tensor]:
        """For each shard that has been gathered, the whole parameter that autograd sees."""
        return {each.sharded_param: each._unsharded_param for each in _gathered(self._groups)}

    def held_gradients(self) -> dict[Tensor, list[Tensor]]:
        """For each shard, the whole gradients that backward passes have left unreduced."""
        return {
            each.sharded_param: [
                gradient
                for gradient in (each.unsharded_accumulated_grad, each._unsharded_param.grad)
                if gradient is not None
            ]
            for each in _gathered(self._groups)
        }

    def reduce_held_gradients(self) -> None:
        """Do what the end of a backward pass does, for each model that holds whole gradients."""
        for state in self._states:
            if state._is_root and any(map(_holds_gradients, state._state_ctx.all_states)):
                state._root_post_backward_final_callback()

    def drop_held_gradients(self) -> None:
        """Forget the passes so far, and the whole gradients that they have left."""
        for state in self._states:
            if state._is_root and hasattr(state, "_reset_iter_state"):  # not in older torch
                state._reset_iter_state()
        for group in self._groups:
            for each in group.fsdp_params:
                each.unsharded_accumulated_grad = None
        for each in _gathered(self._groups):
            each._unsharded_param.grad = None

    def free(self) -> None:
        """Free the gathered weights, and the record of forward passes."""
        for group in self._groups:
            group.reshard()
            # Backward prefetches by this record, so it must be the same on all ranks.
            group._post_forward_indices.clear()
            getattr(group.comm_ctx, "post_forward_order", []).clear()

    @contextlib.contextmanager
    def never_freed(self) -> Iterator[None]:
        """In this block, a forward pass leaves gathered weights gathered."""
        for group in self._groups:
            group.reshard = lambda: None
        try:
            yield
        finally:
            for group in self._groups:
                del group.reshard


def _holds_gradients(state: Any) -> bool:
    return any(
        each.unsharded_accumulated_grad is not None or each._unsharded_param.grad is not None
        for each in _gathered(_groups(state))
    )


def _gathered(groups: Iterable[Any]) -> list[Any]:
    params = (each for group in groups for each in group.fsdp_params)
    return [each for each in params if hasattr(each, "_unsharded_param")]


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # in older torch
