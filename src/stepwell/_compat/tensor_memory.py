"""What compiled code needs of torch's own binary: its C functions, and its objects' layout."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

TENSOR_BYTES = 184  # of a C++ tensor in torch 2.11, and of the block that a later one is given
INLINE_DIMS = 5  # the sizes and strides of a tensor with more are elsewhere
FORM_BYTES = 5  # the dtype's number in two, then the device's type, its index, and that it has one


def c_function(name: str) -> Any:
    """A function of torch's library or of one that it links to; OSError or AttributeError."""
    return ctypes.CDLL(torch._C.__file__)[name]


def tensor_offsets() -> dict[str, int]:
    """Where a list has its items, and a tensor its layout, found by looking at samples.

    It raises ValueError or AttributeError if Python or torch lays its objects out differently.
    """
    sizes, strides, offset = (3, 5, 7, 2, 4), (1009, 151, 19, 9, 2), 23
    probe = torch.empty(4001, device="cpu").as_strided(sizes, strides, offset)
    in_python, items = _words(id(probe), torch._C.TensorBase.__basicsize__), [probe, None]
    in_cpp, storage = _words(probe._cdata, TENSOR_BYTES), probe.untyped_storage()
    layout = [INLINE_DIMS, *sizes, *strides, offset, probe.numel()]
    rank = in_cpp.index(strides[0]) - 1 - INLINE_DIMS
    found = {
        "items_word": 3,
        "handle_offset": 8 * in_python.index(probe._cdata),
        "storage_word": in_cpp.index(storage._cdata),
        "bytes_word": _words(storage._cdata, 64).index(storage.nbytes()),
        "rank_word": rank,  # which the sizes, the strides and the storage offset follow
        "form_word": rank + len(layout),
        "keys_word": in_cpp.index(torch._C._dispatch_keys(probe).raw_repr()),
    }
    if (
        in_python[1] != id(type(probe))
        or in_cpp[rank : rank + len(layout)] != layout
        or _words(id(items), 24)[2] != len(items)
        or _words(_words(id(items), 32)[found["items_word"]], 16) != list(map(id, items))
        or not _holds_dtype_and_device(found["form_word"])
    ):
        raise ValueError("Python or torch lays its objects out differently")
    return found


def _holds_dtype_and_device(word: int) -> bool:
    for name, device in [("float32", "cpu"), ("bfloat16", "meta")]:
        sample = torch.empty(0, dtype=getattr(torch, name), device=device)
        dtype = c_function(f"aoti_torch_dtype_{name}")()
        kind = c_function(f"aoti_torch_device_type_{device}")()
        if ctypes.string_at(sample._cdata + 8 * word, FORM_BYTES) != bytes(
            [dtype, 0, kind, 255, 1]
        ):
            return False
    return True


def _words(address: int, size: int) -> list[int]:
    return list((ctypes.c_size_t * (size // 8)).from_address(address))
