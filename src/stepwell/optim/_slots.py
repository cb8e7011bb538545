"""Makes, checks and loads the tensors that an optimizer keeps for a parameter."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepwell._compat.dtensor import is_distributed
from stepwell.kernels import layout, rounding
from stepwell.kernels.cuda import runtime
from stepwell.kernels.memory import allocate_like
from stepwell.optim._tensors import check_memory, unwrap

_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class SlotSpec:
    """How one named tensor of a parameter's state is stored. A subclass is another form.

    This one has a value for each element, laid out as the parameter is. In each method, `what`
    is how an error refers to the slot.
    """

    name: str
    dtype: torch.dtype | None = None  # replaces float32

    def dtype_for(self, param: Tensor) -> torch.dtype:
        """At least float32 by default, or small changes would round away."""
        wide = torch.promote_types(param.dtype, torch.float32)
        return self.dtype if self.dtype is not None and wide == torch.float32 else wide

    def create(self, param: Tensor, value: Any, what: str = "") -> Tensor:
        """A new slot that is filled with `value`, a number or a tensor."""
        slot = allocate_like(param, self.dtype_for(param))
        if isinstance(value, Tensor):
            return slot.copy_(value.detach())
        unwrap(slot).fill_(value)
        return slot

    def load(self, param: Tensor, saved: Any, what: str) -> Tensor:
        """A checked copy of a saved slot."""
        self._check(param, saved, what)
        return self.create(param, saved if saved.layout == torch.strided else saved.to_dense())

    def conform(self, param: Tensor, slot: Any, what: str) -> Tensor:
        """The slot, or a copy that follows the parameter to its new device, dtype or layout."""
        self._check(param, slot, what)
        found = slot.layout, slot.device, slot.dtype
        fits = found == (torch.strided, param.device, self.dtype_for(param)) and not slot.is_conj()
        if fits and self._is_laid_out_for(unwrap(param), unwrap(slot)):
            return slot  # type: ignore[no-any-return]
        return self.load(param, slot, what)

    def prepare(
        self, param: Tensor, slots: dict[str, Any], initial: Callable[[], Any], what: str
    ) -> None:
        """Create the slot in a parameter's state, or make the one that is there conform."""
        if slots.get(self.name) is None:
            slots[self.name] = self.create(param, initial(), what)
        else:
            slots[self.name] = self.conform(param, slots[self.name], what)

    def _is_laid_out_for(self, weight: Tensor, slot: Tensor) -> bool:
        in_step = layout.same_order(slot, weight) or not layout.is_dense(weight)
        return (
            in_step and layout.is_dense(slot) and layout.is_plain(slot) == layout.is_plain(weight)
        )

    def _check(self, param: Tensor, slot: object, what: str) -> None:
        if not isinstance(slot, Tensor) or slot.shape != param.shape:
            found = f"has shape {tuple(slot.shape)}" if isinstance(slot, Tensor) else f"is {slot!r}"
            raise ValueError(f"{what} {found}, but must be a tensor of shape {tuple(param.shape)}")
        if slot.is_complex() != param.is_complex():
            raise ValueError(f"{what} has dtype {slot.dtype}, but the parameter has {param.dtype}")
        check_memory(slot, what)


class CounterSpec(SlotSpec):
    """A count of steps as torch keeps it: a 0-d tensor, of float32 by default."""

    def create(self, param: Tensor, value: Any, what: str = "") -> Tensor:
        try:
            count = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"{what} must be one number, got {value!r}") from None
        wide = torch.float64 in (getattr(value, "dtype", None), torch.get_default_dtype())
        dtype = torch.float64 if wide else torch.float32
        return torch.full((), count, dtype=dtype, device=counter_device(param))

    def load(self, param: Tensor, saved: Any, what: str) -> Tensor:
        return self.create(param, saved, what)

    def conform(self, param: Tensor, slot: Any, what: str) -> Tensor:
        if isinstance(slot, Tensor):
            check_memory(slot, what)
        usable = type(slot) is Tensor and (slot.device, slot.numel()) == (counter_device(param), 1)
        if usable and slot.dtype in (torch.float32, torch.float64) and layout.is_plain(slot):
            return slot  # type: ignore[no-any-return]
        return self.create(param, slot, what)


def counter_device(param: Tensor) -> torch.device:
    """The parameter's GPU, if a kernel of ours counts there. Otherwise the host reads the count."""
    if not runtime.serves(param.device):
        return _CPU
    local = unwrap(param)
    return param.device if layout.is_plain(local) and layout.is_dense(local) else _CPU


def new_rng_offset(param: Tensor, index: int, first_element: int | None = None) -> Tensor:
    """Where the random bits of the optimizer's parameter `index` begin, as a kernel reads it."""
    if first_element is None:
        first_element = _first_element(param) if is_distributed(param) else 0
    offset = rounding.rng_offset(index, first_element)
    return torch.full((), offset, dtype=torch.float64, device=counter_device(param))


def _first_element(param: Any) -> int:
    """The number of a shard's first element. A shard of whole rows rounds as the whole would."""
    mesh, first, shape = param.device_mesh, 0, list(param.shape)
    for axis, place in enumerate(param.placements):
        if (dim := getattr(place, "dim", None)) is not None:
            shape[dim] = -(-shape[dim] // mesh.size(axis))
            first += mesh.get_local_rank(axis) * math.prod(shape)
    return first
