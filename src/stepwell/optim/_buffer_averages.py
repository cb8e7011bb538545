"""Moving averages of a model's buffers, such as batch-norm statistics."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from stepwell._compat.modules import own_buffers, unwrapped
from stepwell.kernels import layout
from stepwell.optim._extras import AVERAGE, EXTRAS
from stepwell.optim._tensors import unwrap


@dataclasses.dataclass(eq=False)
class AveragedBuffer:
    """A buffer goes by its place in its module, which may put a new tensor there at any time."""

    table: Mapping[str, Tensor | None]  # the module's own buffers
    key: str
    average: Tensor | None = None

    @property
    def live(self) -> Tensor | None:
        return self.table.get(self.key)

    @torch.inference_mode(False)
    @torch.no_grad()
    def conform(self) -> bool:
        """Make the average fit the buffer as it is now; False if that cannot be averaged.

        The average of a buffer that has changed its shape, as a cache may, starts afresh.
        """
        if (live := self.live) is None or not _can_average(live):
            return False
        if self.average is None or self.average.shape != live.shape:
            self.average = EXTRAS[AVERAGE].create(live, live)
        else:
            self.average = EXTRAS[AVERAGE].conform(live, self.average, f"The average of {self.key}")
        return True


class BufferAverages:
    """The averaged buffers of one optimizer, by their names in their models."""

    def __init__(self) -> None:
        self.buffers: dict[str, AveragedBuffer] = {}

    def add(self, model: Module) -> None:
        """Start an average of each buffer, unless a loaded one waits under its name."""
        with unwrapped(model) as bare:
            if lazy := [name for name, buffer in bare.named_buffers() if is_lazy(buffer)]:
                raise ValueError(f"{lazy[0]} has no shape yet. Call the lazy model once first.")
            for name, buffer in bare.named_buffers():
                if _can_average(buffer):
                    path, _, key = name.rpartition(".")
                    self._add(name, AveragedBuffer(own_buffers(bare.get_submodule(path)), key))

    def conformed(self) -> dict[Any, Any]:
        """The average of each live buffer. One that has none yet starts from its value now."""
        return {each.live: each.average for each in self.buffers.values() if each.conform()}

    def reset(self) -> None:
        """Drop the averages, so that each starts from its buffer when it is next needed."""
        for each in self.buffers.values():
            each.average = None

    def state_dict(self) -> dict[str, Tensor]:
        self.conformed()
        return {name: b.average for name, b in self.buffers.items() if b.average is not None}

    def loaded(self, saved: Mapping[str, Any]) -> BufferAverages:
        """A copy with the saved averages. Any other starts from its buffer at the next step."""
        result = BufferAverages()
        result.buffers = {n: AveragedBuffer(b.table, b.key) for n, b in self.buffers.items()}
        for name, average in saved.items():
            if not isinstance(average, Tensor):
                raise ValueError(f"The saved average of {name} must be a tensor, got {average!r}")
            result.buffers.setdefault(name, AveragedBuffer({}, "")).average = average.clone()
        return result

    def _add(self, name: str, new: AveragedBuffer) -> None:
        for known_name, known in self.buffers.items():
            if known.table is new.table and known.key == new.key:
                name = known_name
                break
        else:
            while name in self.buffers and self.buffers[name].key:  # another model has this name
                name += "'"
            if name in self.buffers:
                new.average = self.buffers[name].average
        new.conform()
        self.buffers[name] = new


def _can_average(buffer: Tensor) -> bool:
    """An expanded buffer is left out, since its average could not be copied into it."""
    dense = buffer.layout == torch.strided and not (buffer.is_meta or buffer.is_nested)
    floating = buffer.is_floating_point() and buffer.element_size() > 1
    return dense and floating and not layout.repeats_elements(unwrap(buffer))
