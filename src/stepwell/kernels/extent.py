"""The shapes that a rule's values can have, beside that of their parameter.

A tensor is seen as a stack of matrices, made of its last two dimensions.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

_STACK, _DOWN, _ACROSS = 1, 2, 4  # whether a value varies by matrix, down one, and across one
_BITS = {-2: _DOWN, -1: _ACROSS}


class Extent(enum.IntFlag):
    """What a value has one number for. Arithmetic on two values has the union of their extents."""

    TENSOR = 0
    MATRIX = _STACK
    ROW = _STACK | _DOWN
    COLUMN = _STACK | _ACROSS
    ELEMENT = ROW | COLUMN

    def varies_along(self, dim: int) -> bool:
        """`dim` is counted from the end, so -1 runs along a row."""
        return bool(int(self) & _BITS.get(dim, _STACK))

    def without(self, dim: int) -> Extent:
        """The extent of a sum along `dim`, which is -1 or -2."""
        return Extent(int(self) & ~_BITS[dim])

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        """The shape of such a value, for a parameter of shape `whole`."""
        dims = enumerate(whole, -len(whole))
        return tuple(size if self.varies_along(dim) else 1 for dim, size in dims)

    def sizes(self, whole: Sequence[int]) -> tuple[int, int, int]:
        """That shape as a number of matrices, their height and their width."""
        *stack, height, width = self.shape((1, 1, *whole))
        return math.prod(stack), height, width
