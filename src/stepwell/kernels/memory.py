"""Allocation of long-lived tensors that every step streams through."""

from __future__ import annotations

import ctypes
import mmap

import torch
from torch import Tensor

from stepwell.kernels.layout import is_plain

_HUGE_PAGE = 2 << 20
_LARGEST_LEARNED = 31 << 20  # glibc learns nothing from a block of 32 MiB or more
_ADVICE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)


def allocate_like(model: Tensor, dtype: torch.dtype) -> Tensor:
    """An unfilled tensor laid out like `model`, on huge pages where Linux offers them.

    Huge pages fill several times faster, and spare each step most of its TLB misses.
    """
    tensor = torch.empty_like(model, dtype=dtype, requires_grad=False)
    if _ADVICE is not None and tensor.is_cpu and is_plain(tensor):
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        if length > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _ADVICE)
    return tensor


def keep_when_freed(size: int) -> None:
    """Have this much freed memory stay in the process, as each step will allocate it again.

    glibc hands back all that exceeds twice the largest block it has unmapped, and the page faults
    then cost more than a sparse step does. So this frees one such block, without touching it.
    """
    torch.empty(min(size, _LARGEST_LEARNED), dtype=torch.uint8, device="cpu")
