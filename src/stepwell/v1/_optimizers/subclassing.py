"""The methods through which a subclass of TensorFlow's `Optimizer` gives its own update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell._compat.sparse import uncoalesced_indices, uncoalesced_values
from stepwell.v1._optimizers.own_state import OwnState
from stepwell.v1._queues.ops import value_of

_STEPS = """_create_slots _prepare _finish _apply_dense _resource_apply_dense _apply_sparse
    _resource_apply_sparse _apply_sparse_duplicate_indices
    _resource_apply_sparse_duplicate_indices"""


class IndexedSlices(NamedTuple):
    """A sparse gradient: `values` has a row for each of `indices`."""

    values: Tensor
    indices: Tensor
    dense_shape: torch.Size


class UpdateMethods:
    """The updates run without gradients, and change tensors in place. An op they return is run."""

    _own: OwnState | None = None  # where a subclass defines its update

    # What a subclass defines

    def _create_slots(self, var_list: Sequence[Tensor]) -> None:
        """Make the slots that do not exist yet. It is called before each step."""

    def _prepare(self) -> None:
        """Compute what all the updates of a step share."""

    def _apply_dense(self, grad: Tensor, var: Tensor) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _apply_dense()")

    def _resource_apply_dense(self, grad: Tensor, handle: Tensor) -> Any:
        return self._apply_dense(grad, handle)

    def _apply_sparse(self, grad: IndexedSlices, var: Tensor) -> Any:
        """Update the rows of a sparse gradient, in which none is repeated."""
        raise NotImplementedError(
            f"{type(self).__name__} got a sparse gradient, and must define _apply_sparse()"
        )

    def _resource_apply_sparse(self, grad: Tensor, handle: Tensor, indices: Tensor) -> Any:
        return self._apply_sparse(IndexedSlices(grad, indices, handle.shape), handle)

    def _apply_sparse_duplicate_indices(self, grad: IndexedSlices, var: Tensor) -> Any:
        """Define this in the place of `_apply_sparse` to get repeated rows as they are."""
        rows, places = grad.indices.unique(return_inverse=True)
        sums = grad.values.new_zeros(len(rows), *var.shape[1:]).index_add_(0, places, grad.values)
        return self._resource_apply_sparse(sums, var, rows)

    def _resource_apply_sparse_duplicate_indices(
        self, grad: Tensor, handle: Tensor, indices: Tensor
    ) -> Any:
        slices = IndexedSlices(grad, indices, handle.shape)
        return self._apply_sparse_duplicate_indices(slices, handle)

    def _finish(self, update_ops: list[Any], name_scope: str) -> Any:
        """End the step. `update_ops` are what the updates returned, and have been run."""

    # What a subclass calls

    def _zeros_slot(self, var: Tensor, slot_name: str, op_name: str) -> Tensor:
        return self._own_state().slot(var, slot_name, op_name, lambda: torch.zeros_like(var))

    def _get_or_make_slot(self, var: Tensor, val: Any, slot_name: str, op_name: str) -> Tensor:
        return self._own_state().slot(var, slot_name, op_name, lambda: _first_value(val, var))

    def _get_or_make_slot_with_initializer(
        self, var: Tensor, initializer: Any, shape: Any, dtype: Any, slot_name: str, op_name: str
    ) -> Tensor:
        """`initializer` is a value, or a function such as `torch.ones` of a shape and `dtype=`."""

        def first() -> Tensor:
            value = initializer(tuple(shape), dtype=dtype) if callable(initializer) else initializer
            return torch.as_tensor(value).to(var.device, dtype).expand(tuple(shape)).clone()

        return self._own_state().slot(var, slot_name, op_name, first)

    def _create_non_slot_variable(
        self, initial_value: Any, name: str, colocate_with: Tensor
    ) -> Tensor:
        return self._own_state().non_slot(
            name, colocate_with, lambda: _first_value(initial_value, colocate_with)
        )

    def _get_non_slot_variable(self, name: str, graph: object = None) -> Tensor | None:
        return self._own_state().non_slots.get(name)

    def _call_if_callable(self, param: Any) -> Any:
        return param() if callable(param) else param

    # How they are run

    def _overridden(self) -> list[str]:
        return [
            n for n in _STEPS.split() if getattr(type(self), n) is not getattr(UpdateMethods, n)
        ]

    def _own_state(self) -> OwnState:
        if self._own is None:
            raise NotImplementedError(
                f"{type(self).__name__} must define _apply_dense() or apply_gradients()"
            )
        return self._own

    @torch.inference_mode(False)
    @torch.no_grad()
    def _apply_own_update(self, gradients: Mapping[Tensor, Tensor], name: str | None) -> None:
        own = self._own_state()
        self._create_slots(list(gradients))
        own.take_restored_slots(gradients)
        self._prepare()
        own.steps += 1
        own.variables.update(dict.fromkeys(gradients))
        updates = []
        for variable, gradient in gradients.items():
            if gradient.is_sparse:
                values, rows = _rows_of(gradient)
                update = self._resource_apply_sparse_duplicate_indices(values, variable, rows)
            else:
                update = self._resource_apply_dense(gradient, variable)
            updates.append(value_of(update))
        value_of(self._finish(updates, name or own.name))


def _first_value(given: Any, beside: Tensor) -> Tensor:
    """A new tensor. A plain float takes the precision of the variable, or else float32's."""
    given = given() if callable(given) else given
    dtype = torch.promote_types(beside.dtype, torch.float32) if type(given) is float else None
    return torch.as_tensor(given, dtype=dtype, device=beside.device).detach().clone()


def _rows_of(gradient: Tensor) -> tuple[Tensor, Tensor]:
    if gradient.sparse_dim() != 1:
        gradient = gradient.to_dense().to_sparse(1)
    return uncoalesced_values(gradient), uncoalesced_indices(gradient)[0]
