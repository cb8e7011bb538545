"""Slots in 8 bits: a tensor of codes and one of scales, in the place of a tensor of numbers."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell._compat.dtensor import is_distributed
from stepwell.kernels import blockwise, layout
from stepwell.kernels.blockwise import CODE_DTYPE, scales_name
from stepwell.kernels.memory import allocate_like
from stepwell.optim._gradient import Kind
from stepwell.optim._slots import SlotSpec
from stepwell.optim._tensors import check_memory, unwrap

# The codes do not go by the slot's own name, or torch would load them as if they were its numbers.
_CODES = ":codes"
# Smaller tensors, such as biases, hold a thousandth of a model. Narrower rows would save little.
_FEWEST_ELEMENTS, _NARROWEST_ROW = 4096, 8
_NOTICEABLE = 1 << 20

FROM_SLOTS_ALONE = (
    "it computes each weight from the slots alone, so the weights would have only 8 bits too"
)


def eight_bits_refused(rule: str, reason: str) -> ValueError:
    return ValueError(
        f"state_dtype=torch.int8 does not suit {rule}: {reason}. Use torch.bfloat16 or None."
    )


def codes_name(name: str) -> str:
    return name + _CODES


def quantised_names(slots: Mapping[Any, Any]) -> list[str]:
    """The slots that are in 8 bits, in one parameter's state."""
    return [str(key).removesuffix(_CODES) for key in slots if str(key).endswith(_CODES)]


def can_quantise(param: Any) -> bool:
    """Whether the slots of `param` are worth quantising, and no block would span two shards."""
    if torch.promote_types(param.dtype, torch.float32) != torch.float32:
        return False
    local = unwrap(param)
    if is_distributed(param) and not all(place.is_replicate() for place in param.placements):
        by_rows = all(getattr(place, "dim", 0) == 0 for place in param.placements)
        if not (by_rows and param.dim() > 1 and local.is_contiguous()):
            return False
    is_large = param.numel() >= _FEWEST_ELEMENTS
    return is_large and layout.is_plain(local) and blockwise.row_width(local) >= _NARROWEST_ROW


def is_quantised(param: Tensor, slots: Mapping[str, Any], kind: Kind | None) -> bool:
    """Whether a step with a gradient of this `kind` is to keep the parameter's slots in 8 bits.

    A step never quantises slots that exist, so that resuming cannot decide when that happens.
    """
    # An update of some entries must leave the others' bytes alone, so it must cover whole blocks.
    if kind and kind.by_rows and not (kind.dims == param.dim() > 1 and param.is_contiguous()):
        return False
    if not quantised_names(slots) and _has_float_slots(param, slots):
        return False
    return can_quantise(param)


def warn_if_large(param: Tensor, label: str) -> None:
    """For a parameter whose slots are not in 8 bits, although they were asked to be."""
    if param.numel() >= _NOTICEABLE and param.dtype.itemsize <= 4:
        warnings.warn(
            f"The slots of {label}, of shape {tuple(param.shape)}, stay float32 in spite of "
            f"state_dtype=torch.int8. That needs rows of at least {_NARROWEST_ROW} elements, which "
            "neither sharding nor a sparse gradient cuts up.",
            stacklevel=2,
        )


def _has_float_slots(param: Tensor, slots: Mapping[str, Any]) -> bool:
    return any(
        isinstance(each, Tensor) and each.is_floating_point() and each.shape == param.shape
        for each in slots.values()
    )


def dequantised(param: Tensor, slots: Mapping[str, Any], name: str, what: str) -> Tensor:
    """The float32 numbers of a slot in 8 bits, sharded as its codes are."""
    codes: Any
    codes, scales = _checked(param, slots, name, what)
    if not is_distributed(codes):
        return blockwise.decode(codes, _whole(scales))
    from torch.distributed.tensor import DTensor, distribute_tensor

    mesh, placements = codes.device_mesh, codes.placements
    if not (can_quantise(codes) and scales.shape == _empty_scales(codes).shape):
        numbers = blockwise.decode(_whole(codes), _whole(scales))
        return distribute_tensor(numbers, mesh, placements, src_data_rank=None)
    numbers = blockwise.decode(unwrap(codes), _share(scales, codes))
    return DTensor.from_local(numbers, mesh, placements, shape=codes.shape, stride=codes.stride())


def dequantised_state(param: Tensor, slots: Mapping[str, Any], label: str) -> dict[str, Any]:
    """One parameter's state with each slot under its own name, as numbers."""
    plain = dict(slots)
    for name in quantised_names(slots):
        if plain.get(name) is None:
            plain[name] = dequantised(param, slots, name, f"{name!r} of {label}")
        del plain[codes_name(name)], plain[scales_name(name)]
    return plain


