"""The header of a safetensors file.

The library's own writer cannot write through `storage`, and its reader checks no bits.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence

import torch

from stepwell import storage

METADATA = "__metadata__"
_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
}


def can_hold(name: str, dtype: torch.dtype) -> bool:
    return name != METADATA and dtype in _CODES


def dtype_name(code: str) -> str:
    names = {each: str(dtype).removeprefix("torch.") for dtype, each in _CODES.items()}
    return names.get(code, code)


def header(tensors: Mapping[str, tuple[torch.dtype, Sequence[int]]], **metadata: str) -> bytes:
    """The header for tensors in this order. A dtype that some readers lack is listed as bytes."""
    entries: dict[str, object] = {METADATA: {"format": "pt", **metadata}}
    start = 0
    for name, (dtype, shape) in tensors.items():
        end = start + math.prod(shape) * dtype.itemsize
        entries[name] = {
            "dtype": _CODES.get(dtype, "U8"),
            "shape": list(shape) if dtype in _CODES else [*shape, dtype.itemsize],
            "data_offsets": [start, end],
        }
        start = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    # So that a reader that maps the file is aligned, and a large one can be written directly.
    text += b" " * (-(8 + len(text)) % (storage.PAGE if start >= storage.DIRECT_BYTES else 64))
    return len(text).to_bytes(8, "little") + text


def spans(header: bytes) -> dict[str, tuple[int, int]]:
    """Each tensor's offset in the file, and its size."""
    offsets = {k: v["data_offsets"] for k, v in json.loads(header[8:]).items() if k != METADATA}
    return {name: (len(header) + start, end - start) for name, (start, end) in offsets.items()}
