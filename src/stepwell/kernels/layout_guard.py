"""Finds where tensors are now, and whether they are still laid out as they were."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from stepwell.kernels import layout
from stepwell.kernels.cpu.tensor_metadata import NONE, UNREAD, tensor_metadata_reader
from stepwell.kernels.job import ABSENT

__all__ = ["NONE", "LayoutGuard"]


class LayoutGuard:
    """Fills `addresses` and `layouts` for a list of tensors, any of which may be None.

    A layout is a hash of all that decides which memory a tensor covers from its address on.
    """

    def __init__(self, addresses: np.ndarray) -> None:
        self.addresses = addresses
        self.layouts = np.zeros_like(addresses)
        reader, tables = tensor_metadata_reader(), (addresses.ctypes.data, self.layouts.ctypes.data)
        self._compiled = None if reader is None else reader(len(addresses), *tables)
        self._last_read_whole = b""

    def read(self, tensors: list[Any]) -> bytes:
        """Return the layouts, in a form that is quick to compare."""
        assert len(tensors) == len(self.addresses)
        if self._compiled is None:
            self.layouts[:] = UNREAD
        else:
            self._compiled(tensors)
        layouts = self.layouts.tobytes()
        if layouts == self._last_read_whole:
            return layouts
        unread = np.flatnonzero(self.layouts == UNREAD).tolist()
        if not unread:
            self._last_read_whole = layouts
        for position in unread:
            self.addresses[position], self.layouts[position] = _read(tensors[position])
        return self.layouts.tobytes()


def _read(tensor: Any) -> tuple[int, int]:
    if tensor is None:
        return ABSENT, NONE
    facts = [type(tensor), *(getattr(tensor, name, 0) for name in ("dtype", "device", "layout"))]
    if not isinstance(tensor, Tensor) or not layout.is_plain(tensor):
        return 0, hash(tuple(facts)) | 1
    facts += [tensor.shape, tensor.stride(), tensor.is_neg(), layout.has_memory(tensor)]
    return tensor.data_ptr(), hash(tuple(facts)) | 1
