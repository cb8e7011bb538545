"""What compiled code needs of torch's own binary: its C functions, and its objects' layout."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

TENSOR_BYTES = 176  # of a C++ tensor, at least


def c_function(name: str) -> Any:
    """A function of torch's library or of one that it links to; OSError or AttributeError."""
    return ctypes.CDLL(torch._C.__file__)[name]


def tensor_offsets() -> dict[str, int]:
    """Where things are that the C interface does not tell, found by looking at a sample.

    It raises ValueError or AttributeError if Python or torch lays its objects out differently.
    """
    probe = torch.empty(1, device="cpu")
    in_python = _words(id(probe), torch._C.TensorBase.__basicsize__)
    if in_python[1] != id(type(probe)):
        raise ValueError("this Python lays its objects out differently")
    plain, negated = (torch._C._dispatch_keys(t).raw_repr() for t in (probe, probe._neg_view()))
    in_cpp = _words(probe._cdata, TENSOR_BYTES)
    return {
        "handle_offset": 8 * in_python.index(probe._cdata),
        "storage_word": in_cpp.index(probe.untyped_storage()._cdata),
        "keys_word": in_cpp.index(plain),
        "negation": plain ^ negated,
    }


def _words(address: int, size: int) -> list[int]:
    return list((ctypes.c_size_t * (size // 8)).from_address(address))
