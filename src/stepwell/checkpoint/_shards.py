"""Tensors that are split over ranks: which box of one a rank holds, and how to fill that box."""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stepwell._compat.dtensor import is_distributed, local_shape_and_offset


class Box(NamedTuple):
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Any) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    def overlap(self, other: Box) -> Box:
        start = tuple(map(max, self.start, other.start))
        ends = map(min, self._end(), other._end())
        return Box(start, tuple(max(0, b - a) for a, b in zip(start, ends, strict=True)))

    def within(self, outer: Box) -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        sides = zip(self.start, self._end(), outer.start, strict=True)
        return tuple(slice(start - origin, end - origin) for start, end, origin in sides)

    def _end(self) -> list[int]:
        return [start + size for start, size in zip(self.start, self.shape, strict=True)]


@dataclasses.dataclass(frozen=True, eq=False)
class Unread:
    """A dense tensor that stays in its checkpoint until `placed` knows what part is needed."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Box], Tensor]


def is_split(tensor: Any) -> bool:
    """Whether ranks hold different parts of it. All ranks get the same answer."""
    return is_distributed(tensor) and bool(_splits(tensor))


def why_unsavable(tensor: Any) -> str | None:
    if any(placement.is_partial() for placement in _splits(tensor)):
        return "it is a DTensor that is yet to be reduced over ranks; use redistribute()"
    if tensor.device_mesh.get_coordinate() is None:
        return "it is a DTensor whose mesh does not include this rank"
    return None


def box_of(tensor: Any) -> Box:
    shape, start = local_shape_and_offset(tensor)
    return Box(start, shape)


def is_first_holder(tensor: Any) -> bool:
    """Whether this rank writes its shard, which others may hold too, as with HSDP."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(index for placement, index in places if placement.is_replicate())


def placed(saved: Any, like: Any = None) -> Any:
    """`saved` with all its tensors read. Where `like` has a DTensor, so has the result."""
    made: dict[tuple[int, object], Tensor] = {}  # tied tensors stay tied

    def walk(value: Any, own: Any) -> Any:
        if isinstance(value, Unread | Tensor):
            key = id(value), is_distributed(own) and (own.device_mesh, own.placements, own.shape)
            if key not in made:
                made[key] = _placed_tensor(value, own)
            return made[key]
        if isinstance(value, dict):
            result = copy.copy(value)  # with its type, and a module's layer versions
            for name, item in value.items():
                result[name] = walk(item, own.get(name) if isinstance(own, Mapping) else None)
            return result
        if type(value) in (list, tuple):
            matches = isinstance(own, list | tuple) and len(own) == len(value)
            return type(value)(map(walk, value, own if matches else [None] * len(value)))
        if isinstance(value, collections.deque):
            return collections.deque(walk(list(value), None), value.maxlen)
        return value

    with torch.inference_mode(False):
        return walk(saved, like)


def placed_slot(saved: Any, param: Any) -> Any:
    """An entry of an optimizer's state, split as its parameter is."""
    if not is_distributed(param) or not isinstance(saved, Unread | Tensor) or not saved.shape:
        return placed(saved)
    if saved.shape == param.shape or is_distributed(saved):
        return placed(saved, param)
    from torch.distributed.tensor import DTensor

    # Such as Adafactor's factors, which meet the gradient in operations that refuse plain tensors.
    whole = placed(saved).to(param.device)
    return DTensor.from_local(whole, param.device_mesh, run_check=False)


def has_tensors(saved: Any) -> bool:
    if isinstance(saved, dict | list | tuple):
        return any(map(has_tensors, saved.values() if isinstance(saved, dict) else saved))
    return isinstance(saved, Unread | Tensor)


def outline(saved: Any) -> Any:
    """Something to compare the shape and dtype of, without reading anything."""
    if isinstance(saved, Unread):
        return torch.empty(saved.shape, dtype=saved.dtype, device="meta")
    return saved


def _placed_tensor(value: Unread | Tensor, own: Any) -> Tensor:
    fits = is_distributed(own) and not is_distributed(value)
    fits = fits and getattr(value, "layout", torch.strided) is torch.strided
    if not fits or (isinstance(value, Tensor) and is_lazy(value)) or value.shape != own.shape:
        return value.read(Box.whole(value.shape)) if isinstance(value, Unread) else value
    from torch.distributed.tensor import DTensor

    box = box_of(own)
    if isinstance(value, Unread):
        shard = value.read(box)
    else:  # a copy, or the shard would keep the whole tensor alive
        shard = value.detach()[box.within(Box.whole(value.shape))].clone()
    mesh, places = own.device_mesh, own.placements
    return DTensor.from_local(
        shard.to(own.device), mesh, places, run_check=False, shape=own.shape, stride=own.stride()
    )


def _splits(tensor: Any) -> list[Any]:
    places = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return [placement for placement, size in places if size > 1 and not placement.is_replicate()]
