"""The bits that `master_bits` adds to a bfloat16 weight. `kernels.split` has their meaning."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stepwell.errors import StepwellError
from stepwell.kernels import split
from stepwell.optim._extras import LOW_BYTES
from stepwell.optim._options import FusedOptions
from stepwell.optim._tensors import unwrap


def kept_bytes(options: FusedOptions) -> tuple[str, ...]:
    """Which of `LOW_BYTES` a bfloat16 weight has under these options."""
    return LOW_BYTES[: ((options.master_bits or 16) - 16) // 8]


def low_bytes_of(param: Tensor, label: str, options: FusedOptions) -> int:
    """How many bytes the optimizer keeps for each element of `param`, beside its own."""
    if options.master_bits is not None and param.dtype is torch.float16:
        raise StepwellError(
            f"master_bits={options.master_bits} extends bfloat16 weights, but {label} is float16. "
            "Convert the model to bfloat16, or use stochastic_rounding=True instead."
        )
    return len(kept_bytes(options)) if param.dtype is torch.bfloat16 else 0


def full_precision(weight: Tensor, low_bytes: Sequence[Tensor | None]) -> Tensor:
    """A copy of `weight` in float32 or wider, with those of its `LOW_BYTES` that there are."""
    whole = weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    if weight.dtype is torch.bfloat16:
        local = unwrap(whole)
        low = torch.zeros_like(local, dtype=torch.int32)
        for byte, worth in zip(low_bytes, (256, 1), strict=True):
            if byte is not None:
                low.add_(unwrap(byte).to(local.device), alpha=worth)
        local.copy_(split.joined(local, low, 0))
    return whole


def part_of_weight(weight: Tensor, bits: int, index: int) -> Tensor:
    """Of the nearest number with `bits` to a float32 weight: the bfloat16, or then a low byte."""
    half_of_what_is_lost = torch.tensor(128 if bits == 24 else 0, device=weight.device)
    if index == 0:
        return split.high_part(weight, half_of_what_is_lost, 16).bfloat16()
    byte = split.low_byte(weight, half_of_what_is_lost, 16 - 8 * index)
    return byte.to(split.BYTE_DTYPES[index - 1])
