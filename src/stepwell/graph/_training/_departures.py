"""Finds where TensorFlow's gradients were not those that autograd gives for the same loss.

`tf.gradients(stop_gradients=...)` and `back_prop=False` leave no mark on the model's own nodes.
They show only in what is missing: an op between a weight and the loss that has no gradient.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from stepwell.graph._custom_gradients import has_own_gradient
from stepwell.graph._functions import is_inlined
from stepwell.graph._nodes import Graph, Node, Ref
from stepwell.graph._patterns import is_real
from stepwell.graph._training._backward import Backward
from stepwell.graph._training._findings import Training, some


def _each(names: str, inputs: slice) -> dict[str, slice]:
    return dict.fromkeys(names.split(), inputs)


_FIRST, _ALL = slice(1), slice(None)
# The inputs that an op passes a gradient to. One that is left out only hides what is behind it.
_BINARY = _each(
    "BatchMatMul BatchMatMulV2 Conv2D Conv3D DepthwiseConv2dNative Div MatMul Maximum Minimum Mul "
    "RealDiv SquaredDifference",
    _ALL,
)
_ALWAYS_MAKE_NODES = {
    **_BINARY,
    **_each(
        "Abs AvgPool BatchToSpaceND Cos Elu Erf Exp ExpandDims Gather GatherNd GatherV2 L2Loss LRN "
        "LeakyRelu Log Log1p LogSoftmax Max MaxPool Mean Min MirrorPad Neg Pad Pow Relu Relu6 "
        "Reshape ResizeBilinear ResizeNearestNeighbor ResourceGather ReverseSequence ReverseV2 "
        "Rsqrt Selu Sigmoid Sin Slice Softmax SoftmaxCrossEntropyWithLogits Softplus "
        "SpaceToBatchND SparseSoftmaxCrossEntropyWithLogits Sqrt Square Squeeze StridedSlice Sum "
        "Tanh Tile Transpose",
        _FIRST,
    ),
    **_each("Conv2DBackpropInput Select SelectV2", slice(1, None)),
    **_each("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", slice(3)),
}
_SUMS = _each("Add AddV2 Sub", _ALL)
_LAST_PARTS = {"Reshape", "Neg", *_BINARY}  # of an operand's gradient
_PASSES = {
    **_ALWAYS_MAKE_NODES,
    **_SUMS,
    **_each("AddN BiasAdd Merge Pack", _ALL),
    **_each("Cast CheckNumerics Enter Exit Identity NextIteration ReadVariableOp", _FIRST),
    **_each("RefSwitch SplitV Switch Unpack", _FIRST),
    **_each("Concat Split", slice(1, None)),
    "ConcatV2": slice(-1),
    **_each("TensorArrayGatherV3 TensorArrayReadV3 TensorArrayScatterV3", slice(2, None)),
    "TensorArrayWriteV3": slice(2, None),
}
_ONE_RESULT = ("FusedBatchNorm", "SoftmaxCross", "SparseSoftmaxCross", "Merge")  # and by-products


def check_custom(training: Training, graph: Graph) -> None:
    needed = graph.ancestors((Ref.parse(loss).node for loss in training.losses), controls=False)
    if custom := [node for node in needed.values() if has_own_gradient(graph, node)]:
        training.refuse(
            f"{some(custom)} had a custom gradient ({custom[0].get('_gradient_op_type')}), "
            "and would get the ordinary one"
        )


def check_stops(training: Training, graph: Graph, backward: Backward, scope: str) -> None:
    used = graph.ancestors((update.gradient.node for update in training.updates), controls=False)
    gradients = backward.by_forward_op(scope)
    between = _between(graph, training.variables, backward.origin(scope).losses)
    nodes = [(graph[name], gradients.get(name, [])) for name in between if not is_inlined(name)]
    places = [
        f"at {node!r}"
        for node, own in nodes
        if node.op in _ALWAYS_MAKE_NODES and not any(each.name in used for each in own)
    ]
    # Where both operands should get a gradient, no part of either may have been dropped.
    places += [
        f"at an input of {node!r}"
        for node, own in nodes
        if node.op in _BINARY | _SUMS
        and all(ref.node in between for ref in node.inputs)
        and any(each.op in _LAST_PARTS and each.name not in used for each in own)
    ]
    if places:
        training.refuse(
            f"its gradients were stopped {places[0]}, as by tf.gradients(stop_gradients=) or a "
            "loop's back_prop=False, and would now go on"
        )


def _between(graph: Graph, variables: Iterable[str], losses: list[Ref]) -> dict[str, None]:
    """The nodes that autograd goes through from the losses to the variables, the last first."""
    order = list(dict.fromkeys(loss.node for loss in losses))
    seen, readers = set(order), defaultdict(list)
    for name in order:
        for ref in _differentiated(graph, graph[name]):
            readers[ref.node].append(name)
            if ref.node not in seen:
                seen.add(ref.node)
                order.append(ref.node)
    reached, waiting = set(), list(variables)
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting += readers[name]
    return dict.fromkeys(name for name in order if name in reached)


def _differentiated(graph: Graph, node: Node) -> list[Ref]:
    if node.op == "Cast" and not is_real(node.get("DstT")):
        return []
    return [
        ref
        for ref in node.inputs[_PASSES.get(node.op, slice(0))]
        if not (ref.port and graph[ref].op.startswith(_ONE_RESULT))
    ]
