"""Rewrites a GraphDef so that the inputs of its MatMul and Conv2D nodes are fake-quantised."""

from __future__ import annotations

import math
from typing import Any

from stepwell.errors import GraphError
from stepwell.formats.protos.graph import AttrValue, GraphDef
from stepwell.formats.protos.tensor import DataType, TensorProto
from stepwell.graph._nodes import Graph, Node, Ref
from stepwell.graph._quantized_layers import DECAY

_FLOAT, _INT, _STRING = (DataType.Value(f"DT_{name}") for name in ("FLOAT", "INT32", "STRING"))
_REWRITTEN = ("MatMul", "Conv2D")
_KEEP_THE_RANGE = (
    "Identity",
    "Reshape",
    "ConcatV2",
    "MaxPool",
    "AvgPool",
    "MaxPool3D",
    "AvgPool3D",
)
_RANGES = {"Relu6": (0.0, 6.0), "Sigmoid": (0.0, 1.0), "Tanh": (-1.0, 1.0)}
_UNSIGNED = ("Relu", "Relu6", "Sigmoid")
_FIELDS = {_FLOAT: "float_val", _INT: "int_val", _STRING: "string_val"}


def quantized_graph(graph_def: Any, bits: int) -> Any:
    """A copy, in which the new variables have TensorFlow's names and join the graph's saver."""
    rewriter = _Rewriter(graph_def, bits)
    for node in rewriter.graph:
        if node.op in _REWRITTEN and not node.name.startswith("gradients"):
            rewriter.round_inputs(node)
    rewriter.save_ranges()
    return rewriter.graph.proto


