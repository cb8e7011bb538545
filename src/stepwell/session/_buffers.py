"""Undoes what the forward passes of a step that is given up did to the models' buffers."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from stepwell._compat.modules import non_persistent_buffers, own_buffers
from stepwell._compat.tensors import flatten, foreach, unflatten

# Running statistics are far smaller. What is larger is a constant, as a rule, and slow to copy.
_MOST_ELEMENTS = 2**16
_Place = tuple[dict[str, Tensor | None], str]  # a module's table of buffers, and a name in it


class Buffers:
    """Copies of the models' small buffers, as they were when the step began."""

    def __init__(self) -> None:
        self.are_tracked = False
        self._candidates: list[_Place] = []
        self._places: list[_Place] = []
        self._kept: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._complete = False  # until lazy layers have made their buffers

    def track(self, models: Iterable[Module]) -> None:
        self._candidates = self._places = small_buffers(models)
        self.are_tracked = bool(self._candidates)

    def keep(self) -> None:
        """Copy the buffers as they are now."""
        if not self._candidates:
            return
        current: list[Tensor] = [buffers[name] for buffers, name in self._places]  # type: ignore[misc]
        with torch.no_grad():
            if self._complete and all(
                a is b and a.shape == copy.shape
                for a, b, copy in zip(current, self._kept, self._copies, strict=True)
            ):
                foreach("copy_")(self._copies, current)
            else:  # a module may also assign a new tensor to its buffer
                self._places = [(b, name) for b, name in self._candidates if is_small(b[name])]
                self._complete = not any(_is_lazy(b[name]) for b, name in self._candidates)
                if self._complete:
                    self._candidates = self._places
                self._kept = [buffers[name] for buffers, name in self._places]  # type: ignore[misc]
                self._copies = [buffer.clone() for buffer in self._kept]

    @torch.no_grad()
    def put_back(self) -> None:
        for (buffers, name), kept, copy in zip(
            self._places, self._kept, self._copies, strict=False
        ):
            buffers[name] = kept.copy_(copy) if kept.shape == copy.shape else copy.clone()

    @torch.no_grad()
    def put_back_unless(self, is_good: Tensor) -> None:
        """Leave the choice to the device, in a few operations for each dtype."""
        groups: dict[tuple[torch.device, torch.dtype], list[tuple[Tensor, Tensor]]] = {}
        for (buffers, name), kept, copy in zip(
            self._places, self._kept, self._copies, strict=False
        ):
            now = buffers[name]
            if now is None or _form(now) != _form(copy):  # which only the host can change back
                if not is_good:
                    self.put_back()
                return
            if now is not kept:  # and may be shared with something else
                buffers[name] = torch.where(is_good.to(now.device), now, copy)
            elif _is_writable(now):
                groups.setdefault((now.device, now.dtype), []).append((now, copy))
        for (device, _), pairs in groups.items():
            current, copies = map(list, zip(*pairs, strict=True))
            chosen = torch.where(is_good.to(device), flatten(current), flatten(copies))
            foreach("copy_")(current, unflatten(chosen, current))

    def __len__(self) -> int:
        return len(self._kept)


def small_buffers(models: Iterable[Module]) -> list[_Place]:
    """Where the buffers are that may be running statistics: each one's table and name."""
    modules = {module: None for model in models for module in model.modules()}
    return [
        (own_buffers(module), name)
        for module in modules
        for name, buffer in own_buffers(module).items()
        if (_is_lazy(buffer) or is_small(buffer)) and name not in non_persistent_buffers(module)
    ]


def _form(buffer: Tensor) -> tuple[object, ...]:
    return buffer.shape, buffer.dtype, buffer.device


def _is_writable(buffer: Tensor) -> bool:
    """Any other is a constant."""
    if buffer.is_inference() or not buffer.numel():
        return False
    sizes = zip(buffer.shape, buffer.stride(), strict=True)
    return buffer.is_contiguous() or all(stride or size == 1 for size, stride in sizes)


def _is_lazy(buffer: Tensor | None) -> bool:
    return buffer is not None and is_lazy(buffer)


def is_small(buffer: Tensor | None) -> bool:
    return (
        buffer is not None
        and not is_lazy(buffer)
        and buffer.layout == torch.strided
        and buffer.numel() <= _MOST_ELEMENTS
    )
