"""Follows the channel axis through a model's operations, with or without knowing shapes."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from stepwell.checkpoint._tensorflow.layout import Runs as Runs

CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
LSTMS = (nn.LSTM, nn.LSTMCell)

# Both are searched in the lower-case names of functions and layers, less their underscores.
_KEEPS_ORDER = re.compile(
    r"dropout|norm(\dd)?$|relu|^(hard|log|soft|tanh).*(max|plus|sign|shrink|sigmoid|swish|tanh)$"
    r"|^(identity|contiguous|clone|detach|to|float|double|half|type|typeas|truediv|softmax)$"
    r"|^normalize$"
)
_KEEPS_CHANNELS = re.compile(r"pool|pad(\dd)?$|^interpolate$|^upsampl")
_ASKS = {"size", "dim", "getattr", "numel", "len"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten"}


class _Map(NamedTuple):
    """A feature map."""

    channels: int
    rank: int
    axis: int = 1


class _Flat(NamedTuple):
    """Flattened maps with their channels first. Without shapes, the places are 0."""

    runs: Runs


class _Lost(NamedTuple):
    """Made of a map in a way that was not followed."""

    channels: int


class _Dense(NamedTuple):
    """The features of a dense layer and the norms after it, which may yet become a map."""

    layers: tuple[str, ...]
    size: int
    form: str = "flat"  # then "reshaped", and then "permuted" or "lost"


Tag: TypeAlias = _Map | _Flat | _Lost | _Dense | None  # None is in TensorFlow's order already


@dataclasses.dataclass(frozen=True)
class Value:
    tag: Tag = None
    shape: tuple[int, ...] | None = None


@dataclasses.dataclass
class Call:
    name: str
    args: Any
    kwargs: Any
    layer_name: str = ""
    layer: Any = None
    shape: tuple[int, ...] | None = None  # of the result

    def __post_init__(self) -> None:
        self.operator = self.name.strip("_").lower()
        self.name = self.operator.replace("_", "")

    @classmethod
    def of_layer(cls, name: str, layer: nn.Module, args: Any, kwargs: Any) -> Call:
        kind = next(k for k in type(layer).__mro__ if k.__module__.startswith("torch.nn."))
        if isinstance(layer, nn.Flatten):
            args = (*args, layer.start_dim, layer.end_dim)
        operator = kind.__name__.removeprefix("Parametrized").removeprefix("Lazy")
        return cls(operator, args, kwargs, name, layer)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(name, default)

    def sizes(self, name: str) -> list[Any]:
        """What follows the tensor, given one by one or as a sequence."""
        given = self.argument(1, name, ())
        return list(given if isinstance(given, tuple | list) else self.args[1:])


class Flow:
    """Collects, by the layers' names, the runs that each was seen to take and to give."""

    def __init__(self) -> None:
        self.inputs: dict[str, set[Runs]] = collections.defaultdict(set)
        self.outputs: dict[str, set[Runs]] = collections.defaultdict(set)
        self.complete = True  # whether all of forward() was followed
        self.seen: set[str] = set()
        self.doubtful: set[str] = set()
        self.whole_maps: set[str] = set()

    def after(self, call: Call) -> Tag:
        values = list(_values([*call.args, *call.kwargs.values()]))
        first = values[0] if values else Value()
        if re.fullmatch(r"conv(transpose)?\dd", call.name):
            return self._convolution(call, first)
        if call.name == "linear" and isinstance(call.layer, nn.Linear):
            self.seen.add(call.layer_name)
            self._take(call, first.tag, call.layer.in_features, self.inputs)
            return _Dense((call.layer_name,), call.layer.out_features)
        if call.name in ("lstm", "lstmcell") and isinstance(call.layer, LSTMS):
            self.seen.add(call.layer_name)
            self._take(call, first.tag, call.layer.input_size, self.inputs)
            return None
        tags: list[Tag] = [value.tag for value in values if value.tag is not None]
        if not tags or call.name in _ASKS:
            return None
        if isinstance(first.tag, _Flat) and _keeps_features(call, first):
            return first.tag
        if call.name in _RESHAPES:
            return _reshaped(call, first)
        if call.name in ("cat", "concat", "concatenate"):
            return _joined(call, values)
        if call.name in ("permute", "transpose", "swapaxes", "movedim", "moveaxis"):
            return _permuted(call, first.tag)
        if _KEEPS_ORDER.search(call.name) or _is_pointwise(call.operator):
            return self._in_place(call, tags)
        if _KEEPS_CHANNELS.search(call.name) and isinstance(tag := first.tag, _Map):
            return tag if tag.axis == 1 else _lost(tags)
        if _KEEPS_CHANNELS.search(call.name) and getattr(first.tag, "form", "") == "reshaped":
            return first.tag
        if isinstance(tag := _lost(tags), _Lost) and (call.shape or ())[1:] == (tag.channels,):
            return None  # a mean over all places, or the like
        return tag

    def _convolution(self, call: Call, source: Value) -> Tag:
        layer, tag = call.layer, source.tag
        if not isinstance(layer, CONVOLUTIONS):
            return _Map(call.shape[1], len(call.shape)) if call.shape else _Lost(0)
        if isinstance(tag, _Dense) and 1 < layer.in_channels < tag.size:
            if tag.form == "reshaped" and tag.size % layer.in_channels == 0:
                for name in tag.layers:
                    self.outputs[name].add(((layer.in_channels, tag.size // layer.in_channels),))
            elif tag.form == "lost":
                self.doubtful.update(tag.layers)
        return _Map(layer.out_channels, len(layer.kernel_size) + 2)

    def _take(self, call: Call, tag: Tag, size: int, into: dict[str, set[Runs]]) -> None:
        runs: Runs = ()
        if isinstance(tag, _Flat):
            runs = tuple((channels, places or size // channels) for channels, places in tag.runs)
        if (isinstance(tag, _Lost) and tag.channels not in (1, size)) or (
            runs and sum(map(math.prod, runs)) != size
        ):
            self.doubtful.add(call.layer_name)
        else:
            into[call.layer_name].add(runs if any(min(run) > 1 for run in runs) else ())

    def _in_place(self, call: Call, tags: list[Tag]) -> Tag:
        """Each element stays where it is. A layer here has its own numbers in the same order."""
        tag, layer = tags[0], call.layer
        if isinstance(layer, nn.BatchNorm1d | nn.LayerNorm | nn.PReLU | nn.RMSNorm):
            own = next(iter(layer.state_dict().values()), torch.empty(()))
            if isinstance(tag, _Flat) and own.ndim == 1 and len(own) > 1:
                self._take(call, tag, len(own), self.outputs)
            elif isinstance(tag, _Map) and tag.axis == 1 and own.ndim == tag.rank - 1:
                self.whole_maps.add(call.layer_name)
            elif isinstance(tag, _Dense) and tag.form == "flat":
                return tag._replace(layers=(*tag.layers, call.layer_name))
        if maps := [each for each in tags if isinstance(each, _Map)]:  # the others are broadcast
            return max(maps) if len({each.axis for each in maps}) == 1 else _lost(tags)
        if len(set(tags)) == 1:
            return tag
        dense = [each for each in tags if isinstance(each, _Dense) and each.form == "flat"]
        if len(dense) == len(tags):
            names = (name for each in dense for name in each.layers)
            return dense[0]._replace(layers=tuple(dict.fromkeys(names)))
        return _lost(tags)


def _keeps_features(call: Call, source: Value) -> bool:
    """Whether it only regroups the axes before the last, as for a sequence of frames."""
    if source.shape and call.shape and call.name in (*_RESHAPES, "squeeze", "unsqueeze"):
        return source.shape[-1] == call.shape[-1]
    return call.name == "unsqueeze" and call.argument(1, "dim") in (0, 1)


def _reshaped(call: Call, source: Value) -> Tag:
    tag, before, after = source.tag, source.shape, call.shape
    if before and after:
        flattens = len(after) > 1 and after[-1] == math.prod(before[1:])
    elif call.name == "flatten":
        rank = tag.rank if isinstance(tag, _Map) else 2
        start, end = call.argument(1, "start_dim", 0), call.argument(2, "end_dim", -1)
        flattens = end == -1 and start == 1
        flattens |= isinstance(tag, _Map) and start in (1, 1 - rank) and end in (-1, rank - 1)
    else:
        flattens = call.name != "unflatten" and len(call.sizes("shape")) == 2
    if isinstance(tag, _Dense):
        if tag.form == "flat":
            return tag if flattens else tag._replace(form="reshaped")
    elif not isinstance(tag, _Map):
        if flattens:
            return tag
    elif flattens and tag.axis == 1:
        return _Flat(((tag.channels, after[-1] // tag.channels if after else 0),))
    elif tag.axis == tag.rank - 1:
        return None
    elif before and after and len(after) > 2 and before[:2] == after[:2] and tag.axis == 1:
        return _Map(tag.channels, len(after))
    return _lost([tag])


def _permuted(call: Call, tag: Tag) -> Tag:
    if isinstance(tag, _Dense) and tag.form == "reshaped":
        return tag._replace(form="permuted")  # its author has seen to the order
    numbers = call.sizes("dims") if call.name == "permute" else list(call.args[1:])
    if not isinstance(tag, _Map) or not numbers or not all(isinstance(n, int) for n in numbers):
        return _lost([tag])
    numbers, order = [n % tag.rank for n in numbers], list(range(tag.rank))
    if call.name == "permute":
        order = numbers
    elif call.name.startswith("move"):
        order.insert(numbers[1], order.pop(numbers[0]))
    else:
        order[numbers[0]], order[numbers[1]] = numbers[1], numbers[0]
    return tag._replace(axis=order.index(tag.axis)) if order[0] == 0 else _lost([tag])


def _joined(call: Call, parts: list[Value]) -> Tag:
    tags, axis = [part.tag for part in parts], call.argument(1, "dim", 0)
    maps = [tag for tag in tags if isinstance(tag, _Map)]
    if maps and call.shape:
        return maps[0]._replace(channels=call.shape[maps[0].axis])
    if len(maps) == len(tags) and isinstance(axis, int):
        along = axis % maps[0].rank == maps[0].axis
        return maps[0]._replace(channels=sum(tag.channels for tag in maps)) if along else maps[0]
    if maps or any(isinstance(tag, _Lost) for tag in tags):
        return _Lost(0)
    if not any(isinstance(tag, _Flat) for tag in tags):
        return _lost(tags)
    if not call.shape or axis % len(call.shape) != len(call.shape) - 1:
        return _Lost(0)
    runs: Runs = ()
    for part in parts:
        runs += part.tag.runs if isinstance(part.tag, _Flat) else ((1, (part.shape or (0,))[-1]),)
    return _Flat(runs)


def _lost(tags: list[Tag]) -> Tag:
    for tag in tags:
        if isinstance(tag, _Map | _Lost):
            return _Lost(tag.channels)
        if isinstance(tag, _Flat):
            return _Lost(tag.runs[0][0] if len(tag.runs) == 1 else 0)
    return next((tag._replace(form="lost") for tag in tags if isinstance(tag, _Dense)), None)


def _values(given: Any) -> Iterator[Value]:
    for each in given:
        if isinstance(each, Value):
            yield each
        elif isinstance(each, tuple | list):
            yield from _values(each)


@functools.cache
def _is_pointwise(name: str) -> bool:
    for spelling in (name, name[1:] if name[:1] in ("i", "r") else name):  # as __iadd__, __rsub__
        operator = getattr(torch.ops.aten, spelling, None)
        overloads: list[str] = getattr(operator, "overloads", list)()
        if any(torch.Tag.pointwise in getattr(operator, each).tags for each in overloads):
            return True
    return name in ("elu", "selu", "celu", "gelu", "silu", "mish", "threshold")
