"""TensorFlow's gradient and clipping functions. Lists and arrays are converted to tensors.

`name`, `colocate_gradients_with_ops`, `gate_gradients` and `aggregation_method` only arranged
TensorFlow's graph. They are accepted and have no effect.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell import gradients as native
from stepwell._arguments import choice


class AggregationMethod:
    """TensorFlow's ways to add up gradients. Autograd does the adding, whichever is chosen."""

    ADD_N = 0
    DEFAULT = ADD_N
    EXPERIMENTAL_TREE = 1
    EXPERIMENTAL_ACCUMULATE_N = 2


def check_aggregation_method(method: int | None) -> None:
    choice("aggregation_method", method, [None, 0, 1, 2])


def gradients(
    ys: Tensor | Iterable[Tensor],
    xs: Tensor | Iterable[Tensor],
    grad_ys: Any = None,
    name: str = "gradients",
    colocate_gradients_with_ops: bool = False,
    gate_gradients: bool = False,
    aggregation_method: int | None = None,
    stop_gradients: Tensor | Iterable[Tensor] | None = None,
    unconnected_gradients: Any = "none",
) -> list[Tensor | None]:
    """The gradient of the sum of all `ys` for each of `xs`; None where there is no connection."""
    check_aggregation_method(aggregation_method)
    return native.gradients(
        ys,
        xs,
        grad_ys=grad_ys,
        stop_gradients=stop_gradients,
        unconnected_gradients=unconnected_gradients,
    )


def hessians(
    ys: Tensor | Iterable[Tensor],
    xs: Tensor | Iterable[Tensor],
    name: str = "hessians",
    colocate_gradients_with_ops: bool = False,
    gate_gradients: bool = False,
    aggregation_method: int | None = None,
) -> list[Tensor]:
    """The Hessian of the sum of all `ys` for each x alone."""
    check_aggregation_method(aggregation_method)
    return native.hessians(ys, xs)


def stop_gradient(input: Any, name: str | None = None) -> Tensor:
    """The value of `input`, as a constant."""
    # A copy, or a later update of a variable would change it.
    return torch.as_tensor(input).detach().clone()


def global_norm(t_list: Iterable[Any], name: str | None = None) -> Tensor:
    """The L2 norm of all of `t_list` as one vector. None is skipped."""
    return native.global_norm(_tensors(t_list))


def clip_by_global_norm(
    t_list: Iterable[Any], clip_norm: Any, use_norm: Any = None, name: str | None = None
) -> tuple[list[Tensor | None], Tensor]:
    """`t_list` scaled to a global norm of at most `clip_norm`, and its norm before."""
    return native.clip_by_global_norm(_tensors(t_list), clip_norm, use_norm=use_norm)


def clip_by_norm(t: Any, clip_norm: Any, axes: Any = None, name: str | None = None) -> Tensor:
    """`t` scaled to an L2 norm along `axes` of at most `clip_norm`."""
    axes = axes.tolist() if hasattr(axes, "tolist") else axes
    return native.clip_by_norm(_tensor(t), _bound(clip_norm), axes=axes)


def clip_by_average_norm(t: Any, clip_norm: Any, name: str | None = None) -> Tensor:
    """`t` scaled so that its L2 norm, over its number of elements, is at most `clip_norm`."""
    return native.clip_by_average_norm(_tensor(t), _bound(clip_norm))


def clip_by_value(
    t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None
) -> Tensor:
    """`t` with each element clamped between the two bounds."""
    return native.clip_by_value(_tensor(t), _bound(clip_value_min), _bound(clip_value_max))


def _tensor(value: Any) -> Any:
    return value if value is None or isinstance(value, Tensor | str) else torch.as_tensor(value)


def _bound(value: Any) -> Any:
    return value if isinstance(value, numbers.Number) else _tensor(value)


def _tensors(t_list: Any) -> Any:
    is_list = isinstance(t_list, Sequence) and not isinstance(t_list, str)
    return [_tensor(t) for t in t_list] if is_list else t_list
