"""First and second derivatives, as values: no `.grad` is written, and the graph stays usable."""

from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from stepwell._arguments import choice
from stepwell.gradients._stops import stopped

Tensors: TypeAlias = Tensor | Iterable[Tensor]
Weight: TypeAlias = Tensor | float | None


def gradients(
    ys: Tensors,
    xs: Tensors,
    *,
    grad_ys: Weight | Sequence[Weight] = None,
    stop_gradients: Tensors | None = None,
    unconnected_gradients: Literal["none", "zero"] = "none",
) -> list[Tensor | None]:
    """Differentiate the sum of all `ys`, without writing any `.grad` or freeing the graph.

    The results can be differentiated again, unless they are made under `torch.no_grad()`.

    Args:
        ys: A tensor, or several.
        xs: The tensor or tensors to differentiate by. They may be intermediate results.
        grad_ys: A weight for each y. None means ones.
        stop_gradients: Tensors to hold constant in this call, although the graph is already built.
        unconnected_gradients: What an x gets if no y depends on it: "none" or "zero".

    Returns:
        A list with the gradient for each x.

    Raises:
        ValueError: If an x does not require a gradient.

    Example:
        >>> x = torch.tensor(3.0, requires_grad=True)
        >>> [gradient] = sw.gradients.gradients(x**2, x)
        >>> gradient.item()
        6.0
    """
    choice("unconnected_gradients", unconnected_gradients, ["none", "zero"])
    outputs, inputs = _tensors("ys", ys), _tensors("xs", xs)
    stops = [] if stop_gradients is None else _tensors("stop_gradients", stop_gradients)
    weights = _weights(outputs, grad_ys)
    for index, x in enumerate(inputs):
        if not x.requires_grad and (x.is_floating_point() or x.is_complex()):
            raise ValueError(
                f"xs[{index}] does not require a gradient, so torch has not recorded its use. "
                "Call requires_grad_() on it before computing ys."
            )

    roots = [y for y in outputs if y.requires_grad]
    wanted = [x for x in inputs if x.requires_grad]
    found: dict[Tensor, Tensor | None] = {}
    if roots and wanted:
        with stopped(roots, stops):
            results = torch.autograd.grad(
                roots,
                wanted,
                [weight for y, weight in zip(outputs, weights, strict=True) if y.requires_grad],
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        found.update(zip(wanted, results, strict=True))
    if unconnected_gradients == "zero":
        found.update({x: torch.zeros_like(x) for x in inputs if found.get(x) is None})
    return [found.get(x) for x in inputs]


def hessians(ys: Tensors, xs: Tensors) -> list[Tensor]:
    """The second derivatives of the sum of all `ys`, for each x alone.

    It takes one backward pass for each element of x.

    Args:
        ys: A tensor, or several.
        xs: The tensor or tensors to differentiate by.

    Returns:
        A list with a tensor of shape `x.shape + x.shape` for each x.

    Example:
        >>> x = torch.ones(2, requires_grad=True)
        >>> sw.gradients.hessians((x**2).sum(), x)[0].tolist()
        [[2.0, 0.0], [0.0, 2.0]]
    """
    inputs = _tensors("xs", xs)
    with torch.enable_grad():
        slopes = [_dense(slope, x) for slope, x in zip(gradients(ys, inputs), inputs, strict=True)]
        elements = [slope.reshape(-1).unbind() for slope in slopes]
    results = []
    for x, of_x in zip(inputs, elements, strict=True):
        rows = [_dense(gradients(element, x)[0], x) for element in of_x]
        results.append((torch.stack(rows) if rows else x.new_zeros(0)).reshape(x.shape + x.shape))
    return results


def _dense(gradient: Tensor | None, x: Tensor) -> Tensor:
    return x.new_zeros(x.shape) if gradient is None else gradient.to_dense(masked_grad=False)


def _tensors(name: str, given: Tensors) -> list[Tensor]:
    tensors = [given] if isinstance(given, Tensor) or not isinstance(given, Iterable) else [*given]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor or a list of tensors, got {tensor!r}")
    return tensors


def _weights(ys: list[Tensor], grad_ys: Weight | Sequence[Weight]) -> list[Tensor]:
    if grad_ys is None:
        grad_ys = [None] * len(ys)
    given = grad_ys if isinstance(grad_ys, Sequence) else [grad_ys]
    if len(given) != len(ys):
        raise ValueError(f"grad_ys must have one entry for each of {len(ys)} ys, got {len(given)}")
    weights = []
    for index, (y, entry) in enumerate(zip(ys, given, strict=True)):
        weight = torch.as_tensor(1 if entry is None else entry, dtype=y.dtype, device=y.device)
        try:
            weights.append(weight if weight.shape == y.shape else weight.expand(y.shape))
        except RuntimeError:
            raise ValueError(
                f"grad_ys[{index}] must broadcast to its y's shape {tuple(y.shape)}, "
                f"got {tuple(weight.shape)}"
            ) from None
    return weights
