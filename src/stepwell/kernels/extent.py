"""The shapes that a rule's values can have, beside that of their parameter.

A tensor is seen as a stack of matrices, made of its last two dimensions.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence


class Extent(enum.IntFlag):
    """What a value has one number for. Arithmetic on two values has the union of their extents."""

    TENSOR = 0
    MATRIX = 1
    _DOWN = 2  # it varies down a matrix
    _ACROSS = 4
    ROW = MATRIX | _DOWN
    COLUMN = MATRIX | _ACROSS
    ELEMENT = ROW | COLUMN

    def varies_along(self, dim: int) -> bool:
        """`dim` is counted from the end, so -1 runs along a row."""
        return bool(self & _bit(dim))

    def without(self, dim: int) -> Extent:
        """The extent of a sum along `dim`, which is -1 or -2."""
        return Extent(self.value & ~_bit(dim))

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        """The shape of such a value, for a parameter of shape `whole`."""
        dims = enumerate(whole, -len(whole))
        return tuple(size if self.varies_along(dim) else 1 for dim, size in dims)

    def sizes(self, whole: Sequence[int]) -> tuple[int, int, int]:
        """That shape as a number of matrices, their height and their width."""
        *stack, height, width = self.shape((1, 1, *whole))
        return math.prod(stack), height, width


def _bit(dim: int) -> int:
    return {-1: Extent._ACROSS, -2: Extent._DOWN}.get(dim, Extent.MATRIX).value
