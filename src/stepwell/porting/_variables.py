"""A torch model as TensorFlow would have it: layers of variables, each with a role."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stepwell._compat.modules import RunningNorm, unwrapped
from stepwell.checkpoint._tensorflow.layout import same_shape, transpose_runs
from stepwell.porting._flatten import Flattening, Stated, find_flattening
from stepwell.porting._flow import CONVOLUTIONS, Runs
from stepwell.porting._layouts import (
    EMBEDDINGS,
    Layout,
    entries,
    layouts_of,
    owners,
)

Model: TypeAlias = nn.Module | Mapping[str, nn.Module | Tensor]

_WEIGHTED = {"weight": "kernel", "bias": "bias"}
_NORM = dict(weight="gamma", bias="beta", running_mean="moving_mean", running_var="moving_variance")
_KINDS: list[tuple[Any, str, dict[str, str]]] = [
    (nn.Linear, "dense", _WEIGHTED),
    (CONVOLUTIONS, "convolution", _WEIGHTED),
    ((RunningNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm), "norm", _NORM),
    (EMBEDDINGS, "embedding", {"weight": "embeddings"}),
    (nn.PReLU, "prelu", {"weight": "alpha"}),
]
_RECURRENT = re.compile(r"(weight|bias)_(ih|hh|hr)(?:_l(\d+))?(_reverse)?")


@dataclasses.dataclass(eq=False)
class Variable:
    """One of TensorFlow's variables, and the tensors in the model that stand for it."""

    scope: str  # its layer's, with "/" between the parts
    role: str  # the last part of its name in tf.layers
    kind: str  # of layer; "" for a tensor that is copied as it is
    tensors: dict[str, Tensor]  # by their names in the model
    layout: Layout
    layer: nn.Module | None = None
    doubt: str | None = None
    free_axis: int | None = None  # a vocabulary's, whose length may differ in the checkpoint

    @property
    def key(self) -> str:
        return next(iter(self.tensors))

    @property
    def name(self) -> str:
        depthwise = self.role == "kernel" and self.layout.depthwise
        return f"{self.scope}/{'depthwise_' * bool(depthwise)}{self.role}".lstrip("/")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape or tuple(self.tensors[self.key].shape)

    def fits(self, shape: Sequence[int]) -> bool:
        if (axis := self.free_axis) is not None and axis < len(shape) == len(self.shape):
            shape = [*shape[:axis], self.shape[axis], *shape[axis + 1 :]]
        if not self.kind:
            return tuple(shape) == self.shape
        return self.layout.fits(shape) if self.layout.shape else same_shape(shape, self.shape)

    def split(self, value: Tensor, *, slot: bool = False) -> list[Tensor]:
        """TensorFlow's value in torch's layout, as one tensor for each of `tensors`."""
        return [self.layout.from_tensorflow(value).reshape(self.tensors[self.key].shape)]

    def join(self, values: Sequence[Tensor], *, slot: bool = False) -> Tensor:
        return self.layout.to_tensorflow(values[0])


