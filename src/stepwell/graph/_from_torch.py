"""A torch model as a MetaGraphDef: nodes for TensorBoard to draw, and the program itself."""

from __future__ import annotations

import contextlib
import io
import operator
import re
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram
from torch.nn import Module
from torch.nn.parameter import is_lazy

from stepwell._compat import pytree
from stepwell._compat.modules import unwrapped
from stepwell.errors import GraphError
from stepwell.formats.checkpoints.dtypes import BY_NAME
from stepwell.formats.protos.graph import MetaGraphDef, VariableDef
from stepwell.graph._nodes import Ref

PROGRAM = "stepwell_exported_program"  # the collection, which holds what torch.export.save wrote
_PRODUCER = 134  # TensorFlow 1.15's version of GraphDef
_STATE = ("PARAMETER", "BUFFER")


def program_of(module: Module, example_inputs: Any) -> ExportedProgram:
    """The inputs' first axis is left open, where the model allows it."""
    if example_inputs is None:
        raise TypeError(
            f"graph must be a GraphDef proto, or else {type(module).__name__} needs inputs to be "
            "traced with, as in example_inputs=(images,)"
        )
    if any(map(is_lazy, module.parameters())):
        raise ValueError("The model has lazy layers. Run one forward pass first.")
    # Copies, since the program keeps its examples, and a slice would bring its whole data set.
    given = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), example_inputs)
    args = () if isinstance(given, dict) else given if isinstance(given, tuple) else (given,)
    kwargs = given if isinstance(given, dict) else None
    batches: Any = torch.export.ShapesCollection()
    for each in pytree.tree_leaves(given):
        if isinstance(each, Tensor) and each.ndim and len(each) > 1:
            batches[each] = {0: Dim.AUTO}
    with unwrapped(module) as bare:
        with contextlib.suppress(Exception):  # if it is not about the sizes, it comes again
            return torch.export.export(bare, args, kwargs, dynamic_shapes=batches)
        try:
            return torch.export.export(bare, args, kwargs)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise GraphError(
                f"torch.export cannot trace {type(bare).__name__}: {reason}"
            ) from error


def meta_graph_of(program: ExportedProgram, *, with_program: bool) -> Any:
    drawing = _Diagram(program)
    for node in program.graph.nodes:
        drawing.add(node)
    if with_program:
        torch.export.save(program, file := io.BytesIO())
        drawing.meta.collection_def[PROGRAM].bytes_list.value.append(file.getvalue())
    return drawing.meta


def holds_program(meta: Any) -> bool:
    return PROGRAM in meta.collection_def


def is_torch_diagram(meta: Any) -> bool:
    """Whether the nodes stand for torch's operations, which TensorFlow's names never look like."""
    return holds_program(meta) or any("::" in node.op for node in meta.graph_def.node)


def load_program(meta: Any) -> ExportedProgram:
    """Load a graph's torch program. This unpickles, and so runs any code that the file holds."""
    try:
        (data,) = meta.collection_def[PROGRAM].bytes_list.value
        return torch.export.load(io.BytesIO(data))
    except Exception as error:
        raise GraphError(f"torch {torch.__version__} cannot load the program: {error}") from error


class _Diagram:
    def __init__(self, program: ExportedProgram) -> None:
        self.meta = MetaGraphDef()
        self.meta.graph_def.versions.producer = _PRODUCER
        self._signature = self.meta.signature_def["serving_default"]
        self._inputs = {each.arg.name: each for each in program.graph_signature.input_specs}
        self._outputs = program.graph_signature.user_outputs
        self._refs: dict[fx.Node, Ref] = {}
        self._names: set[str] = set()

    def add(self, node: fx.Node) -> None:
        value = node.meta.get("val")
        if node.op == "placeholder":
            self._add_input(node, value)
        elif node.op == "output":
            for each in pytree.tree_leaves(node.args):
                if each in self._refs and each.name in self._outputs:
                    made = self._node("output", "Identity", each.meta.get("val"), [each])
                    _describe(self._signature.outputs[made.name], made)
        elif node.target is operator.getitem and (source := node.all_input_nodes[0]) in self._refs:
            self._refs[node] = Ref(self._refs[source].node, int(str(node.args[1])))
        elif node.op == "call_function" and value is not None:  # the others only assert
            self._add_call(node, value)

    def _add_input(self, node: fx.Node, value: Any) -> None:
        spec = self._inputs[node.name]
        kind = spec.kind.name
        op = "VariableV2" if kind in _STATE else "Placeholder" if kind == "USER_INPUT" else "Const"
        made = self._node((spec.target or node.name).replace(".", "/"), op, value, [])
        made.attr["dtype"].type = made.attr.pop("T").type
        made.attr["shape"].shape.CopyFrom(made.attr["_output_shapes"].list.shape[0])
        self._refs[node] = Ref(made.name)
        if op == "Placeholder":
            _describe(self._signature.inputs[made.name], made)
        elif op == "VariableV2":
            trainable = kind == "PARAMETER" and value.requires_grad
            variable = VariableDef(variable_name=f"{made.name}:0", trainable=trainable)
            for key in ["variables", "trainable_variables"][: 1 + trainable]:
                self.meta.collection_def[key].bytes_list.value.append(variable.SerializeToString())

    def _add_call(self, node: fx.Node, value: Any) -> None:
        schema = getattr(node.target, "_schema", None)
        op = schema.name if schema else getattr(node.target, "__name__", str(node.target))
        callers = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        scope = callers[-1] if callers else ""
        name = "/".join(filter(None, [*scope.split("."), op.rpartition(":")[2]]))
        sources = [each for each in pytree.tree_leaves((node.args, node.kwargs)) if _is_node(each)]
        made = self._node(name, op, value, sources)
        self._refs[node] = Ref(made.name)
        names = [each.name for each in schema.arguments] if schema else []
        for key, setting in (dict(zip(names, node.args, strict=False)) | node.kwargs).items():
            if setting is not None and not any(map(_is_node, pytree.tree_leaves(setting))):
                made.attr[key].s = str(setting).encode()

    def _node(self, name: str, op: str, value: Any, sources: list[fx.Node]) -> Any:
        base = name = re.sub(r"[^\w./-]", "_", name).lstrip("_") or "node"
        count = 0
        while name in self._names:
            name = f"{base}_{(count := count + 1)}"
        self._names.add(name)
        inputs = [str(self._refs[each]) for each in sources if each in self._refs]
        made = self.meta.graph_def.node.add(name=name, op=op, input=inputs)
        values = list(value) if isinstance(value, list | tuple) and value else [value]
        dtype = BY_NAME.get(str(getattr(values[0], "dtype", "int64")).removeprefix("torch."))
        made.attr["T"].type = dtype.number if dtype else 0
        for each in values:
            shape = made.attr["_output_shapes"].list.shape.add()
            for size in getattr(each, "shape", ()):
                known = not isinstance(size, torch.SymInt) or size.node.expr.is_number
                shape.dim.add(size=int(size) if known else -1)
        return made


def _is_node(value: object) -> bool:
    return isinstance(value, fx.Node)


def _describe(info: Any, node: Any) -> None:
    info.name = f"{node.name}:0"
    info.dtype = node.attr["T" if "T" in node.attr else "dtype"].type
    info.tensor_shape.CopyFrom(node.attr["_output_shapes"].list.shape[0])