class _Rewriter:
    def __init__(self, graph_def: Any, bits: int) -> None:
        self.graph = Graph(GraphDef.FromString(graph_def.SerializeToString()))
        self._bits = bits
        self._rounded: dict[Ref, str] = {}
        self._variables: list[str] = []

    def round_inputs(self, node: Node) -> None:
        if any(self.graph[ref].op == "QuantizeAndDequantizeV2" for ref in node.inputs):
            raise GraphError(f"{node!r} is quantised already")
        if node.proto.attr["T"].type != _FLOAT:
            raise GraphError(f"{node!r} works in {node.get('T')}; only float32 can be quantised")
        for position, ref in enumerate(node.inputs):
            if ref not in self._rounded:
                self._rounded[ref] = self._round(ref)
            node.proto.input[position] = self._rounded[ref]

    def save_ranges(self) -> None:
        """Have one SaveV2 write the new variables, and its restore_all read them."""
        savers = [node for node in self.graph if node.op == "SaveV2"]
        if not savers or not self._variables:
            return
        if len(savers) > 1:
            raise GraphError(f"The graph has several savers, so none can take the ranges: {savers}")
        saver, scope = savers[0], savers[0].name.rpartition("/")[0]
        if (restore_all := self.graph.nodes.get(f"{scope}/restore_all")) is None:
            raise GraphError(f"The graph has {saver!r}, but no {scope}/restore_all")
        file, *lists = saver.inputs[:3]
        added = [name.encode() for name in self._variables], [b""] * len(self._variables)
        for ref, values in zip(lists, added, strict=True):
            attributes = self.graph[ref].proto.attr
            tensor = attributes["value"].tensor
            if "_output_shapes" in attributes:
                del attributes["_output_shapes"]
            tensor.string_val.extend(
                [b""] * (tensor.tensor_shape.dim[0].size - len(tensor.string_val))
            )
            tensor.string_val.extend(values)
            tensor.tensor_shape.dim[0].size += len(values)
        saver.proto.input[len(saver.inputs) : len(saver.inputs)] = self._variables
        types = [_FLOAT] * len(self._variables)
        saver.proto.attr["dtypes"].list.type.extend(types)
        restore = self._add(
            f"{scope}/restore_ranges",
            "RestoreV2",
            str(file),
            self._constant(f"{scope}/restore_ranges/tensor_names", added[0], _STRING),
            self._constant(f"{scope}/restore_ranges/shape_and_slices", added[1], _STRING),
            dtypes=AttrValue(list={"type": types}),
        )
        for port, name in enumerate(self._variables):
            assign = self._floats(f"{restore}/Assign_{port}", "Assign", name, f"{restore}:{port}")
            restore_all.proto.input.append(f"^{assign}")

    def _round(self, ref: Ref) -> str:
        scope = str(ref).replace(":", "_")
        source, passed = self.graph[ref], set()
        while source.op in _KEEP_THE_RANGE and source.inputs and source.name not in passed:
            passed.add(source.name)
            source = self.graph[source.inputs[0]]
        # Tied to the tensor, so that they are in its branch or loop.
        anchor = self._floats(f"{scope}/Unrounded", "Identity", str(ref))
        if (known := _RANGES.get(source.op)) is not None:
            names = f"{scope}/InputMin", f"{scope}/InputMax"
            ends = [self._constant(n, v, _FLOAT, anchor) for n, v in zip(names, known, strict=True)]
        elif self._is_in_a_loop(ref):
            # A variable cannot be updated from within one, so each turn has its own range.
            ends = [self._constant(f"{scope}/NoRange", 0.0, _FLOAT, anchor)] * 2
        else:
            ends = self._moving_range(scope, anchor)
        return self._floats(
            f"{scope}/QuantizeAndDequantizeV2",
            "QuantizeAndDequantizeV2",
            anchor,
            *ends,
            signed_input=AttrValue(b=source.op not in _UNSIGNED),
            num_bits=AttrValue(i=self._bits),
            range_given=AttrValue(b=ends[0] != ends[1]),
        )

    def _is_in_a_loop(self, ref: Ref) -> bool:
        waiting, seen = [self.graph[ref]], set()
        while waiting:
            node = waiting.pop()
            if node.op in ("Enter", "RefEnter"):
                return True
            if node.name not in seen and node.op not in ("Exit", "RefExit"):
                seen.add(node.name)
                waiting += [
                    self.graph[each] for each in [r.node for r in node.inputs] + node.controls
                ]
        return False

    def _moving_range(self, scope: str, x: str) -> list[str]:
        flat = self._floats(
            f"{scope}/Flat", "Reshape", x, self._constant(f"{scope}/Flat/shape", [-1], _INT)
        )
        axis = self._constant(f"{scope}/Flat/axis", 0, _INT)
        ends = []
        for end in "Min", "Max":
            name = f"{scope}/{end}"
            now = self._floats(name, end, flat, axis)
            dtype = AttrValue(type=_FLOAT)
            kept = self._add(
                f"{name}/Variable", "VariableV2", dtype=dtype, shape=AttrValue(shape={})
            )
            is_set = self._add(f"{name}/IsInitialized", "IsVariableInitialized", kept, dtype=dtype)
            # The first value is taken as it is.
            first = self._floats(f"{name}/Switch", "Switch", now, is_set)
            one, decay = (
                self._constant(f"{name}/{n}", v) for n, v in [("One", 1), ("Decay", DECAY)]
            )
            rate = self._floats(f"{name}/Rate", "Sub", one, decay)
            gap = self._floats(f"{name}/Gap", "Sub", kept, f"{first}:1")
            step = self._floats(f"{name}/Step", "Mul", gap, rate)
            moved = self._floats(f"{name}/Moved", "Sub", kept, step)
            # A tensor in torch cannot be uninitialised, so there it starts as NaN.
            self._floats(f"{kept}/Assign", "Assign", kept, self._constant(f"{kept}/NaN", math.nan))
            unset = self._floats(f"{name}/IsNan", "IsNan", moved)
            later = self._floats(f"{name}/Later", "Select", unset, f"{first}:1", moved)
            merged = self._floats(f"{name}/Merge", "Merge", first, later, N=AttrValue(i=2))
            ends.append(self._floats(f"{name}/AssignValue", "Assign", kept, merged))
            self._variables.append(kept)
        return ends

    def _constant(self, name: str, value: Any, dtype: int = _FLOAT, after: str = "") -> str:
        is_list = isinstance(value, list)
        tensor = TensorProto(
            dtype=dtype,
            tensor_shape={"dim": [{"size": len(value)}] if is_list else []},
            **{_FIELDS[dtype]: value if is_list else [value]},
        )
        waits = [f"^{after}"] if after else []
        return self._add(
            name, "Const", *waits, dtype=AttrValue(type=dtype), value=AttrValue(tensor=tensor)
        )

    def _floats(self, name: str, op: str, *inputs: str, **attributes: Any) -> str:
        return self._add(name, op, *inputs, T=AttrValue(type=_FLOAT), **attributes)

    def _add(self, name: str, op: str, *inputs: str, **attributes: Any) -> str:
        if name in self.graph.nodes:
            raise GraphError(f"The graph has a node {name!r} already")
        self.graph.proto.node.add(name=name, op=op, input=inputs, attr=attributes)
        return name