@dataclasses.dataclass(eq=False)
class _Gates(Variable):
    """An LSTM's kernel or bias. torch and Keras order the gates i, f, c, o; TF1 i, c, f, o."""

    fused: bool = True
    forget_bias: float = 0.0  # which TF1 adds in each call, and torch keeps in the bias

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = [tensor.shape for tensor in self.tensors.values()]
        inputs = () if self.role == "bias" else (sum(shape[1] for shape in shapes),)
        return (*inputs, shapes[0][0])

    def split(self, value: Tensor, *, slot: bool = False) -> list[Tensor]:
        value = self._swapped(value.reshape(self.shape))
        if self.role != "bias":
            first, *rest = value.T.split([tensor.shape[1] for tensor in self.tensors.values()], 1)
            return [transpose_runs(first, 1, [run[::-1] for run in self._runs]), *rest]
        if slot:  # both of torch's biases get the same gradient
            return [value, value]
        return [value + self._offset(value), torch.zeros_like(value)]

    def join(self, values: Sequence[Tensor], *, slot: bool = False) -> Tensor:
        if self.role != "bias":
            first = transpose_runs(values[0], 1, self._runs)
            return self._swapped(torch.cat([first, *values[1:]], 1).T)
        return self._swapped(values[0] if slot else values[0] + values[1] - self._offset(values[0]))

    @property
    def _runs(self) -> Runs:
        """The flattened maps in the layer's input."""
        return self.layout.runs[1] if self.layout.runs else ()

    def _swapped(self, value: Tensor) -> Tensor:
        first, second, third, last = value.chunk(4, -1)
        return torch.cat([first, third, second, last], -1) if self.fused else value

    def _offset(self, bias: Tensor) -> Tensor:
        gates = bias.new_tensor([0, self.forget_bias if self.fused else 0, 0, 0])
        return gates.repeat_interleave(len(bias) // 4)


class Variables:
    """All of a model's, in the order of their layers."""

    def __init__(
        self,
        model: Model,
        *,
        example: object = None,
        flatten: Stated | None = None,
        forget_bias: float = 1.0,
        keras: bool = False,
        convert: bool = True,
    ) -> None:
        self.all: list[Variable] = []
        self.by_key: dict[str, Variable] = {}  # tied tensors' other names too
        self.batch_counters: dict[nn.Module | None, Tensor] = {}  # which TensorFlow does not have
        self.scopes: list[str] = []  # the names in a dict of modules
        self._forget_bias, self._keras, self._convert = forget_bias, keras, convert
        parts = {"": model} if isinstance(model, nn.Module) else model
        if not isinstance(parts, Mapping):
            raise TypeError(f"model must be a module, or a dict of modules and tensors: {model!r}")
        if example is not None and len(parts) > 1:
            raise ValueError("example needs a single module. For several, use flatten.")
        if not isinstance(flatten, Mapping | None):
            raise TypeError(f"flatten must map names of layers to shapes, got {flatten!r}")
        stated = dict(flatten or {})
        for name, part in parts.items():
            if not isinstance(name, str) or not isinstance(part, nn.Module | Tensor):
                raise TypeError(f"model must map names to modules and tensors: {name!r}: {part!r}")
            if isinstance(part, Tensor):
                self._add(Variable("", name, "", {name: part}, Layout()))
                continue
            self.scopes.append(scope := name.rstrip("./"))
            prefix = f"{scope}." if scope else ""
            own = {k.removeprefix(prefix): stated.pop(k) for k in [*stated] if k.startswith(prefix)}
            with unwrapped(part) as bare:
                found = find_flattening(bare, example, own) if convert else Flattening()
                self._add_module(prefix, bare, found)
        if stated:
            raise ValueError(f"flatten names no layer with {next(iter(stated))!r}")

    def named(self, name: str) -> Variable | None:
        """The variable with this name in the model, or with this name in TensorFlow."""
        return self.by_key.get(name) or next((v for v in self.all if v.name == name), None)

    def _add(self, variable: Variable) -> None:
        self.all.append(variable)
        self.by_key.update(dict.fromkeys(variable.tensors, variable))

    def _add_module(self, prefix: str, bare: nn.Module, flattening: Flattening) -> None:
        found = [entry for entry in entries(bare) if isinstance(entry[1], Tensor)]
        layouts, deciding = layouts_of(bare, flattening), owners(found)
        for key, value, layer in found:
            if is_lazy(value):
                raise ValueError(f"{prefix}{key} has no shape yet. Call the model once first.")
            if deciding[id(value)] != key or prefix + key in self.by_key:
                continue
            path, _, leaf = (prefix + key).rpartition(".")
            scope, tensors = path.replace(".", "/"), {prefix + key: value}
            kind, roles = next(((k, r) for t, k, r in _KINDS if isinstance(layer, t)), ("", {}))
            if not self._convert:
                self._add(Variable("", prefix + key, "", tensors, Layout()))
            elif kind == "norm" and leaf == "num_batches_tracked":
                self.batch_counters[layer] = value
            elif isinstance(layer, nn.LSTM | nn.LSTMCell) and _RECURRENT.fullmatch(leaf):
                self._add(self._lstm(path, leaf, layer, flattening))
            elif leaf in roles and layer is not None:
                doubt = flattening.doubts.get(layer)
                self._add(Variable(scope, roles[leaf], kind, tensors, layouts[key], layer, doubt))
            else:
                self._add(Variable(scope, leaf, "", tensors, Layout(), layer))
        for key, value, _ in found:
            if (owner := prefix + deciding[id(value)]) in self.by_key:
                self.by_key.setdefault(prefix + key, self.by_key[owner])

    def _lstm(self, path: str, leaf: str, layer: nn.Module, flattening: Flattening) -> Variable:
        parts = _RECURRENT.fullmatch(leaf)
        assert parts is not None
        what, source, depth, backwards = parts.groups()
        scope, kind = [path.replace(".", "/")], "lstm"
        if getattr(layer, "bidirectional", False):
            scope.append(direction := "bw" if backwards else "fw")
            kind += f" {direction}"
        if getattr(layer, "num_layers", 1) > 1:
            scope.append(f"cell_{depth}")
        leaves = [leaf]
        if what == "bias" or not (self._keras or source == "hr"):
            leaves.append(leaf.replace("_ih", "_hh"))
        tensors = {f"{path}.{each}".lstrip("."): getattr(layer, each) for each in leaves}
        name = "/".join(filter(None, scope))
        if source == "hr":
            layout = Layout(tuple(getattr(layer, leaf).shape), (1, 0))
            return Variable(f"{name}/projection", "kernel", "dense", tensors, layout, layer)
        role = "bias" if what == "bias" else "recurrent_kernel" if source == "hh" else "kernel"
        options: dict[str, Any] = dict(fused=not self._keras, forget_bias=self._forget_bias)
        layout, doubt = Layout(), None
        if role == "kernel" and depth in (None, "0"):
            layout = Layout(runs=((), flattening.inputs.get(layer, ())))
            doubt = flattening.doubts.get(layer)
        return _Gates(name, role, kind, tensors, layout, layer, doubt, **options)