@dataclasses.dataclass(frozen=True)
class QuantisedSlotSpec(SlotSpec):
    """The form of a parameter's slot that is two entries of its state, for `can_quantise`."""

    def entries(self, param: Tensor, value: Any) -> dict[str, Tensor]:
        """The nearest codes to `value`, a number or a tensor, and their scales."""
        codes, scales = self._allocate(param)
        if isinstance(value, Tensor) or value != 0:
            if not isinstance(value, Tensor):
                value = torch.full((), value, dtype=torch.float32, device="cpu")
            value = value.detach()
            numbers = _share(value.expand(param.shape), codes) if value.dim() else value
            local = unwrap(codes)
            blockwise.encode(numbers.expand(local.shape), local, unwrap(scales))
        return {codes_name(self.name): codes, scales_name(self.name): scales}

    def loaded(self, param: Tensor, saved: Mapping[str, Any], what: str) -> dict[str, Tensor]:
        """A checked copy of the slot in a parameter's saved state, which may have either form."""
        if saved.get(self.name) is not None:
            self._check(param, value := saved[self.name], what)
            return self.entries(param, value if value.layout == torch.strided else value.to_dense())
        given = _checked(param, saved, self.name, what)
        codes, scales = self._allocate(param)
        if given[1].shape != scales.shape:  # the parameter has another layout now
            return self.entries(param, dequantised(param, saved, self.name, what))
        for own, other in zip((codes, scales), given, strict=True):
            unwrap(own).copy_(_share(other, own))
        return {codes_name(self.name): codes, scales_name(self.name): scales}

    def prepare(self, param: Tensor, slots: dict[str, Any], initial: Any, what: str) -> None:
        if slots.get(self.name) is not None:  # which someone has put there
            slots.update(self.loaded(param, slots, what))
            del slots[self.name]
        elif codes_name(self.name) not in slots:
            slots.update(self.entries(param, initial()))
        elif not self._fit(param, *_checked(param, slots, self.name, what)):
            slots.update(self.loaded(param, slots, what))

    def _allocate(self, param: Tensor) -> tuple[Tensor, Tensor]:
        codes = allocate_like(param, CODE_DTYPE)
        scales = _empty_scales(codes)
        for each in (codes, scales):
            unwrap(each).zero_()
        return codes, scales

    def _fit(self, param: Tensor, codes: Tensor, scales: Tensor) -> bool:
        if any(type(each) is not type(param.detach()) for each in (codes, scales)):
            return False
        weight, codes, scales = map(unwrap, (param, codes, scales))
        on_device = weight.device == codes.device == scales.device
        return on_device and self._is_laid_out_for(weight, codes) and blockwise.fit(codes, scales)


def unquantised(spec: SlotSpec) -> SlotSpec:
    return SlotSpec(spec.name) if isinstance(spec, QuantisedSlotSpec) else spec


def _checked(
    param: Tensor, slots: Mapping[str, Any], name: str, what: str
) -> tuple[Tensor, Tensor]:
    codes, scales = slots.get(codes_name(name)), slots.get(scales_name(name))
    if not (isinstance(codes, Tensor) and isinstance(scales, Tensor)):
        raise ValueError(f"{what} is in 8 bits, and so needs a tensor of codes and one of scales")
    if codes.shape != param.shape or not blockwise.belong_together(codes, scales):
        raise ValueError(
            f"{what} has {codes.dtype} codes of shape {tuple(codes.shape)} and {scales.dtype} "
            f"scales of shape {tuple(scales.shape)}, which do not fit a parameter of shape "
            f"{tuple(param.shape)}"
        )
    for each in (codes, scales):
        check_memory(each, what)
    return codes, scales


def _empty_scales(codes: Any) -> Tensor:
    local = blockwise.empty_scales(unwrap(codes))
    if not is_distributed(codes):
        return local
    from torch.distributed.tensor import DTensor

    like = torch.empty_strided(codes.shape, codes.stride(), device="meta")
    whole = blockwise.empty_scales(like)
    mesh, placements = codes.device_mesh, codes.placements
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_distributed(tensor) else tensor  # type: ignore[no-any-return]


def _share(tensor: Any, like: Any) -> Tensor:
    """This rank's rows of `tensor`, if `like` is sharded."""
    if not is_distributed(like):
        return _whole(tensor)
    from torch.distributed.tensor import distribute_tensor

    if not is_distributed(tensor):
        tensor = distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    return tensor.redistribute(placements=like.placements).to_local()  # type: ignore[no-any-return]
