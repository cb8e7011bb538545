"""Copies whose gradient a model replaced: follows the saved function, or refuses to go back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.errors import GraphError
from stepwell.graph._functions import DIFFERENTIATED, GRADIENT_GRAPH, GRADIENT_TYPE
from stepwell.graph._nodes import Graph, Node
from stepwell.graph._ops.table import table
from stepwell.graph._patterns import match

COPIES = ("Identity", "IdentityN")
_EXACT = "FoldFusedBatchNormGrad"  # tf.contrib.quantize's, which the op itself follows
_SWISH = "x * (Sigmoid(x) | Sigmoid(beta * x))"  # which has one only to save memory

_Backward = Callable[[Sequence[Any]], Sequence[Any]]


def has_own_gradient(graph: Graph, node: Node) -> bool:
    """Whether TensorFlow's gradient for the node is not the one that autograd gives."""
    if node.get(GRADIENT_TYPE, node.op) in (node.op, _EXACT):
        return False
    return not (node.op in COPIES and node.inputs and match(graph, _SWISH, node.inputs[0]))


def copying(node: Node, plan: Callable[[bytes], _Backward]) -> Callable[..., Any]:
    """The function for a copy with its own gradient. `plan` makes a saved graph callable."""
    if (kind := str(node.get(GRADIENT_TYPE))) in table() and table()[kind].is_users:
        count = len(node.get("T")) if node.has(GRADIENT_GRAPH) else None
        return lambda *inputs: table()[kind].function(*inputs[:count])
    if not node.has(GRADIENT_GRAPH):
        return _with_backward(len(node.inputs), range(len(node.inputs)), _refusal(node, kind))
    graph, places = node.proto.attr[GRADIENT_GRAPH].s, node.get(DIFFERENTIATED)
    return _with_backward(len(node.get("T")), places, lambda given: plan(graph)(given))


def _refusal(node: Node, kind: str) -> _Backward:
    def refuse(given: Sequence[Any]) -> Sequence[Any]:
        raise GraphError(
            f"{node!r} has the custom gradient {kind!r}, which the file does not hold. Save the "
            f"model with TensorFlow 2.6 or later, or let register_op({kind!r}) name a function "
            "that returns its inputs, with the right gradient."
        )

    return refuse


def _with_backward(count: int, places: Sequence[int], backward: _Backward) -> Callable[..., Any]:
    """The first `count` inputs are copied, and `backward` gives gradients to those at `places`."""

    def run(*inputs: Any) -> Any:
        if not (torch.is_grad_enabled() and any(map(_has_gradient, inputs[:count]))):
            return inputs[:count]
        given = (
            each.detach() if _has_gradient(each) and place not in places else each
            for place, each in enumerate(inputs)
        )
        return _Replaced.apply(count, places, backward, *given)  # type: ignore[no-untyped-call]

    return run


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Replaced(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, count: int, places: Sequence[int], backward: _Backward, *inputs: Any
    ) -> tuple[Any, ...]:
        context.places, context.run, context.total = places, backward, len(inputs)
        context.save_for_backward(*inputs[count:])
        return tuple(each.clone() if isinstance(each, Tensor) else each for each in inputs[:count])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Any, ...]:
        results = context.run([*gradients, *context.saved_tensors])
        found = dict(zip(context.places, results, strict=True))
        return None, None, None, *(found.get(place) for place in range(context.total))
