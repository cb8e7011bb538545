"""Finds the layers whose features are a flattened map: NCHW here, but NHWC in TensorFlow."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stepwell._arguments import integer
from stepwell._compat.modules import detach_tables, own_buffers, own_children, own_parameters
from stepwell._rng import state as rng
from stepwell.checkpoint._names import suggestion
from stepwell.porting._flow import CONVOLUTIONS, LSTMS, Call, Flow, Runs, Value

Stated: TypeAlias = Mapping[str, Sequence[int] | None]

# These are not looked into, and the dense layers in them never see a map.
_SEQUENCE_LAYERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


@dataclasses.dataclass
class Flattening:
    inputs: dict[nn.Module, Runs] = dataclasses.field(default_factory=dict)
    outputs: dict[nn.Module, Runs] = dataclasses.field(default_factory=dict)
    whole_maps: set[nn.Module] = dataclasses.field(default_factory=set)  # norms over [C, H, W]
    doubts: dict[nn.Module, str] = dataclasses.field(default_factory=dict)


def find_flattening(
    bare: nn.Module, example: object = None, stated: Stated | None = None
) -> Flattening:
    """Follow `forward` on `example`, or else on symbols. `stated` has the last word."""
    layers = dict(bare.named_modules())
    convolutions = [layer for layer in layers.values() if isinstance(layer, CONVOLUTIONS)]
    found = Flattening()
    takers = (nn.Linear, nn.LayerNorm, *LSTMS)
    if convolutions and any(isinstance(each, takers) for each in layers.values()):
        flow = _follow(bare, example)
        following = None  # the next convolution that the model defines
        for name, layer in reversed(layers.items()):
            following = layer if isinstance(layer, CONVOLUTIONS) else following
            if isinstance(layer, (nn.Linear, *LSTMS)):
                # What was not followed is in doubt, if its size is that of a map.
                sizes = [(_input_size(layer), each.out_channels) for each in convolutions]
                sizes *= name not in flow.seen
                followed = flow.complete and name in flow.seen
                if isinstance(layer, nn.Linear) and following is not None and not followed:
                    sizes.append((layer.out_features, following.in_channels))
                if any(1 < channels < size and size % channels == 0 for size, channels in sizes):
                    flow.doubtful.add(name)
            if not isinstance(layers.get(name.rpartition(".")[0]), _SEQUENCE_LAYERS):
                _conclude(name, layer, flow, found)
    if stated is not None and not isinstance(stated, Mapping):
        raise TypeError(f"flatten must map names of layers to shapes, got {stated!r}")
    for name, shape in (stated or {}).items():
        if name not in layers:
            raise ValueError(f"flatten names no layer with {name!r}{suggestion(name, layers)}")
        _state(name, layers[name], shape, found)
    return found


def _input_size(layer: nn.Module) -> int:
    if isinstance(layer, LSTMS):
        return layer.input_size
    return layer.in_features if isinstance(layer, nn.Linear) else 0


def _conclude(name: str, layer: nn.Module, flow: Flow, found: Flattening) -> None:
    inputs, outputs = flow.inputs.get(name, set()), flow.outputs.get(name, set())
    if name in flow.doubtful or len(inputs) > 1 or len(outputs) > 1:
        found.doubts[layer] = (
            f"It is not clear whether the features of {name!r} are a flattened [C, H, W] map, "
            "which TensorFlow orders as [H, W, C]."
        )
        return
    for seen, into in ((inputs, found.inputs), (outputs, found.outputs)):
        if any(seen):
            (into[layer],) = seen
    if name in flow.whole_maps:
        found.whole_maps.add(layer)


def _state(name: str, layer: nn.Module, shape: object, found: Flattening) -> None:
    for each in (found.inputs, found.outputs, found.doubts):
        each.pop(layer, None)
    found.whole_maps.discard(layer)
    if shape is None:
        return
    if not isinstance(shape, Sequence) or len(shape) < 2:
        raise TypeError(f"flatten[{name!r}] must be a shape such as (C, H, W), or None: {shape!r}")
    channels, *rest = sizes = [integer(f"flatten[{name!r}]", size, at_least=1) for size in shape]
    own = [list(tensor.shape) for tensor in layer.state_dict().values() if tensor.ndim]
    if _input_size(layer) == math.prod(sizes):
        found.inputs[layer] = ((channels, math.prod(rest)),)
    elif own and own[0] == sizes and isinstance(layer, nn.LayerNorm):
        found.whole_maps.add(layer)
    elif own and own[0][0] == math.prod(sizes) and not isinstance(layer, CONVOLUTIONS + LSTMS):
        found.outputs[layer] = ((channels, math.prod(rest)),)
    else:
        raise ValueError(f"flatten[{name!r}] has {math.prod(sizes)} features, unlike {layer}")


def _follow(bare: nn.Module, example: object) -> Flow:
    flow = Flow()
    with rng.preserved(), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if example is None:
            _follow_symbols(bare, flow)
            return flow
        double = _double(bare)
        try:
            with _Watcher(double, flow):
                if isinstance(example, Mapping):
                    double(**example)
                else:
                    double(*example if isinstance(example, tuple) else [example])
        except Exception as error:
            raise ValueError(f"The model could not be called on example: {error!r}") from error
    return flow


def _double(module: nn.Module) -> nn.Module:
    """A copy with the same weights and no hooks, so that calling it leaves no trace."""
    if is_parametrized(module):  # which refuses to be copied
        double = object.__new__(type(module))
        vars(double).update(vars(module))
    else:
        double = copy.copy(module)
    detach_tables(double)
    buffers, children = own_buffers(double), own_children(double)
    buffers.update({name: each.clone() for name, each in buffers.items() if each is not None})
    children.update({name: _double(each) for name, each in children.items() if each is not None})
    vars(double)["training"] = False
    return double


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return _is_stock(m)


def _is_stock(layer: nn.Module) -> bool:
    """Whether it computes as one of torch's layers does."""
    home = getattr(layer.forward, "__module__", None) or ""
    return home.startswith("torch.nn.") and not isinstance(layer, nn.Sequential)


def _follow_symbols(bare: nn.Module, flow: Flow) -> None:
    double = _double(bare)
    try:
        arguments = inspect.signature(double.forward).parameters.values()
        defaults = {a.name: a.default for a in arguments if a.default is not a.empty}
        graph = _Tracer().trace(double, defaults)
    except Exception:  # anything may happen when a user's code meets symbols
        flow.complete = False
        _follow_chains(bare, "", flow)
        return
    values: dict[fx.Node, Value] = {}
    for node in graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)  # type: ignore[arg-type]
        target = node.target
        if node.op == "call_module":
            call = Call.of_layer(target, bare.get_submodule(target), args, kwargs)
        elif node.op in ("call_function", "call_method"):
            call = Call(getattr(target, "__name__", target), args, kwargs)
            if call.name == "linear" or call.name.startswith("conv"):
                weight = node.args[1] if len(node.args) > 1 else node.kwargs.get("weight")
                if isinstance(weight, fx.Node) and weight.op == "get_attr":
                    call.layer_name = str(weight.target).rpartition(".")[0]
                    call.layer = bare.get_submodule(call.layer_name)
        else:
            call = Call("input", (), {})
        values[node] = Value(flow.after(call))


def _follow_chains(module: nn.Module, prefix: str, flow: Flow) -> None:
    """Where `forward` cannot be followed, each Sequential in it still shows part of the way."""
    if type(module).forward is not nn.Sequential.forward:
        for name, child in module.named_children():
            _follow_chains(child, f"{prefix}{name}.", flow)
        return
    value = None  # where the chain's input comes from is not known
    for name, layer in module.named_children():
        if not _is_stock(layer):
            _follow_chains(layer, f"{prefix}{name}.", flow)
            value = None
        elif value is not None or isinstance(layer, CONVOLUTIONS):
            value = Value(flow.after(Call.of_layer(prefix + name, layer, (value or Value(),), {})))
        elif isinstance(layer, nn.Linear):
            value = Value()


class _Watcher(TorchFunctionMode):
    """Shows each call of a torch function to the flow."""

    def __init__(self, double: nn.Module, flow: Flow) -> None:
        super().__init__()
        self._flow, self._tags = flow, WeakIdKeyDictionary()
        self._owners = {
            id(tensor): (name, layer)
            for name, layer in reversed(list(double.named_modules()))
            for tensor in itertools.chain(
                own_parameters(layer).values(), own_buffers(layer).values()
            )
            if tensor is not None
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        before = {name: self._value(each) for name, each in kwargs.items()}
        call = Call(func.__name__, self._value(args), before)
        weights = args[2] if call.name == "lstm" and isinstance(args[2], list) else ()
        for each in (*args[1:], *kwargs.values(), *weights):
            if call.layer is None and id(each) in self._owners:
                call.layer_name, call.layer = self._owners[id(each)]
        result = func(*args, **kwargs)
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, Tensor):
                call.shape = tuple(each.shape)
                self._tags[each] = self._flow.after(call)
        return result

    def _value(self, given: Any) -> Any:
        if isinstance(given, Tensor):
            return Value(self._tags.get(given), tuple(given.shape))
        return tuple(map(self._value, given)) if isinstance(given, tuple | list) else given
